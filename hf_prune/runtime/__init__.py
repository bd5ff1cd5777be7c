"""Modules and kernels that run pruned shapes."""
