"""What Foldline knows while it serves: of a request, its caller, its conversation and its model's limits."""
