"""The strategy and its client half, for other people's Flower apps."""
