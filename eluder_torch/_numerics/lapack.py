"""The Cholesky factor and inverse of the fused gain, by whichever LAPACK is faster.

On matrices of middling size, one thread of SciPy's is up to twice as fast as a few of torch's.
"""

import threading

import torch
from torch import Tensor

from .._util.modes import one_scipy_thread
from .linalg import inverse_from_cholesky, not_psd

_SIZES = range(48, 769)
_MOST_THREADS = 4
_IN_PLACE = {"dpotrf": {"overwrite_a": 1}, "dpotri": {"overwrite_c": 1}}
_lock = threading.Lock()  # SciPy's number of threads is set and restored for the whole process


def _suits_scipy(matrix: Tensor) -> bool:
    return matrix.shape[-1] in _SIZES and matrix.is_cpu and torch.get_num_threads() <= _MOST_THREADS


def _overwrite(routine: str, transposes: Tensor) -> None:
    """Run a routine on the lower triangle of each transpose, which is in LAPACK's layout."""
    from scipy.linalg import lapack

    with _lock, one_scipy_thread():
        for matrix in transposes.view(-1, *transposes.shape[-2:]).numpy():
            if info := getattr(lapack, routine)(matrix.T, lower=1, **_IN_PLACE[routine])[1]:
                raise not_psd(f"K + noise·I has no Cholesky factor from row {info} on")


def factorise_(matrix: Tensor) -> Tensor:
    """The lower Cholesky factor of a contiguous symmetric matrix, written over it."""
    lower = matrix.mT
    if _suits_scipy(matrix):
        _overwrite("dpotrf", matrix)
    else:
        torch.linalg.cholesky(lower, out=lower)
    return lower


def inverse_or_triangle(lower: Tensor) -> tuple[Tensor, bool]:
    """(L·Lᵀ)⁻¹, and whether it is only that matrix's upper triangle."""
    if not _suits_scipy(lower):
        return inverse_from_cholesky(lower), False
    triangle = lower.detach().mT.clone(memory_format=torch.contiguous_format)
    _overwrite("dpotri", triangle)
    return triangle, True
