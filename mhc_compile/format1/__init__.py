"""Checkpoint format 1, whose chains open early: the first branch takes the opening read, not the trunk."""
