"""The ways in: an HTTP server that turns connections into requests for the engine, its processes, and interception."""
