"""Atomic files, their versions, and the stored form of tensors."""
