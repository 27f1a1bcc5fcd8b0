"""The architectures, their registry, and adapters for outside models."""
