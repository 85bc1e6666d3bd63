"""Flower's entry point for a site."""

from fedekd_app.federation.client import app

__all__ = ["app"]
