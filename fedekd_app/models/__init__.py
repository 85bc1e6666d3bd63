"""The model zoo, and models that users bring."""
