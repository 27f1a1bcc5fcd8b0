"""Sampling, chat and translation."""
