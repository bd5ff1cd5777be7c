"""The history of a pruned model, and the reading of older formats."""
