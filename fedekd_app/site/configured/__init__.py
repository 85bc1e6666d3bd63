"""A site whose data and models come from settings, and not from a Flower app."""
