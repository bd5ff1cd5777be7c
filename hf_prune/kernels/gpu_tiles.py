"""Tile sizes for the GPU kernels, from a table: tuning them on first use would take minutes."""

import functools
from typing import Any, NamedTuple

import torch


class Tile(NamedTuple):
    """A program multiplies [rows, depth] by [depth, columns] at each step, and loads `stages` steps ahead."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


#: By bytes per value: up to how many pairs per expert, on average, to take these tiles for `up` and for `down`.
TILES = {
    2: {
        1: (Tile(16, 32, 256, 4, 4), Tile(16, 64, 128, 4, 4)),
        8: (Tile(16, 64, 128, 4, 4), Tile(16, 128, 64, 4, 4)),
        64: (Tile(64, 128, 64, 4, 4), Tile(64, 128, 64, 4, 3)),
        float("inf"): (Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 8, 3)),
    },
    4: {
        8: (Tile(16, 64, 32, 4, 3), Tile(16, 64, 32, 4, 3)),
        float("inf"): (Tile(64, 64, 32, 4, 3), Tile(64, 64, 32, 4, 3)),
    },
}


def choose_tiles(pairs: int, experts: int, like: torch.Tensor) -> tuple[Tile, ...]:
    """The tiles for `up` and for `down`, for values of this tensor's dtype and device."""
    tiles = next(tiles for limit, tiles in TILES[like.itemsize].items() if pairs <= limit * experts)
    return _fitted(tiles, like.itemsize, like.device) if like.is_cuda else tiles


@functools.cache
def _fitted(tiles: tuple[Tile, ...], itemsize: int, device: torch.device) -> tuple[Tile, ...]:
    properties: Any = torch.cuda.get_device_properties(device)
    return tuple(fit(tile, itemsize, properties.shared_memory_per_block_optin) for tile in tiles)


def fit(tile: Tile, itemsize: int, shared_memory: int) -> Tile:
    """The tile with no more stages than this many bytes hold."""
    stage = (tile.rows + tile.columns) * tile.depth * itemsize
    return tile._replace(stages=min(tile.stages, shared_memory // stage))
