"""Time rivals in alternation, so that a busy machine slows them alike."""

import multiprocessing
import statistics
import sys
import threading
import time
from collections.abc import Callable

import psutil
import torch


def chosen_device() -> torch.device:
    """The script's one argument, such as cuda. The default is the CPU."""
    return torch.device(sys.argv[1] if sys.argv[1:] else "cpu")


def uniform(count: int, dims: int, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    return torch.rand(count, dims, dtype=dtype, generator=torch.Generator().manual_seed(0))


def alternate(rounds: int, **rivals: Callable[[], object]) -> dict[str, float]:
    """The median seconds of each rival, after one untimed call."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, rival in rivals.items():
            seconds[name].append(timed(rival)[0])
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def product_speed(dtype: torch.dtype, device: torch.device) -> float:
    """Operations a second in a large matrix product, which no dense arithmetic outruns."""
    left, right = torch.rand(2, 1536, 1536, dtype=dtype, device=device)
    result = torch.empty_like(left)
    (seconds,) = alternate(7, product=lambda: torch.mm(left, right.T, out=result)).values()
    return 2 * len(left) ** 3 / seconds


def timed(work: Callable[[], object]) -> tuple[float, object]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def measured(prepare: Callable[..., Callable[[], object]], *arguments: object) -> tuple:
    """Time `prepare(*arguments)()` in a fresh process, whose memory no earlier work has touched.

    Returns the seconds, the peak resident bytes, how far they rose during the call, and its result.
    """
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        return fresh.apply(_measure, (prepare, arguments))


def _measure(prepare: Callable[..., Callable[[], object]], arguments: tuple) -> tuple:
    work, process, done = prepare(*arguments), psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    seconds, result = timed(work)
    done.set()
    watcher.join()
    return seconds, max(sizes), max(sizes) - sizes[0], result


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
