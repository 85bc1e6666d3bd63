"""Keys, folders and long-running processes for a federation across machines."""
