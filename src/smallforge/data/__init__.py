"""Sources, tokenizers, token files and batches."""
