"""Evaluate a kernel in float64. The forms: explicit features, stationary, categorical, opaque."""

import functools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._numerics.distance import ROUNDOFF, expand_square, pairing, product_error, squared_distance
from .._numerics.linalg import diagonal
from .._util.checks import broadcast_batches, finite
from .._util.memory import chunks, is_limited, joined
from .._util.modes import needs_graph, traced, under_transform, values_of
from .._util.tiles import Tiles
from .envelope import Envelope, column_mask, unbounded_along
from .polynomial import Terms
from .probe import probe_kernel
from .profiles import Profile
from .shadow import gpytorch, to_dense

Columns = Callable[[Tensor | slice, slice], Tensor]

_FLOAT32_ERROR = 1e-5  # the most that a float32 network's rounding is taken to change an entry


class Scale(NamedTuple):
    """How fast a kernel varies along the columns `dims`."""

    dims: Tensor | None
    rates: Tensor  # one over a length: (..., 1), or (..., d)
    local: bool = True  # whether points that are many lengths apart are uncorrelated


def select_columns(x: Tensor, dims: Tensor | None) -> Tensor:
    return x if dims is None else x.index_select(-1, dims)


def described(dims: Tensor | None, **values: Tensor) -> dict[str, Any]:
    """To 14 digits, which drops the rounding of a stored logarithm."""
    lists = {k: [float(f"{v:.14g}") for v in t.reshape(-1).tolist()] for k, t in values.items()}
    plain = {name: entries if len(entries) > 1 else entries[0] for name, entries in lists.items()}
    return plain if dims is None else {**plain, "active_dims": dims.tolist()}


def _no_description(name: str) -> ValueError:
    return ValueError(
        f"kernel holds a {name} that has no description. Use the kernels of et.kernels, other "
        "than Transformed, Jacobian and a scaled Categorical, or save its state_dict."
    )


