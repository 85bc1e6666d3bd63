"""Flower's entry point for the server."""

from fedekd_app.federation.server import app

__all__ = ["app"]
