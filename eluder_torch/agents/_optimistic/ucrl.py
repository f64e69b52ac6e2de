"""UCRL-Eluder."""

from typing import Any

from ..._covariance.recognise import Kernel
from ..._rollout.agent import Env, Policy
from ..._util.checks import TensorLike
from .._episodic import EpisodicAgent, Transitions
from .._models.gp_model import GaussianProcessModel
from .._models.linear_models import LinearQuadraticModel
from .._optimism import scale_label
from .._planners import CrossEntropy
from .confidence_sets import ContinuousOptimism, FiniteOptimism, Optimism, TabularOptimism


class UCRLEluder(EpisodicAgent):
    """Osband's Algorithm 2: follow the best policy of the most rewarding plausible environment.

    An environment is plausible if its rewards and its transitions are each within √β of the
    least-squares fit, in the norm of the steps seen so far. Build one with `finite` (exact),
    `tabular` (a relaxation), `linear` or `gp` (heuristics).

    At the default scale, the theory's, the tabular form does no better than random actions in
    10,000 steps of RiverSwim. To learn a task, use `PSRL`, or pass a `confidence_scale` near 0.01.

    Examples:
        >>> et.agents.UCRLEluder.tabular(et.envs.RiverSwim(), confidence_scale=0.01)
        <UCRL-Eluder (tabular: relaxation, confidence_scale=0.01)>
    """

    _KNOWLEDGE = "_optimism"

    def __init__(self, _optimism: Optimism, _seed: int = 0) -> None:
        if not isinstance(_optimism, Optimism):
            raise TypeError("Build a UCRLEluder with .finite, .tabular, .linear or .gp.")
        super().__init__(_optimism.planner._spaces, _optimism.planner.horizon, _seed)
        self._optimism = _optimism

    @classmethod
    def finite(
        cls,
        env: Env,
        transitions: TensorLike,
        rewards: TensorLike,
        *,
        reward_noise: float,
        delta: float = 0.05,
        confidence_scale: float = 1.0,
        horizon: int | None = None,
        seed: int = 0,
    ) -> "UCRLEluder":
        """The paper's algorithm exactly, by trying each pair of candidates in the two sets.

        Args:
            env: An environment with discrete spaces.
            transitions: Candidates, shape (M, states, actions, states). What a row lacks of 1 is
                the chance that the episode terminates.
            rewards: Candidates for the mean rewards, shape (L, states, actions).
            reward_noise: σ², where the rewards' noise is σ-sub-Gaussian.
            delta: δ, the chance that the confidence sets ever miss the truth, at scale 1.
            confidence_scale: Multiplies the sets' radii. 1 is the theory, which explores for a very
                long time; less gives up its guarantee.
            horizon: The length of an episode; by default, the environment's limit or else 200.
            seed: Seeds the agent's own generator.

        Returns:
            An agent that has seen nothing yet.
        """
        sets = FiniteOptimism(
            env, transitions, rewards, reward_noise, horizon, delta, confidence_scale
        )
        return cls(sets, seed)

    @classmethod
    def tabular(
        cls,
        env: Env,
        *,
        reward_range: tuple[float, float] | None = None,
        reward_noise: float | None = None,
        delta: float = 0.05,
        confidence_scale: float = 1.0,
        horizon: int | None = None,
        seed: int = 0,
    ) -> "UCRLEluder":
        """Extended value iteration. Each pair gets the whole of β, which holds the paper's set.

        Args:
            env: An environment with discrete spaces.
            reward_range: The least and the greatest mean reward. By default it is (0, 1), widened
                to fit the rewards seen.
            reward_noise: σ², where the rewards' noise is σ-sub-Gaussian. By default, that of
                rewards which stay within the range.
            delta: δ, the chance that the confidence sets ever miss the truth, at scale 1.
            confidence_scale: Multiplies the sets' radii. 1 is the theory, which explores for a very
                long time; less gives up its guarantee.
            horizon: The length of an episode; by default, the environment's limit or else 200.
            seed: Seeds the agent's own generator.

        Returns:
            An agent that has seen nothing yet.
        """
        sets = TabularOptimism(env, reward_range, reward_noise, horizon, delta, confidence_scale)
        return cls(sets, seed)

    @classmethod
    def linear(
        cls,
        env: Env,
        *,
        noise: float = 0.01,
        reward_noise: float = 0.01,
        prior_scale: float = 1.0,
        state_bound: float | None = None,
        norm_bound: float = 2.0,
        delta: float = 0.05,
        confidence_scale: float = 1.0,
        horizon: int | None = None,
        lookahead: int = 5,
        samples: int = 100,
        rounds: int = 3,
        seed: int = 0,
    ) -> "UCRLEluder":
        """`CrossEntropy` also chooses where in `LinearQuadraticModel`'s bands each step lands.

        Args:
            env: An environment with Box spaces and bounded actions, whose episodes never terminate.
            noise: The variance of the noise on each coordinate of the state.
            reward_noise: The variance of the noise on the rewards.
            prior_scale: The prior spread of the entries of the dynamics and of the cost around 0.
            state_bound: The radius of the ball onto which states are projected; by default, the
                environment's, if it declares one.
            norm_bound: A bound on the norm of each output's weights, in units of the prior's
                spread.
            delta: δ, the chance that the confidence sets ever miss the truth, at scale 1.
            confidence_scale: Multiplies the sets' radii. 1 is the theory, which explores for a very
                long time; less gives up its guarantee.
            horizon: The length of an episode; by default, the environment's limit or else 200.
            lookahead: How many steps each tried sequence of actions has.
            samples: How many sequences are tried in a round. The best tenth shape the next.
            rounds: How many rounds the search takes at each step.
            seed: Seeds the agent's own generator.

        Returns:
            An agent that has seen nothing yet.
        """
        model = LinearQuadraticModel(
            env,
            noise=noise,
            reward_noise=reward_noise,
            prior_scale=prior_scale,
            state_bound=state_bound,
        )
        search = CrossEntropy(
            env, horizon=horizon, lookahead=lookahead, samples=samples, rounds=rounds
        )
        return cls(ContinuousOptimism(model, search, norm_bound, delta, confidence_scale), seed)

    @classmethod
    def gp(
        cls,
        env: Env,
        *,
        kernel: Kernel | None = None,
        feature_count: int = 200,
        noise_share: float | None = None,
        norm_bound: float = 2.0,
        delta: float = 0.05,
        confidence_scale: float = 1.0,
        horizon: int | None = None,
        lookahead: int = 30,
        samples: int = 100,
        rounds: int = 2,
        seed: int = 0,
    ) -> "UCRLEluder":
        """As `linear`, within the bands of `GaussianProcessModel`.

        Args:
            env: An environment with Box observations, and discrete or bounded actions.
            kernel: An RBF or Matérn kernel on the rows (state, action), whose smoothness and
                lengthscales are kept. By default one is fitted.
            feature_count: How many random Fourier features approximate it.
            noise_share: The noise variance as a share of each output's prior variance, if it is
                known.
            norm_bound: A bound on the norm of each output's weights, in units of the prior's
                spread.
            delta: δ, the chance that the confidence sets ever miss the truth, at scale 1.
            confidence_scale: Multiplies the sets' radii. 1 is the theory, which explores for a very
                long time; less gives up its guarantee.
            horizon: The length of an episode; by default, the environment's limit or else 200.
            lookahead: How many steps each tried sequence of actions has.
            samples: How many sequences are tried in a round. The best tenth shape the next.
            rounds: How many rounds the search takes at each step.
            seed: Seeds the features and the agent's own generator.

        Returns:
            An agent that has seen nothing yet.
        """
        model = GaussianProcessModel(
            env, kernel=kernel, feature_count=feature_count, noise_share=noise_share, seed=seed
        )
        search = CrossEntropy(
            env, horizon=horizon, lookahead=lookahead, samples=samples, rounds=rounds
        )
        return cls(ContinuousOptimism(model, search, norm_bound, delta, confidence_scale), seed)

    @property
    def label(self) -> str:
        sets = self._optimism
        return f"UCRL-Eluder ({sets.name}: {sets.status}, {scale_label(sets.scale)})"

    def metrics(self) -> dict[str, float]:
        return self._optimism.metrics()

    def _plan(self, first_state: Any) -> Policy:
        return self._optimism.plan(first_state, self._episodes + 1, self._rng)

    def _learn(self, steps: Transitions) -> None:
        self._optimism.update(steps)

    def _identity(self) -> list[Any]:
        return ["UCRL-Eluder", self._optimism.name]
