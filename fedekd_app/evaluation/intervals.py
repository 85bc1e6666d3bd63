"""How sure a Δ is."""

FEWEST_FOR_INTERVAL = 10
