"""What GP-UCB and GP Thompson sampling share: ask and tell, contexts, and their state."""

import copy
import math
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._covariance.recognise import Kernel, require_kernel
from ..._domain.ascent import nearest_feasible
from ..._domain.box import Box
from ..._domain.listing import MOST_LISTED, finite_points
from ..._domain.rows import first_occurrences
from ..._domain.sampling import Sampler
from ..._io.states import stamped
from ..._posterior.factor import Factor
from ..._rollout.loop import LARGEST_REWARD
from ..._rollout.tables import as_array
from ..._util.checks import (
    TensorLike,
    as_count,
    as_number,
    as_points,
    as_points_like,
    as_tensor,
    require_finite,
    result_dtype,
)
from ..._util.modes import detached
from ..._util.seeds import make_generator, stream
from .._stored import Growing, StoredAgent, restore, saved
from .evidence import Evidence
from .schedules import Schedule

_STORED = {
    "evidence": "_evidence",
    "pending": Growing("_pending"),
    "generator": "_rng.bit_generator.state",
    **{name: f"_{name}" for name in ("prior_mean", "fitted_at", "width")},
}
_STORED_IF_ANY = {"abandoned": Growing("_abandoned"), "offered": Growing("_offered")}
_SAME = 1e-6  # a point still matches after a round trip through float32 or a text file
_NEAR = 0.02  # a near-repeat is within this share of each side of a box


class Offer(NamedTuple):
    """What one `ask` chooses from. Rows end with the context."""

    rows: Tensor | None  # None on a box
    pinned: bool  # whether they are the factor's pool
    context: Tensor


