"""The one place that turns the argument `criterion` into a `Criterion`."""

import functools
import inspect
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._covariance.forms import Covariance, Features
from ..._covariance.recognise import as_covariance
from ..._domain.limits import Limits
from ..._gain.layers import GainIncrements, InformationGain, TargetGain, VarianceGain
from ..._gain.targets import as_targets
from ..._util.checks import TensorLike, as_given_noise, as_noise, as_number, as_points_like
from ..pool import Observed
from .base import Criterion
from .function import Caller, UserFunction
from .gain import Gain
from .mean_gain import MeanGain
from .target import TargetedGain
from .variance import PredictionVariance


class Setting(NamedTuple):
    """What a criterion is wanted for. `points` are the candidates, or one point of a box."""

    points: Tensor
    on_box: bool
    dtype: torch.dtype
    size: int
    limits: Limits
    given: TensorLike | None
    given_noise: TensorLike | None


def _gain(layer: Any, covariance: Covariance, given: Observed) -> Criterion:
    several = covariance.batch_shape or covariance.outputs > 1
    return (MeanGain if several else Gain)(covariance, given)


def _targeted(layer: Any, covariance: Covariance, given: Observed) -> Criterion:
    points, noise = as_targets(
        layer.targets, layer.target_noise, covariance, given.points, batched=False
    )
    return TargetedGain(covariance, given, Observed(points, noise.expand(len(points))))


def _variance(layer: Any, covariance: Covariance, given: Observed) -> Criterion:
    points, noise = as_targets(layer.targets, None, covariance, given.points, batched=False)
    criterion = PredictionVariance(covariance, given, Observed(points, noise.expand(len(points))))
    criterion.value(given.points[:0], noise)  # refuses targets that have no variance
    return criterion


# By forward method: a subclass that changes it is another criterion, without our certificates.
_LAYERS: dict[Any, Callable[[Any, Covariance, Observed], Criterion]] = {
    InformationGain.forward: _gain,
    TargetGain.forward: _targeted,
    VarianceGain.forward: _variance,
}


def is_known_layer(criterion: Any) -> bool:
    """Whether it computes just what one of the library's layers does."""
    known = getattr(getattr(criterion, "forward", None), "__func__", None) in _LAYERS
    if known and (criterion._forward_hooks or criterion._forward_pre_hooks):
        raise ValueError(
            f"criterion is a {type(criterion).__name__} with a forward hook, which may change its "
            "value, so no bound would be certain. Remove the hook for the search. To search with "
            "the hook, and with no bound, pass lambda x: layer(x)."
        )
    return known


def as_criterion(criterion: Any, setting: Setting) -> tuple[Criterion, Tensor]:
    """Also returns the noise: one variance, or one a candidate."""
    like = setting.points[:1].double()
    seen = as_points_like(setting.given, "given", like, "the domain", batched=False).detach()
    if not is_known_layer(criterion):
        return _function(criterion, seen, setting), like.new_ones(1)
    stated = as_number(criterion.noise, "noise (on a Box)") if setting.on_box else criterion.noise
    noise = as_noise(stated, "noise", setting.points, batched=False).detach()
    seen_noise = as_given_noise(setting.given_noise, seen, noise, batched=False).detach()
    build, covariance = _LAYERS[criterion.forward.__func__], criterion.kernel
    if not isinstance(covariance, Covariance):  # that of sparse rows is ready
        covariance = as_covariance(covariance, like, frozen=True)
    if build is not _gain and (covariance.batch_shape or covariance.outputs > 1):
        raise ValueError(
            f"kernel has batch shape {covariance.batch_shape} and {covariance.outputs} outputs a "
            "point, but a search about targets needs one kernel with one output. Pass kernel[i], "
            "or give optimal_design lambda x: layer(x).mean(), which has no certificate."
        )
    return build(criterion, covariance, Observed(seen, seen_noise.expand(len(seen)))), noise


def _function(function: Any, seen: Tensor, setting: Setting) -> Criterion:
    if not callable(function) or isinstance(function, type | GainIncrements):
        raise TypeError(
            f"criterion is {reprlib.repr(function)}. Pass a layer such as "
            "et.InformationGain(kernel, noise=0.01), or a function from points to one number."
        )
    passed = {"given": seen.to(setting.dtype)} if len(seen) else {}
    if setting.given_noise is not None:
        passed["given_noise"] = setting.given_noise  # type: ignore[assignment]
    takes = inspect.signature(getattr(function, "forward", function)).parameters if passed else {}
    for name in passed.keys() - takes.keys():
        if name != "given" or not setting.limits.spacing:
            raise TypeError(
                f"{name} would change nothing, since criterion has no argument of that name. Give "
                f"it one, as in lambda x, {name}: ..., or drop {name}."
            )
        del passed[name]
    caller = Caller(functools.partial(function, **passed), setting.dtype)
    size = None if setting.limits.budgeted else setting.size
    return UserFunction(Features(), Observed(seen, seen.new_ones(len(seen))), caller, size)
