"""The rollout loop as a LightningModule."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch
from torch import nn

from .. import envs  # noqa: F401  (registers the library's ids)
from .._rollout.agent import Agent
from .._rollout.loop import Rollout
from .._rollout.result import Run
from ._stepped import SteppedModule


class AgentModule(SteppedModule):
    """Train an agent under a Lightning Trainer, whose `max_steps` counts episodes.

    It takes the same actions as `et.run`, also after resuming from a checkpoint. It logs "return",
    "regret" and "cumulative_regret" where the environment knows them, and the agent's metrics.

    Args:
        agent: An agent, or a function that makes one from the environment.
        env: A Gymnasium environment, or the id of one.
        seed: Seeds the environment's resets, as in `et.run`.

    Attributes:
        env: The environment.

    Examples:
        >>> import lightning
        >>> module = et.training.AgentModule(et.agents.PSRL.tabular, et.envs.RiverSwim())
        >>> quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
        >>> lightning.Trainer(max_steps=3, devices=1, **quiet).fit(module)
        >>> len(module.result.returns)
        3
    """

    def __init__(
        self,
        agent: Callable[[gym.Env], Agent] | Agent,
        env: gym.Env | str,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__()
        try:
            self.env = gym.make(env) if isinstance(env, str) else env
        except gym.error.Error as error:
            raise ValueError(f"env is {env!r}, which Gymnasium cannot make: {error}") from error
        made = agent(self.env) if callable(agent) and not isinstance(agent, Agent) else agent
        # Held by the rollout alone, so that a Trainer's precision cannot recast its tensors.
        self._rollout = Rollout(made, self.env, seed)
        self._cumulative_regret = 0.0
        # Lightning counts steps, and so stops and saves, only when an optimiser steps something.
        self._idle = nn.Parameter(torch.zeros(()))

    @property
    def agent(self) -> Agent:
        """The agent, with all that it has learned so far."""
        return self._rollout.agent

    @property
    def result(self) -> Run:
        """The episodes so far, those before a checkpoint included."""
        return self._rollout.result()

    def on_train_start(self) -> None:
        if self.trainer.accumulate_grad_batches != 1:
            raise ValueError(
                f"accumulate_grad_batches is {self.trainer.accumulate_grad_batches}, but an agent "
                "has no gradients, and each step must be one episode. Leave it at 1."
            )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self._idle], lr=0.0)

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        with torch.autocast(self.device.type, enabled=False):
            record = self._rollout.episode()
        self._cumulative_regret += record["regret"]
        logged = {**record, "cumulative_regret": self._cumulative_regret}
        for name, value in logged.items():
            if name != "steps" and not math.isnan(value):
                self.log(name, value, batch_size=1, prog_bar=name == "return")
        return 0 * self._idle

    def get_extra_state(self) -> dict[str, Any]:
        return self._rollout.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._rollout.load_state_dict(state)
        self._cumulative_regret = sum(self.result.regret.tolist())
