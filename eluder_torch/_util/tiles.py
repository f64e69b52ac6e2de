"""Hold code that is not ours to a memory limit: measure it on a few points, and run it in tiles.

A kernel can take any amount of memory for each pair of points, so nothing is assumed about it.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .memory import allowed_entries, is_limited, require_memory
from .modes import needs_graph, queues_work, traced, under_transform

_SHARE = 1 / 3  # of the allowed entries, for all that one tile takes
_ENOUGH = 2**21  # entries; on the CPU a larger tile is no faster
_LEAST_SIDE = 4  # so that no tile has a lone row, which squeeze() would break
# Modes restore a global flag, which overlapping ones would leave set.
_ONE_TRIAL = threading.RLock()


class _Footprint(TorchDispatchMode):
    """`peak` is the most bytes that the results of torch's operations hold at once."""

    peak = _held = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # in inference mode composite operations come whole, and hide their temporaries
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        inputs, result = _dense((args, kwargs)), func(*args, **kwargs)
        outputs, known = _dense(result), {x.untyped_storage() for x in inputs}
        for storage in {x.untyped_storage() for x in outputs} - known:
            self._hold(storage.nbytes())
            weakref.finalize(storage, self._hold, -storage.nbytes())
        # An operation on mixed types first casts its inputs, out of our sight.
        widest = max((x.itemsize for x in (*inputs, *outputs)), default=0)
        cast = sum(x.numel() * widest for x in inputs if x.itemsize < widest)
        self.peak = max(self.peak, self._held + cast)
        return result

    def _hold(self, size: int) -> None:
        self._held += size


def _dense(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.layout == torch.strided]


class Tiles:
    """Runs one function of rows, or of pairs of rows. Without a limit it is called as it is."""

    def __init__(self) -> None:
        self._measured: dict[tuple[int, ...], float] = {}

    def of_rows(self, work: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if not is_limited() or under_transform() or x.numel() == 0:
            return work(x)
        (side,) = self._sides(work, x)
        return _assembled(work, _split(x, side), x.shape[-2], -2)

    def of_pairs(self, work: Callable[[Tensor, Tensor], Tensor], x1: Tensor, x2: Tensor) -> Tensor:
        if traced() or not is_limited() or under_transform() or 0 in (x1.numel(), x2.numel()):
            return work(x1, x2)
        height, width = self._sides(work, x1, x2)
        if x2 is x1:  # kernels are exact on the diagonal if its tiles are one tensor too
            lefts = rights = _split(x1, min(height, width))
        else:
            lefts, rights = _split(x1, height), _split(x2, width)

        def tile(left: Tensor, right: Tensor) -> Tensor:
            if left is right or left.shape != right.shape or not needs_graph(left, right):
                return work(left, right)
            # Kernels take equal values for one tensor, and give one side all the gradient.
            wider = work(left, torch.cat([right, right[..., :1, :]], -2))
            return wider[..., : wider.shape[-2]]

        def band(left: Tensor) -> Tensor:
            return _assembled(functools.partial(tile, left), rights, x2.shape[-2], -1)

        return _assembled(band, lefts, x1.shape[-2], -2)

    def _sides(self, work: Callable[..., Tensor], *points: Tensor) -> list[int]:
        """Double the shortest side for as long as what was measured leaves room for that."""
        counts, device = [x.shape[-2] for x in points], points[0].device
        sides = [min(count, _LEAST_SIDE) for count in counts]
        least = self._entries(work, points, sides)
        what, remedy = "Evaluating the kernel on a few points", "Use a simpler kernel."
        require_memory(least / _SHARE, device, what, remedy, spare=True)
        room = min(_SHARE * allowed_entries(), math.inf if queues_work(device) else least + _ENOUGH)
        while short := [axis for axis, count in enumerate(counts) if sides[axis] < count]:
            if 2 * self._entries(work, points, sides) - least > room:
                break
            sides[min(short, key=sides.__getitem__)] *= 2
        return sides

    def _entries(
        self, work: Callable[..., Tensor], points: tuple[Tensor, ...], sides: list[int]
    ) -> float:
        """The memory, in float64 entries, that `work` takes on tiles with these sides."""
        key = (*sides, *(size for x in points for size in x.shape[:-2]))
        if key not in self._measured:
            rows = [x[..., :side, :] for x, side in zip(points, sides, strict=True)]
            # Not under no_grad: the kernel may cache what it computes.
            with _ONE_TRIAL, _Footprint() as footprint:  # type: ignore[no-untyped-call]
                work(*rows)
            share = math.prod(x.shape[-2] for x in rows) / math.prod(sides)
            self._measured[key] = footprint.peak / 8 / share
        return self._measured[key]


def _split(x: Tensor, most: int) -> tuple[Tensor, ...]:
    return x.tensor_split(math.ceil(x.shape[-2] / most), -2) if x.shape[-2] > most else (x,)


def _assembled(
    work: Callable[[Tensor], Tensor], parts: tuple[Tensor, ...], count: int, axis: int
) -> Tensor:
    """The results for parts of `count` points, joined along `axis` with one held at a time."""
    piece = work(parts[0])
    if len(parts) == 1:
        return piece
    shape, each = list(piece.shape), piece.shape[axis] // parts[0].shape[-2]
    shape[axis] = count * each
    whole, start = piece.new_empty(shape), 0
    for part in parts:
        piece = work(part) if start else piece
        whole.narrow(axis, start, piece.shape[axis]).copy_(piece)
        start += piece.shape[axis]
        del piece
    return whole
