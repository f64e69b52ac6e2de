"""Turn a user's kernel into a covariance, in one pass that also checks it against the points."""

import functools
import reprlib
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .._util.checks import extremes, first_entry, require_finite
from .._util.memory import is_limited, set_aside
from .._util.modes import eager, traced, values_of
from .._util.operators import guard
from .._util.tiles import Tiles
from .composite import Product, Sum
from .extra_kernels import Categorical, FormKernel, Transformed
from .forms import Covariance, FeatureBlock, Features, General, Levels, Stationary
from .formulas import PeriodicKernel, RQKernel
from .lone import LoneKernel, lone_kernel
from .probe import RowByRow, refuse_known_faults
from .safe_forwards import replace_unsafe_parts, scaling_rate
from .shadow import behaves_as, draw_late_weights, gpytorch, make_shadow, profile_of, value_of
from .stacked import Stacked

# GPyTorch ships no types, so its kernels are annotated with their typed base class.
Kernel: TypeAlias = nn.Module

_kernels = gpytorch.kernels
_PSD_BY_CONSTRUCTION = (
    _kernels.RBFKernel,
    _kernels.MaternKernel,
    _kernels.LinearKernel,
    _kernels.RQKernel,
    _kernels.PeriodicKernel,
    _kernels.RFFKernel,
    _kernels.ScaleKernel,
    _kernels.AdditiveKernel,
    _kernels.ProductKernel,
    Categorical,
    Transformed,
)
_FIXED = (
    *(base for base in _PSD_BY_CONSTRUCTION if base is not Transformed),
    _kernels.IndexKernel,
    _kernels.MultitaskKernel,
    _kernels.PiecewisePolynomialKernel,
    _kernels.PolynomialKernel,
    _kernels.SpectralMixtureKernel,
    FormKernel,
)
_POSITIVE = ("lengthscale", "outputscale", "variance", "alpha")


class _NotPositive(ValueError):
    pass


def require_kernel(kernel: Any) -> None:
    if kernel is not None and not isinstance(kernel, _kernels.Kernel):
        raise TypeError(
            f"kernel must be a GPyTorch kernel, got {reprlib.repr(kernel)}. Pass one such as "
            "et.kernels.RBF(0.2), or None for the inner product of the rows."
        )


def as_covariance(
    kernel: Kernel | None, x: Tensor, *, frozen: bool = False, once: bool = False
) -> Covariance:
    """Prepare `kernel` for points like `x`. A frozen result ignores later changes to it.

    Its networks run in eval mode, and it is refused unless it is one fixed covariance. A caller
    that evaluates it only `once` cannot see it vary, and gets its networks as they are.
    """
    require_kernel(kernel)
    if kernel is None:
        return Features()
    if traced():
        from .traceable import is_traceable

        if frozen or not is_traceable(kernel):
            return _untraced(kernel, x, frozen=frozen, once=once)
        return _recognise(kernel, x.shape[-1], None, _unit_scale(kernel, x.device), True)
    if not frozen and (lone := lone_kernel(kernel, x)) is not None and lone.is_valid():
        return lone.covariance()
    draw_late_weights(kernel, x)
    if is_limited():
        entries = sum(tensor.numel() for tensor in (*kernel.parameters(), *kernel.buffers()))
        set_aside(entries, x.device, "A float64 copy of the kernel", "Use a smaller kernel.")
    fixed = not once or is_limited() or not _may_be_random(kernel)  # a limit means several tiles
    shadow = make_shadow(kernel, x.device, frozen=frozen, in_eval_mode=fixed)
    covariance = _recognise(shadow, x.shape[-1], None, _unit_scale(shadow, x.device), fixed)
    if covariance.foreign:
        refuse_known_faults(shadow)
        replace_unsafe_parts(shadow)
    return covariance


_untraced = eager(as_covariance)


def _unit_scale(kernel: Kernel, device: torch.device) -> Tensor:
    """The scale that recognition starts from, once the kernel's parameters have been checked."""
    named = dict(kernel.named_parameters())
    return _finite_parameters(_one(device), list(named.values()), "\n".join(list(named)))


@guard
def _finite_parameters(later: Tensor, parameters: list[Tensor], names: str) -> None:
    for name, parameter in zip(names.splitlines(), parameters, strict=True):
        # A raw value of −∞ is how GPyTorch stores a variance of 0.
        values = parameter.detach().clamp_min(0) if "raw_" in name else parameter
        require_finite(values, f"kernel.{name}", "Reset the kernel's parameters.")


