"""The ways in. A door turns a connection into a request for the engine, and its events back into bytes."""
