"""WebSocket mode: a client's `connection`, its `lanes`, and the `transports` that take their turns upstream."""