def describe(kernel: Kernel) -> dict[str, Any]:
    """A kernel as plain data; see `Covariance.description`."""
    require_kernel(kernel)
    cpu = torch.device("cpu")
    shadow = make_shadow(kernel, cpu, frozen=True)
    covariance = Features() if kernel is None else _recognise(shadow, None, None, _one(cpu), True)
    if covariance.batch_shape:
        raise ValueError(f"kernel has batch shape {covariance.batch_shape}. Pass kernel[i].")
    return covariance.description()


def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float64, device=device)


def _recognise(
    kernel: Any,
    columns: int | None,
    dims: Tensor | None,
    scale: Tensor,
    fixed: bool,
    *,
    is_part: bool = False,
) -> Covariance:
    """scale · kernel(x[dims]), where x[dims] has `columns` columns, if that is known."""
    columns, own = _chosen_columns(kernel, columns, scale.device)
    chosen = dims if own is None else own if dims is None else dims[own]
    try:
        known = _known_form(kernel, columns, chosen, scale, fixed, is_part)
    except _NotPositive:
        if not is_part:
            raise
        known = None  # the whole may be valid still, which is then checked on the points
    if known is not None:
        return known
    point, base = scale.new_zeros(1, columns or 1), _layers(kernel)[-1]
    name, outputs = type(base).__name__, int(kernel.num_outputs_per_input(point, point))
    probed = fixed and has_foreign_code(kernel)
    mapped = behaves_as(base, Transformed) and profile_of(_layers(base.kernel)[-1]) is not None
    psd, rate = _known_psd(kernel), scaling_rate(kernel)
    return General(kernel, scale, dims, name, outputs, psd, rate, probed, mapped)


def has_foreign_code(kernel: Any) -> bool:
    """Whether some part is not known to be one fixed covariance."""
    parts = (part for part in kernel.modules() if isinstance(part, _kernels.Kernel))
    return not all(any(behaves_as(part, base) for base in _FIXED) for part in parts)


def _may_be_random(part: nn.Module) -> bool:
    """Whether it holds a user's function, or a network in training mode."""
    if isinstance(part, gpytorch.constraints.Interval | gpytorch.priors.Prior):
        return False
    network = not isinstance(part, gpytorch.Module | nn.ModuleList | nn.ModuleDict)
    own = isinstance(part, Transformed) or (network and part.training)
    return own or any(map(_may_be_random, part.children()))


def _known_form(
    kernel: Any, columns: int | None, dims: Tensor | None, scale: Tensor, fixed: bool, is_part: bool
) -> Covariance | None:
    """Scales and choices of columns are pushed down to the leaves. None for an opaque kernel."""

    def positive(owner: Any, name: str, *, signed: bool = False) -> Tensor:
        values = value_of(owner, name, scale.device)
        values = values.abs() if signed else values  # the kernel is even in it
        if is_part and traced() and name in ("outputscale", "variance"):
            values = values + 1e-300  # 0 will do, and there is no opaque form to fall back on
        return _positive(values, name)

    *wrappers, base = _layers(kernel)
    for wrapper in wrappers:
        scale = scale * positive(wrapper, "outputscale")
    if (profile := profile_of(base)) is not None:
        return Stationary(profile, positive(base, "lengthscale").reciprocal(), scale, dims)
    if behaves_as(base, _kernels.RQKernel):
        alpha = positive(base, "alpha")[..., None]
        return RQKernel(positive(base, "lengthscale", signed=True), alpha, scale, dims)
    if behaves_as(base, _kernels.PeriodicKernel):
        period = positive(base, "period_length", signed=True)
        return PeriodicKernel(positive(base, "lengthscale"), period, scale, dims)
    if behaves_as(base, _kernels.LinearKernel):
        root = scale.sqrt()[..., None, None] * positive(base, "variance").sqrt()
        return Features((FeatureBlock(dims, root),))
    if behaves_as(base, Transformed) and base.kernel is None:
        tiled = functools.partial(Tiles().of_rows, base.features)
        features = RowByRow(tiled, type(base).__name__) if fixed else tiled
        block = FeatureBlock(dims, scale.sqrt()[..., None, None], features)
        point, draws = scale.new_ones(1, columns or 1), tuple(base.batch_shape)
        outputs = 1 if columns is None else base.num_outputs_per_input(point, point)
        return Stacked(block, draws, outputs) if draws or outputs > 1 else Features((block,))
    if behaves_as(base, FormKernel):
        return base._form(dims, scale)  # type: ignore[no-any-return]
    if behaves_as(base, Categorical):
        return Levels(value_of(base, "correlation", scale.device, torch.sigmoid), scale, dims)
    read = functools.partial(_recognise, columns=columns, dims=dims, fixed=fixed, is_part=True)
    if behaves_as(base, _kernels.AdditiveKernel):
        terms: list[Any] = [read(term, scale=scale) for term in base.kernels]
        if all(term.explicit for term in terms):
            return Features(tuple(block for term in terms for block in term.parts))
        return Sum(terms)
    if behaves_as(base, _kernels.ProductKernel):
        # One factor takes the scale: if possible, one whose description can hold it.
        first, *rest = sorted(base.kernels, key=lambda factor: isinstance(factor, Categorical))
        one = _one(scale.device)
        return Product([read(first, scale=scale), *(read(factor, scale=one) for factor in rest)])
    return None


