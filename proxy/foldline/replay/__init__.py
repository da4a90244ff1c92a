"""`foldline replay`: what saved transcripts would have cost under each policy.

transcript   replays one transcript through the real proxy, and adds up the bill
report       does so for several files and policies, and prints the bills side by side
local_proxy  the proxy in this process, with a throwaway store, and a client for it
"""
