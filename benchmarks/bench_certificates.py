"""How near the bound comes to the design, on pools whose rank is far above the design's size."""

import numpy as np
import torch

import eluder_torch as et

from timing import header, row, timed


def main():
    sides = (torch.linspace(0, end, n, dtype=torch.float64) for end, n in ((1, 26), (0.8532, 22)))
    grid, digits = torch.cartesian_prod(*sides), et.datasets.digits().points[:600].double()
    scattered = np.random.default_rng(0).random((600, 8))
    header("Pool", "Points", "Design", "Bound", "Certificate", "Seconds")
    for name, pool, size, kernel in (
        ("26 × 22 grid, Matérn 5/2", grid, 30, et.kernels.Matern(0.2)),
        ("The same, Matérn 1/2", grid, 30, et.kernels.Matern(0.2, nu=0.5)),
        ("600 points in 8 dimensions, RBF", scattered, 50, et.kernels.RBF(0.7)),
        ("600 digits, linear", digits / digits.norm(dim=1, keepdim=True), 20, None),
    ):
        seconds, found = timed(
            lambda x=pool, n=size, k=kernel: et.maximize_gain(x, n, kernel=k, noise=0.01)
        )
        ends = f"{found.gain:.2f}", f"{found.upper_bound:.2f}"
        row(name, size, *ends, found.certificate, f"{seconds:.1f}")


if __name__ == "__main__":
    main()
