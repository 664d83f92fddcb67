"""Optimizers and weight averages that were built before, or without, a model's mixers."""
