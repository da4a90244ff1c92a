"""The core: what to fold, and what stands in for it. It does no I/O and knows no wire format.

history                a conversation's raw items and their digests
body_reader            reading only a body's new bytes, with `body_cache`
view, hidden_calls     what the model is sent of a history
counting, sizes        a request's size in the upstream's tokens, and in bytes and images
decision, fold_point   whether to compact, and where
budgets                each part's share of the window
folded_state, notes    what one checkpoint hands to the next, with `memory`
replacement            lays out `stand_in` (`dialogue`, `checkpoint_message`) and the recent steps (`trimming`)
user_messages, pins    who really wrote each message; the lines that policy keeps
recall, redaction      searching the raw history; keeping secrets out
clients                what known agents add to a conversation
"""
