"""The way from a config to a pruned model, which every method shares."""
