"""What lives on the user's model: its plan, its mixers, and their place in state dicts and optimizers."""
