"""Anthropic's Messages API. `items` splits each message into its blocks, and `grouping` puts them together again."""
