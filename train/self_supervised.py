"""Self-supervised training that collapses without the regulariser: python -m train.self_supervised

The only other loss pulls two views of an image together, which a constant encoder does best.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import lightning
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

import eluder_torch as et
from models.encoder import DigitsEncoder
from train import recipe


@dataclass(frozen=True)
class Config(recipe.BaseConfig):
    """Train one encoder without the regulariser and one with it, from the same start.

    Args:
        steps: Optimiser steps.
        weight: The regulariser's weight in the loss.
        noise: The regulariser's noise.
        every_n_steps: Steps between measurements.
        probe_size: How many test images to measure on.
        epsilon: The scale of the eluder dimension, for features of norm 1.
    """

    steps: int
    weight: float
    noise: float
    every_n_steps: int
    probe_size: int
    epsilon: float


def augmented(x: Tensor) -> Tensor:
    """Each image turned, scaled and shifted a little, with noise added."""
    affine = torch.eye(2, 3) + 0.3 * (torch.rand(len(x), 2, 3) - 0.5)
    grid = nn.functional.affine_grid(affine, [len(x), 1, 8, 8], align_corners=False)
    moved = nn.functional.grid_sample(x.view(-1, 1, 8, 8), grid, align_corners=False)
    return moved.flatten(1) + 0.1 * torch.randn_like(x)


class TwoViews(lightning.LightningModule):
    def __init__(self, weight: float, noise: float) -> None:
        super().__init__()
        self.encoder, self.weight = DigitsEncoder(32), weight
        self.regularizer = et.neural.GainRegularizer(noise=noise)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(self.encoder(x))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        first, second = self(augmented(batch[0].repeat(2, 1))).chunk(2)
        loss: Tensor = (first - second).square().sum(1).mean()
        return loss + self.weight * self.regularizer(first) if self.weight else loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3)


def probe_accuracy(model: nn.Module, seed: int, *, standardize: bool) -> float:
    """Logistic regression. Standardising its inputs magnifies whatever a collapse has left."""
    x, y, test_x, test_y = recipe.digits(seed)
    probe = make_pipeline(*[StandardScaler()] * standardize, LogisticRegression(max_iter=1000))
    probe.fit(et.neural.extract_features(model, "", x).numpy(), y.numpy())
    return float(probe.score(et.neural.extract_features(model, "", test_x).numpy(), test_y.numpy()))


def run(config: Config) -> dict[str, Any]:
    x, _, test_x, _ = recipe.digits(config.seed)
    results: dict[str, Any] = {"history": []}
    for name, weight in (("plain", 0.0), ("regularized", config.weight)):
        torch.manual_seed(config.seed)
        model = TwoViews(weight, config.noise)
        monitor = et.training.EluderMonitor(
            "encoder",
            test_x[: config.probe_size],
            epsilon=config.epsilon,
            normalize="rows",
            every_n_steps=config.every_n_steps,
            name=name,
        )
        recipe.fit(model, recipe.minibatches(64, x), config.steps, config.out, [monitor])
        results["history"] += monitor.history
        results[f"{name}_accuracy"] = probe_accuracy(model, config.seed, standardize=False)
        results[f"{name}_standardized"] = probe_accuracy(model, config.seed, standardize=True)
        results[f"{name}_effective_dimension"] = monitor.latest[name].effective_dimension
    if config.out is not None:
        monitor.history = results["history"]  # both runs in one figure
        monitor.draw(f"{config.out}/monitor.png")
    return results


def main(arguments: Sequence[str] | None = None) -> dict[str, Any]:
    config = recipe.load(Config, "self_supervised", arguments, steps=40)
    return recipe.report(config, run(config))


if __name__ == "__main__":
    recipe.command(main)
