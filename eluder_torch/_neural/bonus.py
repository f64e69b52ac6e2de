"""The exploration bonus: how much a feature vector adds to those seen before."""

import functools
import math
import reprlib
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar, get_args

import numpy as np
import torch
from torch import Tensor, nn

from .._io.states import FORMAT_VERSION, require_version
from .._posterior.precision import RESOLVED_TRACE
from .._posterior.running_roots import Array, RunningRoots, as_array, from_array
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
from .._util.devices import for_float64, hands_back
from .._util.late import LateChecks, checks_late, sent_to
from .._util.memory import require_memory
from .._util.modes import detached, eager, outside_transforms, under_transform

P = ParamSpec("P")
R = TypeVar("R")
Form = Literal["gain", "elliptical"]
Memory = Literal["episodic", "lifelong", "shared"]

_NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64}
_FEW = 2**13  # entries that NumPy checks faster than torch, and on one thread
_LARGEST_NORM = RESOLVED_TRACE**0.5  # of a row over √noise; beyond it rounding counts as novelty
# The stored format. Each history is a W = base·(I − leftᵀ·right) with W·Wᵀ = (I + ΦᵀΦ/noise)⁻¹, as
# `RunningRoots.terms` shapes them, and `totals` is the count and the sum of the raw bonuses.
_SETTINGS, _STATE = ("format_version", "noise", "elliptical"), ("base", "left", "right", "totals")


def _guarded(method: Callable[P, R]) -> Callable[P, R]:
    """Run outside torch's modes, and past underflows, at which NumPy can be set to raise."""

    @functools.wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        with np.errstate(under="ignore"):
            return method(*args, **kwargs)

    return eager(outside_transforms(detached(wrapper)))


