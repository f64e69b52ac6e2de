"""Load an agent's state whole or not at all."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._io.states import require_stamp
from .._rollout.agent import Agent


class StoredAgent(Agent):
    @abstractmethod
    def _load(self, state: dict[str, Any]) -> None: ...

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a saved state. One that does not fit leaves the agent as it was.

        Args:
            state: The `state_dict` of an agent that was built with the same arguments.
        """
        before = self.state_dict()
        require_stamp(state, before["identity"], before["format_version"])
        try:
            self._load(state)
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError) as error:
            self._load(before)
            raise ValueError(
                f"state does not fit this agent ({type(error).__name__}: {error}). Pass the whole "
                "state_dict of one that was built with the same arguments."
            ) from error


def as_plain(values: Any) -> Any:
    """Arrays as tensors, which load with weights_only=True."""
    return [torch.tensor(v) if isinstance(v, np.ndarray) else v for v in values]


def as_arrays(values: Any) -> Any:
    return [v.cpu().numpy().copy() if isinstance(v, Tensor) else v for v in values]
