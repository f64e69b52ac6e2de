"""The exploration bonus: how much a feature vector adds to those seen before."""

import reprlib
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from .._io.states import FORMAT_VERSION, require_version
from .._posterior.square_root import RunningRoots
from .._util.checks import (
    TensorLike,
    as_count,
    as_scale,
    as_tensor,
    require_choice,
    require_finite,
    require_flag,
    result_dtype,
)
from .._util.memory import require_memory
from .._util.modes import detached, eager

Form = Literal["gain", "elliptical"]
Memory = Literal["episodic", "lifelong", "shared"]

_LARGEST_ENTRY = 1e12  # of features/√noise; beyond it rounding would count as novelty
# The stored format. Each history is a W = base·(I − leftᵀ·right) with W·Wᵀ = (I + ΦᵀΦ/noise)⁻¹, as
# `RunningRoots.terms` shapes them, and `totals` is the count and the sum of the raw bonuses.
_SETTINGS, _STATE = ("format_version", "noise", "elliptical"), ("base", "left", "right", "totals")


class ExplorationBonus(nn.Module):
    """A reward for features unlike those seen so far. A call scores, then remembers.

    With u = φᵀ(noise·I + Σ φᵢφᵢᵀ)⁻¹φ over the history, the bonus is log(1 + u), which is the
    increment of the information gain, or u itself as in E3B. It is exact up to rounding, never
    negative, and carries no gradient. The state stays in float64, on the features' device.

    Args:
        dim: The number of features.
        noise: The ridge λ. With features of norm 1, 0.1 is usual.
        envs: The number of environments that step together.
        form: "gain" for log(1 + u), or "elliptical" for u.
        memory: "episodic" keeps a history for each environment and empties it where `done` holds.
            "lifelong" ignores `done`. "shared" is one lifelong history for all the environments,
            each of which is scored against the steps before the present one.
        normalize: Whether to divide by the mean of all bonuses so far, this step's included.

    Examples:
        >>> bonus = et.ExplorationBonus(2, noise=1.0, form="elliptical")
        >>> [round(bonus([row]).item(), 4) for row in ([1, 0], [1, 0], [0, 1])]
        [1.0, 0.5, 1.0]
    """

    _version = FORMAT_VERSION
    _episodes_of: object = None  # marks the wrapper whose unfinished episodes are in the history

    @detached
    def __init__(
        self,
        dim: int,
        *,
        noise: float,
        envs: int = 1,
        form: Form = "gain",
        memory: Memory = "episodic",
        normalize: bool = False,
    ) -> None:
        super().__init__()
        self.dim, self.envs = as_count(dim, "dim", least=1), as_count(envs, "envs", least=1)
        self.noise = as_scale(noise, "noise")
        require_choice(form, "form", get_args(Form))
        require_choice(memory, "memory", get_args(Memory))
        require_flag(normalize, "normalize")
        self.form, self.memory, self.normalize = form, memory, bool(normalize)
        self._histories = 1 if memory == "shared" else self.envs
        what = f"A bonus with dim={self.dim:,} and envs={self.envs:,}"
        remedy = 'Use fewer features, or memory="shared".'
        require_memory(self._histories * self.dim**2, torch.device("cpu"), what, remedy)
        # Not buffers, which .half() would round and DDP would overwrite with rank 0's.
        self._roots = RunningRoots(self._histories, self.dim)
        self._totals = torch.zeros(2, dtype=torch.float64)

    def extra_repr(self) -> str:
        names = ("noise", "envs", "form", "memory", "normalize")
        return ", ".join([str(self.dim), *(f"{name}={getattr(self, name)!r}" for name in names)])

    @eager
    @detached
    def forward(
        self, features: TensorLike, done: TensorLike | None = None, active: TensorLike | None = None
    ) -> Tensor:
        """Score one step, then remember it.

        Args:
            features: One row for each environment, shape (envs, dim).
            done: Where a row is the last of its episode, whether terminated or truncated, shape
                (envs,).
            active: Where there is a step at all, shape (envs,). Other rows get 0 and are not
                remembered.

        Returns:
            The bonuses, shape (envs,).
        """
        rows, ends, counted, dtype = self._steps(features, done, active, rollout=False)
        return self._scaled(self._absorb(rows, ends), counted)[0].to(dtype)

    @eager
    @detached
    def rollout(
        self, features: TensorLike, done: TensorLike | None = None, active: TensorLike | None = None
    ) -> Tensor:
        """The same as one call for each step, but faster.

        Args:
            features: The steps in order, shape (steps, envs, dim).
            done: Where a row is the last of its episode, whether terminated or truncated, shape
                (steps, envs).
            active: Where there is a step at all, shape (steps, envs). Other rows get 0 and are not
                remembered.

        Returns:
            The bonuses, shape (steps, envs).

        Examples:
            >>> bonus = et.ExplorationBonus(1, noise=1.0, form="elliptical")
            >>> found = bonus.rollout(torch.ones(3, 1, 1), done=[[False], [True], [False]])
            >>> found.flatten().round(decimals=4).tolist()
            [1.0, 0.5, 1.0]
        """
        rows, ends, counted, dtype = self._steps(features, done, active, rollout=True)
        return self._scaled(self._absorb(rows, ends), counted).to(dtype)

    @eager
    @detached
    def score(self, features: TensorLike) -> Tensor:
        """Score each row as if it came next. Nothing is remembered.

        Normalisation uses the mean so far, if there is one.

        Args:
            features: Shape (..., envs, dim). With a shared memory any (..., dim) will do, so a
                replay buffer's samples can be scored afresh.

        Returns:
            The bonuses, in the shape of `features` without its last dimension.
        """
        x = as_tensor(features, "features")
        tail = (self.dim,) if self.memory == "shared" else (self.envs, self.dim)
        if x.shape[-len(tail) :] != tail:
            raise ValueError(
                f"features has shape {tuple(x.shape)}, but this bonus scores shape "
                f"(..., {', '.join(map(str, tail))}). Reshape them, or change dim and envs."
            )
        rows = self._whitened(x).reshape(-1, self._histories, self.dim).transpose(0, 1)
        raw = self._in_form(self._roots.project(rows).square().sum(-1).T)
        if self.normalize and self._totals[1] > 0:
            raw = raw * self._totals[0] / self._totals[1]
        return raw.reshape(x.shape[:-1]).to(result_dtype(x))

    @detached
    def reset(self, which: TensorLike | None = None) -> None:
        """Empty histories. The running mean stays.

        Args:
            which: A mask of the environments, shape (envs,); by default, all. A shared memory takes
                none.
        """
        if which is not None and self.memory == "shared":
            raise ValueError(
                f"which is {reprlib.repr(which)}, but a shared memory has one history for all the "
                "environments. Call reset() with no mask."
            )
        everything = torch.ones(self._histories, dtype=torch.bool)
        mask = everything if which is None else _as_mask(which, "which", (self.envs,))
        self._roots.forget(mask.to(self._totals.device))

    @detached
    def rebuild(
        self, features: TensorLike, done: TensorLike | None = None, active: TensorLike | None = None
    ) -> None:
        """Replace the histories by those of a rollout, as encoded by a changed encoder.

        The running mean stays.

        Args:
            features: The steps in order, shape (steps, envs, dim). With a shared memory and no
                masks, (n, dim) will do too.
            done: Where a row is the last of its episode, whether terminated or truncated, shape
                (steps, envs).
            active: Where there is a step at all, shape (steps, envs). Other rows are left out.
        """
        x = as_tensor(features, "features")
        loose = self.memory == "shared" and x.ndim == 2 and x.shape[1] == self.dim
        if loose and done is None and active is None:
            rows, ends = self._whitened(x)[:, None], None
        else:
            rows, ends, _, _ = self._steps(x, done, active, rollout=True)
        self.reset()
        self._absorb(rows, ends)

    def _steps(
        self, features: TensorLike, done: Any, active: Any, *, rollout: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None, torch.dtype]:
        """Checked rows (steps, envs, dim), the two masks (steps, envs), and the result's dtype."""
        x = as_tensor(features, "features")
        if x.ndim != 2 + rollout or x.shape[-2:] != (self.envs, self.dim):
            names, lead = ("steps, ",) * 2 if rollout else ("", "")
            hint = " For many steps, call rollout." if x.ndim == 3 and not rollout else ""
            raise ValueError(
                f"features has shape {tuple(x.shape)}, but ({names}envs, dim) is ({lead}"
                f"{self.envs}, {self.dim}). Reshape them, or build the bonus to match.{hint}"
            )
        ends, counted = (
            None if mask is None else _as_mask(mask, name, x.shape[:-1]).to(x.device)
            for name, mask in (("done", done), ("active", active))
        )
        if counted is not None:
            x = torch.where(counted[..., None], x, 0)  # a zero row changes no history
        rows = self._whitened(x).reshape(-1, self.envs, self.dim)
        if ends is not None:
            ends = ends.reshape(-1, self.envs) if self.memory == "episodic" and ends.any() else None
        counted = None if counted is None else counted.reshape(-1, self.envs)
        return rows, ends, counted, result_dtype(x)

    def _whitened(self, x: Tensor) -> Tensor:
        """x/√noise in float64. The state follows it to its device."""
        least, most = torch.aminmax(x) if x.numel() else (0.0, 0.0)
        largest = max(-float(least), float(most))
        if not largest <= _LARGEST_ENTRY * self.noise**0.5:
            require_finite(x, "features", "Check the encoder; the bonus is as it was.")
            raise ValueError(
                f"features reach {largest:.3g}, which float64 cannot resolve beside "
                f"noise={self.noise:g}. Scale the features down, or raise noise."
            )
        if x.device != self._totals.device:
            self._roots.set_terms(*(term.to(x.device) for term in self._roots.terms()))
            self._totals = self._totals.to(x.device)
        return x.to(torch.float64, copy=True).mul_(self.noise**-0.5)

    def _absorb(self, rows: Tensor, ends: Tensor | None) -> Tensor:
        if len(rows) == 0:
            return rows.sum(-1)
        if self.memory == "shared":
            variances = self._roots.add(rows.flatten(0, 1)[None], group=rows.shape[1])
            return self._in_form(variances.view(rows.shape[:2]))
        variances = self._roots.add(rows.transpose(0, 1), None if ends is None else ends.T)
        return self._in_form(variances.T.contiguous())

    def _in_form(self, variances: Tensor) -> Tensor:
        return variances.log1p() if self.form == "gain" else variances

    def _scaled(self, raw: Tensor, counted: Tensor | None) -> Tensor:
        if not self.normalize or len(raw) == 0:
            return raw
        ones = torch.ones_like(raw) if counted is None else counted.to(raw)
        totals = self._totals + torch.stack([ones, raw], -1).sum(1).cumsum(0)
        self._totals = totals[-1].clone()
        count, total = totals[:, :1], totals[:, 1:]
        return torch.where(total > 0, raw / total * count, 0)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        settings = FORMAT_VERSION, np.float64(self.noise), self.form == "elliptical"
        values = *settings, *self._roots.terms(), self._totals
        for name, value in zip(_SETTINGS + _STATE, values, strict=True):
            destination[prefix + name] = torch.as_tensor(value).clone()

    @detached
    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        names, (_metadata, _strict, missing_keys, *_) = _SETTINGS + _STATE, others
        saved = {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
        require_version(int(saved.get("format_version", FORMAT_VERSION)), "The saved bonus")
        rest = {key: v for key, v in state_dict.items() if key[len(prefix) :] not in names}
        super()._load_from_state_dict(rest, prefix, *others)
        missing_keys += [prefix + name for name in names if name not in saved]
        if len(saved) == len(names):
            *terms, self._totals = self._checked_state(saved)
            self._roots.set_terms(*terms)

    def _checked_state(self, saved: dict[str, Tensor]) -> list[Tensor]:
        state = base, left, right, totals = [saved[name] for name in _STATE]
        if not (
            all(tensor.dtype == torch.float64 and tensor.isfinite().all() for tensor in state)
            and left.ndim == 3
            and (right.shape, totals.shape) == (left.shape, (2,))
            and base.shape in [(count, left.shape[2], left.shape[2]) for count in (0, len(left))]
        ):
            raise ValueError(
                "The saved bonus is damaged, or was cast from float64. Load an unaltered state "
                "dict, or call rebuild."
            )
        form = "elliptical" if saved["elliptical"] else "gain"
        theirs = (left.shape[2], len(left), saved["noise"].item(), form)
        ours = (self.dim, self._histories, self.noise, self.form)
        if theirs != ours:
            raise ValueError(
                f"The saved bonus has (dim, histories, noise, form) = {theirs}, but this one has "
                f"{ours}. Build it with the arguments of the saved one."
            )
        return [tensor.to(self._totals.device, copy=True) for tensor in state]


def _as_mask(value: Any, name: str, shape: tuple[int, ...]) -> Tensor:
    """Booleans, or the zeros and ones that rollout buffers keep."""
    mask = value if isinstance(value, Tensor) else None
    if mask is None:
        array = np.array(value)
        mask = torch.from_numpy(array) if array.dtype == bool else as_tensor(value, name)
    if mask.ndim == 0 and tuple(shape) == (1,):
        mask = mask[None]
    if mask.shape != shape or (mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any()):
        raise ValueError(
            f"{name} is {reprlib.repr(mask.tolist())}, of shape {tuple(mask.shape)}. Pass True or "
            f"False for each environment, in shape {tuple(shape)}."
        )
    return mask.bool()
