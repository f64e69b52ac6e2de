"""A LightningModule whose steps need no data."""

import itertools
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningModule


class _EmptyBatches:
    """Endless empty batches. Having a state dict tells Lightning that resuming loses nothing."""

    def __iter__(self) -> Iterator[int]:
        return itertools.repeat(0)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class SteppedModule(LightningModule):
    def train_dataloader(self) -> _EmptyBatches:
        return _EmptyBatches()

    def setup(self, stage: str) -> None:
        name, trainer = type(self).__name__, self.trainer
        if trainer.world_size > 1:
            raise ValueError(
                f"{name} is one sequential process, but the Trainer has {trainer.world_size}. "
                "Pass devices=1, and run seeds side by side."
            )
        # A time limit sets max_epochs to −1, as does a user who asks for an endless run.
        limited = isinstance(trainer.limit_train_batches, int) or trainer.max_epochs == -1
        if trainer.max_steps < 0 and not limited:
            raise ValueError(
                f"{name} has no epochs, so this Trainer would never stop. Pass max_steps."
            )
