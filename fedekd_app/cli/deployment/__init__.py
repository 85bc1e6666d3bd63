"""Keys, folders and long-running processes for a federation across machines."""

#: What a coordinator's Flower configuration calls its own SuperLink.
CONNECTION = "fedekd"
COORDINATOR_FILE, SITE_FILE = "coordinator.toml", "site.toml"
