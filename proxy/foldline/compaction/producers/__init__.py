"""Producers make what stands for the folded steps: a summary, a provider's item, or nothing. They install nothing."""
