"""`foldline run`: a command behind a proxy of its own.

`adapters` say where a command sends its requests and how to point it elsewhere, from what `invocation` and `settings`
read. `private` runs the proxies, `child` the command, and `summary` reports what the proxies did.
"""
