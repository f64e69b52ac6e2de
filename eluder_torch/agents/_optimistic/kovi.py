"""Kernel optimistic least-squares value iteration."""

import math

from torch import Tensor

from ..._covariance.recognise import Kernel, as_scalar_covariance, require_kernel
from ..._posterior.make_factor import make_factor
from ..._rollout.agent import Array, Env
from ..._util.checks import as_scale
from .value_iteration import Estimator, ValueIteration


class KOVI(ValueIteration):
    """Kernel ridge regression of reward + next value at each step, plus β·deviation/√noise.

    The defaults are the paper's form (Yang et al., 2020), which does no better than random actions
    in 10,000 steps of RiverSwim. To learn a task, use `PSRL`, or pass `pooled=True` and a
    `confidence_scale` near 0.01. β is confidence_scale times the range of the values times
    √(gain + 2·log(1/δ)): the theory's first term, and no proved band.

    Args:
        env: An environment with discrete actions.
        seed: Seeds the generator that breaks ties.
        kernel: A GPyTorch kernel on rows (observation, action). With discrete observations the
            default tells all pairs apart.
        noise: The ridge λ.
        pooled: Use all steps' data at every step, as is valid if the dynamics ignore the time.
        confidence_scale: Multiplies β.
        reward_range: The least and the greatest mean reward, by which values are clipped. By
            default it is (0, 1), widened to fit the rewards seen.
        delta: δ.
        horizon: The length of an episode; by default, the environment's limit or else 200.

    Examples:
        >>> et.agents.KOVI(et.envs.RiverSwim(), pooled=True, confidence_scale=0.01)
        <KOVI (pooled, confidence_scale=0.01)>
    """

    _NAME = "KOVI"

    def __init__(
        self,
        env: Env,
        *,
        kernel: Kernel | None = None,
        noise: float = 1.0,
        pooled: bool = False,
        confidence_scale: float = 1.0,
        reward_range: tuple[float, float] | None = None,
        delta: float = 0.05,
        horizon: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(env, pooled, reward_range, delta, confidence_scale, horizon, seed)
        require_kernel(kernel)
        if kernel is None and self._table_size is None:
            raise ValueError(
                f"The observation space is {self._spaces.states.space}, so KOVI needs a kernel on "
                "rows (observation, action), such as et.kernels.Matern(0.5). PSRL.neural needs "
                "no settings."
            )
        self._kernel, self._noise = kernel, as_scale(noise, "noise")
        as_scalar_covariance(kernel, self._with_each_action(self._replay.states[:0]))

    def _inputs(self, states: Array, actions: Array) -> Tensor:
        return (self._one_hot if self._kernel is None else self._coordinates)(states, actions)

    def _estimator(self, points: Tensor, counts: Tensor, queries: Tensor) -> Estimator:
        covariance = as_scalar_covariance(self._kernel, queries)
        factor = make_factor(covariance, queries, capacity=len(points))
        gain = factor.add_checked(points, self._noise / counts).sum().item()
        radius = self._radius(gain) / math.sqrt(self._noise)

        def bonus(x: Tensor | None) -> Tensor:
            return radius * (factor.pool_variance if x is None else factor.variance(x)).sqrt()

        return Estimator(lambda targets: lambda x: factor.mean(targets[:, None], x)[:, 0], bonus)

    def _gain(self, points: Tensor, counts: Tensor) -> float:
        covariance = as_scalar_covariance(self._kernel, points)
        factor = make_factor(covariance, points[:0], capacity=len(points))
        return factor.add_checked(points, self._noise / counts).sum().item()
