"""The small per-token function between a projection and its gates, as a program that kernels are generated from."""
