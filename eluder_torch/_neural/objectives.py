"""Differentiable objectives on the features of a batch."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor, nn

from .._covariance.recognise import Kernel, require_kernel
from .._dimension.width import width_unit
from .._gain.compilable import compilable
from .._gain.feature_form import empty_gain, qr_increments, within_feature_memory
from .._gain.functional import gain_increments, information_gain
from .._gain.padding import as_mask
from .._gain.paths import solve
from .._gain.rows import Rows, traces_of
from .._posterior.precision import RESOLVED_TRACE
from .._util.checks import (
    TensorLike,
    as_number,
    as_scale,
    as_tensor,
    finite,
    is_plain_variance,
    require_choice,
    require_flag,
    result_dtype,
)
from .._util.devices import KeepsFloat64, hands_back
from .._util.errors import warn
from .._util.late import LateChecks, checks_late
from .._util.modes import eager, queues_work, traced, under_transform
from .._util.opaque import opaque
from .features import Normalize, normalized
from .ranks import GatherRows, world_size

# Not the objectives' own, since a compiled call sees only their settings.
_LATE_CHECKS: defaultdict[torch.device, LateChecks] = defaultdict(LateChecks)
_NOMINAL_ROWS = 128


class _Objective(KeepsFloat64, nn.Module):
    _version = 1  # of the state dict, which holds only the kernel's

    def __init__(self, kernel: Kernel | None, normalize: Normalize, gather: bool) -> None:
        super().__init__()
        require_kernel(kernel)
        require_choice(normalize, "normalize", get_args(Normalize))
        require_flag(gather, "gather")
        self.kernel, self.normalize, self.gather = kernel, normalize, bool(gather)

    def forward(self, features: TensorLike, *, mask: TensorLike | None = None) -> Tensor:
        """Evaluate the objective on a batch.

        Without a kernel, it does not wait for a GPU to check the features. There, any that are not
        finite give a NaN value and gradient in place of an error, and on CUDA a later warning.

        Args:
            features: One row for each input, shape (n, p). With `mask` they may also be padded
                sets (..., n, p), each of which is normalised and scored on its own.
            mask: Boolean (..., n), True for the rows that count, which must be finite. The others
                may hold NaN, and get no gradient.

        Returns:
            A scalar with a gradient, or for sets shape (...), in the dtype of `features` (float32
            for half types).
        """
        options = {"kernel": self.kernel, "normalize": self.normalize, "gather": self.gather}
        if self.gather and world_size() > 1:
            return self._value_across_ranks(features, mask=mask, **options)
        return self._value(features, mask=mask, **options)

    @eager  # since the other ranks' batches have sizes that the compiler cannot know
    def _value_across_ranks(self, features: TensorLike, **options: Any) -> Tensor:
        return self._value(features, **options)

    def _value(self, features: TensorLike, **options: Any) -> Tensor:
        raise NotImplementedError


class GainRegularizer(_Objective):
    """A loss against collapse: minus the information gain of a batch's features (n, p).

    It is −log det(I + (128/n)·K/noise), where K is the Gram matrix of the n normalised rows. That
    is the gain of 128 rows with the batch's mean covariance, so one weight serves any batch size.
    With rows of norm 1 it is largest, −log(1 + 128/noise), when they are all alike, and least when
    they spread evenly over every direction.

    Args:
        noise: Directions in which 128 such rows have less energy than this count as unused.
        kernel: A GPyTorch kernel on the normalised features. None is their inner product.
        normalize: See `extract_features`. With "none" the loss can fall by scaling features up.
        gather: Whether to use the batches of all the processes of a distributed run, which may
            differ in size. DDP's averaged gradient is then the gradient for the global batch.

    Examples:
        >>> regularizer = et.neural.GainRegularizer()
        >>> [round(regularizer(z).item(), 2) for z in (torch.ones(4, 4), torch.eye(4))]
        [-4.86, -13.99]
    """

    def __init__(
        self,
        *,
        noise: float = 1.0,
        kernel: Kernel | None = None,
        normalize: Normalize = "rows",
        gather: bool = False,
    ) -> None:
        super().__init__(kernel, normalize, gather)
        self.noise = as_scale(noise, "noise")

    def extra_repr(self) -> str:
        return f"noise={self.noise:g}, normalize={self.normalize!r}, gather={self.gather}"

    def _value(self, features: TensorLike, **options: Any) -> Tensor:
        return _gain_loss(features, noise=self.noise, **options)


class SoftEluderDimension(_Objective):
    """A smooth count of the rows of a batch (n, p) that are independent of the rows before them.

    Let u be a row's posterior variance over the noise, at noise (epsilon / 2·radius)². A row with
    u > 1 is ε-independent of those before it, because the functions with noise·‖g‖² + Σ g(xⱼ)² ≤ ε²
    are all admissible and reach ε√u there. This returns Σ sigmoid(log(u) / temperature).

    It is a surrogate and no bound. As the temperature falls it tends to the number of rows with
    u > 1, which is a lower bound on the eluder dimension. It depends on the order of the rows.

    Args:
        epsilon: The scale below which two functions count as agreeing.
        radius: The largest norm of a function.
        temperature: Above 0 and at most 1. Lower is nearer to the count, with steeper gradients.
        kernel: A GPyTorch kernel on the normalised features. None is their inner product.
        normalize: See `extract_features`. With "none" the count can rise by scaling features up.
        gather: Whether to count over the batches of all the processes of a distributed run, in
            the order of their ranks.

    Examples:
        >>> soft = et.neural.SoftEluderDimension(epsilon=0.1)
        >>> round(soft(torch.eye(4)).item(), 3)
        4.0
    """

    def __init__(
        self,
        *,
        epsilon: float,
        radius: float = 1.0,
        temperature: float = 0.5,
        kernel: Kernel | None = None,
        normalize: Normalize = "rows",
        gather: bool = False,
    ) -> None:
        super().__init__(kernel, normalize, gather)
        self.epsilon, self.radius = as_number(epsilon, "epsilon"), as_number(radius, "radius")
        width_unit(self.epsilon, self.radius)
        self.temperature = as_number(temperature, "temperature")
        if self.temperature > 1:
            raise ValueError(
                f"temperature is {temperature:g}, at which the slope at u = 0 is infinite. Pass "
                "1 or less."
            )

    def extra_repr(self) -> str:
        names = ("epsilon", "radius", "temperature", "normalize", "gather")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _value(self, features: TensorLike, **options: Any) -> Tensor:
        return _soft_count(features, self.epsilon, self.radius, self.temperature, **options)


@compilable
@hands_back("features")
def _gain_loss(
    features: TensorLike,
    *,
    noise: float,
    mask: TensorLike | None,
    kernel: Kernel | None,
    normalize: Normalize,
    gather: bool,
) -> Tensor:
    rows, kept, dtype = _batch(features, mask, gather)
    # Traced as a tensor, so that a schedule needs no new graphs.
    level: Any = as_tensor(noise, "noise") if traced() else noise
    level = level * max(rows.shape[-2], 1) / _NOMINAL_ROWS
    # The noise may have been set to anything since the constructor checked it.
    if _is_bare(rows, kernel) and is_plain_variance(noise):
        gain = _regularizer_gain if traced() else _gain_of_features
        return -gain(rows, kept, normalize, level).to(dtype)
    rows = _normalized(_checked(rows), kept, normalize)
    if kept is not None and kept.numel():
        level = level * _filled(kept).expand(kept.shape)
    return -information_gain(rows, kernel=kernel, noise=level, mask=kept).to(dtype)


def _is_bare(rows: Tensor, kernel: Kernel | None) -> bool:
    """Whether the rows are the features. Compiled transforms trace the general gain in any case."""
    return kernel is None and rows.numel() > 0 and not (under_transform() and traced())


def _filled(kept: Tensor) -> Tensor:
    """The share (..., 1) of each set that is not padding, and one row's for an empty set."""
    return kept.sum(-1, keepdim=True, dtype=torch.float64).clamp_min(1) / kept.shape[-1]


