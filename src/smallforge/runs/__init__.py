"""The run folder: settings, checkpoints, log and lock."""
