"""Readers, benchmarks and partitions."""
