"""Bayesian optimisation for the best result in the fewest runs."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from ..._campaign.acquisitions import Acquisition, expected_improvement
from ..._campaign.domain import Offer
from ..._domain.box import Box
from ..._util.checks import TensorLike, require_choice
from .bandit import Bandit


class Campaign(Bandit):
    """Choose the point with the greatest expected improvement, and never the same one twice.

    The model is `et.GaussianProcess`'s, on the domain's own scale, and the acquisition is averaged
    over its hyperparameters. The first points fill the domain. A measured, pending or failed run
    is never suggested again; on a box, nor is one within 1% of it along each continuous side.

    Args:
        domain: Candidates (N, d), or an `et.Box`.
        outcomes: "max" if higher values are better, and "min" if lower ones are.
        categorical: The columns that hold codes with no order.
        acquisition: Your own, in place of expected improvement: a differentiable function of the
            tensors `mean` and `variance` and the number `best`, which scores them entry by entry.
            With "min" it gets the values negated, so more is always better.
        seed: Seeds the agent's own generator.

    Examples:
        >>> campaign = et.agents.Campaign(et.Box([20], [80]), outcomes="min")
        >>> for _ in range(3):
        ...     x = campaign.ask(3)
        ...     campaign.tell(x, 1000 + (x[:, 0] - 40) ** 2)
        >>> round(campaign.best().item(), -1)
        40.0
    """

    _NAME = "Campaign"

    def __init__(
        self,
        domain: TensorLike | Box,
        *,
        outcomes: Literal["max", "min"] = "max",
        categorical: Sequence[int] = (),
        acquisition: Callable[[Tensor, Tensor, float], Tensor] | None = None,
        seed: int = 0,
    ) -> None:
        require_choice(outcomes, "outcomes", ("max", "min"))
        if acquisition is not None and not callable(acquisition):
            raise TypeError(
                f"acquisition is {reprlib.repr(acquisition)}. Pass a function of mean, variance "
                "and best, or None."
            )
        self._acquisition = acquisition or expected_improvement
        rule = getattr(self._acquisition, "__name__", "own acquisition").replace("_", " ")
        minimize = outcomes == "min"
        super().__init__(
            domain, rule, minimize=minimize, repeat=False, categorical=categorical, seed=seed
        )

    def _band(self, offer: Offer) -> float:
        return 4.0  # two deviations on each side

    def _choose(self, count: int, offer: Offer, waiting: Tensor) -> Tensor:
        return self._optimiser.maxima(self._after, count, offer, waiting)

    def _after(self, waiting: Tensor) -> Acquisition:
        """The best so far is an estimate, since the best measurement may have been luck."""
        model = self._model
        means = torch.atleast_2d(model.moments(torch.cat([model.observations.points, waiting]))[0])
        best = (self._sign * means.mean(0)).max().item() if means.numel() else 0.0

        def checked(mean: Tensor, variance: Tensor) -> Tensor:
            scores = self._acquisition(mean, variance, best)
            if not torch.is_tensor(scores) or scores.shape != mean.shape or scores.isnan().any():
                raise ValueError(
                    f"acquisition returned {reprlib.repr(scores)} for means of shape "
                    f"{tuple(mean.shape)}. Return a tensor of that shape, with no NaN."
                )
            return scores

        return checked
