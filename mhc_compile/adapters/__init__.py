"""Mixers that belong to a PEFT adapter, and run when it does. Nothing here imports PEFT."""
