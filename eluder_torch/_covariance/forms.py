"""Evaluate a kernel in float64. Three forms: explicit features, RBF or Matérn, and any other."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._numerics.distance import ROUNDOFF, expand_square, pairing, product_error, squared_distance
from .._numerics.linalg import diagonal
from .._util.checks import broadcast_batches, require_finite
from .._util.errors import PrecisionWarning, warn
from .._util.memory import chunks, is_limited, joined
from .._util.modes import needs_graph
from .profiles import Profile
from .shadow import gpytorch, to_dense

Columns = Callable[[Tensor | slice, slice], Tensor]

_FAR_FROM_ORIGIN = 1e8


def select_columns(x: Tensor, dims: Tensor | None) -> Tensor:
    return x if dims is None else x.index_select(-1, dims.reshape(-1))


class Covariance(ABC):
    """A kernel on float64 points. With several outputs, each point owns consecutive rows."""

    outputs = 1
    known_psd = True  # positive semi-definite by construction, so never checked
    explicit = False  # whether it is the inner product of the rows that `embed` returns
    foreign = False  # whether evaluating it runs a user's or GPyTorch's own code

    @property
    @abstractmethod
    def batch_shape(self) -> tuple[int, ...]: ...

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

        def evaluate(x: Tensor | slice, part: slice) -> Tensor:
            points = x if isinstance(x, Tensor) and x.is_floating_point() else pool[x]
            return self.matrix(points, pool[part])

        return evaluate, 0.0


class FeatureBlock(NamedTuple):
    """scale · transform(x[dims]), with `scale` of shape (..., 1, 1) or (..., 1, p)."""

    dims: Tensor | None
    scale: Tensor
    transform: Callable[[Tensor], Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        x = select_columns(x, self.dims)
        if self.transform is not None:
            x = self.transform(x)
            require_finite(x, "transform(x)", "Keep the points where the transform is defined.")
        return x * self.scale


@dataclass(frozen=True, eq=False)
class Features(Covariance):
    """The inner product of explicit features: blocks side by side, or with none x itself."""

    parts: tuple[FeatureBlock, ...] = ()
    explicit = True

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
        parts = chunks(x.shape[-2], x.shape[-1], device=x.device)
        return joined((self.embed(x[..., p, :]).square().sum(-1) for p in parts), x.shape[-2])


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

    def matrix(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        left = select_columns(x1, self.dims)
        right = left if x2 is None else select_columns(x2, self.dims)
        s = squared_distance(left, right, self.inverse_lengthscale)
        if needs_graph(s, self.outputscale) or self.outputscale.ndim:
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

        scale = self.outputscale.item()
        paired = pairing(expanded).mul_(self.profile.rate)

        def evaluate(x: Tensor | slice, part: slice) -> Tensor:
            if isinstance(x, slice) or not x.is_floating_point():
                left = expanded[x]
            else:
                left = expand_square(select_columns(x, self.dims), centre, self.inverse_lengthscale)
                if not left[:, -2].sum() < 1e100:  # so far away that the product would overflow
                    return self.matrix(x, pool[part])
            values = self.profile.overwrite(left @ paired[:, part])
            return values if scale == 1 else values.mul_(scale)

        return evaluate, error


@dataclass(eq=False)
class General(Covariance):
    """Any other GPyTorch kernel, called through its float64 stand-in."""

    shadow: Any
    outputs: int
    known_psd: bool
    rate: float = 0.0  # see `scaling_rate`
    reach: float = 0.0  # the largest |x|·rate among the points evaluated so far
    foreign = True

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.shadow.batch_shape)

    def entry_error(self, dims: int) -> float:
        return 8 * (super().entry_error(dims) + dims * self.reach * ROUNDOFF)

    def matrix(self, x1: Tensor, x2: Tensor | None = None) -> Tensor:
        other = x1 if x2 is None else x2
        batch = broadcast_batches(x=x1.shape[:-2], given=other.shape[:-2], kernel=self.batch_shape)
        shape = (*batch, x1.shape[-2] * self.outputs, other.shape[-2] * self.outputs)
        if math.prod(shape) == 0:
            return x1.new_zeros(shape)
        # Several of GPyTorch's kernels do not broadcast their inputs.
        left = x1.expand(*batch, -1, -1)
        right = left if x2 is None else x2.expand(*batch, -1, -1)
        if x2 is not None and left.shape == right.shape and needs_graph(left, right):
            # Kernels take equal values for one tensor, and give one side all the gradient.
            return self.matrix(torch.cat([left, right], -2))[..., : shape[-2], shape[-2] :]
        with gpytorch.settings.lazily_evaluate_kernels(False):
            gram: Tensor = to_dense(self.shadow(left, right))
        self._check(gram, shape)
        if self.rate:
            self._note_reach(max(x1.abs().max().item(), other.abs().max().item()) * self.rate)
        return gram

    def _note_reach(self, reach: float) -> None:
        if reach > _FAR_FROM_ORIGIN >= self.reach:
            warn(
                f"Points lie {reach:.1g} lengthscales from the origin, where this kernel "
                f"({type(self.shadow).__name__}) loses digits. Values are estimates and bounds "
                "are widened. Subtract an offset from the points.",
                PrecisionWarning,
            )
        self.reach = max(self.reach, reach)

    def diagonal(self, x: Tensor) -> Tensor:
        # Not diag=True: users' kernels often ignore it, and with batches it can drop a dimension.
        grams = (self.matrix(block) for block in x.split(32 if is_limited() else 128, -2))
        return joined((diagonal(gram).clone() for gram in grams), x.shape[-2] * self.outputs)

    def _check(self, gram: Tensor, shape: tuple[int, ...]) -> None:
        name = f"kernel ({type(self.shadow).__name__})"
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
        if not math.isfinite(gram.detach().sum().item()):
            raise ValueError(
                f"{name} returned NaN or infinity on finite points. Check its parameters, and "
                "that the points lie where it is defined."
            )
