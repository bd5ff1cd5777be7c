"""Fast products for CPUs and GPUs. Each is tested against a plain definition."""
