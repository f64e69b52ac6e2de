"""Sets of different sizes in one tensor: a mask says which rows belong to them."""

import math

import numpy as np
import torch
from torch import Tensor

from .._covariance.recognise import Kernel
from .._util.checks import TensorLike, as_points, as_tensor, broadcast_batches
from .._util.modes import traced, under_transform, values_of
from .request import GainRequest, check_request


def as_mask(mask: TensorLike, points: Tensor, name: str) -> Tensor:
    """Return a boolean (..., n) whose batch broadcasts with that of `points` (..., n, d)."""
    mask = torch.as_tensor(mask) if traced() else mask
    flags = as_tensor(mask, "mask").to(points.device)
    dtype = mask.dtype if isinstance(mask, Tensor) else np.asarray(mask).dtype
    if flags.numel() and not (dtype is torch.bool or dtype is np.dtype(bool)):
        raise TypeError(
            f"mask must be boolean, got {dtype}. Pass True for the rows that count, as in "
            "attention_mask.bool()."
        )
    if flags.shape[-1:] != points.shape[-2:-1]:
        raise ValueError(
            f"mask has shape {tuple(flags.shape)} but {name} has shape {tuple(points.shape)}. "
            f"Give it one entry a row, shape (..., {points.shape[-2]})."
        )
    broadcast_batches(**{name: points.shape[:-2]}, mask=flags.shape[:-1])
    return flags.bool()


def check_padded_request(
    x: TensorLike,
    kernel: Kernel | None,
    noise: TensorLike,
    given: TensorLike | None,
    given_noise: TensorLike | None,
    mask: TensorLike,
) -> tuple[GainRequest, torch.dtype, Tensor]:
    """`check_request` with each set's rows moved to the front, and cut to the longest set.

    So no number depends on how much padding there was. Traced code cannot know the longest set,
    and keeps every row. Also returns the mask.
    """
    points = as_tensor(x, "x")
    points = points[:, None] if points.ndim == 1 else points
    kept = as_mask(mask, points if points.ndim else as_points(points, "x"), "x")
    variances = as_tensor(noise, "noise").to(points.device)
    if variances.shape[-1:] == kept.shape[-1:]:
        broadcast_batches(noise=variances.shape[:-1], mask=kept.shape[:-1])
        variances = variances.where(kept, 1.0)
    points = points.where(kept[..., None], 0.0)
    request, dtype = check_request(points, kernel, variances, given, given_noise)
    return _packed(request, kept), dtype, kept


def _packed(request: GainRequest, kept: Tensor) -> GainRequest:
    longest = kept.shape[-1] if kept.numel() else 0
    if longest and not traced():
        longest = int(values_of(kept).sum(-1).max())
    order = kept.sort(descending=True, stable=True).indices[..., :longest]
    used = kept.gather(-1, order)
    x, noise = _taken(request.x.mT, order[..., None, :]).mT, request.noise
    if noise.shape[-1] > 1:
        noise = _taken(noise, order)
    if longest and (traced() or not values_of(used).all()):
        # A row of infinite noise adds nothing. It repeats a real row, where the kernel is defined.
        first, filled = x.detach()[..., :1, :], used[..., :1, None]
        firsts = first.where(filled, math.nan)
        rows = (firsts if traced() else values_of(firsts)).flatten(0, -2)
        real = rows[rows[:, 0].isnan().int().argmin(0, keepdim=True)].nan_to_num()
        stand_in = first.where(filled, real)
        x, noise = x.where(used[..., None], stand_in), noise.where(used, math.inf)
    return GainRequest(
        request.covariance, x, noise, request.given, request.given_noise, strict=True
    )


def longest_set(noise: Tensor) -> int:
    """How many rows there are up to the last that counts in some set, from the noise (..., n)."""
    places = torch.arange(1, noise.shape[-1] + 1, device=noise.device)
    return int((values_of(noise).isfinite() * places).max())


def without_padding(x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Within an operator, make the cut that traced code could not. `noise` is a column."""
    if noise.shape[-2] == 1 or noise.numel() == 0 or (traced() and under_transform()):
        return x, noise
    count = max(longest_set(noise[..., 0]), 1)
    return x[..., :count, :], noise[..., :count, :]


def _taken(values: Tensor, places: Tensor) -> Tensor:
    """values[..., places], with the other dimensions broadcast."""
    batch = broadcast_batches(x=values.shape[:-1], mask=places.shape[:-1])
    return values.expand(*batch, -1).gather(-1, places.expand(*batch, -1))


def unpacked(values: Tensor, kept: Tensor) -> Tensor:
    """The values of packed rows in the places that the rows came from, and 0 in the others."""
    return _taken(torch.nn.functional.pad(values, (1, 0)), kept.cumsum(-1) * kept)
