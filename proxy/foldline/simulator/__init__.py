"""A strict, simulated Responses API on loopback: the other side of the wire, for the demo, replay and tests.

It shares only the tokenizer and the JSON codec with the proxy, so that it judges the proxy's work independently.

    rules      which histories the API refuses, and in which words
    billing    input tokens and the prefix cache
    shapes     items, as a model or a client writes them
    events     a response and its stream
    server     the HTTP server and its log of calls
"""
