"""A digits classifier with two of its layers monitored: python -m train.classifier"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import lightning
import torch
from torch import Tensor, nn

import eluder_torch as et
from models.encoder import DigitsEncoder
from train import recipe


@dataclass(frozen=True)
class Config(recipe.BaseConfig):
    """Train a classifier on the digits, and measure its features as it learns.

    Args:
        steps: Optimiser steps.
        every_n_steps: Steps between measurements.
        probe_size: How many test images to measure on.
        epsilon: The scale of the eluder dimension, for features of norm 1.
    """

    steps: int
    every_n_steps: int
    probe_size: int
    epsilon: float


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(DigitsEncoder(64), nn.ReLU())
        self.head = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.encoder(x))
        return logits

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3)

    @torch.no_grad()
    def accuracy(self, x: Tensor, y: Tensor) -> float:
        return float((self(x).argmax(1) == y).double().mean())


def run(config: Config) -> dict[str, Any]:
    torch.manual_seed(config.seed)
    x, y, test_x, test_y = recipe.digits(config.seed)
    model = Classifier()
    monitor = et.training.EluderMonitor(
        ["encoder", "head"],
        test_x[: config.probe_size],
        epsilon=config.epsilon,
        normalize="rows",
        every_n_steps=config.every_n_steps,
        figure=config.out and f"{config.out}/monitor.png",
    )
    recipe.fit(model, recipe.minibatches(64, x, y), config.steps, config.out, [monitor])
    last = {name: repr(found) for name, found in monitor.latest.items()}
    return {"accuracy": model.accuracy(test_x, test_y), **last, "history": monitor.history}


def main(arguments: Sequence[str] | None = None) -> dict[str, Any]:
    config = recipe.load(Config, "classifier", arguments, steps=40)
    return recipe.report(config, run(config))


if __name__ == "__main__":
    recipe.command(main)
