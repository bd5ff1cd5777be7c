"""The recipes that `hf-prune run` knows by name. They install as `hf_prune.recipes`."""
