"""Making and growing a plan: the only step that changes a model."""
