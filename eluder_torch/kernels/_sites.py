"""Kernels between sites: places on the globe, and the rows of a known covariance matrix."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._covariance.extra_kernels import FormKernel, as_active_dims
from .._covariance.forms import Covariance
from .._covariance.profiles import GAUSSIAN, MATERN
from .._covariance.shadow import value_of, widened
from .._covariance.sites import Spherical, Tabulated, psd_slack
from .._covariance.typed import Scaled
from .._numerics.linalg import PSD_TOLERANCE, identity
from .._util.checks import as_number, as_tensor, first_entry, require_finite
from .._util.modes import detached


class _Chordal(FormKernel):
    has_lengthscale = True

    def __init__(self, nu: float, **options: Any) -> None:
        super().__init__(**options)
        self.nu = nu

    def _form(self, dims: Tensor | None, scale: Tensor) -> Covariance:
        lengthscale = value_of(self, "lengthscale", scale.device).reshape(())
        return Spherical(MATERN.get(self.nu, GAUSSIAN), lengthscale, scale, dims)


class Geographic(Scaled):
    """A Matérn kernel of the straight-line distance between places on the Earth, a sphere.

    Points are (latitude, longitude) in degrees; longitudes may run from −180 or from 0. The
    straight line makes it a valid covariance at every lengthscale, which the distance along the
    surface would not. At 1,000 km the two differ by 0.1%.

    Args:
        lengthscale: In kilometres.
        nu: The smoothness: 0.5, 1.5 or 2.5, or `math.inf` for RBF.
        outputscale: The prior variance k(x, x).
        active_dims: The columns of latitude and longitude, in that order, if there are others.

    Examples:
        >>> kernel = et.kernels.Geographic(111.2, nu=0.5)
        >>> x = torch.tensor([[0, 179.5], [0, -179.5]], dtype=torch.float64)
        >>> round(kernel(x).to_dense()[0, 1].item(), 3)  # exp(−1)
        0.368
    """

    def __init__(
        self,
        lengthscale: float,
        *,
        nu: float = 2.5,
        outputscale: float = 1.0,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        if nu not in (*MATERN, math.inf):
            raise ValueError(f"nu is {nu!r}. Use 0.5, 1.5, 2.5 or math.inf.")
        kilometres = as_number(lengthscale, "lengthscale")
        super().__init__(_Chordal, kilometres, outputscale, nu=nu, active_dims=active_dims)


class Precomputed(FormKernel):
    """matrix[i, j], for points that are row numbers, shape (n, 1).

    Args:
        matrix: A covariance between N sites, shape (N, N), such as `torch.cov` of past data. It is
            copied. It must be symmetric and positive semi-definite up to rounding, which is then
            taken out: eigenvalues just below 0 become 0. As correlations, rounding is up to 1e-6,
            or for float32 N·2⁻²³ if that is more.
        active_dims: The one column that holds row numbers, if there are others.

    Examples:
        >>> kernel = et.kernels.Precomputed([[2, 1.9, 0], [1.9, 2, 0], [0, 0, 1]])
        >>> et.greedy_design(torch.arange(3), 2, kernel=kernel, noise=0.1).indices.tolist()
        [0, 2]
    """

    def __init__(
        self,
        matrix: Sequence[Sequence[float]] | Tensor,
        *,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        super().__init__(active_dims=as_active_dims(active_dims))
        # Not a buffer, which every evaluation would copy.
        self.matrix = nn.Parameter(_as_covariance_matrix(matrix), requires_grad=False)

    def _form(self, dims: Tensor | None, scale: Tensor) -> Covariance:
        return Tabulated(widened(self.matrix, scale.device), scale, dims)


@detached
def _as_covariance_matrix(value: Sequence[Sequence[float]] | Tensor) -> Tensor:
    given = as_tensor(value, "matrix")
    if given.ndim != 2 or len(given) != given.shape[1] or len(given) == 0:
        raise ValueError(
            f"matrix has shape {tuple(given.shape)}. Pass a square one; for data with a column a "
            "site, torch.cov(data.T)."
        )
    require_finite(given, "matrix", "Leave out the sites whose covariance is not known.")
    matrix, size = given.double(), len(given)
    variances = matrix.diagonal()
    if (negative := variances < 0).any():
        entry = first_entry(matrix, negative.diag(), "matrix")
        raise ValueError(f"{entry}, but a variance cannot be negative. Pass a covariance matrix.")
    # Judged as correlations, so that the sites' units do not matter.
    deviations = variances.where(variances > 0, 1e-16 * variances.max()).clamp_min(1e-300).sqrt()
    scales = deviations[:, None] * deviations
    tolerance = max(PSD_TOLERANCE, 0.0 if given.dtype == torch.float64 else size * 2.0**-23)
    if (uneven := (matrix - matrix.T).abs() > tolerance * scales).any():
        row, column = uneven.nonzero()[0].tolist()
        raise ValueError(
            f"matrix is not symmetric: {first_entry(matrix, uneven, 'matrix')} but "
            f"matrix[{column}, {row}] is {matrix[column, row]:g}. Pass a covariance matrix."
        )
    matrix = (matrix + matrix.T) / 2
    if torch.linalg.cholesky_ex(
        matrix / scales + psd_slack(size) / 2 * identity(size, matrix)
    ).info:
        values, vectors = torch.linalg.eigh(matrix / scales)
        if not values[0] >= -tolerance:
            raise ValueError(
                f"matrix is not positive semi-definite: as correlations, it has the eigenvalue "
                f"{values[0]:.3g}. Estimate it from complete rows rather than pair by pair, keep "
                "all its digits, or shrink it towards its diagonal."
            )
        root = deviations[:, None] * vectors * values.clamp_min(0).sqrt()
        matrix = root @ root.T
    return (matrix + matrix.T) / 2
