"""One site: its turn, its durable state, its local twin, its verdict and its exported model."""
