"""Sparse rows from torch or SciPy, as one checked SciPy matrix."""

import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .checks import as_points_like, as_tensor
from .memory import chunks, joined, require_memory

Sparse: TypeAlias = Any  # a scipy.sparse.csr_array of floats; SciPy ships no types

_SUMMED_DENSELY = 2**28  # entries, which take under a second


def is_sparse(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout != torch.strided
    # SciPy is slow to import, and whoever holds one of its matrices has done so.
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


def as_sparse(value: Any, name: str) -> Sparse:
    """A finite copy of sparse rows (n, d), in float32 if that loses nothing and else float64."""
    from scipy import sparse

    if value.ndim != 2 or value.shape[1] == 0:
        raise ValueError(
            f"{name} is sparse, so it must have shape (points, dimensions), got "
            f"{tuple(value.shape)}. Give one row a point, and at least one column."
        )
    if isinstance(value, Tensor):
        if value.dense_dim():
            raise TypeError(f"{name} is sparse in its rows alone. Call .to_dense().")
        entries = value.detach().cpu().to_sparse_coo().coalesce()
        data, places = as_tensor(entries.values(), name), tuple(entries.indices().numpy())
    else:
        entries = value.tocoo()
        data, places = as_tensor(entries.data, name), (entries.row, entries.col)
    data = data if data.dtype == torch.float64 else data.float()
    rows = sparse.csr_array((data.numpy(), places), shape=tuple(value.shape))
    for at in np.flatnonzero(~np.isfinite(rows.data))[:1]:
        row = np.searchsorted(rows.indptr, at, "right") - 1
        raise ValueError(
            f"{name} must be finite, but {name}[{row}, {rows.indices[at]}] is {rows.data[at]}. "
            "Remove or fill in that row."
        )
    return rows


def sparse_like(value: Any, name: str, columns: int) -> Sparse:
    """Sparse or dense rows that go with a sparse pool. None is the empty set."""
    from scipy import sparse

    if not is_sparse(value):
        points = as_points_like(value, name, torch.empty(0, columns), "the pool", batched=False)
        return sparse.csr_array(points.detach().numpy())
    rows = as_sparse(value, name)
    if rows.shape[1] != columns:
        raise ValueError(
            f"{name} has shape {rows.shape} but the pool has {columns} columns. Give both the "
            "same columns, one row a point."
        )
    return rows


def stacked(parts: list[Sparse]) -> Sparse:
    """A copy in float64."""
    from scipy import sparse

    return sparse.vstack([part.astype(float, copy=False) for part in parts], "csr")


def dense(rows: Sparse) -> Tensor:
    return torch.from_numpy(rows.toarray())


def dense_if_sparse(value: Any, name: str) -> Any:
    """For the few rows that go with dense ones."""
    if not is_sparse(value):
        return value
    rows = as_sparse(value, name)
    what, remedy = f"A dense copy of {name}", "Make the candidates sparse too."
    require_memory(rows.shape[0] * rows.shape[1], torch.device("cpu"), what, remedy)
    return dense(rows)


def dense_blocks(rows: Sparse) -> Iterator[Tensor]:
    """A few rows at a time; one block or more."""
    return (dense(rows[part]) for part in chunks(*rows.shape))


def squared_norms(rows: Sparse) -> Tensor:
    """While that is cheap they are summed as dense rows are, and so rounded alike.

    Rounding is all that orders rows of norm 1, so it decides a search's first picks.
    """
    if rows.shape[0] * rows.shape[1] > _SUMMED_DENSELY:
        return torch.from_numpy(rows.power(2).sum(1))
    return joined((block.square_().sum(-1) for block in dense_blocks(rows)), rows.shape[0])


def as_coo_tensor(rows: Sparse) -> Tensor:
    entries = rows.tocoo()
    places = torch.from_numpy(np.stack([entries.row, entries.col])).long()
    data = torch.from_numpy(entries.data)
    return torch.sparse_coo_tensor(places, data, rows.shape, check_invariants=True).coalesce()
