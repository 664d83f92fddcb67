"""The forward pass under way: its module calls, its tape, its streams, and matching adds with the plan."""
