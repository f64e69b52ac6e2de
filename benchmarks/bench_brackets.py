"""How tight the certificates are, and how long they take."""

import functools
import math

import torch

import eluder_torch as et

from timing import header, row, timed


def unrefuted_size(x, epsilon):
    """The longest greedy design of unit rows that no test on the gain, at any ρ, can rule out."""
    unit = (epsilon / 2) ** 2
    design, passes = x[et.greedy_design(x, 1000, noise=0.15 * unit).indices], True
    for rho in (2 ** (step / 4) for step in range(-40, 21)):
        gains = et.gain_increments(design, noise=rho * unit).cumsum(0)
        # The first step's gain is the same for every row, so it is the least that there can be.
        passes &= gains >= gains[0] + torch.arange(len(design)) * math.log1p(1 / (1 + rho))
    return int(passes.nonzero().max()) + 1


def brackets():
    digits = torch.nn.functional.normalize(et.datasets.digits().points)
    smooth, line = et.RKHSBall(et.kernels.RBF(0.2)), torch.linspace(0, 1, 200, dtype=torch.float64)
    header(
        "Class and domain", "ε", "Theorem 3.2", "Lower", "Upper", "Theorem 3.1", "Ratio", "Seconds"
    )
    for name, ball, domain, epsilon in (
        ("RBF 0.2, 200 even points on [0, 1]", smooth, line, 0.1),
        ("RBF 0.2, all of [0, 1]", smooth, et.Box([0], [1]), 0.1),
        ("Linear, digits with unit rows", et.RKHSBall(), digits, 0.5),
        ("Linear, digits with unit rows", et.RKHSBall(), digits, 0.1),
    ):
        seconds, found = timed(
            functools.partial(et.eluder_dimension, ball, domain, epsilon=epsilon)
        )
        assert found.verify()
        bounds = found.theorem_lower, found.lower, found.upper, found.theorem_upper
        row(name, epsilon, *bounds, f"{found.upper / found.lower:.2f}", f"{seconds:.1f}")
    for epsilon in (0.5, 0.1):
        size = unrefuted_size(digits, epsilon)
        print(f"\nAt ε = {epsilon}, one set of {size} digits has enough gain at every noise level.")


def boxes():
    header("Kernel", "Box", "Gain", "Upper bound", "Gap", "Seconds")
    kernels = [("RBF", et.kernels.RBF(0.2), dims) for dims in (1, 2)]
    kernels += [(f"Matérn {nu}", et.kernels.Matern(0.2, nu=nu), 1) for nu in (2.5, 1.5, 0.5)]
    for name, kernel, dims in kernels:
        box = et.Box([0] * dims, [1] * dims)
        seconds, best = timed(
            functools.partial(et.maximize_gain, box, 100, kernel=kernel, noise=0.01)
        )
        gap = f"{best.upper_bound / best.gain - 1:.1%}"
        row(
            name,
            f"[0, 1]^{dims}",
            f"{best.gain:.2f}",
            f"{best.upper_bound:.2f}",
            gap,
            f"{seconds:.1f}",
        )


if __name__ == "__main__":
    brackets()
    boxes()
