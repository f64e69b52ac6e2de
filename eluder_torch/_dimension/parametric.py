"""Function classes whose members are vectors of parameters in a ball."""

import copy
import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from .._covariance.extra_kernels import Transformed
from .._util.checks import (
    TensorLike,
    as_count,
    as_points,
    as_scale,
    as_tensor,
    require_choice,
    require_finite,
)
from .._util.modes import detached
from .classes import FunctionClass, RKHSBall

Norm = Literal["frobenius", "spectral"]


class ParametricClass(FunctionClass, ABC):
    """Parameters are float64 vectors, and come in batches of shape (B, P)."""

    radius: float

    def _inputs(self, x: TensorLike, name: str) -> Tensor:
        return as_points(x, name, batched=False).detach().double()

    @abstractmethod
    def _centre(self, x: Tensor) -> Tensor:
        """The middle of the ball, for inputs like x."""

    @abstractmethod
    def _evaluate(self, parameters: Tensor, x: Tensor) -> Tensor:
        """Each member on its own points (B, m, ...), giving (B, m, outputs)."""

    def _norms(self, offsets: Tensor) -> Tensor:
        norms: Tensor = offsets.norm(dim=-1)
        return norms

    def _project(self, offsets: Tensor, radius: float) -> Tensor:
        """The nearest offsets from the centre that have at most this norm."""
        return offsets * (radius / self._norms(offsets).clamp_min(radius))[:, None]

    def _on_all(self, parameters: Tensor, x: Tensor) -> Tensor:
        return self._evaluate(parameters, x.expand(len(parameters), *x.shape))


