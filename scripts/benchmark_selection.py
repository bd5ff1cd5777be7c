"""Time and extra memory of global magnitude pruning of 100M weights, beside `torch.nn.utils.prune`."""

import multiprocessing
import time

import torch
from reference_setting import machine, peak_gigabytes
from torch.nn.utils import prune

from hf_prune import MagnitudeConfig, apply_pruning


def measure(contender: str) -> str:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(2048, 2048, bias=False) for _ in range(24)]
    before, start = peak_gigabytes(), time.perf_counter()
    if contender == "hf_prune":
        apply_pruning(torch.nn.Sequential(*layers), MagnitudeConfig(sparsity=0.5, target_modules=r"\d+"))
    else:
        prune.global_unstructured([(layer, "weight") for layer in layers], prune.L1Unstructured, amount=0.5)
    seconds, extra = time.perf_counter() - start, peak_gigabytes() - before
    zeros = sum(int((layer.weight == 0).sum()) for layer in layers)
    return f"{contender}: {seconds:.2f} s, {extra:.2f} GB extra, {zeros:,} zeros"


if __name__ == "__main__":
    print(machine())
    for name in ("hf_prune", "torch.nn.utils.prune"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # a process each, for its own peak
            print(pool.apply(measure, [name]))
