"""Frozen, validated settings. Nothing here imports torch."""
