"""The `hf-prune` command."""
