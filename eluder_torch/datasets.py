"""Real data that ships inside scikit-learn and matplotlib, so it needs no download."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ._util.checks import as_count

__all__ = ["Dataset", "digits", "elevation"]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Points with one value each.

    Attributes:
        points: Shape (N, d), float64.
        values: Shape (N,): a label or a measurement.
        columns: The names of the columns of `points`.
        grid_shape: (rows, columns) when the points are a map's cells in row order, else None.

    Examples:
        >>> terrain = et.datasets.elevation(step=50)
        >>> terrain.columns, terrain.values.reshape(terrain.grid_shape).shape
        (('east', 'north'), torch.Size([7, 9]))
    """

    points: Tensor
    values: Tensor
    columns: tuple[str, ...]
    grid_shape: tuple[int, int] | None = None


def digits() -> Dataset:
    """1,797 handwritten digits: 8×8 pixels from 0 to 16, and their labels.

    The UCI optical digits data of E. Alpaydin and C. Kaynak, from scikit-learn.

    Returns:
        Points of shape (1797, 64), with the labels 0 to 9 as integer values.

    Examples:
        >>> digits = et.datasets.digits()
        >>> digits.points.shape, digits.values[:3].tolist()
        (torch.Size([1797, 64]), [0, 1, 2])
    """
    from sklearn.datasets import load_digits

    data = load_digits()
    return Dataset(torch.tensor(data.data), torch.tensor(data.target), tuple(data.feature_names))


def elevation(step: int = 1) -> Dataset:
    """Heights in metres on a 344×403 grid over the Jacksboro fault, from matplotlib's samples.

    Args:
        step: Keep every step-th row and column.

    Returns:
        Points (east, north) of shape (rows·columns, 2), from the south-west corner and scaled so
        that the whole map is 1 wide, with their heights as values.

    Examples:
        >>> et.datasets.elevation(step=8).grid_shape
        (43, 51)
    """
    from matplotlib import cbook

    step = as_count(step, "step", least=1)
    with np.load(str(cbook.get_sample_data("jacksboro_fault_dem.npz", asfileobj=False))) as data:
        heights = torch.tensor(data["elevation"], dtype=torch.float64).flip(0)  # south first
    rows, columns = heights.shape
    axes = (torch.arange(0, n, step, dtype=torch.float64) / (columns - 1) for n in (rows, columns))
    points = torch.cartesian_prod(*axes).flip(-1)
    kept = heights[::step, ::step]
    return Dataset(points, kept.flatten(), ("east", "north"), (kept.shape[0], kept.shape[1]))