def _in_any_mode(method: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Guard a method of `features`. A plain call skips the guards, which cost a tenth of a step."""
    guarded = eager(hands_back("features")(_guarded(method)))

    @functools.wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        x = args[1] if len(args) > 1 else None
        if torch.compiler.is_compiling() or under_transform() or torch.is_inference_mode_enabled():
            return guarded(*args, **kwargs)
        plain = type(x) is Tensor and x.is_cpu and not x.requires_grad
        return (method if plain and np.geterr()["under"] == "ignore" else guarded)(*args, **kwargs)

    return wrapper


class ExplorationBonus(nn.Module):
    """A reward for features unlike those seen so far. A call scores, then remembers.

    With u = φᵀ(noise·I + Σ φᵢφᵢᵀ)⁻¹φ over the history, the bonus is log(1 + u), which is the
    increment of the information gain, or u itself as in E3B. It is exact up to rounding, never
    negative, and carries no gradient. The state stays in float64, on the features' device, or on
    the CPU if that device has no float64.

    Features that are not finite raise an error and change nothing. On CUDA, a call and `score` do
    not wait for the GPU: such a row gets NaN and is not remembered, and a later call raises.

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
    # By these a wrapper notices what others do to the history.
    _writer: object = None  # the mark of the wrapper that added to it last
    _replacements = 0  # how often it was emptied, rebuilt or loaded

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
        self._totals = torch.zeros(2, dtype=torch.float64, device="cpu")
        self._late = LateChecks()

    @detached
    def __setstate__(self, state: dict[str, Any]) -> None:
        # Steps update it in place, and multiprocessing's copy shares its memory with the original.
        super().__setstate__({**state, "_totals": state["_totals"].clone()})  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        names = ("noise", "envs", "form", "memory", "normalize")
        return ", ".join([str(self.dim), *(f"{name}={getattr(self, name)!r}" for name in names)])

    @_in_any_mode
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
        x, ends, counted = self._steps(features, done, active, rollout=False)
        rows, sound = self._screened(x)
        variances = self._roots.step(rows.reshape(self._histories, -1, self.dim))
        if ends is not None:
            self._roots.forget(ends)
        raw = self._in_form(variances.reshape(-1))
        if self.normalize:
            if sound is not None:
                counted = sound if counted is None else counted & sound
            totals = as_array(self._totals)
            totals[0] += self.envs if counted is None else as_array(counted).sum()
            totals[1] += raw.sum()
            raw = _over_mean(raw, totals[0], totals[1])
        return _result(raw, sound, x)

    @_in_any_mode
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
        x, ends, counted = self._steps(features, done, active, rollout=True)
        raw = self._absorb(self._whitened(x), ends)
        if self.normalize and len(raw):
            ones = torch.ones_like(raw) if counted is None else counted.to(raw)
            totals = self._totals + torch.stack([ones, raw], -1).sum(1).cumsum(0)
            self._totals = totals[-1].clone()
            raw = _over_mean(raw, totals[:, :1], totals[:, 1:])
        return _result(raw, None, x)

    @_in_any_mode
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
        self._late.run()
        rows, sound = self._screened(x)
        rows = from_array(rows).reshape(-1, self._histories, self.dim).transpose(0, 1)
        raw = self._in_form(self._roots.project(rows).square().sum(-1).T)
        if self.normalize:
            count, total = self._totals
            raw = torch.where(total > 0, raw * count / total, raw)
        return _result(raw.reshape(x.shape[:-1]), sound, x)

    @_guarded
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
        mask = everything if which is None else _as_mask(which, "which", (self.envs,), self._late)
        self._roots.forget(mask if mask.is_cpu else mask.to(self._totals.device))
        self._replacements += 1

    @_guarded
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
            x, ends = x[:, None], None
        else:
            x, ends, _ = self._steps(x, done, active, rollout=True)
        rows = self._whitened(x)
        self.reset()
        self._absorb(rows, ends)

    def _steps(
        self, features: TensorLike, done: Any, active: Any, *, rollout: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The features, zeroed where not active, and both masks. `done` may stay on the host."""
        self._late.run()
        x = as_tensor(features, "features")
        if x.ndim != 2 + rollout or x.shape[-2:] != (self.envs, self.dim):
            names, lead = ("steps, ",) * 2 if rollout else ("", "")
            hint = " For many steps, call rollout." if x.ndim == 3 and not rollout else ""
            raise ValueError(
                f"features has shape {tuple(x.shape)}, but ({names}envs, dim) is ({lead}"
                f"{self.envs}, {self.dim}). Reshape them, or build the bonus to match.{hint}"
            )
        ends = counted = None
        late = None if rollout else self._late
        if done is not None:
            ends = _as_mask(done, "done", x.shape[:-1], late)
            ends = ends if ends.is_cpu else ends.to(x.device)
        if active is not None:
            counted = sent_to(_as_mask(active, "active", x.shape[:-1], late), x.device)
            x = torch.where(counted[..., None], x, 0)  # a zero row changes no history
        return x, ends if self.memory == "episodic" else None, counted

    def _check_now(self, features: Tensor, active: Any) -> None:
        """For a caller that waits for the GPU anyway, and must not be handed a NaN."""
        if checks_late(features):
            self._whitened(self._steps(features, None, active, rollout=False)[0])

    def _whitened(self, x: Tensor) -> Tensor:
        """x/√noise in float64, checked now. The state follows it to its device."""
        rows: Tensor = x.double() * self.noise**-0.5
        if not torch.linalg.vector_norm(rows).item() <= _LARGEST_NORM:  # else no row's is either
            require_finite(x, "features", "Check the encoder; the bonus is as it was.")
            self._require_resolved("features", torch.linalg.vector_norm(rows, dim=-1).max().item())
        self._follow(x.device)
        return rows

    def _screened(self, x: Tensor) -> tuple[Array, Tensor | None]:
        """`_whitened` with no wait. Under a late check, bad rows are zeroed and others marked."""
        if x.is_cpu and self._totals.is_cpu and x.dtype in _NUMPY_TYPES and x.numel() <= _FEW:
            rows = x.numpy(force=x.requires_grad or x.is_neg()).astype(np.float64)
            if float(np.vdot(rows, rows)) <= RESOLVED_TRACE * self.noise:
                rows *= self.noise**-0.5
                return rows, None
        if not (checks_late(x) and x.numel()):
            return as_array(self._whitened(x)), None
        self._follow(x.device)
        rows = x.double() * self.noise**-0.5
        norms = torch.linalg.vector_norm(rows, dim=-1)
        self._late.add(norms.amax(), self._judge)
        sound = norms <= _LARGEST_NORM
        return torch.where(sound[..., None], rows, 0), sound

    def _judge(self, norm: float) -> None:
        if not math.isfinite(norm):
            raise ValueError(
                f"features must be finite, but those of an earlier call held {norm}. Check the "
                "encoder. Such rows got NaN and were not remembered; this call changed nothing."
            )
        self._require_resolved("features of an earlier call", norm)

    def _require_resolved(self, name: str, norm: float) -> None:
        """`norm` is that of the longest row, over √noise."""
        if norm > _LARGEST_NORM:
            raise ValueError(
                f"{name} reach {norm * self.noise**0.5:.3g} in norm, which float64 cannot resolve "
                f"beside noise={self.noise:g}. Scale the features down, or raise noise."
            )

    def _follow(self, device: torch.device) -> None:
        if device != self._totals.device:
            self._roots.set_terms(*(term.to(device) for term in self._roots.terms()))
            self._totals = self._totals.to(device)

    def _absorb(self, rows: Tensor, ends: Tensor | None) -> Tensor:
        if len(rows) == 0:
            return rows.sum(-1)
        if self.memory == "shared":
            variances = self._roots.add(rows.flatten(0, 1)[None], group=rows.shape[1])
            variances = variances.reshape(rows.shape[:2])
        else:
            ends = ends.to(rows.device).T if ends is not None and ends.any() else None
            variances = self._roots.add(rows.transpose(0, 1), ends).T.contiguous()
        return from_array(self._in_form(variances))

    def _in_form(self, variances: Array) -> Array:
        if self.form == "elliptical":
            return variances
        return variances.log1p() if isinstance(variances, Tensor) else np.log1p(variances)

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
            self._replacements += 1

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


def _over_mean(raw: Array, count: Array, total: Array) -> Array:
    return raw / (total + (total == 0)) * count  # a total of 0 is a sum of zeros


def _result(bonuses: Array, sound: Tensor | None, x: Tensor) -> Tensor:
    if not isinstance(bonuses, Tensor):
        return torch.from_numpy(bonuses.astype(_NUMPY_TYPES.get(x.dtype, np.float32)))
    bonuses = bonuses if sound is None else torch.where(sound, bonuses, math.nan)
    return bonuses.to(result_dtype(x))  # type: ignore[no-any-return]


def _as_mask(value: Any, name: str, shape: tuple[int, ...], late: LateChecks | None) -> Tensor:
    """Booleans, or the zeros and ones that rollout buffers keep."""
    if isinstance(value, Tensor):
        mask = for_float64(value)
    else:
        array = np.array(value)
        mask = torch.from_numpy(array) if array.dtype == bool else as_tensor(value, name)
    if mask.ndim == 0 and tuple(shape) == (1,):
        mask = mask[None]
    if mask.shape != shape:
        raise _bad_mask(name, shape, mask.tolist(), tuple(mask.shape))
    if mask.dtype == torch.bool:
        return mask
    if late is not None and checks_late(mask):
        late.add(mask, functools.partial(_require_flags, f"{name} of an earlier call", shape))
    else:
        _require_flags(name, shape, mask.tolist())
    return mask.bool()


def _require_flags(name: str, shape: tuple[int, ...], values: list[Any]) -> None:
    if not set(np.ravel(values).tolist()) <= {0, 1}:
        raise _bad_mask(name, shape, values, tuple(shape))


def _bad_mask(name: str, shape: tuple[int, ...], values: Any, found: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"{name} is {reprlib.repr(values)}, of shape {found}. Pass True or False for each "
        f"environment, in shape {tuple(shape)}."
    )
