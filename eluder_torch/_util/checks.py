"""Turn arguments into checked tensors and numbers. Errors name argument, value and remedy."""

import math
import numbers
import reprlib
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .devices import for_float64
from .modes import traced, under_transform, values_of
from .operators import guard

TensorLike: TypeAlias = Tensor | ArrayLike

LARGEST_VALUE = 1e100  # of a reward or a measurement, so that sums of squares stay finite
_FILL_IN = "Remove or fill in that row."
_SHARED_DTYPES = tuple(map(np.dtype, ("f8", "f4", "f2", "i8", "i4", "i2", "i1", "u1", "?")))
_POOL_DTYPES = (torch.bfloat16, *(torch.from_numpy(np.empty(0, t)).dtype for t in _SHARED_DTYPES))


def as_tensor(value: TensorLike, name: str) -> Tensor:
    """Return a floating tensor. Lists and integers become float64, so no digit is lost.

    It is on a device that has float64.
    """
    if not isinstance(value, Tensor) and traced():
        value = _traced_tensor(value)
    if not isinstance(value, Tensor):
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise TypeError(
                f"{name} is not a rectangular array of numbers: got {reprlib.repr(value)}. "
                "Pass one tensor or array, with rows of equal length."
            ) from error
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"{name} must hold real numbers, got {reprlib.repr(value)}. "
                "Pass a tensor, an array or a list of numbers."
            )
        narrow = array.dtype.kind == "f" and array.dtype.itemsize <= 4
        # torch rejects read-only, reversed and byte-swapped arrays; others are not copied.
        value = torch.from_numpy(
            np.require(array, np.float32 if narrow else np.float64, ["C", "W"])
        )
    if value.is_complex():
        raise TypeError(f"{name} must be real, got {value.dtype}. Use torch.view_as_real.")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be dense, got layout {value.layout}. Call .to_dense().")
    value = for_float64(value)
    return value if value.is_floating_point() else value.double()


def _traced_tensor(value: Any) -> Any:
    """Numbers, lists and arrays by the calls that the compiler knows. Anything else as it is."""
    if isinstance(value, (int, float)):  # as a product, so that a new value needs no new graph
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    if isinstance(value, (list, tuple, range)):
        return torch.tensor(value, dtype=torch.float64)
    return torch.as_tensor(value) if isinstance(value, np.ndarray) else value


def result_dtype(x: Tensor) -> torch.dtype:
    """Half types cannot hold a gain to useful accuracy, so they give float32."""
    return torch.float32 if x.is_floating_point() and x.dtype != torch.float64 else torch.float64


def first_entry(tensor: Tensor, where: Tensor, name: str) -> str:
    """Describe the first entry at which `where` holds, as in 'x[3, 1] is nan'."""
    index = tuple(map(int, where.nonzero()[0]))
    label = f"{name}[{', '.join(map(str, index))}]" if index else name
    return f"{label} is {tensor[index].item():g}"


def require_finite(tensor: Tensor, name: str, remedy: str = _FILL_IN) -> None:
    tensor = values_of(tensor)
    # One reduction, with no temporary the size of the input.
    if math.isfinite(tensor.sum().item()):
        return
    bad = ~tensor.isfinite()
    if bad.any():
        raise ValueError(f"{name} must be finite, but {first_entry(tensor, bad, name)}. {remedy}")


@guard
def finite(tensor: Tensor, name: str, remedy: str) -> None:
    require_finite(tensor, name, remedy)


def extremes(tensor: Tensor) -> tuple[float, float]:
    """The least and the greatest entry, or NaN."""
    tensor = values_of(tensor) if under_transform() else tensor
    if tensor.numel() == 1:
        return (value := tensor.item()), value
    least, most = tensor.detach().aminmax()
    return least.item(), most.item()


def as_vector(value: TensorLike, name: str) -> Tensor:
    """Return one or more finite numbers, shape (n,)."""
    vector: Tensor = torch.atleast_1d(as_tensor(value, name))
    if vector.ndim != 1 or len(vector) == 0:
        raise ValueError(f"{name} has shape {tuple(vector.shape)}. Pass a list of numbers.")
    require_finite(vector, name, "Use finite numbers.")
    return vector


