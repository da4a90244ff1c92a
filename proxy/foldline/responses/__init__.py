"""What only the Responses API has, and needs state or I/O. The engine knows none of it.

api                 builds the parts below, and picks each request's source of history
history             those sources: the body, a chain, or a conversation that the upstream holds
chains, links       the history behind a `previous_response_id`; keeping a response so that it can be one
conversations       the `conversation` field
background, stored  responses that finish later; fetching and deleting stored ones
client_compaction   the client's own compaction, with `sealed_items`
remote_producers    the provider's compaction as producers
websocket           WebSocket mode
"""
