"""The path of one request, for every format and way in. Start at `engine.Engine.respond`.

resolve, finder        find its caller, its history and its conversation
checkpoints            find the checkpoint that matches
quotas, orders         refuse it if a quota is spent; see whether someone asked for a compaction
forward                send it, with `retry` after a refusal and `recall` and `reach` after a hidden call
record                 keep its usage and what later requests depend on; `deferred` holds what can wait
shadow                 do all that without changing the request
ports, whole_history   what the server gives the engine; the usual place for a history to be kept
maintenance            the periodic work
"""