@compilable
@hands_back("features")
def _soft_count(
    features: TensorLike,
    epsilon: float,
    radius: float,
    temperature: float,
    *,
    mask: TensorLike | None,
    kernel: Kernel | None,
    normalize: Normalize,
    gather: bool,
) -> Tensor:
    (rows, kept, dtype), noise = _batch(features, mask, gather), width_unit(epsilon, radius)
    if _is_bare(rows, kernel) and _skips_checks(rows, normalize, noise):
        increments = _unread_increments(_whitened_or_nan(_normalized(rows, kept, normalize), noise))
    else:
        rows = _normalized(_checked(rows), kept, normalize)
        increments = gain_increments(rows, kernel=kernel, noise=noise, mask=kept)
    counts = torch.sigmoid(increments.expm1().clamp_min(1e-300).log() / temperature)
    return (counts if kept is None else counts * kept).sum(-1).to(dtype)


@opaque(lambda rows: rows.new_empty(rows.shape[:-1]))
def _unread_increments(rows: Tensor) -> Tensor:
    return _watched(qr_increments(rows))


def _batch(
    features: TensorLike, mask: TensorLike | None, gather: bool
) -> tuple[Tensor, Tensor | None, torch.dtype]:
    """The rows, with zeros for padding; which of them count; and the dtype of the result."""
    rows = as_tensor(features, "features")
    if rows.ndim < 2 or (rows.ndim > 2 and mask is None):
        raise ValueError(
            f"features must have shape (batch, features), got {tuple(rows.shape)}. Flatten or "
            "pool them, as in features.flatten(1), or pass a mask if they are several sets."
        )
    dtype, kept = result_dtype(rows), None if mask is None else as_mask(mask, rows, "features")
    if kept is not None:
        rows = rows.where(kept[..., None], 0.0)
    if gather and rows.ndim > 2:
        raise ValueError(
            f"gather=True joins the rows of one set, but features and mask make sets of shape "
            f"{tuple(rows.shape)}. Pass gather=False, or features[mask] to pool all the rows."
        )
    if gather and world_size() > 1:
        # Values are checked after this, so that every rank raises and none is left waiting.
        return GatherRows.apply((rows if kept is None else rows[kept]).double()), None, dtype  # type: ignore[no-untyped-call]
    return rows, kept, dtype