class AskAndTell(StoredAgent):
    _NAME: str  # part of the stored format
    _MOST_STEPS = MOST_LISTED  # the largest stepped box that is listed as arms

    @detached
    def __init__(
        self,
        domain: TensorLike | Box,
        kernel: Kernel | None,
        noise: float,
        schedule: Schedule,
        context_dim: int,
        prior_mean: float,
        refit_every: int | None,
        seed: int,
    ) -> None:
        require_kernel(kernel)
        self._box, self._arms = None, None
        if isinstance(domain, Box):
            self._box, self._dtype = domain._tightened(), domain._dtype
            self._arms, like = self._listed(self._box), domain.lower[None]
        else:
            points = _as_arms(domain, "domain")
            self._dtype = result_dtype(points)
            self._arms = like = points.to(torch.float64, copy=True)
        if self._box is not None and self._arms is None:
            self._generator = make_generator(0)
            self._sampler = Sampler(self._box, self._generator)
        self._like, self._schedule = like[:0], schedule
        self._context_dim = as_count(context_dim, "context_dim")
        self._prior_mean = float(as_array(prior_mean, "prior_mean").item())
        self._refit_every = math.inf
        if refit_every is not None:
            self._refit_every = as_count(refit_every, "refit_every", least=1)
        if refit_every is not None and kernel is None:
            raise ValueError("refit_every needs a kernel to fit. Pass one, such as Linear().")
        self._rng, self._given_kernel = stream(seed, "agent"), kernel
        self._pending = like.new_empty(0, like.shape[1] + self._context_dim)
        # Both without contexts. The offered came from `ask(arms=...)`, so count as in the domain.
        self._abandoned = self._offered = like[:0]
        self._pinned = self._arms is not None and self._context_dim == 0
        pool = self._arms if self._arms is not None and self._pinned else self._pending
        self._evidence = Evidence(kernel, as_number(noise, "noise"), pool)
        self._fitted_at, self._width = 0, math.nan

    def _listed(self, box: Box) -> Tensor | None:
        if box.steps or box.at_most:
            return finite_points(box, self._MOST_STEPS)
        # Stored states count the arms, so this rule for levels is part of their format.
        few = math.prod(map(len, box.levels.values())) <= 200_000
        return finite_points(box) if few else None

    @abstractmethod
    def _choose(self, count: int, offer: Offer) -> Tensor:
        """Rows, context included."""

    @abstractmethod
    def _band(self, offer: Offer) -> float:
        """The multiple of the deviation that is reported as the width."""

    def __len__(self) -> int:
        return self._evidence.count

    def __bool__(self) -> bool:
        return True

    @property
    def kernel(self) -> Kernel | None:
        """The kernel that was passed, or after a refit the fitted copy."""
        return self._evidence.kernel

    @property
    def pending(self) -> Tensor:
        """The points that were asked for, and are still awaited, shape (n, d)."""
        return self._plain(self._pending)

    @property
    @detached
    def gain(self) -> float:
        """The information gain of all that was told, log det(I + K/noise)."""
        return self._evidence.gain

    @detached
    def ask(
        self, count: int = 1, *, context: TensorLike | None = None, arms: TensorLike | None = None
    ) -> Tensor:
        """Propose points to measure. They are pending until told, cancelled or abandoned.

        Args:
            count: How many.
            context: This round's, shape (context_dim,).
            arms: Points (m, d) to choose from this time, in place of the domain.

        Returns:
            The points, shape (count, d).
        """
        count, offer = as_count(count, "count"), self._offer(context, arms)
        chosen = self._choose(count, offer) if count else self._pending[:0]
        self._pending = torch.cat([self._pending, chosen])
        if arms is not None:
            self._offered = _joined(self._offered, chosen)
        return self._plain(chosen)

    @detached
    def tell(self, x: TensorLike, y: TensorLike, *, context: TensorLike | None = None) -> None:
        """Record values measured at any points, in any order.

        Args:
            x: The points, shape (n, d). They need not have been asked for.
            y: The values, shape (n,).
            context: The context, shape (context_dim,), or one row for each point.
        """
        rows = self._rows(x, "x", context)
        values = as_tensor(y, "y").to(rows)
        count = rows.shape[0]
        if values.shape not in ((count,), (count, 1)) and (values.ndim, count) != (0, 1):
            raise ValueError(
                f"y has shape {tuple(values.shape)} but x has {count} points. "
                "Pass one value for each."
            )
        values = values.reshape(-1)
        if not all(abs(value) < LARGEST_REWARD for value in values.tolist()):
            require_finite(
                values, "y", "Nothing was recorded. For a failed trial, use abandon or cancel."
            )
            raise ValueError(f"y reaches {values.abs().max():g}. Rescale it to within ±1e100.")
        if count:
            self._record(rows, values)
            self._pending = self._without(rows)[0]

    @detached
    def cancel(self, x: TensorLike | None = None, *, context: TensorLike | None = None) -> None:
        """Forget pending points whose values will never come. They may be offered again.

        Args:
            x: The points, shape (n, d); by default, all that are pending.
            context: The context, shape (context_dim,), or one row for each point.
        """
        if x is None:
            self._pending = self._pending[:0]
            return
        left, missing = self._without(self._rows(x, "x", context))
        if missing:
            raise ValueError(f"x[{missing[0]}] is not pending. See agent.pending.")
        self._pending = left

    @detached
    def abandon(self, x: TensorLike, *, context: TensorLike | None = None) -> None:
        """Give up points whose trials failed. They are not offered again, in any context.

        On a box, nor is a point that has the same levels and is within 2% of each other side, on
        that side's own scale. No value is recorded, so `predict` and `gain` do not change.

        Args:
            x: The points, shape (n, d). They need not be pending.
            context: The context, shape (context_dim,), or one row for each point.

        Examples:
            >>> agent = et.agents.GPUCB([[1.0], [2.0]], kernel=None, noise=0.1, beta=4)
            >>> agent.abandon(agent.ask())
            >>> agent.ask().tolist()
            [[1.0]]
        """
        rows = self._rows(x, "x", context)
        points = rows[:, : self._like.shape[1]]
        meant = [torch.cat([self._in_domain(point), point[None]])[:1] for point in points]
        self._pending = self._without(rows)[0]
        self._abandoned = _joined(self._abandoned, torch.cat([self._like, *meant]))

    @detached
    def predict(
        self, x: TensorLike | None = None, *, context: TensorLike | None = None
    ) -> tuple[Tensor, Tensor]:
        """What the values told so far say about the function. Pending points do not count.

        Args:
            x: Points, shape (m, d); by default, a finite domain's.
            context: The context, shape (context_dim,), or one row for each point.

        Returns:
            The posterior mean and deviation, without the noise, each of shape (m,).
        """
        if x is None and self._arms is None:
            raise ValueError("The domain is a continuous box. Pass points as x.")
        rows = self._rows(self._arms if x is None else x, "x", context)  # type: ignore[arg-type]
        factor = self._evidence.factor()
        mean, deviation = self._mean(factor, rows), factor.variance(rows).sqrt()
        return mean.to(self._dtype), deviation.to(self._dtype)

    @detached
    def best(self, *, context: TensorLike | None = None) -> Tensor:
        """Of the told points that are in the domain, the one with the highest posterior mean.

        Points outside it still inform that mean. One that `ask` chose from `arms` counts as inside.

        Args:
            context: The context in which they are compared, shape (context_dim,).

        Returns:
            The point, shape (d,).
        """
        if len(self) == 0:
            raise ValueError("Nothing has been told yet, so no point is best. Call tell first.")
        rows = self._rows(self._evidence.points[:, : self._like.shape[1]], "x", context)
        order = self._mean(self._evidence.factor(), rows).argsort(descending=True, stable=True)
        for point in rows[order, : self._like.shape[1]]:
            if len(inside := self._in_domain(point)):
                return inside[0].to(self._dtype, copy=True)
        raise ValueError(
            "No point told so far is in the domain, so none is best. Tell one that ask returned."
        )

    def _in_domain(self, point: Tensor) -> Tensor:
        """The domain's point that a told one is but for rounding, shape (1, d); else (0, d)."""
        box, own, sizes = self._box, self._arms, torch.zeros_like(point)
        if box is not None:
            own = box._nearest(point[None])
            if not box.contains(own):  # rounding can also take a point off a constraint
                own = nearest_feasible(box, own[0]) if box._free.any() else own[:0]
            sizes = (box.upper - box.lower) * (box._free & ~box._mask(box.log))
        assert own is not None
        known = torch.cat([self._offered, own])
        gaps = ((known - point).abs() / sizes.add(known.abs() + point.abs() + 1e-300)).amax(1)
        return known[gaps.argmin(), None] if (gaps <= _SAME).any() else known[:0]

    def _is_open(self, rows: Tensor) -> Tensor:
        """Which rows repeat no abandoned point."""
        box, points = self._box, rows[:, : self._like.shape[1]]
        is_open = torch.ones_like(points[:, 0], dtype=torch.bool)
        for failed in self._abandoned:
            near = points == failed
            if box is not None:
                sides = (box._on_scale(box.upper) - box._on_scale(box.lower)) * box._ranged
                near |= (box._on_scale(points) - box._on_scale(failed)).abs() < _NEAR * sides
            is_open &= ~near.all(1)
        return is_open

    def _require_open(self, rows: Tensor) -> Tensor:
        if not (is_open := self._is_open(rows)).any():
            raise ValueError(
                f"The {len(self._abandoned)} abandoned points leave nothing to offer. Pass other "
                "points as arms, or build an agent on a larger domain."
            )
        return is_open

    def _closed_off(self, scores: Tensor, rows: Tensor) -> Tensor:
        """`scores`, of shape (rows, ...), at −∞ for the rows that were given up."""
        if len(self._abandoned):
            scores[~self._require_open(rows)] = -math.inf
        return scores

    def _plain(self, rows: Tensor) -> Tensor:
        points = rows[:, : self._like.shape[1]] if self._context_dim else rows
        return points.to(self._dtype, copy=True)

    def _context(self, context: TensorLike | None, count: int | None) -> Tensor:
        dim = self._context_dim
        values = self._like.new_empty(0) if context is None else as_tensor(context, "context")
        values = torch.atleast_1d(values.detach().to(self._like))
        if values.shape not in ((dim,), (1, dim), (count, dim)):
            got = "is missing" if context is None else f"has shape {tuple(values.shape)}"
            raise ValueError(f"context {got}, but context_dim is {dim}. Make them agree.")
        require_finite(values, "context", "Use finite numbers.")
        return torch.atleast_2d(values)  # type: ignore[no-any-return]

    def _rows(self, x: TensorLike, name: str, context: TensorLike | None) -> Tensor:
        points = as_tensor(x, name)
        if points.shape == self._like.shape[1:]:  # one point, not a column of them
            points = points[None]
        points = as_points_like(points, name, self._like, "the domain", batched=False)
        if self._context_dim == 0 and context is None:
            return points
        return with_context(points, self._context(context, len(points)))

    def _offer(self, context: TensorLike | None, arms: TensorLike | None) -> Offer:
        if self._pinned and context is None and arms is None:
            return Offer(self._arms, True, self._like.new_empty(1, 0))
        checked = self._context(context, None)
        if arms is not None:
            return Offer(self._rows(_as_arms(arms, "arms"), "arms", context), False, checked)
        if self._arms is None or self._pinned:
            return Offer(self._arms, self._pinned, checked)
        return Offer(with_context(self._arms, checked), False, checked)

    def _without(self, rows: Tensor) -> tuple[Tensor, list[int]]:
        """The pending points less one match for each row, and the rows that have none."""
        if torch.equal(rows, self._pending):
            return rows[:0], []
        left, missing = self._pending.cpu().numpy(), []
        for number, row in enumerate(rows.cpu().numpy()):
            gaps = (abs(left - row) / (abs(left) + abs(row) + 1e-300)).max(1)
            if len(left) and gaps.min() <= _SAME:
                left = np.delete(left, gaps.argmin(), 0)
            else:
                missing.append(number)
        return torch.from_numpy(left).to(rows.device), missing

    def _mean(self, factor: Factor, rows: Tensor | None) -> Tensor:
        values, offset = self._evidence.values.unsqueeze(1), self._prior_mean
        mean = factor.mean(values - offset if offset else values, rows).squeeze(1)
        return mean + offset if offset else mean

    def _box_sample(self, count: int, context: Tensor) -> Tensor:
        """Feasible rows, among them the best of the points that were told."""
        assert self._box is not None
        self._generator.manual_seed(int(self._rng.integers(2**63)))
        evidence = self._evidence
        best = evidence.points[evidence.values.argsort(stable=True)[-16:], : self._like.shape[1]]
        points = torch.cat([self._sampler.draw(count), best[self._box.contains(best)]])
        return with_context(points[self._require_open(points)], context)

    def _record(self, rows: Tensor, values: Tensor) -> None:
        self._evidence.record(rows, values)
        if len(self) - self._fitted_at >= self._refit_every:
            self._fitted_at = len(self)
            if (found := self._evidence.refit()) is not None:
                self._evidence.kernel, self._prior_mean = found.kernel, found.mean or 0.0

    def metrics(self) -> dict[str, float]:
        return {"information_gain": self.gain, "width": self._width}

    @property
    def label(self) -> str:
        return f"{self._NAME} ({self._schedule})"

    def state_dict(self) -> dict[str, Any]:
        """Save the measurements, pending and abandoned points, the generator and a refitted kernel.

        A kernel that you train is yours to save.

        Returns:
            Tensors and plain values, which `torch.load` opens with `weights_only=True`.
        """
        kernel = None if self.kernel is self._given_kernel else self.kernel
        arms = -1 if self._arms is None else len(self._arms)
        fitted = None if kernel is None else copy.deepcopy(dict(kernel.state_dict()))
        identity = [self._NAME, arms, self._like.shape[1], self._context_dim]
        extras = {key: rows for key, rows in saved(self, _STORED_IF_ANY).items() if len(rows)}
        return stamped(identity, fitted_kernel=fitted, **saved(self, _STORED), **extras)

    @detached
    def _load(self, state: dict[str, Any]) -> None:
        kernel: Any = self._given_kernel
        if state["fitted_kernel"] is not None:
            kernel = copy.deepcopy(kernel).to(self._like)
            kernel.load_state_dict(state["fitted_kernel"])
        self._evidence.kernel = kernel
        restore(self, _STORED | _STORED_IF_ANY, dict.fromkeys(_STORED_IF_ANY, self._like) | state)


def with_context(points: Tensor, context: Tensor) -> Tensor:
    return torch.cat([points, context.expand(len(points), -1)], 1)


def _joined(points: Tensor, rows: Tensor) -> Tensor:
    """With those of `rows` that are new, less their contexts."""
    points = torch.cat([points, rows[:, : points.shape[1]]])
    return points[first_occurrences(points)]


def _as_arms(value: TensorLike, name: str) -> Tensor:
    points = as_points(value, name, batched=False).detach()
    if len(points) == 0:
        raise ValueError(f"{name} is empty. Pass at least one point.")
    return points
