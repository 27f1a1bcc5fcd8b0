"""The Python functions. Each takes the flags of its command as keywords."""

from smallforge.api.training import finetune, load, prepare, resume, settings_of, train

__all__ = ["finetune", "load", "prepare", "resume", "settings_of", "train"]
