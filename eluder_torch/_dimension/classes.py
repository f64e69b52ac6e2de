"""Function classes that are described by a kernel or by a table."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._covariance.recognise import Kernel, require_kernel
from .._util.checks import TensorLike, as_scale, as_tensor, require_finite


class FunctionClass:
    """The base of the classes that `eluder_dimension` takes. It is not meant for subclassing."""

    outputs: int = 1


@dataclass(frozen=True, eq=False)
class RKHSBall(FunctionClass):
    """The functions of RKHS norm at most `radius`.

    Args:
        kernel: A GPyTorch kernel with one output. None gives x ↦ ⟨θ, x⟩ with ‖θ‖ ≤ radius.
        radius: The bound S on the norm. Only ε/S matters to the dimension.
    """

    kernel: Kernel | None = None
    radius: float = 1.0

    def __post_init__(self) -> None:
        require_kernel(self.kernel)
        object.__setattr__(self, "radius", as_scale(self.radius, "radius"))


class FiniteClass(FunctionClass):
    """Finitely many functions on finitely many points, which are named by their indices.

    Args:
        values: Shape (functions, points), or (functions, points, outputs). They are copied.

    Examples:
        >>> found = et.eluder_dimension(et.FiniteClass([[0, 0], [2, 1], [1, 3]]), epsilon=0.5)
        >>> found.lower, found.upper, 1 <= found.epsilon_used < 2
        (2, 2, True)
    """

    def __init__(self, values: TensorLike) -> None:
        table = as_tensor(values, "values").detach().to(torch.float64, copy=True)
        if table.ndim not in (2, 3) or len(table) == 0 or 0 in table.shape[2:]:
            raise ValueError(
                f"values has shape {tuple(table.shape)}. Pass (functions, points) or "
                "(functions, points, outputs), with at least one function."
            )
        require_finite(table, "values", "Give every function a value at every point.")
        self.values: Tensor = table if table.ndim == 3 else table[..., None]
        self.outputs = self.values.shape[-1]

    def __repr__(self) -> str:
        return "FiniteClass({} functions, {} points, {} outputs)".format(*self.values.shape)


def require_class(function_class: object) -> None:
    if not isinstance(function_class, FunctionClass):
        raise TypeError(
            f"function_class is a {type(function_class).__name__}. Pass et.RKHSBall, FiniteClass, "
            "LinearClass, QuadraticClass, GeneralizedLinearClass or NetworkClass."
        )


def require_no_domain(domain: object) -> None:
    if domain is not None:
        raise ValueError("A FiniteClass has its own points, so domain must be None. Drop it.")