def _checked(rows: Tensor) -> Tensor:
    return finite(rows, "features", "Check the network's weights, and that input.")


def _normalized(rows: Tensor, kept: Tensor | None, normalize: Normalize) -> Tensor:
    """`normalized` in float64 for each set, whose padding is zero and stays so."""
    rows = rows.double()
    if kept is None or normalize == "none" or rows.numel() == 0:
        return normalized(rows, normalize)
    if normalize == "rows":
        return normalized(rows.flatten(0, -2), normalize).view(rows.shape)
    kept = kept[..., None]
    count = kept.sum(-2, keepdim=True, dtype=rows.dtype).clamp_min(1)
    if normalize == "centered":
        # By way of the first row, so that equal rows cancel exactly.
        rows = (rows - (rows * (kept.cumsum(-2) == 1)).sum(-2, keepdim=True)) * kept
        rows = (rows - rows.sum(-2, keepdim=True) / count) * kept
    sets = rows.reshape(-1, rows.shape[-2] * rows.shape[-1])
    return normalized(sets, "rows").view(rows.shape) * count.sqrt()


def _skips_checks(rows: Tensor, normalize: Normalize, noise: float) -> bool:
    """Whether reading values would stall a device, and the settings alone call for no warning."""
    if not queues_work(rows.device):
        return False
    return normalize == "none" or rows.shape[-2] / noise <= RESOLVED_TRACE


def _whitened_or_nan(rows: Tensor, noise: float) -> Tensor:
    """rows/√noise, or NaN for a set that would get an error or a warning if it were read."""
    trace = rows.detach().square().sum((-2, -1), keepdim=True) / noise
    return rows * torch.full_like(trace, noise**-0.5).where(trace <= RESOLVED_TRACE, math.nan)


def _watched(result: Tensor) -> Tensor:
    """The result. If it is NaN, a warning names the cause once the device has got that far."""
    if not checks_late(result) or under_transform():
        return result
    # A CUDA graph can record neither the copy nor the question whether it has arrived.
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        late = _LATE_CHECKS[result.device]
        late.add(result.detach().sum(), _warn_if_nan)
        late.run()
    return result


def _warn_if_nan(value: float) -> None:
    # No error, which would end a run whose gradient scaler has already skipped that step.
    if math.isnan(value):
        warn(
            "An objective gave NaN in this call or an earlier one, since features were not finite "
            f"or Σ‖x‖²/noise was above {RESOLVED_TRACE:.0e}. Check the network's weights, and its "
            "input."
        )


@opaque(lambda x, *_: empty_gain(x))
def _regularizer_gain(
    x: Tensor, kept: Tensor | None, normalize: Normalize, noise: Tensor
) -> Tensor:
    return _gain_of_features(x, kept, normalize, noise.item())


def _gain_of_features(x: Tensor, kept: Tensor | None, normalize: Normalize, noise: float) -> Tensor:
    rows = _as_rows(x, kept, normalize, noise)
    if rows.trace > RESOLVED_TRACE:  # which the public function warns of, or refuses
        gain = information_gain(replace(rows, noise=1.0).whitened(), noise=rows.noise)
    else:
        gain = solve(rows)
    return _watched(gain).to(result_dtype(x))


def _as_rows(x: Tensor, kept: Tensor | None, normalize: Normalize, noise: float) -> Rows:
    """Normalised rows bound their Gram matrix, so a safe path is chosen without reading them."""
    unread = _skips_checks(x, normalize, noise)
    x = within_feature_memory(x, x.shape[:-2], 0)
    x = x if unread else _checked(x)
    unit = normalize == "rows" and x.dtype != torch.float64 and kept is None
    if kept is not None:  # a padded set gets the energy of a full one
        x = _normalized(x, kept, normalize) * _filled(kept).rsqrt()[..., None]
    elif normalize == "none" and x.dtype == torch.float64:
        x = x.clone()  # the backward pass reads these very rows, which a later layer may overwrite
    elif not unit and normalize != "none":
        x = _normalized(x, None, normalize)
    if normalize == "none" and unread:
        return Rows(_whitened_or_nan(x.double(), noise), 1.0, 0.0, RESOLVED_TRACE, unread=True)
    least, most = traces_of(x) if normalize == "none" else (1.0, float(x.shape[-2]))
    return Rows(x, noise, least / noise, most / noise, unit, unread)
