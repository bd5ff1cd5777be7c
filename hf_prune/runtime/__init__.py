"""The modules and hooks that a pruned model runs with."""
