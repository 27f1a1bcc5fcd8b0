"""The report, export, the Hub and trackers."""
