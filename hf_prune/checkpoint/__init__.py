"""The checkpoint format and its transformers loader."""
