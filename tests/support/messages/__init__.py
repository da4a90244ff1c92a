"""Anthropic's Messages.

shapes    messages to items and back
rules     what the API refuses
binding   signatures, which tie thinking to what came before it
cache     the cache that markers write
api       `MessagesApi`, which is `upstream.messages`, with its switches
client    `MessagesClient`, which is `agent.native` on the messages transports
"""