class Covariance(ABC):
    """A kernel on float64 points. With several outputs, each point owns consecutive rows."""

    outputs = 1
    known_psd = True  # positive semi-definite by construction, so never checked
    explicit = False  # whether it is the inner product of the rows that `embed` returns
    foreign = False  # whether evaluating it runs a user's or GPyTorch's own code

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def stationary(self) -> "Stationary | None":
        """Itself, if it is a single profile of a scaled distance."""
        return None

    @property
    def lost(self) -> float:
        """The relative error that foreign code was seen to add to float64's in an entry."""
        return 0.0

    @property
    def lost_on_whole_sets(self) -> float:
        """`lost`, for a caller that always passes the same points together, never one by one."""
        return self.lost

    def scales(self) -> list[Scale]:
        """The lengths that it is known to have along the points' own columns."""
        return []

    @abstractmethod
    def matrix(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        """K(x1, x2), differentiable to any order."""

    @abstractmethod
    def diagonal(self, x: Tensor) -> Tensor:
        """k(x, x), without forming K."""

    def embed(self, x: Tensor) -> Tensor:
        """The explicit features, or without any the points themselves."""
        return x

    def feature_count(self, like: Tensor) -> int:
        """How many explicit features points like these have; 0 if there are none."""
        return self.embed(like[..., :0, :]).shape[-1] if self.explicit else 0

    def entry_error(self, dims: int) -> float:
        """Bound the error of an entry of `matrix`, relative to √(k(x,x)·k(y,y))."""
        return (dims + 16) * ROUNDOFF

    def columns(self, pool: Tensor, slack: float) -> tuple[Columns, float]:
        """Prepare K(x, pool[part]) for many calls without gradients. x may index the pool.

        Entries may have `slack` more relative error if that is faster. Returns the error added.
        """
        return functools.partial(self._columns, pool), 0.0

    def _columns(self, pool: Tensor, x: Tensor | slice, part: slice) -> Tensor:
        points = x if isinstance(x, Tensor) and x.is_floating_point() else pool[x]
        return self.matrix(points, pool[part])

    def envelope(self, lower: Tensor, upper: Tensor, rounding: Tensor) -> Envelope | None:
        """What is proved between these bounds, where x is off by `rounding` at most, by column."""
        return None

    def description(self) -> dict[str, Any]:
        """Plain data: the constructor in `eluder_torch.kernels`, as "type", and its arguments."""
        raise _no_description(type(self).__name__)


@dataclass(frozen=True, eq=False)
class FeatureBlock:
    """scale · transform(x[dims]), with `scale` of shape (..., 1, 1) or (..., 1, p)."""

    dims: Tensor | None
    scale: Tensor
    transform: Callable[[Tensor], Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        x = select_columns(x, self.dims)
        if self.transform is not None:
            remedy = "Keep the points where it, or the model, is defined."
            x = finite(self.transform(x), "transform(x)", remedy)
        return x * self.scale

    @property
    def foreign(self) -> bool:
        return not (self.transform is None or isinstance(self.transform, Terms))

    def envelope(self, lower: Tensor, upper: Tensor, rounding: Tensor) -> Envelope:
        used = column_mask(self.dims, lower)
        if not isinstance(self.transform, Terms):
            extremes = torch.stack([torch.maximum(lower.abs(), upper.abs()), rounding])
            most, moved = self(extremes).square().sum(-1).tolist()
            return Envelope(0.0, most, used, torch.zeros_like, math.sqrt(moved))
        active = select_columns(torch.arange(len(lower), device=lower.device), self.dims)
        inner = self.transform.envelope(lower[active], upper[active], rounding[active])
        root = self.scale.item()

        def error(sides: Tensor) -> Tensor:
            each = torch.zeros_like(sides).index_add(0, active, root * inner.error(sides[active]))
            # A column that is used twice bends in its product with itself.
            return each + unbounded_along(active.bincount(minlength=len(sides)) > 1, sides)

        least, most = root**2 * inner.least, root**2 * inner.most
        return Envelope(least, most, used, error, root * inner.drift)

    def description(self) -> dict[str, Any]:
        if self.foreign or self.scale.numel() > 1:
            raise _no_description("Transformed" if self.transform else "LinearKernel")
        terms = self.transform
        kind = terms.description(self.dims) if isinstance(terms, Terms) else {"type": "Linear"}
        return {**kind, **described(self.dims, outputscale=self.scale.square())}


@dataclass(frozen=True, eq=False)
class Features(Covariance):
    """The inner product of explicit features: blocks side by side, or with none x itself."""

    parts: tuple[FeatureBlock, ...] = ()
    explicit = True

    @property
    def foreign(self) -> bool:  # type: ignore[override]
        return any(part.foreign for part in self.parts)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        shapes = {f"kernel part {i}": part.scale.shape[:-2] for i, part in enumerate(self.parts)}
        return broadcast_batches(**shapes) if shapes else ()

    def embed(self, x: Tensor) -> Tensor:
        if not self.parts:
            return x.double()  # a large pool stays in its own dtype, and is widened in chunks
        blocks = [part(x) for part in self.parts]
        batch = broadcast_batches(x=x.shape[:-2], kernel=self.batch_shape)
        return torch.cat([block.expand(*batch, -1, -1) for block in blocks], -1)

    def matrix(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        left = self.embed(x1)
        return left @ (left if x2 is None else self.embed(x2)).mT

    def diagonal(self, x: Tensor) -> Tensor:
        parts = [slice(None)] if traced() else chunks(x.shape[-2], x.shape[-1], device=x.device)
        return joined((self.embed(x[..., p, :]).square().sum(-1) for p in parts), x.shape[-2])

    def envelope(self, lower: Tensor, upper: Tensor, rounding: Tensor) -> Envelope | None:
        if self.foreign:
            return None
        blocks = self.parts or [FeatureBlock(None, lower.new_ones(1, 1))]
        least, most, used, errors, drifts = zip(
            *(block.envelope(lower, upper, rounding) for block in blocks), strict=True
        )

        def error(sides: Tensor) -> Tensor:
            return torch.stack([each(sides) for each in errors]).square().sum(0).sqrt()

        return Envelope(sum(least), sum(most), torch.stack(used).any(0), error, math.hypot(*drifts))

    def description(self) -> dict[str, Any]:
        terms = [part.description() for part in self.parts] or [{"type": "Linear"}]
        return terms[0] if len(terms) == 1 else {"type": "Sum", "kernels": terms}


@dataclass(frozen=True, eq=False)
class Stationary(Covariance):
    """outputscale · profile(‖(x − y)·inverse_lengthscale‖²) on the columns `dims`."""

    profile: Profile
    inverse_lengthscale: Tensor  # (..., 1, 1) or (..., 1, d)
    outputscale: Tensor  # (...)
    dims: Tensor | None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return broadcast_batches(
            lengthscale=self.inverse_lengthscale.shape[:-2], outputscale=self.outputscale.shape
        )

    @property
    def stationary(self) -> "Stationary":
        return self

    def scales(self) -> list[Scale]:
        return [Scale(self.dims, self.inverse_lengthscale)]

    def matrix(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        left = select_columns(x1, self.dims)
        right = left if x2 is None else select_columns(x2, self.dims)
        s = squared_distance(left, right, self.inverse_lengthscale)
        # An exported program may be differentiated later, whatever the mode was then.
        if needs_graph(s, self.outputscale) or self.outputscale.ndim or traced():
            return self.profile(s) * self.outputscale[..., None, None]
        return self.profile.overwrite(self.profile.argument_(s)).mul_(self.outputscale)

    def diagonal(self, x: Tensor) -> Tensor:
        batch = broadcast_batches(x=x.shape[:-2], kernel=self.batch_shape)
        return self.outputscale[..., None].expand(*batch, x.shape[-2])

    def columns(self, pool: Tensor, slack: float) -> tuple[Columns, float]:
        if self.profile.steepest == math.inf or pool.numel() < 2**12:
            return super().columns(pool, slack)
        active = select_columns(pool, self.dims)
        centre = active.mean(0)
        expanded = expand_square(active, centre, self.inverse_lengthscale)
        error = self.profile.steepest * product_error(expanded[:, -2], active.shape[-1])
        if not error <= slack:
            return super().columns(pool, slack)
        paired = pairing(expanded).mul_(self.profile.rate)
        prepared = pool, centre, expanded, paired, self.outputscale.item()
        return functools.partial(self._columns_by_products, prepared), error

    def _columns_by_products(
        self, prepared: tuple[Tensor, Tensor, Tensor, Tensor, float], x: Tensor | slice, part: slice
    ) -> Tensor:
        pool, centre, expanded, paired, scale = prepared
        if isinstance(x, slice) or not x.is_floating_point():
            left = expanded[x]
        else:
            left = expand_square(select_columns(x, self.dims), centre, self.inverse_lengthscale)
            if not left[:, -2].sum() < 1e100:  # so far away that the product would overflow
                return self.matrix(x, pool[part])
        values = self.profile.overwrite(left @ paired[:, part])
        return values if scale == 1 else values.mul_(scale)

    def envelope(self, lower: Tensor, upper: Tensor, rounding: Tensor) -> Envelope:
        active = select_columns(torch.arange(len(lower), device=lower.device), self.dims)
        squares = self.inverse_lengthscale.reshape(-1).expand(len(active)).square()
        rates = torch.zeros_like(lower).index_add(0, active, squares).sqrt()
        variance, moved = self.outputscale.item(), (rounding * rates).norm().item()
        drift = math.sqrt(variance * self.profile.squared_feature_distance(moved))

        def error(sides: Tensor) -> Tensor:
            return math.sqrt(variance) * self.profile.interpolation_error(sides * rates)

        return Envelope(variance, variance, rates > 0, error, drift)

    def description(self) -> dict[str, Any]:
        values = {"lengthscale": 1 / self.inverse_lengthscale, "outputscale": self.outputscale}
        return {**self.profile.description(), **described(self.dims, **values)}


@dataclass(frozen=True, eq=False)
class Levels(Covariance):
    """outputscale · correlation^(how many of the columns `dims` differ)."""

    correlation: Tensor
    outputscale: Tensor  # (...)
    dims: Tensor | None
    _tiles: Tiles = field(default_factory=lambda: Tiles())  # the compiler needs a function

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.outputscale.shape)

    def matrix(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        left, right = (select_columns(x, self.dims) for x in (x1, x1 if x2 is None else x2))
        different = self._tiles.of_pairs(self._different, left.detach(), right.detach())
        return self.correlation**different * self.outputscale[..., None, None]

    @staticmethod
    def _different(left: Tensor, right: Tensor) -> Tensor:
        return (left[..., :, None, :] != right[..., None, :, :]).sum(-1).double()

    def diagonal(self, x: Tensor) -> Tensor:
        return self.outputscale[..., None] * x.new_ones(x.shape[:-1])

    def envelope(self, lower: Tensor, upper: Tensor, rounding: Tensor) -> Envelope:
        used, variance = column_mask(self.dims, lower), self.outputscale.item()
        return Envelope(variance, variance, used, functools.partial(unbounded_along, used), 0.0)

    def description(self) -> dict[str, Any]:
        if self.outputscale != 1:
            raise _no_description("Categorical")
        return {"type": "Categorical", **described(self.dims, correlation=self.correlation)}


@dataclass(eq=False)
class General(Covariance):
    """outputscale · an opaque GPyTorch kernel on the columns `dims`, through its stand-in."""

    shadow: Any
    outputscale: Tensor  # (...)
    dims: Tensor | None
    name: str
    outputs: int
    known_psd: bool
    rate: float = 0.0  # see `scaling_rate`
    unprobed: bool = False  # whether it has yet to show that it is one fixed covariance
    maps_whole_sets: bool = False  # a profile of features, and no set was split or joined so far
    probed_error: float = 0.0
    reach: float = 0.0  # the largest |x|·rate among the points evaluated so far
    _tiles: Tiles = field(default_factory=Tiles)
    foreign = True

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return broadcast_batches(kernel=self.shadow.batch_shape, outputscale=self.outputscale.shape)

    @property
    def lost(self) -> float:
        return self.probed_error + self.reach * ROUNDOFF

    @property
    def lost_on_whole_sets(self) -> float:
        # Features that are rounded alike in every call are only slightly different features.
        return 0.0 if self.maps_whole_sets and self.lost < _FLOAT32_ERROR else self.lost

    def scales(self) -> list[Scale]:
        kernel = self.shadow
        while isinstance(kernel, gpytorch.kernels.ScaleKernel):
            kernel = kernel.base_kernel
        kernel = getattr(kernel, "data_covar_module", kernel)  # that of a MultitaskKernel
        if hasattr(kernel, "raw_mixture_means"):
            return [Scale(self.dims, kernel.mixture_means + kernel.mixture_scales, local=False)]
        if hasattr(kernel, "raw_period_length"):
            return [Scale(self.dims, kernel.period_length.reciprocal(), local=False)]
        return [Scale(self.dims, kernel.lengthscale.reciprocal())] if kernel.has_lengthscale else []

    def entry_error(self, dims: int) -> float:
        return 8 * (super().entry_error(dims) + dims * self.reach * ROUNDOFF + self.probed_error)

    def _evaluate(self, left: Tensor, right: Tensor) -> Tensor:
        try:
            with gpytorch.settings.lazily_evaluate_kernels(False):
                return to_dense(self.shadow(left, right))  # type: ignore[no-any-return]
        except RuntimeError as error:
            if not (under_transform() and re.search("vmap|functorch|Batching|forward", str(error))):
                raise
            raise NotImplementedError(
                f"kernel ({self.name}) cannot run under this transform of torch.func. Pass a batch "
                f"as leading dimensions, and differentiate with torch.autograd. It said: {error}"
            ) from error

    def matrix(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        other = x1 if x2 is None else x2
        batch = broadcast_batches(x=x1.shape[:-2], given=other.shape[:-2], kernel=self.batch_shape)
        shape = (*batch, x1.shape[-2] * self.outputs, other.shape[-2] * self.outputs)
        if math.prod(shape) == 0:
            return x1.new_zeros(shape)
        # Several of GPyTorch's kernels do not broadcast their inputs.
        left = x1.expand(*batch, -1, -1)
        right = left if x2 is None else x2.expand(*batch, -1, -1)
        joins = x2 is not None and left.shape == right.shape and needs_graph(left, right)
        if joins or is_limited() or x1.shape[:-2] != other.shape[:-2]:
            self.maps_whole_sets = False  # a network's rounding can depend on its batch
        if joins:
            # Kernels take equal values for one tensor, and give one side all the gradient.
            return self.matrix(torch.cat([left, right], -2))[..., : shape[-2], shape[-2] :]
        left = select_columns(left, self.dims)
        right = left if x2 is None else select_columns(right, self.dims)
        gram = self._tiles.of_pairs(self._checked, left, right)
        if self.unprobed and max(shape[-2:]) > self.outputs:
            gram = gram.clone()  # a user's kernel may reuse its result
            found = probe_kernel(self._evaluate, self.shadow, self.name, left, right, gram)
            # Two or three points can hide a fault, so it is asked again when there are more.
            self.probed_error = max(self.probed_error, found)
            self.unprobed = max(shape[-2:]) < 4 * self.outputs
        if self.rate:
            farthest = max(values_of(x).abs().max().item() for x in (left, right))
            self.reach = max(self.reach, farthest * self.rate)
        return gram * self.outputscale[..., None, None]

    def description(self) -> dict[str, Any]:
        raise _no_description(self.name)

    def diagonal(self, x: Tensor) -> Tensor:
        # Not diag=True: users' kernels often ignore it, and with batches it can drop a dimension.
        grams = (self.matrix(block) for block in x.split(32 if is_limited() else 128, -2))
        return joined((diagonal(gram).clone() for gram in grams), x.shape[-2] * self.outputs)

    def _checked(self, left: Tensor, right: Tensor) -> Tensor:
        gram, name = self._evaluate(left, right), f"kernel ({self.name})"
        shape = (*left.shape[:-2], left.shape[-2] * self.outputs, right.shape[-2] * self.outputs)
        if gram.dtype != torch.float64:
            raise TypeError(
                f"{name} returned {gram.dtype} for float64 points, which is too coarse for a "
                "log-determinant. Remove the cast from its forward method."
            )
        if gram.shape != shape:
            raise ValueError(
                f"{name} returned shape {tuple(gram.shape)}, not {shape}. Make its forward "
                "method return one entry for each pair of points."
            )
        if not math.isfinite(values_of(gram).sum().item()):
            raise ValueError(
                f"{name} returned NaN or infinity on finite points. Check its parameters, and "
                "that the points lie where it is defined."
            )
        return gram
