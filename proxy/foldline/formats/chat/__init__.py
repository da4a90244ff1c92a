"""Chat Completions, as OpenAI and the many servers that follow it speak it.

items       a message as one or more items
joining     items as messages again, in an order that the strictest chat templates take
envelope    a request's other fields
deltas      a streamed message, put together
outcome     how one call ended
rounds      what must change for several calls to look like one
reply       the client's one answer
summary     how a summary is asked for
"""
