"""Flower's processes, for a simulation or across machines, and the keys and folders that they need."""

from collections.abc import Callable

#: Tells whoever started a command one line.
Show = Callable[[str], None]

#: What a coordinator's Flower configuration calls its own SuperLink.
CONNECTION = "fedekd"
COORDINATOR_FILE, SITE_FILE = "coordinator.toml", "site.toml"