class _MatrixClass(ParametricClass):
    def __init__(self, radius: float = 1.0, *, outputs: int = 1, norm: Norm = "frobenius") -> None:
        require_choice(norm, "norm", ("frobenius", "spectral"))
        self.radius, self.norm = as_scale(radius, "radius"), norm
        self.outputs = as_count(outputs, "outputs", least=1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.radius:g}, outputs={self.outputs}, norm={self.norm!r})"

    def _features(self, x: Tensor) -> Tensor:
        return x

    def _matrices(self, offsets: Tensor) -> Tensor:
        """(B, k, rows, columns): the k matrices whose spectral norms are bounded."""
        return offsets.reshape(len(offsets), 1, self.outputs, offsets.shape[1] // self.outputs)

    def _centre(self, x: Tensor) -> Tensor:
        return x.new_zeros(self.outputs * self._features(x[:0]).shape[-1])

    def _evaluate(self, parameters: Tensor, x: Tensor) -> Tensor:
        return self._features(x) @ parameters.reshape(len(parameters), self.outputs, -1).mT

    def _norms(self, offsets: Tensor) -> Tensor:
        if self.norm == "frobenius":
            return super()._norms(offsets)
        largest: Tensor = torch.linalg.svdvals(self._matrices(offsets)).amax((-2, -1))
        return largest

    def _project(self, offsets: Tensor, radius: float) -> Tensor:
        if self.norm == "frobenius":
            return super()._project(offsets, radius)
        left, values, right = torch.linalg.svd(self._matrices(offsets), full_matrices=False)
        clipped: Tensor = (left * values.clamp_max(radius)[..., None, :]) @ right
        return clipped.flatten(1)

    def _scalar_ball(self, dims: int, *, outer: bool) -> RKHSBall:
        """A scalar class whose widths are at most (or, if outer, at least) those of θ·features.

        Projecting the outputs on a unit vector shrinks both norms, and loses nothing at one point.
        """
        return RKHSBall(None, self.radius)


class LinearClass(_MatrixClass):
    """x ↦ θ·x, for matrices θ with `outputs` rows and norm at most `radius`.

    For both norms and any number of outputs, the eluder dimension is exactly that of
    `RKHSBall(None, radius)`. Covering numbers and confidence sets do depend on them.

    Args:
        radius: The bound on θ.
        outputs: The number of outputs.
        norm: "frobenius" or "spectral".
    """


def _outer_products(x: Tensor) -> Tensor:
    return (x[..., :, None] * x[..., None, :]).flatten(-2)


class QuadraticClass(_MatrixClass):
    """x ↦ xᵀ·θ·x, with one square matrix θ for each output.

    Args:
        radius: The bound on θ.
        outputs: The number of outputs.
        norm: "frobenius" bounds all the matrices together, and "spectral" each on its own. A
            spectral ball is bracketed by the Frobenius balls inside and around it.
    """

    def _features(self, x: Tensor) -> Tensor:
        return _outer_products(x)

    def _matrices(self, offsets: Tensor) -> Tensor:
        side = math.isqrt(offsets.shape[-1] // self.outputs)
        return offsets.reshape(len(offsets), self.outputs, side, side)

    def _scalar_ball(self, dims: int, *, outer: bool) -> RKHSBall:
        stretch = math.sqrt(dims * self.outputs) if outer and self.norm == "spectral" else 1.0
        return RKHSBall(Transformed(_outer_products), self.radius * stretch)


def _zeros_for(link: Callable[[Tensor], Tensor], *shape: int) -> Tensor:
    """On the device of the link's parameters, if it has any."""
    held = next(link.parameters(), None) if isinstance(link, nn.Module) else None
    return torch.zeros(shape, dtype=torch.float64, device=None if held is None else held.device)


class GeneralizedLinearClass(_MatrixClass):
    """x ↦ link(θ·x), with θ as in `LinearClass`.

    Args:
        link: An increasing, differentiable torch function, applied to each output.
        slopes: The least and the greatest slope of `link` where θ·x can reach. Upper bounds rely
            on them. They are checked on a grid, which catches a slip but is no proof.
        radius: As for `LinearClass`, as are `outputs` and `norm`.

    Examples:
        >>> logistic = et.GeneralizedLinearClass(torch.sigmoid, (0.19, 0.25))
        >>> et.eluder_dimension(logistic, torch.eye(3), epsilon=0.1).lower
        3
    """

    def __init__(
        self,
        link: Callable[[Tensor], Tensor],
        slopes: tuple[float, float],
        radius: float = 1.0,
        *,
        outputs: int = 1,
        norm: Norm = "frobenius",
    ) -> None:
        super().__init__(radius, outputs=outputs, norm=norm)
        if not callable(link):
            raise TypeError(f"link is {reprlib.repr(link)}. Pass a function, such as torch.tanh.")
        ends = [as_scale(end, "slopes") for end in as_tensor(slopes, "slopes").reshape(-1)]
        if len(ends) != 2 or ends[0] > ends[1]:
            raise ValueError(f"slopes is {slopes!r}. Pass (least, greatest).")
        try:
            with torch.inference_mode(False), torch.enable_grad():
                link(_zeros_for(link, 2, self.outputs).requires_grad_())
        except (RuntimeError, TypeError) as error:
            raise TypeError(
                f"link failed on a float64 tensor: {error} Pass a torch function, such as "
                "torch.tanh, or a module in float64."
            ) from error
        self.link, self.slopes = link, (ends[0], ends[1])

    def _evaluate(self, parameters: Tensor, x: Tensor) -> Tensor:
        return self.link(super()._evaluate(parameters, x))

    def _check_slopes(self, feature_norm: float) -> None:
        reach = self.radius * feature_norm
        grid = torch.linspace(-reach, reach, 2001, out=_zeros_for(self.link, 2001))
        values = self.link(grid[:, None].expand(-1, self.outputs))
        rises, step = values.diff(dim=0), reach / 1000
        doubt = 1e-14 * values.abs().max() + 1e-9 * rises.abs()
        least, greatest = self.slopes
        if not ((rises + doubt >= least * step) & (rises - doubt <= greatest * step)).all():
            raise ValueError(
                f"slopes is {self.slopes}, but on [{-reach:.4g}, {reach:.4g}] the link's slope "
                f"runs from {rises.min() / step:.4g} to {rises.max() / step:.4g}. Widen slopes."
            )


class NetworkClass(ParametricClass):
    """A network with its trainable parameters anywhere within `radius` of their present values.

    Args:
        module: Any `nn.Module` from a batch of inputs to a batch of outputs, which are flattened.
            A float64 copy in eval mode is kept, so later training does not change the class.
        radius: The Euclidean radius of the ball, over all those parameters together.
        lipschitz: A bound on ‖f_θ(x) − f_θ′(x)‖/‖θ − θ′‖, if you have proved one. Only covering
            numbers need it.
    """

    @detached
    def __init__(
        self, module: nn.Module, radius: float = 1.0, *, lipschitz: float | None = None
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module is {reprlib.repr(module)}. Pass a torch.nn.Module.")
        self.module, self.radius = (
            copy.deepcopy(module).double().eval(),
            as_scale(radius, "radius"),
        )
        self.lipschitz = None if lipschitz is None else as_scale(lipschitz, "lipschitz")
        self._free = {n: p for n, p in self.module.named_parameters() if p.requires_grad}
        if not self._free:
            raise ValueError("module has no parameter that requires a gradient. Unfreeze some.")
        for name, parameter in self._free.items():
            require_finite(parameter, f"module.{name}", "Reset the module's parameters.")
        self._vectorised = True

    def __repr__(self) -> str:
        return f"NetworkClass({type(self.module).__name__}, radius={self.radius:g})"

    def _inputs(self, x: TensorLike, name: str) -> Tensor:
        raw = x if isinstance(x, Tensor) else np.asarray(x)
        whole = not raw.is_floating_point() if isinstance(raw, Tensor) else raw.dtype.kind in "iu"
        inputs = torch.atleast_1d(as_tensor(x, name)).detach()
        require_finite(inputs, name)
        device = next(iter(self._free.values())).device
        if whole and any(isinstance(part, nn.Embedding) for part in self.module.modules()):
            return inputs.to(device, torch.long)  # type: ignore[no-any-return]
        return (inputs[:, None] if inputs.ndim == 1 else inputs).to(device, torch.float64)  # type: ignore[no-any-return]

    def _centre(self, x: Tensor) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self._free.values()])

    def _one(self, vector: Tensor, x: Tensor) -> Tensor:
        pieces = vector.split([parameter.numel() for parameter in self._free.values()])
        named = {n: v.view_as(p) for (n, p), v in zip(self._free.items(), pieces, strict=True)}
        try:
            output = torch.func.functional_call(self.module, named, (x,))
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"module failed on float64 inputs of shape {tuple(x.shape)}: {error}. Pass one "
                "input a row, as the module takes them."
            ) from error
        if not isinstance(output, Tensor) or output.shape[:1] != x.shape[:1]:
            raise TypeError(
                f"module returned {reprlib.repr(output)} for {len(x)} inputs. Wrap it so that it "
                "returns one tensor with a row for each."
            )
        return output.reshape(len(x), -1)

    def _evaluate(self, parameters: Tensor, x: Tensor) -> Tensor:
        if x.shape[1] == 0:  # modules need not take an empty batch
            return self._evaluate(parameters, x.new_zeros(len(x), 1, *x.shape[2:]))[:, :0]
        if self._vectorised:
            try:
                values: Tensor = torch.vmap(self._one)(parameters, x)
            except (RuntimeError, ValueError):  # a branch on values, or an operation with no rule
                self._vectorised = False
            else:
                return values
        return torch.stack([self._one(*pair) for pair in zip(parameters, x, strict=True)])
