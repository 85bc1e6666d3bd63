"""Sums over patients: what may leave a site, and the analyses that a paper needs."""
