"""Weights that wait on disk or on the CPU while the model runs."""
