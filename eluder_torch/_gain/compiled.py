"""The fused paths as operators, through which compiled code reaches them."""

from typing import cast

from torch import Tensor

from .._covariance.forms import Stationary, select_columns
from .._covariance.lone import LoneKernel
from .._covariance.profiles import PROFILES
from .._util.checks import result_dtype
from .._util.modes import traced, under_transform
from .._util.opaque import opaque
from .feature_form import as_rows, empty_gain
from .guess import guess_lone_gain
from .logdet import Method
from .padding import without_padding
from .paths import choose_paths, solve
from .request import GainRequest, LoneRequest


def kernel_request_gain(request: GainRequest | LoneRequest, method: Method) -> Tensor:
    if not traced():
        return solve(request, method)
    if choose_paths(request, method, tracing=True) != ["operator"]:
        return solve(request, method, tracing=True)
    return _traced_lone(request) if isinstance(request, LoneRequest) else _traced_checked(request)


@opaque(empty_gain)
def feature_gain(
    x: Tensor, noise: Tensor, given: Tensor, given_noise: Tensor, method: Method, strict: bool
) -> Tensor:
    """The gain of features. Each noise is a column, with one entry or one for each row."""
    tracing = under_transform() and traced()
    rows = as_rows(*without_padding(x, noise), given, given_noise, strict)
    return solve(rows, method, tracing=tracing).to(result_dtype(x))


def _traced_checked(request: GainRequest) -> Tensor:
    kernel, batch = cast(Stationary, request.covariance.stationary), request.batch
    scale = kernel.outputscale[..., None]
    # With its own copy of each parameter, a set's gradient can be found in the forward pass.
    x, nugget, rates = (
        each.expand(*batch, -1, -1)
        for each in (request.x, (request.noise / scale)[..., None], kernel.inverse_lengthscale)
    )
    if not request.given.shape[-2]:
        given, given_nugget = x.new_empty(0, x.shape[-1]), x.new_ones(1, 1)
    else:  # whose Gram matrix the sets may share
        given, given_nugget = request.given, (request.given_noise / scale)[..., None]
        rates = kernel.inverse_lengthscale
    x, given = select_columns(x, kernel.dims), select_columns(given, kernel.dims)
    return _stationary_gain(x, nugget, given, given_nugget, rates, kernel.profile.name)


@opaque(empty_gain)
def _stationary_gain(
    x: Tensor, nugget: Tensor, given: Tensor, given_nugget: Tensor, rates: Tensor, profile: str
) -> Tensor:
    kernel = Stationary(PROFILES[profile], rates, x.new_ones(()), None)
    x, nugget = without_padding(x, nugget)
    request = GainRequest(kernel, x, nugget[..., 0], given, given_nugget[..., 0], strict=True)
    return solve(request)


def _traced_lone(request: LoneRequest) -> Tensor:
    kernel, batch = request.kernel, request.x.shape[:-2]
    scale = request.noise.new_ones(()) if kernel.outputscale is None else kernel.outputscale
    return _lone_gain(
        request.x,
        kernel.lengthscale.expand(*batch, 1, -1),
        scale.expand(*batch, 1, 1),
        request.noise,
        [raw for raw in (kernel.raw_lengthscale, kernel.raw_outputscale) if raw is not None],
        kernel.profile.name,
    )


@opaque(lambda x, *_: empty_gain(x), guess_lone_gain)
def _lone_gain(
    x: Tensor,
    length: Tensor,
    scale: Tensor,
    noise: Tensor,
    raw: list[Tensor],
    profile: str,
) -> Tensor:
    """Each set has its own copy of the parameters. Errors name the first, which is the user's."""
    kernel = LoneKernel(PROFILES[profile], length, raw[0], scale[..., 0, 0], *raw[1:])
    if not kernel.is_valid():
        first = (0,) * (x.ndim - 2)
        kernel.lengthscale, kernel.outputscale = length[first], scale[first][0, 0]
    return solve(LoneRequest(kernel, x, noise)).to(result_dtype(x))
