"""Bringing the sites' names, spellings, units and codes into agreement."""
