"""The command line. A file per command: parse, call, print."""
