"""Masks, noise and the budget: what becomes of an update between a method and the wire."""