def as_points(value: TensorLike, name: str, *, batched: bool = True) -> Tensor:
    """Return finite points of shape (..., n, d). A vector is n points on a line."""
    return finite(_as_rows(as_tensor(value, name), name, batched), name, _FILL_IN)


def _as_rows(points: Tensor, name: str, batched: bool) -> Tensor:
    if points.ndim == 1:
        points = points[:, None]
    if points.ndim == 0 or (points.ndim > 2 and not batched):
        wanted = "(..., points, dimensions)" if batched else "(points, dimensions)"
        raise ValueError(
            f"{name} must have shape {wanted}, got {tuple(points.shape)}. Give one row a point."
        )
    if points.shape[-1] == 0 and points.shape[-2] > 0:
        raise ValueError(f"{name} has shape {tuple(points.shape)}. Give at least one column.")
    return points


def as_pool(value: TensorLike, name: str) -> Tensor:
    """Return finite points (n, d) in their own dtype, which may be whole, and with no copy.

    A memory-mapped array stays on disk. The result must not be written to.
    """
    if isinstance(value, np.ndarray) and value.dtype in _SHARED_DTYPES and value.size:
        regular = all(stride >= 0 and stride % value.itemsize == 0 for stride in value.strides)
        if regular and value.flags.aligned:
            value = torch.from_numpy(np.asarray(_Writable(value)))
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    if not (isinstance(value, Tensor) and dense and value.dtype in _POOL_DTYPES):
        value = as_tensor(value, name)
    points = _as_rows(for_float64(value.detach()), name, batched=False)
    # Extremes cannot overflow, as a sum of half-precision numbers would.
    if points.numel() and not (points.amin().isfinite() & points.amax().isfinite()):
        require_finite(points, name)
    return points


class _Writable:
    """Presents a read-only array as writable, since torch has no read-only tensors."""

    def __init__(self, array: Any) -> None:
        self.array, interface = array, array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


def as_points_like(
    value: TensorLike | None, name: str, other: Tensor, other_name: str, *, batched: bool = True
) -> Tensor:
    """Return float64 points in the same space as `other`. None is the empty set."""
    points = None if value is None else as_points(value, name, batched=batched)
    if points is None or points.shape[-2] == 0:
        batch = () if points is None else points.shape[:-2]
        return torch.empty(*batch, 0, other.shape[-1], dtype=torch.float64, device=other.device)
    if points.shape[-1] != other.shape[-1]:
        raise ValueError(
            f"{name} has shape {tuple(points.shape)} but {other_name} has {other.shape[-1]} "
            "columns. Give both the same columns, one row a point."
        )
    return points.to(other.device, torch.float64)


def broadcast_batches(**shapes: Sequence[int]) -> tuple[int, ...]:
    """Broadcast named batch shapes."""
    batch: tuple[int, ...] = ()
    for shape in shapes.values():
        if not batch or not shape:
            batch = batch or tuple(shape)
            continue
        rank = max(len(batch), len(shape))
        pairs = [*zip(*((1,) * (rank - len(s)) + tuple(s) for s in (batch, shape)), strict=True)]
        if any(a != 1 and b != 1 and a != b for a, b in pairs):
            listed = ", ".join([f"{name} {tuple(each)}" for name, each in shapes.items() if each])
            raise ValueError(
                f"The batch shapes do not broadcast: {listed}. To cross two batches, insert a "
                "dimension of size 1, as in x.unsqueeze(-3)."
            )
        batch = tuple(b if a == 1 else a for a, b in pairs)
    return batch


def as_positive_tensor(value: TensorLike, name: str) -> Tensor:
    """Return float64 variances, all positive and finite."""
    return _positive_variances(as_tensor(value, name).double(), name)


@guard
def _positive_variances(values: Tensor, name: str) -> None:
    remedy = "It is a variance: use a small positive value, such as 1e-6, for exact measurements."
    require_finite(values, name, remedy)
    if (bad := (bare := values_of(values)) <= 0).any():
        raise ValueError(f"{name} must be positive, but {first_entry(bare, bad, name)}. {remedy}")


def is_plain_variance(value: Any) -> TypeGuard[float]:
    return type(value) in (float, int) and 0 < value < 1e300


