"""GP-UCB."""

from typing import Literal

import torch
from torch import Tensor

from ..._covariance.recognise import Kernel
from ..._domain.ascent import ascend
from ..._domain.box import Box
from ..._posterior.factor import Factor
from ..._util.checks import TensorLike
from ..._util.clock import Clock
from .ask_and_tell import Offer, with_context
from .bandit import Bandit
from .schedules import Schedule

_BOX_SAMPLE, _STARTS = 1024, 4
_BETAS = ("srinivas", "igp")


class GPUCB(Bandit):
    """Choose the point with the highest mean + √β·deviation. Ties go to the lowest index.

    Use `ask` and `tell`, or pass it to `et.run`. Pending points lower the deviation and leave the
    mean, so a batch spreads out; on a box, so do abandoned ones. The maximum is exact on finite
    arms, and a local search on a box.

    Args:
        domain: Arms (N, d), or an `et.Box`.
        kernel: A GPyTorch kernel on rows (arm, context). None is their inner product. If you train
            it, the agent notices.
        noise: The noise variance.
        beta: A number; "srinivas" for 2·log(N·t²·π²/6δ), which suits a draw from the GP on finite
            arms; or "igp" for (norm_bound + noise_std·√((gain + 2·log(1/δ))/noise))², which suits
            any function of that RKHS norm.
        delta: δ, the chance that those two bands ever miss.
        norm_bound: For "igp": a bound on the function's RKHS norm.
        noise_std: For "igp": the noise is this sub-Gaussian. By default, √noise.
        confidence_scale: Multiplies √β. Any value below 1 gives up the guarantee.
        context_dim: How many columns of context follow the arm's. In an environment they are the
            observation, which 0 ignores.
        prior_mean: The GP's constant mean.
        refit_every: Fit a copy of the kernel, and the mean, after each this many values.
        seed: Seeds the agent's own generator.

    Examples:
        >>> line, kernel = et.Box([0], [1]), et.kernels.RBF(0.3)
        >>> agent = et.agents.GPUCB(line, kernel=kernel, noise=1e-4, beta=4)
        >>> for _ in range(10):
        ...     x = agent.ask()
        ...     agent.tell(x, -10 * (x[:, 0] - 0.3) ** 2)
        >>> round(agent.best().item(), 1)
        0.3
    """

    _NAME = "GP-UCB"

    def __init__(
        self,
        domain: TensorLike | Box,
        *,
        kernel: Kernel | None,
        noise: float,
        beta: float | Literal["srinivas", "igp"],
        delta: float = 0.05,
        norm_bound: float | None = None,
        noise_std: float | None = None,
        confidence_scale: float = 1.0,
        context_dim: int = 0,
        prior_mean: float = 0.0,
        refit_every: int | None = None,
        seed: int = 0,
    ) -> None:
        schedule = Schedule(beta, _BETAS, noise, delta, norm_bound, noise_std, confidence_scale)
        super().__init__(
            domain, kernel, noise, schedule, context_dim, prior_mean, refit_every, seed
        )
        if beta == "srinivas" and self._arms is None:
            raise ValueError(
                "beta='srinivas' counts the arms, but domain is a continuous box. Pass a number, "
                "or 'igp' with norm_bound."
            )

    def _radius(self, offer: Offer, ahead: int = 0) -> float:
        number = len(self) + self._pending.shape[0] + ahead + 1
        gain = self._evidence.gain if self._schedule.beta == "igp" else 0.0
        return self._schedule.radius(number, 0 if offer.rows is None else offer.rows.shape[0], gain)

    def _band(self, offer: Offer) -> float:
        return 2 * self._radius(offer)

    def _choose(self, count: int, offer: Offer) -> Tensor:
        evidence, chosen = self._evidence, []
        measured = with_pending = evidence.factor()
        rows = self._box_sample(_BOX_SAMPLE, offer.context) if offer.rows is None else offer.rows
        mean, waiting = self._mean(measured, None if offer.pinned else rows), self._pending
        if self._box is not None and len(self._abandoned):
            # As if pending for ever, or the next choice would be at the edge of what is closed.
            waiting = torch.cat([waiting, with_context(self._abandoned, offer.context)])
        for ahead in range(count):
            if waiting.shape[0]:
                if with_pending is measured:
                    everything = torch.arange(len(measured.pool), device=rows.device)
                    with_pending = measured.restricted(everything)
                noise = rows.new_full((len(waiting),), evidence.noise)
                evidence.extend(with_pending, waiting, noise)
            radius = self._radius(offer, ahead)
            variance = with_pending.pool_variance if offer.pinned else with_pending.variance(rows)
            scores = torch.add(mean, variance.sqrt(), alpha=radius)
            if offer.rows is None:
                waiting = self._climb(rows, scores, with_pending, radius, offer.context)
            else:
                scores = self._closed_off(scores, rows)
                waiting = rows.narrow(0, int(scores.numpy(force=True).argmax()), 1)
            chosen.append(waiting)
        return torch.cat(chosen) if count > 1 else waiting

    def _climb(
        self, rows: Tensor, scores: Tensor, with_pending: Factor, radius: float, context: Tensor
    ) -> Tensor:
        box, measured = self._box, self._evidence.factor()
        top = scores.topk(min(_STARTS, len(scores)))
        assert box is not None
        unit = (top.values[0] - scores.median()).clamp_min(1e-9 * scores.abs().max() + 1e-300)

        def score(points: Tensor) -> Tensor:
            at = with_context(points, context)
            variance = with_pending.joint(at, at).diagonal().clamp_min(1e-200)
            return self._mean(measured, at) + radius * variance.sqrt()

        def objective(points: Tensor) -> Tensor:
            return 1 + (score(points) - top.values).sum() / unit  # the starts climb independently

        starts = rows[top.indices, : box.dim]
        ends = ascend(objective, box, starts, starts[:0], 0.0, Clock(), steps=50, tolerance=1e-8)
        # Rounded now, so that the pending point is the one that the user is given.
        points = torch.cat([starts[:1], ends]).to(self._dtype).double()
        scores = score(points)
        scores[1:].masked_fill_(~self._is_open(points[1:]), -torch.inf)
        return with_context(points[scores.argmax(), None], context)
