"""Least-squares value iteration over a general function class."""

import math
import reprlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..._covariance.forms import Features
from ..._covariance.recognise import as_scalar_covariance
from ..._dimension.classes import FiniteClass, FunctionClass, RKHSBall, require_class
from ..._dimension.parametric import LinearClass, ParametricClass, QuadraticClass
from ..._rollout.agent import Array, Env
from ..._util.checks import as_number, as_points
from ..._util.modes import detached
from .class_estimators import (
    BallEstimator,
    NonlinearEstimator,
    Sampling,
    TableEstimator,
    tangent_features,
)
from .kovi import merged_gain
from .value_iteration import Estimator, ValueIteration


class FLSVI(ValueIteration):
    """F-LSVI (Wang et al., 2020): least squares over a class, plus its width on a subsample.

    A point's sensitivity is the largest (f(z) − f′(z))²/max(‖f − f′‖², β) on the data. Each is kept
    with chance `oversampling` times that, and weighted to make up. The bonus is the largest gap
    between two members within 2√β of each other on that sample. β is as for `KOVI`, squared.

    For a table, an RKHS ball, a linear class or a Frobenius quadratic one, all three are exact. For
    others the fit is a local search, and the rest comes from the class linearised at its centre.

    Args:
        env: An environment with discrete actions.
        seed: Seeds the agent's own generator.
        function_class: Any class with one output that `et.eluder_dimension` takes, holding the
            action values. It sees rows (observation, action). A `FiniteClass` has the point
            state·actions + action. With discrete observations the default is all tables.
        features: A function from such rows (n, d) to the rows that the class sees instead.
        oversampling: See above. `math.inf` keeps every point, as the paper's constants would.
        confidence_scale: Multiplies √β. The practical form has a small one.
        reward_range: As for `KOVI`, as are `delta` and `horizon`.

    Examples:
        >>> et.agents.FLSVI(et.envs.RiverSwim(), confidence_scale=0.003)
        <F-LSVI (pooled, confidence_scale=0.003)>
    """

    _NAME = "F-LSVI"

    @detached
    def __init__(
        self,
        env: Env,
        *,
        function_class: FunctionClass | None = None,
        features: Callable[[Tensor], Tensor] | None = None,
        oversampling: float = 32.0,
        confidence_scale: float = 1.0,
        reward_range: tuple[float, float] = (0.0, 1.0),
        delta: float = 0.05,
        horizon: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(env, True, reward_range, delta, confidence_scale, horizon, seed)
        if features is not None and not callable(features):
            raise TypeError(f"features is {reprlib.repr(features)}. Pass a function, or None.")
        self._features, self._tabular = features, function_class is None
        if function_class is None:
            if self._table_size is None or features is not None:
                raise ValueError(
                    "function_class is needed with features, and with observations in a Box. Pass "
                    "one such as et.RKHSBall(kernel, radius)."
                )
            function_class = RKHSBall(None, self._span * math.sqrt(self._table_size))
        require_class(function_class)
        self._class = function_class
        factor = (
            oversampling if oversampling == math.inf else as_number(oversampling, "oversampling")
        )
        self._sampling = Sampling(factor, self._rng)
        self._check_class()

    def _check_class(self) -> None:
        kind, states = self._class, self._replay.states
        if isinstance(kind, FiniteClass):
            if kind.values.shape[1:] != (self._table_size, 1) or self._features is not None:
                raise ValueError(
                    f"function_class is {kind}, but F-LSVI needs one output at each of "
                    f"{self._table_size or 'finitely many'} states and actions, and no features."
                )
            return
        x = self._with_each_action(states[:1] if len(states) else np.zeros((1, states.shape[1])))
        if isinstance(kind, ParametricClass):
            if (outputs := kind._on_all(kind._centre(x)[None], x).shape[-1]) != 1:
                raise ValueError(f"function_class has {outputs} outputs. An action value has one.")
            if isinstance(kind, LinearClass | QuadraticClass):
                inner, outer = (kind._scalar_ball(x.shape[1], outer=side) for side in (False, True))
                self._class = inner if inner.radius == outer.radius else kind
        if isinstance(self._class, RKHSBall):
            as_scalar_covariance(self._class.kernel, x)

    def _inputs(self, states: Array, actions: Array) -> Tensor:
        if isinstance(self._class, FiniteClass):
            return self._pair_numbers(states, actions)
        if self._tabular:
            return self._one_hot(states, actions)
        rows = self._coordinates(states, actions)
        if self._features is None:
            return rows
        mapped = as_points(self._features(rows), "features(rows)", batched=False).double()
        if len(mapped) != len(rows):
            raise ValueError(
                f"features returned {len(mapped)} rows for {len(rows)}. Keep them all."
            )
        return mapped

    def _gain(self, points: Tensor, counts: Tensor) -> float:
        """At the noise (range of values/radius)²; for a table, that of one-hot pairs."""
        kind = self._class
        if isinstance(kind, FiniteClass):
            return counts.log1p().sum().item()
        assert isinstance(kind, RKHSBall | ParametricClass)
        noise = (self._span / kind.radius) ** 2 / counts
        if isinstance(kind, RKHSBall):
            return merged_gain(as_scalar_covariance(kind.kernel, points), points, noise)
        return merged_gain(Features(), tangent_features(kind, points), torch.as_tensor(noise))

    def _estimator(self, points: Tensor, counts: Tensor, queries: Tensor) -> Estimator:
        kind, sampling = self._class, self._sampling
        if isinstance(kind, FiniteClass):
            beta = self._radius(2 * math.log(len(kind.values))) ** 2
            return TableEstimator(kind.values[..., 0].cpu(), points, counts, beta, sampling)
        beta = self._radius(self._metrics["information_gain"]) ** 2
        if isinstance(kind, RKHSBall):
            covariance = as_scalar_covariance(kind.kernel, queries)
            return BallEstimator(covariance, kind.radius, points, counts, queries, beta, sampling)
        assert isinstance(kind, ParametricClass)
        return NonlinearEstimator(kind, points, counts, queries, beta, sampling)
