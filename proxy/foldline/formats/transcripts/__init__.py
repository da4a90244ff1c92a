"""Saved conversations, for `foldline replay`. Each is read into Responses items, which the simulated API speaks."""
