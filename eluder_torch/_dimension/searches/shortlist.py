"""Rank candidates for a walk by blocks, in NumPy, whose calls cost a fraction of a tensor's.

`forms` has two rows: each candidate's variance yᵀΣy, and its witness's squared norm ‖Σy‖². The
best candidate has the least product of its `reach` and its `cost`.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

RESOLVED = 1e-8  # the share of a variance that is still accurate after subtractions in float64
_COST_POWER = 1 / 6
_PLENTY = 4  # candidates for each feature


class Block(NamedTuple):
    """Steps, as places in a shortlist, and I + YΣYᵀ on them as a lower Cholesky factor."""

    order: np.ndarray
    corner: Tensor


def limits_at(rho: float) -> np.ndarray:
    """What turns the forms into a witness's squared norm and its squares on the sequence."""
    return np.array([[0, 1 / rho], [1, -1]])


def reach(forms: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """The (w/ε)² that each witness shows, once it is scaled to meet both limits."""
    variances, used = forms[0], limits.dot(forms)
    shown: np.ndarray = variances / np.maximum(used[0], used[1]) * variances
    return shown


def cost(forms: np.ndarray, blur: np.ndarray, dims: int) -> np.ndarray:
    """At most 1, and rising with how much a step would narrow the other candidates.

    It counts for less among few candidates, where it matters more to take each before it is lost.
    """
    power = _COST_POWER * min(1, len(blur) / (_PLENTY * dims))
    costs: np.ndarray = np.sqrt(abs(forms)).prod(0) ** power * blur
    costs /= costs.max(initial=1.0)
    return costs


def least(keys: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` least keys, in order."""
    keys = np.log(keys).astype(np.float32)  # unit rows tie at first, and rounding is not to decide
    cut = np.partition(keys, count)[count] if len(keys) > count else np.inf
    places = (keys <= cut).nonzero()[0]
    ordered: np.ndarray = places[keys[places].argsort(kind="stable")[:count]]
    return ordered


def choose(
    inner: Tensor, outer: Tensor, costs: np.ndarray, *, rho: float, margin: float, most: int
) -> Block:
    """Up to `most` steps from a shortlist, each reaching past 1 + `margin`, from YΣYᵀ and YΣ²Yᵀ.

    A step takes `along`·`along`ᵀ from the first, and the symmetric part of `along`·`across`ᵀ from
    the second. Only their diagonals and the rows of the steps are ever brought up to date.
    """
    size, limits = len(inner), limits_at(rho)
    table = np.concatenate([inner.cpu().numpy(), 2 * outer.cpu().numpy()], 1, dtype=float)
    forms = np.array([table.diagonal(), table.diagonal(size) / 2])
    floors, bars = np.maximum(RESOLVED * forms[0], 1 / (1 + rho)), (1 + margin) * costs
    # Making an array or a view costs as much as the arithmetic, so the loop reuses these.
    factors, mix, terms = np.empty((most, 2, size)), np.zeros((2, 2)), np.empty((2, 2 * size))
    flat, rows = factors.reshape(most, 2 * size), terms[0].reshape(2, size)
    both_rows, outer_row, transposed = terms[0], rows[1], terms[1, :size]
    order: list[int] = []
    pivots = []
    with np.errstate(all="ignore"):
        while (step := len(order)) < most:
            keys = reach(forms, limits) * costs
            keys = np.where(keys > bars, keys, math.inf)
            # The shortlist comes in order, with its ties already settled.
            pick = int(keys.argmin()) if step or keys[0] == math.inf else 0
            if keys.item(pick) == math.inf:
                break
            bars[pick], variance = math.inf, forms.item(0, pick)
            if variance <= floors.item(pick):
                continue
            earlier = flat[:step]
            earlier[:, pick::size].T.dot(earlier, terms)
            np.subtract(table[pick], both_rows, both_rows)
            outer_row -= transposed
            pivot = math.sqrt(1 + variance)
            mix[0, 0] = mix[1, 1] = 1 / pivot
            mix[1, 0] = -forms.item(1, pick) / (1 + variance) / pivot
            factor = mix.dot(rows, factors[step])  # `along` and `across`
            forms -= factor * factor[0]
            order.append(pick)
            pivots.append(pivot)
    places = np.array(order, np.int64)
    upper = flat[: len(places)].take(places, 1)
    np.fill_diagonal(upper, pivots)
    return Block(places, torch.from_numpy(upper.T).to(inner))
