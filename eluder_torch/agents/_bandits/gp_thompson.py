"""GP Thompson sampling."""

import math
from typing import Literal

import torch
from torch import Tensor

from ..._covariance.recognise import Kernel
from ..._domain.box import Box
from ..._domain.moves import slid
from ..._util.checks import TensorLike
from .ask_and_tell import Offer, with_context
from .bandit import Bandit
from .schedules import Schedule

_BOX_SAMPLE, _NEAR_BEST = 384, 128


class GPThompson(Bandit):
    """Choose the maximum of a draw from the posterior, with a new draw for each point asked for.

    It maximises mean + √β·(draw − mean). The draw is exact and joint over the arms. On a box it is
    over about 500 new points a round, some of them near the best so far.

    Args:
        domain: Arms (N, d), or an `et.Box`.
        kernel: A GPyTorch kernel on rows (arm, context). None is their inner product. If you train
            it, the agent notices.
        noise: The noise variance.
        beta: A number, where 1 is the posterior itself; or "igp" for the frequentist form,
            (norm_bound + noise_std·√((gain + 2·log(2/δ))/noise))².
        delta: For "igp": δ, the chance that its guarantee fails.
        norm_bound: For "igp": a bound on the function's RKHS norm.
        noise_std: For "igp": the noise is this sub-Gaussian. By default, √noise.
        confidence_scale: Multiplies √β. Any value below 1 gives up the guarantee.
        context_dim: How many columns of context follow the arm's. In an environment they are the
            observation, which 0 ignores.
        prior_mean: The GP's constant mean.
        refit_every: Fit a copy of the kernel, and the mean, after each this many values.
        seed: Seeds the agent's own generator.

    Examples:
        >>> env = et.envs.GPBandit(50)
        >>> agent = et.agents.GPThompson(env.arms, kernel=et.kernels.RBF(0.2), noise=0.01)
        >>> bool(et.run(agent, env, episodes=60).regret[-10:].mean() < 0.1)
        True
    """

    _NAME = "GP Thompson sampling"
    _MOST_STEPS = 2048  # a joint draw is cubic in the arms

    def __init__(
        self,
        domain: TensorLike | Box,
        *,
        kernel: Kernel | None,
        noise: float,
        beta: float | Literal["igp"] = 1.0,
        delta: float = 0.05,
        norm_bound: float | None = None,
        noise_std: float | None = None,
        confidence_scale: float = 1.0,
        context_dim: int = 0,
        prior_mean: float = 0.0,
        refit_every: int | None = None,
        seed: int = 0,
    ) -> None:
        schedule = Schedule(beta, ("igp",), noise, delta, norm_bound, noise_std, confidence_scale)
        schedule.delta /= 2
        super().__init__(
            domain, kernel, noise, schedule, context_dim, prior_mean, refit_every, seed
        )

    def _band(self, offer: Offer) -> float:
        return self._schedule.radius(1, 1, self._evidence.gain)

    def _normal(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._rng.standard_normal(shape)).to(self._like)

    def _choose(self, count: int, offer: Offer) -> Tensor:
        evidence = self._evidence
        factor = evidence.factor()
        rows = self._box_rows(offer.context) if offer.rows is None else offer.rows
        by_prior = offer.pinned and not factor.covariance.explicit
        measured = evidence.pool_indices(evidence.points) if by_prior else None
        if measured is None:
            root = factor.root(rows)
            deviations = root @ self._normal(root.shape[1], count)
        else:
            # Matheron's rule corrects a draw from the prior, whose root is computed only once.
            prior = evidence.prior_root() @ self._normal(len(rows), count)
            noise = evidence.noises.sqrt()[:, None] * self._normal(len(measured), count)
            deviations = prior - factor.mean(prior[measured] + noise, None)
        mean = self._mean(factor, None if offer.pinned else rows)
        draws = mean[:, None] + self._band(offer) * deviations
        return rows[self._closed_off(draws, rows).argmax(0)]

    def _box_rows(self, context: Tensor) -> Tensor:
        box, rows = self._box, self._box_sample(_BOX_SAMPLE, context)
        assert box is not None
        if len(self):
            # Towards other feasible points, which keeps linear constraints; at every scale.
            best = rows[self._mean(self._evidence.factor(), rows).argmax()]
            others = rows[torch.from_numpy(self._rng.integers(len(rows), size=_NEAR_BEST))]
            shares = torch.from_numpy(self._rng.uniform(math.log(0.005), 0, (_NEAR_BEST, 1))).exp()
            start, ends = best[: box.dim].expand(_NEAR_BEST, -1), others[:, : box.dim]
            near = slid(box, start, box._between(start, ends, shares.to(rows)))
            rows = torch.cat([rows, with_context(near[box.contains(near)], context)])
        rows[:, : box.dim] = rows[:, : box.dim].to(self._dtype)
        return rows
