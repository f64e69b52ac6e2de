"""The quick bracket beside the default: CPU seconds on one thread, and memory on large pools.

With no argument it compares the two on rows with a power-law spectrum, and on the digits. An
argument is either a size such as 20000x768, for the quick bracket alone, or a .pt file of
embeddings to compare on.
"""

import argparse
import functools
import statistics
import time

import torch
from torch.nn.functional import normalize

import eluder_torch as et

from timing import header, measured, row


def power_law(count, dims, decay, seed=0):
    """Unit rows around 40 centres, with column j scaled by j^−decay and then rotated."""
    generator = torch.Generator().manual_seed(seed)
    normal = functools.partial(torch.randn, generator=generator, dtype=torch.float64)
    rows = 0.7 * normal(40, dims)[torch.arange(count) % 40] + normal(count, dims)
    rows = (rows + 0.5 * normal(dims)) * torch.arange(1, dims + 1) ** -decay
    return normalize(rows @ torch.linalg.qr(normal(dims, dims)).Q)


def cpu_seconds(work, rounds=1):
    """The median, and the last result."""
    seconds = []
    for _ in range(rounds):
        start, result = time.process_time(), work()
        seconds.append(time.process_time() - start)
    return statistics.median(seconds), result


def product_seconds(x):
    """Of one float64 product of the rows with a square matrix, from up to 4,096 of them."""
    part, square = x[:4096], torch.eye(x.shape[1], dtype=torch.float64)
    return cpu_seconds(lambda: part @ square, 5)[0] * len(x) / len(part)


def ends(found):
    return f"[{found.lower}, {found.upper}]"


def compare(name, x, epsilon):
    bracket = functools.partial(et.eluder_dimension, et.RKHSBall(), x, epsilon=epsilon)
    seconds, quick = cpu_seconds(functools.partial(bracket, effort="quick"), 3)
    products = seconds / product_seconds(x)
    slow_seconds, default = cpu_seconds(bracket)
    assert quick.verify()
    times = f"{slow_seconds:.1f}", f"{seconds:.2f}", f"{slow_seconds / seconds:.0f}×"
    row(name, epsilon, ends(default), ends(quick), *times, f"{products:.0f}")


def prepare_large(count, dims, effort, time_limit):
    torch.set_num_threads(1)
    x = power_law(count, dims, 0.5)

    def work():
        options = {"epsilon": 1.0, "effort": effort, "time_limit": time_limit}
        seconds, found = cpu_seconds(lambda: et.eluder_dimension(et.RKHSBall(), x, **options))
        checking, verified = cpu_seconds(found.verify)
        assert verified
        return (
            ends(found),
            f"{seconds:.1f}",
            f"{seconds / product_seconds(x):.0f}",
            f"{checking:.1f}",
        )

    return work


def large(size, effort, time_limit):
    count, dims = map(int, size.split("x"))
    _, peak, rise, cells = measured(prepare_large, count, dims, effort, time_limit)
    header("Rows", "Bracket", "Seconds", "Products", "verify()", "Peak GB", "Of which the call")
    row(f"{count:,}×{dims:,}", *cells, f"{peak / 1e9:.2f}", f"{rise / 1e9:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="?")
    parser.add_argument("--effort", default="quick", help="for a size")
    parser.add_argument("--time-limit", type=float, help="for a size")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.rows and not options.rows.endswith(".pt"):
        large(options.rows, options.effort, options.time_limit)
    else:
        header("Rows", "ε", "Default", "Quick", "Default s", "Quick s", "Faster", "Products")
        if options.rows:
            compare(
                options.rows, normalize(torch.load(options.rows, weights_only=True).double()), 1.0
            )
        else:
            compare("2,048×128, decay 0.8", power_law(2048, 128, 0.8), 0.5)
            compare("4,096×384, decay 0.5", power_law(4096, 384, 0.5), 1.0)
            compare("Digits", normalize(et.datasets.digits().points.double()), 0.5)
