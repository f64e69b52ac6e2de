"""The bandits with no settings, beside BoTorch's default model with LogEI, on one thread.

Simple regret is the noiseless loss at the point that each recommends: of those measured, the one
with the best posterior mean. The defaults were chosen on seeds from 100, on Branin, Hartmann-6
and six other problems.
"""

import argparse
import json
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize, Standardize
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin, Hartmann
from botorch.utils.sampling import draw_sobol_samples
from gpytorch.mlls import ExactMarginalLogLikelihood

import eluder_torch as et

from timing import header, row


class Problem(NamedTuple):
    """To be maximised."""

    function: Callable[[torch.Tensor], torch.Tensor]
    bounds: torch.Tensor
    lowest: float
    highest: float
    evaluations: int
    noise_std: float = 0.0


def reactor(x):
    """A tilted peak and a lower one, near 10⁶, of a concentration and a pressure."""
    u, v = (x[:, 0] - 1e-4) / 9e-4, (x[:, 1] - 1e3) / 9.9e4
    peak = (-((u + v - 1) ** 2) / 0.08 - (u - v - 0.4) ** 2 / 0.2).exp()
    decoy = (-((u - 0.2) ** 2 + (v - 0.75) ** 2) / 0.04).exp()
    return 1e6 + 5e4 * (peak + 0.7 * decoy)


def problems():
    branin, hartmann = Branin(negate=True), Hartmann(6, negate=True)
    sides = torch.tensor([[1e-4, 1e3], [1e-3, 1e5]], dtype=torch.float64)
    grid = torch.cartesian_prod(*(torch.linspace(*ends, 1001).double() for ends in sides.T))
    lowest, highest = (end.item() for end in reactor(grid).aminmax())
    return {
        "Branin": Problem(branin, branin.bounds, -308.129, branin.optimal_value, 40),
        "Hartmann-6": Problem(hartmann, hartmann.bounds, 0.0, hartmann.optimal_value, 80),
        "Noisy, near 10⁶": Problem(reactor, sides, lowest, highest, 40, noise_std=2500.0),
    }


def botorch(problem, measure, seed):
    def fitted():
        scaled, standardised = Normalize(x.shape[1], bounds=bounds), Standardize(1)
        model = SingleTaskGP(x, y[:, None], input_transform=scaled, outcome_transform=standardised)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        return model, model.posterior(x).mean.detach()

    # optimize_acqf crawls along very unequal sides, whatever the model's transform.
    sides = problem.bounds.diff(dim=0)[0]
    units = sides if sides.max() > 10 * sides.min() else 1.0
    bounds = problem.bounds / units
    torch.manual_seed(seed)
    x = draw_sobol_samples(bounds, 2 * len(sides) + 2, 1, seed=seed)[:, 0]
    y = measure(x * units)
    while len(x) < problem.evaluations:
        model, means = fitted()
        criterion = LogExpectedImprovement(model, means.max() if problem.noise_std else y.max())
        new, _ = optimize_acqf(criterion, bounds, q=1, num_restarts=10, raw_samples=512)
        x, y = torch.cat([x, new]), torch.cat([y, measure(new * units)])
    return x[fitted()[1].argmax()] * units


def ours(kind):
    def campaign(problem, measure, seed):
        agent = kind(et.Box(*problem.bounds), seed=seed)
        for _ in range(problem.evaluations):
            x = agent.ask()
            agent.tell(x, measure(x))
        return agent.best()

    return campaign


METHODS = {
    "BoTorch": botorch,
    "Campaign": ours(et.agents.Campaign),
    "GPUCB": ours(et.agents.GPUCB),
    "GPThompson": ours(et.agents.GPThompson),
}


def trial(method, problem, seed):
    """The simple regret, that of the best point measured, and the CPU seconds."""
    generator, values = torch.Generator().manual_seed(seed), []

    def measure(x):
        values.append(problem.function(x.double()))
        noise = torch.randn(len(x), dtype=torch.float64, generator=generator)
        return values[-1] + problem.noise_std * noise

    start = time.process_time()
    chosen = method(problem, measure, seed)
    seconds = time.process_time() - start
    found = problem.function(chosen.double()[None]), torch.cat(values).max()
    return *(problem.highest - value.item() for value in found), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--cache", type=Path, help="a folder that keeps each finished trial")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="botorch|gpytorch|linear_operator")
    header("Problem", "Method", "Median regret", "Worst", "Best measured", "Range", "CPU seconds")
    for number, (name, problem) in enumerate(problems().items()):
        for method in options.methods:
            trials = []
            for seed in range(options.seeds):
                kept = options.cache and options.cache / f"{method}-{number}-{seed}.json"
                if kept and kept.exists():
                    trials.append(json.loads(kept.read_text()))
                    continue
                trials.append(trial(METHODS[method], problem, seed))
                if kept:
                    kept.write_text(json.dumps(trials[-1]))
            regrets, measured, seconds = zip(*trials, strict=True)
            figures = [statistics.median(regrets), max(regrets), statistics.median(measured)]
            figures += [problem.highest - problem.lowest, statistics.mean(seconds)]
            row(name, method, *(f"{figure:.3g}" for figure in figures))


if __name__ == "__main__":
    main()
