"""The Responses API's shapes: items, steps, requests, events and errors.

No other package knows a field's name. Nothing here does I/O, apart from loading the bundled vocabulary.
"""
