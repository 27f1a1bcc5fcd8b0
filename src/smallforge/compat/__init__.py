"""Adapters for programs that were written against an earlier release.

`system/old_names.toml` lists them, and nothing else imports them. New code uses today's names.
"""
