"""How well each kind of design predicts elevations that neither it nor the kernel has seen."""

import math
import sys

import torch
from sklearn.cluster import KMeans

import eluder_torch as et

from timing import header, row

SIZES = (20, 40, 80)


def errors_of_one_split(seed):
    """Half the cells are held out. The others are the candidates, and the kernel's data."""
    grid = et.datasets.elevation(step=8)  # 43 × 51 cells
    order = torch.randperm(len(grid.points), generator=torch.Generator().manual_seed(seed))
    known, held_out = order.chunk(2)
    x, heights = grid.points[known], grid.values[known]
    fitted = et.kernels.fit(x, heights, max_points=600, seed=seed)
    model = {"kernel": fitted.kernel, "noise": fitted.noise}
    targets, sides = grid.points[held_out], grid.points.amax(0)

    def nearest(points):
        return torch.cdist(torch.as_tensor(points), x).argmin(1)

    def best(layer, size):
        return et.optimal_design(layer, x, size, seed=seed, restarts=0, certify=False).indices

    def lattice(size):
        """Rows as evenly filled as the size allows, at the centres of equal cells."""
        rows = torch.arange(size).tensor_split(round(math.sqrt(size * sides[1] / sides[0])))
        cells = [
            ((column + 0.5) / len(members), (number + 0.5) / len(rows))
            for number, members in enumerate(rows)
            for column in range(len(members))
        ]
        return nearest(torch.tensor(cells) * sides)

    def k_means(size):
        return nearest(KMeans(size, n_init=10, random_state=seed).fit(targets).cluster_centers_)

    def errors(indices):
        posterior = et.Posterior(**model)
        posterior.add(x[indices])
        predicted = fitted.mean + posterior.mean(heights[indices] - fitted.mean, targets)
        squares = (predicted - grid.values[held_out]).square(), posterior.variance(targets)
        return torch.stack([each.mean().sqrt() for each in squares])

    designs = {
        "Variance gain": lambda size: best(et.VarianceGain(**model, targets=targets), size),
        "Information gain": lambda size: best(et.InformationGain(**model), size),
        "k-means": k_means,
        "Regular grid": lattice,
        "Random": torch.arange,  # the candidates are shuffled
    }
    return {name: torch.stack([errors(pick(n)) for n in SIZES]) for name, pick in designs.items()}


def main():
    splits = [errors_of_one_split(seed) for seed in range(*map(int, sys.argv[1:] or [10]))]
    header("Design", *(f"{size} sensors" for size in SIZES), "Mean ± standard error")
    for name in splits[0]:
        found = torch.stack([split[name] for split in splits])
        means = found[..., 0].mean(1)
        cells = (f"{real:.1f} ({expected:.1f})" for real, expected in found.mean(0))
        row(name, *cells, f"{means.mean():.1f} ± {means.std() / len(means) ** 0.5:.1f}")


if __name__ == "__main__":
    main()
