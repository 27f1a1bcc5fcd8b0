"""Typed settings, their layering, and the recipes."""
