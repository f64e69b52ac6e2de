"""The policy that is optimal for a linear system with a quadratic cost and no bounds."""

from .._util.checks import TensorLike
from ..theory._lipschitz import _riccati
from .agent import Array


class RiccatiPolicy:
    """Linear feedback for each step, clipped to the actions' bounds."""

    def __init__(
        self, dynamics: TensorLike, cost: TensorLike, horizon: int, low: Array, high: Array
    ) -> None:
        self._gains = [gain.T.cpu().numpy() for gain in _riccati(dynamics, cost, horizon)[2]]
        self._low, self._high = low, high

    def __call__(self, step: int, states: Array) -> Array:
        return (states @ self._gains[step]).clip(self._low, self._high)  # type: ignore[no-any-return]
