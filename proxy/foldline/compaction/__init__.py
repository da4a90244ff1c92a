"""The one lifecycle of a compaction, whatever its trigger and producer.

compactor   takes a decision, and returns a prompt with a new checkpoint if one is ready
jobs        runs producers apart from any one request, and shares the work between requests and processes
fallback    tries the producers in order, and makes their calls
producers   make what stands for the folded steps
install     builds the checkpoint, and `archive` keeps the raw history
hooks       lets the operator's programs watch or stop it
"""
