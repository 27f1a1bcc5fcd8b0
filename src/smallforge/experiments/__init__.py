"""check, probe, compare and tune."""
