"""One file a method: what a site does, what it keeps, and how the server combines."""
