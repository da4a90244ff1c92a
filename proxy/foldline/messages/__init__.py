"""The parts of the Messages API that keep state or do I/O. Its shapes are in `formats.messages`.

`api` takes its two endpoints, `history` is its `HistorySource`, and `on_demand` is Anthropic's own compaction.
"""
