"""One file a method: its settings, its payload and its four steps."""
