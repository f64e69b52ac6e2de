"""A history and some queries as the width sees them: inner products, in units of (ε/2S)²."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._covariance.forms import Covariance
from .._numerics.distance import ROUNDOFF
from .._numerics.linalg import diagonal, require_psd
from .spectrum import Spectrum


@dataclass(frozen=True, eq=False)
class GramGeometry:
    gram: Tensor  # (..., n, n)
    cross: Tensor  # (..., m, n)
    prior: Tensor  # (..., m)
    error: float  # of a dot product with a row of the Gram matrix, relative to its terms
    lost: float  # see `Covariance.lost_on_whole_sets`

    def spectrum(self) -> Spectrum:
        return Spectrum.of_gram(self.gram, self.cross, self.prior)


@dataclass(frozen=True, eq=False)
class FeatureGeometry:
    history: Tensor  # (..., n, d)
    queries: Tensor  # (..., m, d)
    error: float

    def spectrum(self) -> Spectrum:
        return Spectrum.of_features(self.history, self.queries)


Geometry = GramGeometry | FeatureGeometry


def dot_error(covariance: Covariance, dims: int, count: int) -> float:
    """Bound the relative error of a sum of `count` kernel values with any coefficients."""
    return covariance.entry_error(dims) + (count + 8) * ROUNDOFF


def geometry_of(covariance: Covariance, history: Tensor, queries: Tensor, unit: float) -> Geometry:
    """`unit` is (ε/2S)². An empty history becomes one zero row, which constrains nothing."""
    count = history.shape[-2]
    if covariance.explicit:
        rows, asked = (covariance.embed(x) / math.sqrt(unit) for x in (history, queries))
        rows = rows if count else torch.nn.functional.pad(rows, (0, 0, 0, 1))
        return FeatureGeometry(rows, asked, dot_error(covariance, rows.shape[-1], count))
    gram, cross = covariance.matrix(history) / unit, covariance.matrix(queries, history) / unit
    prior = covariance.diagonal(queries) / unit
    if not covariance.known_psd:
        require_psd(gram)
        _require_psd_with_each_query(gram.detach(), cross.detach(), prior.detach())
    if count == 0:
        gram = torch.nn.functional.pad(gram, (0, 1, 0, 1))
        cross = torch.nn.functional.pad(cross, (0, 1))
    error = dot_error(covariance, queries.shape[-1], count)
    return GramGeometry(gram, cross, prior, error, covariance.lost_on_whole_sets)


def _require_psd_with_each_query(gram: Tensor, cross: Tensor, prior: Tensor) -> None:
    shift = torch.diag_embed(1e-5 * diagonal(gram) + 1e-290)
    lower = torch.linalg.cholesky_ex(gram + shift).L
    explained = torch.linalg.solve_triangular(lower, cross.mT, upper=False).square().sum(-2)
    require_psd((prior - explained)[..., None, None], prior[..., None])
