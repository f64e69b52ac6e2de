"""GP-UCB, built afresh from the runs so far, so that the user's files are the only state."""

import torch
from torch import Tensor

from .._campaign.trials import ExhaustedError
from .._io.tables.layout import spans
from ..agents._bandits.gp_ucb import GPUCB
from .inputs.runs import Runs
from .inputs.source import Source
from .rounding import short_forms

_ENOUGH = 20  # settings measured, for estimates in any dimension


class Campaign:
    """`lack` says why there are no estimates yet, and is None once there are."""

    def __init__(self, source: Source, runs: Runs, *, minimize: bool, seed: int) -> None:
        self._box, self._placed = source.box, runs.placed
        self._agent = agent = GPUCB(
            source.domain,
            minimize=minimize,
            repeat=False,
            categorical=list(source.categories),
            seed=seed,
        )
        # Sorted, so that sorting the sheet changes nothing.
        points, measured = runs.placed.points, runs.measured
        told = _sorted(torch.column_stack([points, runs.outcomes])[measured])
        agent.tell(told[:, :-1], told[:, -1])
        seen = agent._model.observations
        wild = seen.rows[seen.gaps != 0, : told.shape[1]]
        own = torch.column_stack([points, runs.outcomes])
        doubted = (own[:, None] == wild).all(2).any(1) & measured  # far from similar runs
        self.warnings = [_for_a_sheet(runs, doubted)] if doubted.any() else []
        agent.abandon(_sorted(torch.cat([points[runs.failed], runs.placed.closed])))
        agent.add_pending(_sorted(points[runs.pending]))

        lower, upper = source.bounds
        needed = min(int((lower < upper).sum()) + 2, _ENOUGH)
        settings = len(set(map(tuple, points[measured].tolist())))
        self.lack = None
        if settings < needed:
            self.lack = f"they need outcomes at {needed} different settings, and have {settings}"
        elif len(told[:, -1].unique()) == 1:
            self.lack = "every outcome so far is the same"

    def predict(self, points: Tensor) -> tuple[Tensor, Tensor]:
        return self._agent.predict(points)

    def suggest(self, size: int) -> Tensor:
        """Points as they will be written; fewer than `size` only if no more are left."""
        chosen = self._placed.points[:0]
        while len(chosen) < size:
            try:
                point = self._agent.ask()
            except ExhaustedError:
                break
            forms = point if self._box is None else short_forms(self._box, point[0])
            # With no new form it stays pending, so that the agent looks elsewhere.
            if len(new := forms[self._is_new(forms, chosen)][:1]):
                self._agent.cancel(point)
                self._agent.add_pending(new)
                chosen = torch.cat([chosen, new])
        return chosen

    def _is_new(self, points: Tensor, chosen: Tensor) -> Tensor:
        earlier = (points[:, None] - self._placed.points).abs() <= self._placed.blur
        return ~torch.cat([earlier, points[:, None] == chosen], 1).all(2).any(1)


def _sorted(rows: Tensor) -> Tensor:
    return rows.new_tensor(sorted(rows.tolist())).reshape(rows.shape)


def _for_a_sheet(runs: Runs, at: Tensor) -> str:
    rows = [runs.rows[run] for run in at.nonzero()[:, 0]]
    outcomes = ", ".join(f"{outcome:g}" for outcome in runs.outcomes[at].tolist())
    return (
        f"Similar runs do not explain {outcomes} in {spans(rows)}, so the model allows for a slip "
        "and for a sharp local effect. Correct a slip, and write 'failed' for a run that failed."
    )
