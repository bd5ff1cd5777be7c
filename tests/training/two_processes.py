"""Run by torchrun: train each method under DDP, and save every rank's result."""

import os
import sys

import torch

from hf_prune import GateConfig, GradualConfig, IMPConfig, apply_pruning
from tests import tiny
from tests.training import trainers

CONFIGS = {"gate": GateConfig(l1=5), "gradual": GradualConfig(sparsity=0.5), "imp": IMPConfig(rounds=1, rewind=1)}
SETTINGS = {"steps": 4, "learning_rate": 0.1, "optim": "sgd"}

if __name__ == "__main__":
    for name, config in CONFIGS.items():
        model = apply_pruning(tiny.build("llama"), config)
        trainers.train(model, sys.argv[1], per_device_train_batch_size=8, **SETTINGS)
        torch.save(model.state_dict(), f"{sys.argv[1]}/{name}-{os.environ['RANK']}.pt")
