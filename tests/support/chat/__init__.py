"""Chat Completions.

shapes   messages to items and back
rules    what its servers refuse
api      `ChatApi`, which is `upstream.chat`, with its switches
client   `ChatClient`, which is `agent.native` on the chat transports
"""
