"""Commands, progress, launching Flower, and provisioning."""
