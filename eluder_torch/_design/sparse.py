"""Sparse candidates. A search picks among the numbers of their rows, and looks the rows up."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._covariance.recognise import as_scalar_covariance
from .._covariance.sparse import Distances, on_sparse_rows
from .._domain.limits import TOLERANCE, Limits
from .._util.devices import float64_device
from .._util.sparse import as_coo_tensor, as_sparse, sparse_like, stacked
from .criteria.accept import Objective


class SparseRows:
    """`points`, `given` and `objective` are a search's arguments, with numbers for their rows."""

    def __init__(self, candidates: Any, name: str, given: Any, objective: Objective) -> None:
        pool = as_sparse(candidates, name)
        like = torch.zeros(0, pool.shape[1], dtype=torch.float64)
        others = {"given": given, "targets": objective.targets}
        parts = [pool, *(sparse_like(rows, role, pool.shape[1]) for role, rows in others.items())]
        counts = [part.shape[0] for part in parts]
        self._table, self._dtype = stacked(parts), pool.dtype
        self.points, self.given, targets = torch.arange(sum(counts)).double()[:, None].split(counts)
        kernel = on_sparse_rows(as_scalar_covariance(objective.kernel, like), self._table)
        self.objective = objective._replace(covariance=kernel, targets=targets)
        is_tensor = isinstance(candidates, Tensor)
        self.device = float64_device(candidates.device) if is_tensor else like.device

    def measuring(self, limits: Limits) -> Limits:
        """The limits, with a spacing that is measured between the rows."""
        if not limits.spacing:
            return limits
        distances = Distances(self._table, self.points.new_tensor(1 / limits.spacing))
        return _SparseLimits(**vars(limits), distances=distances)

    def rows(self, numbers: Tensor) -> Tensor:
        return as_coo_tensor(self._table[numbers.numpy()].astype(self._dtype))


@dataclass(frozen=True, eq=False, kw_only=True)
class _SparseLimits(Limits):
    distances: Distances  # in units of the spacing

    def too_close(self, chosen: Tensor, points: Tensor) -> Tensor:
        return self.distances(chosen, points) < 1 - max(TOLERANCE, self.distances.relative_error)
