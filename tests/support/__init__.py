"""What the tests share.

upstream   `FakeUpstream`: the simulator with state, WebSocket, native compaction, dialects and faults
chat       its Chat Completions, and a client of that format
messages   its Anthropic Messages, and a client of that format
native     what those two share
items      item builders, seeded text, and `check_rewrite` for property tests
agent      `Agent`: one scripted client over every transport
proxies    Foldline in this process, or as a real `foldline serve`
programs   outside programs
"""
