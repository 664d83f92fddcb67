"""Tools that answer a question about a model, and leave it as it was."""
