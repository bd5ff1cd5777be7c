"""One budget over unlike things: a point on each curve of harm against saving."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_MOST_LAST_STEPS = 2000


@dataclass(frozen=True)
class Curve:
    """The options for one layer, from removing nothing onwards: the harm that each does, and what it saves."""

    harms: np.ndarray
    savings: np.ndarray


def select_on_curves(curves: Sequence[Curve], needed: float) -> list[int]:
    """Choose an option on each curve so that the savings reach `needed` with little harm, or else save the most.

    One price of harm for each unit saved picks a point on every curve. The price that just falls short is found by
    bisection, and the rest of the way is taken in the cheapest steps, so that a last large one does not overshoot.
    """
    harms, savings = _padded([c.harms for c in curves], math.inf), _padded([c.savings for c in curves], -math.inf)
    rows, most = np.arange(len(curves)), savings.max(1)
    if needed <= 0 or most.sum() <= needed:
        return np.where(needed > 0, savings.argmax(1), 0).tolist()
    exists = np.isfinite(harms)
    savings = np.where(exists, savings, 0) / most.sum()
    needed /= most.sum()
    # A slight bend makes equal harms fall on all curves alike.
    harms = harms / max(harms[exists].max(), 1e-300) + 1e-12 * savings**2 / savings.max(1, keepdims=True).clip(1e-300)
    low, high = -60.0, 30.0
    for _ in range(60):
        middle = (low + high) / 2
        reaches = savings[rows, (harms - math.exp(middle) * savings).argmin(1)].sum() >= needed
        low, high = (low, middle) if reaches else (middle, high)
    chosen, best = ((harms - math.exp(price) * savings).argmin(1) for price in (low, high))
    for _ in range(_MOST_LAST_STEPS):
        missing = needed - savings[rows, chosen].sum()
        more_harm, more_saved = (table - table[rows, chosen][:, None] for table in (harms, savings))
        closing = _moved(chosen, np.where(more_saved >= missing, more_harm, math.inf))
        if closing is not None and harms[rows, closing].sum() < harms[rows, best].sum():
            best = closing
        is_partial = (more_saved > 0) & (more_saved < missing)
        step = _moved(chosen, np.where(is_partial, more_harm / more_saved.clip(1e-300), math.inf))
        if step is None or harms[rows, step].sum() >= harms[rows, best].sum():
            break
        chosen = step
    return best.tolist()


def _padded(rows: Sequence[np.ndarray], filler: float) -> np.ndarray:
    table = np.full((len(rows), max(map(len, rows))), filler)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table


def _moved(chosen: np.ndarray, prices: np.ndarray) -> np.ndarray | None:
    """The choices after the one move with the lowest price, if any has one."""
    curve, option = np.unravel_index(prices.argmin(), prices.shape)
    if not np.isfinite(prices[curve, option]):
        return None
    moved = chosen.copy()
    moved[curve] = option
    return moved
