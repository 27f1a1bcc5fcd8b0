"""Files, the cache, the console and the machine: what knows nothing of models."""
