"""A very sparse linear layer beside the dense product, around the bounds at which it takes over."""

import functools

import torch
from reference_setting import machine

from hf_prune.evaluation.speed import median_seconds
from hf_prune.kernels import cpu_sparse
from hf_prune.support.tables import format_table

ROWS = (16, 32, 100, 512, 4096)


@torch.no_grad()
def speed_up(weight: torch.Tensor, rows: int) -> float:
    x = torch.randn(rows, weight.shape[1])
    runs = {
        name: functools.partial(linear, x, weight, None)
        for name, linear in (("dense", torch.nn.functional.linear), ("sparse", cpu_sparse.linear))
    }
    seconds = median_seconds(runs, 3 if rows > 1000 else 11)
    return seconds["dense"] / seconds["sparse"]


def main() -> None:
    print(machine())
    table = []
    for shape in ((256, 256), (3072, 768), (512, 3072)):
        for zeros in (0.8, 0.9, 0.96):
            weight = torch.randn(shape) * (torch.rand(shape) > zeros)
            table.append([f"{shape[0]} x {shape[1]}", f"{zeros:.0%}", *(f"{speed_up(weight, n):.2f}" for n in ROWS)])
    print(format_table(["fp32, out x in", "zeros", *(f"{rows} rows" for rows in ROWS)], table))


if __name__ == "__main__":
    main()
