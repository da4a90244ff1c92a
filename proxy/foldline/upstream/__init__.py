"""The API behind the proxy: its HTTP and WebSocket client, calls in a caller's name, and its models' windows."""
