"""Refuse requests that cannot fit, and size the chunks of those that can."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from .checks import as_number
from .errors import MemoryLimitError, Message
from .modes import queues_work, surely_at_most, traced, under_transform, values_of
from .operators import guard

_ALWAYS_FITS = 2**26  # bytes; asking the system costs more than such an allocation
_CHUNK_ENTRIES = 2**19  # 4 MB of float64 stays in cache
_DEVICE_CHUNK_ENTRIES = 2**25  # a GPU needs this much work to hide the cost of starting it
_HUGE_BYTES = 2**22  # from which NumPy asks for huge pages
_CHUNK_SHARE = 1 / 32  # of a limit, for one temporary
_SPARE_SHARE = 0.75  # of what there is; the rest is for temporaries
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_limit: ContextVar[float] = ContextVar("memory_limit", default=math.inf)
_aside: ContextVar[float] = ContextVar("bytes_set_aside", default=0.0)


@contextmanager
def limited(memory_limit: float | None) -> Iterator[None]:
    """Hold the work inside to this many bytes, beyond its inputs."""
    limit = _limit.get()
    if memory_limit is not None:
        limit = min(limit, as_number(memory_limit, "memory_limit"))
    token, aside = _limit.set(limit), _aside.set(_aside.get())
    try:
        yield
    finally:
        _limit.reset(token)
        _aside.reset(aside)


def set_aside(entries: float, device: torch.device, what: str, remedy: str) -> None:
    """Take from the limit something that lasts the call. Asked again, the larger amount counts."""
    if (more := entries - _aside.get() / 8) > 0:
        require_memory(more, device, what, remedy, spare=True)
        _aside.set(8 * entries)


def _room() -> float:
    return _limit.get() - _aside.get()


def is_limited() -> bool:
    return _limit.get() < math.inf


def allowed_entries() -> float:
    """How many float64 values the limit lets a search keep, beside its temporaries."""
    return _SPARE_SHARE * _room() / 8


def spare_entries(device: torch.device) -> float:
    """The same, and no more than the device has free."""
    return min(allowed_entries(), _SPARE_SHARE * available_bytes(device) / 8)


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free, process = psutil.virtual_memory().available, psutil.Process()
    used = process.memory_info()
    if sys.platform == "linux":  # `ulimit -v` and `ulimit -d`, which batch schedulers set
        for kind, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free = min(free, limit - taken)
    for path in map(Path, _CONTAINER_LIMITS):
        try:
            free = min(free, int(path.read_text()) - used.rss)
        except (OSError, ValueError):  # no such limit, or "max"
            continue
    return max(free, 0)


def require_memory(
    entries: float, device: torch.device, what: str, remedy: str, *, spare: bool = False
) -> None:
    """Raise unless `entries` float64 values fit; if `spare`, with room for temporaries too."""
    needed = 8 * entries / (_SPARE_SHARE if spare else 1)
    if needed > _room():
        fault = (
            f"{needed + _aside.get():.3g} bytes of memory, and `memory_limit` is "
            f"{_limit.get():.3g} bytes. Raise `memory_limit`. Or else: "
            f"{remedy[0].lower()}{remedy[1:]}"
        )
    elif needed > _ALWAYS_FITS and needed > (free := available_bytes(device)):
        fault = f"{needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. {remedy}"
    else:
        return
    raise MemoryLimitError(Message(f"{what} needs about {fault}"))


def within_memory(x: Tensor, entries: int, what: str, counts: list[int], remedy: str) -> Tensor:
    """`require_memory` as a guard on x. `what` is a template for `counts` and x's `shape`."""
    if traced():
        small = surely_at_most(8 * entries, _ALWAYS_FITS)
    else:
        small = 8 * entries <= min(_room(), _ALWAYS_FITS)
    if small and not under_transform():
        return x
    return _fits(x, list(x.shape), entries, what, counts, remedy)


@guard
def _fits(
    x: Tensor, shape: list[int], entries: int, what: str, counts: list[int], remedy: str
) -> None:
    sets = max(values_of(x).numel(), 1) // max(math.prod(shape), 1)  # those that vmap hides
    require_memory(sets * entries, x.device, what.format(*counts, shape=tuple(shape)), remedy)


def empty(shape: Sequence[int], device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    """NumPy asks for huge pages, which makes a first write much cheaper. `dtype` is a float's."""
    if device.type == "cpu" and math.prod(shape) * dtype.itemsize >= _HUGE_BYTES:
        return torch.from_numpy(np.empty(shape, f"f{dtype.itemsize}"))
    return torch.empty(tuple(shape), dtype=dtype, device=device)


def chunks(
    count: int, entries_each: int, *, least: int = 1, device: torch.device | None = None
) -> Iterator[slice]:
    """Split `count` items so that a chunk's temporaries stay small. Yields one slice or more."""
    entries = _DEVICE_CHUNK_ENTRIES if device and queues_work(device) else _CHUNK_ENTRIES
    step = max(least, entries // max(entries_each, 1))
    if (limit := _room()) < math.inf:
        step = min(step, max(1, int(_CHUNK_SHARE * limit / 8 / max(entries_each, 1))))
    for start in range(0, max(count, 1), step):
        yield slice(start, min(start + step, count))


def joined(pieces: Iterable[Tensor], count: int) -> Tensor:
    """`torch.cat` along a last dimension of `count` entries, keeping one piece at a time.

    Small pieces that outlive the large temporaries between them stop the allocator reusing those.
    """
    whole, start = None, 0
    for piece in pieces:
        if piece.shape[-1] == count:
            return piece
        if whole is None:
            whole = piece.new_empty(*piece.shape[:-1], count)
        whole[..., start : start + piece.shape[-1]] = piece
        start += piece.shape[-1]
    assert whole is not None
    return whole


def largest(values: Tensor, count: int) -> Tensor:
    """The `count` largest of a vector, in no order. topk alone would copy it twice over."""
    parts = [values[part] for part in chunks(len(values), 2, least=8 * count, device=values.device)]
    if len(parts) > 1 and len(parts[0]) > count:
        values = torch.cat(
            [part.topk(min(count, len(part)), sorted=False).values for part in parts]
        )
    return values.topk(min(count, len(values)), sorted=False).values
