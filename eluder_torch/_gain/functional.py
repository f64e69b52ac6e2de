"""Information gain and its increments, as functions."""

from torch import Tensor

from .._covariance.recognise import Kernel
from .._util.checks import TensorLike, require_choice, result_dtype
from .._util.devices import hands_back
from .compilable import compilable
from .compiled import feature_gain, kernel_request_gain
from .feature_form import bare_rows, feature_increments
from .kernel_form import kernel_gain
from .logdet import METHODS, Method
from .padding import check_padded_request, unpacked
from .paths import solve
from .request import GainRequest, check_request, lone_request


@compilable
@hands_back("x")
def information_gain(
    x: TensorLike,
    *,
    kernel: Kernel | None = None,
    noise: TensorLike,
    given: TensorLike | None = None,
    given_noise: TensorLike | None = None,
    method: Method = "auto",
    mask: TensorLike | None = None,
) -> Tensor:
    """Return log det(I + K/noise) in nats: twice the mutual information of a Gaussian process.

    K is the kernel's covariance of `x`, after conditioning on `given`. The value is exact up to
    rounding, and is refused if that may exceed 0.001 nats a point. The work is done in float64,
    except on float32 features where it is measured to be within 2·10⁻⁵ of that. It is
    differentiable in the points, the kernel's parameters and the noise. Batch dimensions broadcast.

    Args:
        x: Points, shape (..., n, d). A vector is n points on a line.
        kernel: Any GPyTorch kernel. None is the inner product of the rows.
        noise: The noise variance: a number, one value a point (..., n), or one a batch (..., 1).
        given: Points already observed, shape (..., m, d). Only what `x` adds is counted.
        given_noise: Their noise variance: a number, (..., m) or (..., 1). It defaults to `noise`,
            unless that is per point.
        method: "slogdet", "cholesky" or "qr". "auto" takes the fastest that is safe.
        mask: For padded sets: boolean (..., n), True for the rows of `x` that count. The others,
            and their noise, may hold NaN. They get no gradient.

    Returns:
        The gain, shape (...), in the dtype of `x` (float32 for half types, and float64 for lists
        and integers).

    Examples:
        >>> round(et.information_gain([[1, 0], [0, 1]], noise=1).item(), 4)  # log 4
        1.3863
        >>> round(et.information_gain([[1, 0]], noise=1, given=[[1, 0]]).item(), 4)  # log 1.5
        0.4055
        >>> round(et.information_gain([[1], [torch.nan]], noise=1, mask=[True, False]).item(), 4)
        0.6931
    """
    require_choice(method, "method", METHODS)
    if mask is None:
        alone = given is None and given_noise is None and method == "auto"
        if alone and kernel is None and (rows := bare_rows(x, noise)) is not None:
            return solve(rows)
        if alone and kernel is not None and (lone := lone_request(x, kernel, noise)) is not None:
            gain = kernel_request_gain(lone, method)
            return gain if gain.dtype is lone.x.dtype else gain.to(result_dtype(lone.x))
        request, dtype = check_request(x, kernel, noise, given, given_noise, narrow=alone)
    else:
        request, dtype, _ = check_padded_request(x, kernel, noise, given, given_noise, mask)
    return gain_of(request, method).to(dtype)


@compilable
@hands_back("x")
def gain_increments(
    x: TensorLike,
    *,
    kernel: Kernel | None = None,
    noise: TensorLike,
    given: TensorLike | None = None,
    given_noise: TensorLike | None = None,
    mask: TensorLike | None = None,
) -> Tensor:
    """Return what each point adds to the gain, after `given` and the points before it.

    The increment of a point is log(1 + posterior variance/noise), and the increments sum to
    `information_gain`. To score points each on its own, pass `x.unsqueeze(-2)`.

    Args:
        x: Points, shape (..., n, d). A vector is n points on a line.
        kernel: Any GPyTorch kernel. None is the inner product of the rows.
        noise: The noise variance: a number, one value a point (..., n), or one a batch (..., 1).
        given: Points already observed, shape (..., m, d). Only what `x` adds is counted.
        given_noise: Their noise variance: a number, (..., m) or (..., 1). It defaults to `noise`,
            unless that is per point.
        mask: For padded sets: boolean (..., n), True for the rows of `x` that count. The others,
            and their noise, may hold NaN. They get no gradient, and an increment of 0.

    Returns:
        The increments in nats, shape (..., n), exact up to float64 rounding.

    Examples:
        >>> et.gain_increments([[1, 0], [1, 0]], noise=1).exp().round(decimals=4).tolist()
        [2.0, 1.5]
    """
    if mask is None:
        request, dtype = check_request(x, kernel, noise, given, given_noise)
        return increments_of_points(request).to(dtype)
    request, dtype, kept = check_padded_request(x, kernel, noise, given, given_noise, mask)
    return unpacked(increments_of_points(request), kept).to(dtype)


def gain_of(request: GainRequest, method: Method = "auto") -> Tensor:
    """The gain of a checked request, in float64 unless its points are narrower."""
    if _is_empty(request):
        return _no_increments(request).sum(-1)
    if request.covariance.explicit:
        gain = feature_gain(*_features(request), method, request.strict)
    else:
        gain = kernel_request_gain(request, method)
    return gain if gain.shape == request.batch else gain.expand(request.batch)


def increments_of_points(request: GainRequest) -> Tensor:
    """The increments of a checked request, in float64."""
    count = request.x.shape[-2]
    if _is_empty(request):
        return _no_increments(request)
    if request.covariance.explicit:
        increments = feature_increments(*_features(request), request.strict)
    else:
        increments = kernel_gain(request, None).unflatten(-1, (count, -1)).sum(-1)
    return increments.expand(*request.batch, count)


def _is_empty(request: GainRequest) -> bool:
    return any(size == 0 for size in (*request.batch, request.x.shape[-2]))


def _no_increments(request: GainRequest) -> Tensor:
    # Derived from x, so that backward() works on an empty set too.
    return request.x.sum(-1).expand(*request.batch, request.x.shape[-2])


def _features(request: GainRequest) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The features of x and of the given points, each with its noise as a column."""
    embed = request.covariance.embed
    x = embed(request.x) if request.x.dtype == request.given.dtype else request.x  # or is narrow
    return x, request.noise[..., None], embed(request.given), request.given_noise[..., None]
