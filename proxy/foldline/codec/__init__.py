"""Bytes and tokens: JSON, server-sent events, media sizes and counting. Nothing here knows an API."""
