"""What a run returns."""

import os
from dataclasses import dataclass

import torch
from torch import Tensor

from .._io.drawing import BLUE, drawing


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What `et.run` recorded. Each tensor has shape (episodes,), and is float64 unless stated.

    Attributes:
        returns: The sum of the rewards.
        regret: The best expected return, less that of what the agent did. NaN where unknown.
        regret_kind: "exact", "estimate", or "unknown" if some episode's is missing.
        steps: The episodes' lengths, as integers.
        metrics: The agent's own numbers. The library's agents give "information_gain", which is
            cumulative, and "width", the mean uncertainty where the episode went, before
            learning from it. The gain is of a bandit's told points, of a table's one-hot pairs at
            noise 1, of other dynamics for one output, or of KOVI's and F-LSVI's regression. The
            width is 2√β·deviation for GP-UCB, the draw's deviation for Thompson sampling,
            1/√(1 + visits) for tabular PSRL, the next state's deviation for other PSRL, the
            diameter of the set of transitions for UCRL-Eluder, and the bonus for KOVI and F-LSVI.
        label: The agent's algorithm and its form.

    Examples:
        >>> env = et.envs.RiverSwim()
        >>> result = et.run(et.agents.PSRL.tabular(env), env, episodes=3)
        >>> result.steps.tolist(), result.regret_kind
        ([20, 20, 20], 'exact')
    """

    returns: Tensor
    regret: Tensor
    regret_kind: str
    steps: Tensor
    metrics: dict[str, Tensor]
    label: str

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Write a figure of the returns, the cumulative regret and the agent's metrics.

        Args:
            path: The file to write. Its suffix, such as .png or .pdf, chooses the format.
        """
        curves = {"return": self.returns}
        if self.regret_kind != "unknown":
            curves[f"cumulative regret ({self.regret_kind})"] = self.regret.cumsum(0)
        curves.update({name.replace("_", " "): values for name, values in self.metrics.items()})
        count = len(self.returns)
        episodes, across = torch.arange(1, count + 1), min(2, len(curves))
        down = -(-len(curves) // across)
        with drawing(path, self.label, 4.5 * across, 2.8 * down + 0.4) as figure:
            for number, (name, values) in enumerate(curves.items(), 1):
                axes = figure.add_subplot(down, across, number)
                if name in ("return", "width") and count >= 100:
                    window = count // 25
                    axes.plot(episodes, values, ".", color=BLUE, alpha=0.25, ms=3)
                    means = values.unfold(0, window, 1).mean(1)
                    axes.plot(episodes[window - 1 :], means, color=BLUE)
                    name = f"{name}, and mean of last {window}"
                else:
                    axes.plot(episodes, values, ".-" if count < 100 else "-", color=BLUE)
                axes.set(xlabel="episode", ylabel=name)
                axes.xaxis.get_major_locator().set_params(integer=True)
                axes.grid(alpha=0.3)

    def __repr__(self) -> str:
        regret = f"regret {self.regret.sum():.6g} ({self.regret_kind})"
        known = self.regret_kind != "unknown"
        mean = f", mean return {self.returns.mean():.6g}" if len(self.returns) else ""
        return (
            f"Run({self.label}: {len(self.returns)} episodes{mean}, "
            f"{regret if known else 'regret unknown'})"
        )


def weakest_kind(kinds: set[str]) -> str:
    return next((kind for kind in ("unknown", "estimate") if kind in kinds), "exact")