def _layers(kernel: Any) -> list[Any]:
    """The ScaleKernels around a kernel, and then the kernel. Only the first chooses columns."""
    scaled = behaves_as(kernel, _kernels.ScaleKernel)
    return [kernel, *_layers(kernel.base_kernel)] if scaled else [kernel]


def check_lone_kernel(kernel: LoneKernel) -> None:
    """What `as_covariance` refuses in such a kernel, for code that holds only its tensors."""
    raw, names = [kernel.raw_lengthscale], "raw_lengthscale"
    if kernel.raw_outputscale is not None:
        raw, names = [kernel.raw_outputscale, *raw], f"raw_outputscale\nbase_kernel.{names}"
    _finite_parameters(kernel.lengthscale, raw, names)
    for name in ("outputscale", "lengthscale"):
        if (values := getattr(kernel, name)) is not None:
            _positive(values, name)


def as_scalar_covariance(kernel: Kernel | None, x: Tensor) -> Covariance:
    """A frozen covariance with one output and no batch, as searches and posteriors need."""
    covariance = as_covariance(kernel, x, frozen=True)
    if covariance.batch_shape:
        raise ValueError(
            f"kernel has batch shape {covariance.batch_shape}, but this works on one kernel at a "
            "time. Pass kernel[i]."
        )
    require_one_output(covariance)
    return covariance


def require_one_output(covariance: Covariance) -> None:
    if covariance.outputs != 1:
        raise ValueError(
            f"kernel has {covariance.outputs} outputs a point, but this needs one. Put the task "
            "in a column of the points and use an IndexKernel on it."
        )


@guard
def _positive(values: Tensor, name: str) -> None:
    if values.numel() and extremes(values)[0] <= 0:
        bare = values_of(values)
        raise _NotPositive(
            f"The {first_entry(bare, bare <= 0, 'kernel.' + name)}, so the kernel is not positive "
            "semi-definite or is undefined. Give it a positive value."
        )


def _known_psd(kernel: Any) -> bool:
    parts = [m for m in kernel.modules() if isinstance(m, _kernels.Kernel)]
    return all(
        any(behaves_as(part, base) for base in _PSD_BY_CONSTRUCTION)
        # A custom constraint can allow a negative scale.
        and all(
            values_of(getattr(part, n) > 0).all() for n in _POSITIVE if hasattr(part, f"raw_{n}")
        )
        for part in parts
    )


@guard
def _among_columns(dims: Tensor, columns: int) -> None:
    if values_of((dims < 0) | (dims >= columns)).any():
        listed = [int(dim) for dim in values_of(dims).flatten()]
        raise ValueError(
            f"kernel has active_dims={listed} but the points have {columns} columns. "
            f"Use indices from 0 to {columns - 1}."
        )


def _chosen_columns(
    kernel: Any, columns: int | None, device: torch.device
) -> tuple[int | None, Tensor | None]:
    """How many of the columns that `kernel` gets it uses, and which unless it uses all."""
    dims = None if kernel.active_dims is None else kernel.active_dims.reshape(-1).to(device)
    if columns is None:
        return None, dims
    if dims is not None:
        dims, columns = _among_columns(dims, columns), dims.numel()
    for layer in _layers(kernel):
        if layer.ard_num_dims is not None and layer.ard_num_dims != columns:
            raise ValueError(
                f"kernel has ard_num_dims={layer.ard_num_dims} but it gets {columns} columns. "
                "Give it one lengthscale a column, or choose columns with active_dims."
            )
    return columns, dims
