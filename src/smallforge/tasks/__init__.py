"""What is learnt: a file for each task."""