def as_noise(value: TensorLike, name: str, points: Tensor, *, batched: bool = True) -> Tensor:
    """Return noise variances of shape (..., 1) or (..., n) for points of shape (..., n, d)."""
    if is_plain_variance(value):
        if traced():
            return _traced_tensor(value).to(points.device)[None]  # type: ignore[no-any-return]
        return torch.full((1,), value, dtype=torch.float64, device=points.device)
    noise = torch.atleast_1d(as_positive_tensor(value, name)).to(points.device)
    count = points.shape[-2]
    if (noise.shape[-1] != 1 and noise.shape[-1] != count) or (noise.ndim > 1 and not batched):
        hint = " For one value a batch, use shape (..., 1)." if batched else ""
        raise ValueError(
            f"{name} has shape {tuple(noise.shape)} but there are {count} points. "
            f"Pass one number, or one value a point.{hint}"
        )
    return noise  # type: ignore[no-any-return]


def as_given_noise(
    given_noise: TensorLike | None, given: Tensor, noise: Tensor, *, batched: bool = True
) -> Tensor:
    """Return the noise of the `given` points, which defaults to a shared `noise`."""
    if given_noise is not None:
        return as_noise(given_noise, "given_noise", given, batched=batched)
    if noise.shape[-1] == 1:
        return noise
    if given.shape[-2] == 0:
        return noise.new_ones(1)
    raise ValueError(
        f"noise has one value a point (shape {tuple(noise.shape)}), so it cannot stand for the "
        f"{given.shape[-2]} given points too. Pass given_noise."
    )


def as_number(value: Any, name: str, *, allow_zero: bool = False) -> float:
    """Return a positive, finite float."""
    if isinstance(value, (Tensor, np.ndarray)) and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be one number, got {reprlib.repr(value)}. Pass a float.")
    number = float(value)
    if not 0 <= number < math.inf or (number == 0 and not allow_zero):
        least = "0 or more" if allow_zero else "above 0"
        raise ValueError(f"{name} is {number:g}. Pass a finite number, {least}.")
    return number


def as_count(value: Any, name: str, *, least: int = 0) -> int:
    """Return a whole number, at least `least`."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {reprlib.repr(value)}. Pass an int.")
    if int(value) < least:
        raise ValueError(f"{name} is {value}. Pass {least} or more.")
    return int(value)


def require_choice(value: Any, name: str, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}. Use one of {', '.join(map(repr, choices))}.")


def as_scale(value: Any, name: str) -> float:
    """A positive number whose powers float64 can still hold."""
    scale = as_number(value, name)
    if not 1e-30 <= scale <= 1e30:
        raise ValueError(f"{name} is {scale:g}. Change units, so that it is within 1e-30 to 1e30.")
    return scale


def as_probability(value: Any, name: str) -> float:
    probability = as_number(value, name)
    if probability >= 1:
        raise ValueError(f"{name} is {probability:g}. Pass a probability below 1, such as 0.05.")
    return probability


def require_flag(value: Any, name: str) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {reprlib.repr(value)}. Pass True or False.")


def as_indices(value: TensorLike, name: str, count: int, *, allow_mask: bool = False) -> Tensor:
    """Return a vector of indices into `count` candidates, from indices or from a boolean mask."""
    array = np.atleast_1d(value.detach().cpu().numpy() if isinstance(value, Tensor) else value)
    if allow_mask and array.dtype.kind == "b":
        if array.shape != (count,):
            raise ValueError(
                f"{name} is a mask of shape {array.shape} but there are {count} candidates. "
                "Give one entry for each."
            )
        array = array.nonzero()[0]
    if array.size and (array.ndim != 1 or array.dtype.kind not in "iu"):
        also = " or a boolean mask" if allow_mask else ""
        raise TypeError(f"{name} is {reprlib.repr(value)}. Pass a list of whole numbers{also}.")
    indices = torch.from_numpy(array.astype(np.int64).reshape(-1))
    bad = (indices < 0) | (indices >= count)
    if bad.any():
        raise ValueError(
            f"{first_entry(indices, bad, name)}, but there are {count} candidates. "
            f"Use indices from 0 to {count - 1}."
        )
    return indices
