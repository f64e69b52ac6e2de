"""What the recipes on the digits learn. Name parts to run only those: collapse active bandit."""

import statistics
import sys

from learn_exploration import runs  # it also puts train/ on the path

from train import active_learning, deep_kernel_ucb, self_supervised

from timing import header, row


def mean(values, digits=3):
    """With its standard error."""
    values = list(values)
    error = statistics.stdev(values) / len(values) ** 0.5
    return f"{statistics.mean(values):.{digits}f} ± {error:.{digits}f}"


def collapse():
    found = list(runs(self_supervised, "self_supervised", 5, "--every_n_steps=1000"))
    header("Loss", "Effective dimension", "Linear probe", "On standardised features")
    for name in ("plain", "regularized"):
        dimension = mean((run[f"{name}_effective_dimension"] for run in found), 1)
        scores = (
            mean(run[f"{name}_{key}"] for run in found) for key in ("accuracy", "standardized")
        )
        row(name, dimension, *scores)


def active():
    causes = {
        "Misclassified, of 80": "picks_misclassified",
        "Rarest class": "labels_of_rarest_class",
    }
    header("Features", "By gain", "At random", "Seeds won, of 10", *causes)
    for name, flags in {
        "last hidden layer, scored by doubt": [],
        "gradients of the head": ["--layer=null", "--noise=1"],
        "last hidden layer": ["--layer=encoder", "--noise=0.01"],
    }.items():
        found = list(runs(active_learning, "active_learning", 10, *flags))
        scores = (mean(run[key] for run in found) for key in ("accuracy", "random_accuracy"))
        won = sum(run["accuracy"] > run["random_accuracy"] for run in found)
        row(name, *scores, won, *(mean((run[key] for run in found), 1) for key in causes.values()))


def bandit():
    header("Kernel", "Regret in 800 rounds", "Accuracy in the last 100")
    for name, flags in {"trained": [], "as drawn": ["--learning_rate=0", "--steps=1"]}.items():
        found = list(runs(deep_kernel_ucb, "deep_kernel_ucb", 5, *flags))
        accuracy = mean((run["final_accuracy"] for run in found), 2)
        row(name, mean((run["regret"] for run in found), 0), accuracy)


if __name__ == "__main__":
    parts = {"collapse": collapse, "active": active, "bandit": bandit}
    for part in sys.argv[1:] or parts:
        parts[part]()
