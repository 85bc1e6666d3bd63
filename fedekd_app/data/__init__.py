"""A site's own files: reading them, checking them and splitting them."""
