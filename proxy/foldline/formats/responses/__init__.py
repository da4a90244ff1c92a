"""OpenAI's Responses API. `format` ties the other modules together."""
