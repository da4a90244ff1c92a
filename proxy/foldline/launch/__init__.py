"""`foldline run`: a command behind a proxy of its own.

`clients` and `codex` say where a command sends its requests and how to point it elsewhere. `private` runs the proxy,
`child` the command, and `summary` reports what the proxy did.
"""
