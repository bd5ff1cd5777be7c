"""What `import hf_prune` adds to transformers and peft. It acts on pruned models alone."""
