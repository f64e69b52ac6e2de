import gymnasium as gym
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch
from pytest import approx

import eluder_torch as et
from eluder_torch import agents, envs, theory
from eluder_torch.agents import PSRL, Transitions


def steps_of(*rows):
    return Transitions(*map(np.array, zip(*rows, strict=True)))


def draws(model, count, pick):
    rng = np.random.default_rng(0)
    return np.array([pick(model.sample(rng)) for _ in range(count)])


SEEN = [(0, 1, 0.3, 1, False), (0, 1, 0.9, 1, False), (0, 1, 0.6, 0, False), (0, 1, 0.2, 0, True)]


@pytest.mark.parametrize("noise", [None, 0.25])
def test_tabular_draws_follow_the_conjugate_posterior(noise):
    model = agents.TabularModel(envs.RiverSwim(2), concentration=1.5, reward_noise=noise)
    model.update(steps_of(*SEEN))
    stay, advance, reward = draws(model, 3000, lambda m: [*m[0][0, 1], m[1][0, 1]]).T
    # Four rewards of mean 0.5, whose squared deviations sum to 0.3.
    rate = 0.01 + 0.3 / 2 + 0.01 * 4 * 0.25 / (2 * 4.01)
    student = scipy.stats.t(6, 2 / 4.01, (rate / (3 * 4.01)) ** 0.5)
    known = scipy.stats.norm(8 / 17, 17**-0.5)
    for sample, law in (
        (stay, scipy.stats.beta(1.5, 4)),
        (advance, scipy.stats.beta(2.5, 3)),
        (reward, student if noise is None else known),
    ):
        assert scipy.stats.kstest(sample, law.cdf).pvalue > 0.01


def test_a_tiny_concentration_still_gives_distributions():
    model = agents.TabularModel(envs.RiverSwim(3), concentration=1e-3)
    assert draws(model, 500, lambda m: m[0]).mean() == approx(0.25, abs=0.01)


def test_finite_draws_follow_bayes_rule():
    rng = np.random.default_rng(1)
    moves, pay = 0.8 * rng.dirichlet([3, 3], (3, 2, 2)), rng.random((2, 2, 2))
    model = agents.FiniteModel(envs.RiverSwim(2), moves, pay, reward_noise=0.5)
    model.update(steps_of(*SEEN))
    weights = moves[:, 0, 1, 1] ** 2 * moves[:, 0, 1, 0]
    fits = scipy.stats.norm.pdf([0.3, 0.9, 0.6, 0.2], pay[:, 0, 1, None], 0.5**0.5).prod(1)
    found = draws(
        model, 3000, lambda m: [*(m[0][0, 0, 0] == moves[:, 0, 0, 0]), m[1][0, 0] == pay[0, 0, 0]]
    )
    assert found.mean(0) == approx([*weights / weights.sum(), fits[0] / fits.sum()], abs=0.03)


def linear_data(count, link=lambda z: z):
    rng = np.random.default_rng(2)
    x = rng.uniform(-1, 1, (count, 2))
    y = link(x @ [[0.9], [-1.4]]) + 0.1 * rng.normal(size=(count, 1))
    rewards = -((x @ [[2, 0.5], [0.5, 1]]) * x).sum(1) + 0.1 * rng.normal(size=count)
    return x, y, Transitions(x[:, :1], x[:, 1:], rewards, y, np.zeros(count, bool))


def test_linear_draws_follow_bayesian_regression_and_skip_projected_steps():
    x, y, steps = linear_data(30)
    model = agents.LinearQuadraticModel(envs.BoundedLQR(1), prior_scale=2)
    model.update(steps)
    model.update(steps_of(([1.0], [1.0], -4.0, [3.0], False)))
    found = draws(model, 1500, lambda s: [*s.dynamics[0].tolist(), *s.cost.flatten().tolist()])
    covariance = np.linalg.inv(x.T @ x / 0.01 + np.eye(2) / 4)
    assert found[:, :2].mean(0) == approx(covariance @ x.T @ y[:, 0] / 0.01, abs=0.003)
    assert np.cov(found[:, :2].T) == approx(covariance, abs=0.1 * covariance.max())
    assert found[:, 2:].mean(0) == approx([2, 0.5, 0.5, 1], abs=0.1)


def test_a_wrapper_hides_the_state_bound():
    space = gym.spaces.Box(-300, 300, (2,), np.float64)
    env = gym.wrappers.TransformObservation(envs.BoundedLQR(), lambda state: 100 * state, space)
    assert et.run(PSRL.lqr(env), env, episodes=2).metrics["information_gain"][-1] > 10


@pytest.mark.slow
def test_generalised_linear_draws_are_laplaces():
    x, y, steps = linear_data(60, np.tanh)
    model = agents.GeneralizedLinearModel(envs.GeneralizedLinearSystem(1))
    model.update(steps)
    fit = scipy.optimize.least_squares(lambda w: np.r_[(np.tanh(x @ w) - y[:, 0]) / 0.1, w], [0, 0])
    unit = torch.eye(2, dtype=torch.float64)
    found = draws(model, 1500, lambda step: step(*unit.split(1, 1))[0].atanh()[:, 0].tolist())
    covariance = np.linalg.inv(fit.jac.T @ fit.jac)
    assert found.mean(0) == approx(fit.x, abs=0.01)
    assert np.cov(found.T) == approx(covariance, abs=0.1 * covariance.max())


@pytest.mark.parametrize("kernel", [et.kernels.RBF(0.3), et.kernels.Matern(0.3, nu=0.5)])
def test_gp_prior_draws_are_coherent_functions_with_the_kernels_covariance(kernel):
    env, x = envs.BoundedLQR(1), torch.tensor([[0, 0], [0.3, 0], [0.3, 0]], dtype=torch.float64)
    rng = np.random.default_rng(0)
    models = (
        agents.GaussianProcessModel(env, kernel=kernel, feature_count=30, seed=s) for s in range(60)
    )
    found = np.array([m.sample(rng)(*x.split(1, 1))[1].tolist() for m in models for _ in range(15)])
    assert found[:, 1] == approx(found[:, 2], abs=1e-5)
    expected = np.exp(-0.5 if isinstance(kernel, et.kernels.RBF) else -1)
    assert np.corrcoef(found.T)[0, 1] == approx(expected, abs=0.08)


def test_cross_entropy_nearly_matches_riccati_on_the_true_system():
    class Truth(agents.Model):
        def update(self, steps):
            pass

        def sample(self, rng):
            def step(s, a):
                return s + a, -(s**2 + a**2 / 2)[:, 0], torch.ones(len(s))

            step.dynamics, step.cost = [[1, 1]], [[1, 0], [0, 0.5]]
            return step

    env = envs.BoundedLQR(horizon=6, dynamics=[[1, 1]], noise=0)
    assert et.run(PSRL(Truth(env), agents.Riccati(env)), env, episodes=1).regret == 0
    searched = et.run(PSRL(Truth(env), agents.CrossEntropy(env)), env, episodes=3)
    assert 0 <= searched.regret.min() <= searched.regret.max() < 0.05
    with pytest.raises(TypeError, match="Pair the model with another planner"):
        et.run(PSRL(agents.GeneralizedLinearModel(env), agents.Riccati(env)), env, episodes=1)


def test_a_search_imagines_only_the_whole_actions_that_a_box_of_integers_allows():
    def system(states, actions):
        # Best at 0.4, which would be played as 0. Of whole numbers, 2 is best.
        peak, hill = (-50 * (actions[:, 0] - 0.4) ** 2).exp(), (-((actions[:, 0] - 2) ** 2)).exp()
        return states, 2 * peak + hill, torch.ones(len(states))

    env = envs.BoundedLQR(1)
    env.action_space = gym.spaces.Box(-3, 3, (1,), np.int64)
    policy = agents.CrossEntropy(env, lookahead=1).plan(system, np.random.default_rng(0))
    assert policy(0, np.zeros((1, 1))).tolist() == [[2]]


class Discounted(agents.Planner):
    """Written as a user would, with public names alone."""

    def __init__(self, env, discount):
        super().__init__(env)
        self.discount = discount

    def plan(self, system, rng):
        transitions, rewards = system
        values, table = np.zeros(len(rewards)), []
        for _ in range(self.horizon):
            q = rewards + self.discount * transitions @ values
            values = q.max(1)
            table.insert(0, q.argmax(1))
        return lambda step, states: table[step][states]


def test_a_users_planner_acts_has_exact_regret_and_resumes():
    def build(discount):
        return PSRL(agents.TabularModel(env), Discounted(env, discount))

    env = envs.RiverSwim(3, 8)
    agent = build(1.0)
    built_in = PSRL.tabular(env, learn_prior=False)
    found, exact = (et.run(one, env, episodes=30) for one in (agent, built_in))
    assert (found.regret_kind, agent.label) == ("exact", "PSRL (TabularModel, Discounted)")
    torch.testing.assert_close((found.returns, found.regret), (exact.returns, exact.regret))

    twin, greedy = build(1.0), build(0.0)
    for other in (twin, greedy):
        other.load_state_dict(agent.state_dict())
    later = [et.run(one, env, episodes=10, seed=1).regret for one in (agent, twin, greedy)]
    assert torch.equal(later[0], later[1])
    assert later[2].sum() > 2 * later[0].sum()


def test_a_users_parts_are_told_what_they_lack():
    class Unprepared(Discounted):
        def __init__(self):
            pass

    class Unsaved(agents.Model):
        update = sample = None

    env = envs.RiverSwim()
    with pytest.raises(TypeError, match=r"super\(\).__init__\(env\)"):
        PSRL(agents.TabularModel(env), Unprepared())
    with pytest.raises(NotImplementedError, match="Unsaved has no state_dict"):
        PSRL(Unsaved(env), Discounted(env, 1.0)).state_dict()


@pytest.mark.slow
def test_psrl_learns_riverswim_and_deep_sea():
    found = et.compare({"psrl": PSRL.tabular}, envs.RiverSwim(), episodes=300, seeds=5)
    assert found.curve("psrl")[0][-1] < 80
    sea = envs.DeepSea(8)
    assert sea.solved_at(et.run(PSRL.tabular(sea), sea, episodes=200).returns) < 180


@pytest.mark.parametrize(
    ("make", "env", "episodes"),
    [
        (PSRL.lqr, envs.BoundedLQR(4), 30),
        (PSRL.glm, envs.GeneralizedLinearSystem(horizon=10), 10),
        (lambda e: PSRL.gp(e, feature_count=32, lookahead=3), envs.BoundedLQR(1, horizon=10), 12),
    ],
)
def test_psrl_learns_to_control(make, env, episodes):
    result = et.run(make(env), env, episodes=episodes)
    assert result.regret[-4:].mean() < result.regret[:2].mean() / 4


@pytest.mark.slow
def test_psrl_swings_the_pendulum_up():
    env = gym.make("Pendulum-v1")
    agent = PSRL.gp(env, feature_count=128, samples=50, rounds=1)
    # Random actions earn about −1,200.
    assert et.run(agent, env, episodes=5).returns[-2:].max() > -400


def test_bayesian_regret_is_under_theorem_1():
    rng, totals = np.random.default_rng(0), []
    moves, pay = rng.dirichlet([0.5] * 3, (4, 3, 2)), rng.random((4, 3, 2))
    for seed in range(16):
        env = envs.TabularMDP(moves[seed // 4], pay[seed % 4], horizon=5, reward_noise=0.01)
        agent = PSRL.finite(env, moves, pay, reward_noise=0.01, seed=seed)
        totals.append(et.run(agent, env, episodes=40, seed=seed).regret)
    slope = max(theory.tabular_lipschitz(p, r, horizon=5).value for p in moves for r in pay)
    families = [
        theory.Family(et.FiniteClass(pay.reshape(4, 6)), None, 1, 0.1),
        theory.Family(et.FiniteClass(moves.reshape(4, 6, 3)), None, 1, 0.5**0.5),
    ]
    mean = torch.stack(totals).mean(0)
    assert (
        0
        < mean.sum()
        < theory.psrl_regret_bound(*families, steps=200, horizon=5, lipschitz=slope).value
    )
    assert mean[-20:].sum() < mean.sum() / 20


class Ledge(gym.Env):
    """Action 1 pays more at once, and ends the episode in the way given."""

    action_space, horizon = gym.spaces.Discrete(2, start=5), 6

    def __init__(self, ending, box):
        self.ending, self.here = ending, np.zeros(1, np.float32) if box else (0, 1)
        pair = gym.spaces.Tuple([gym.spaces.Discrete(1), gym.spaces.Discrete(1, start=1)])
        self.observation_space = gym.spaces.Box(-1, 1, (1,)) if box else pair

    def reset(self, seed=None, options=None):
        return self.here, {}

    def step(self, action):
        leaps = action == 6
        ends = [leaps and self.ending == way for way in ("terminated", "truncated")]
        return self.here, 0.9 if leaps else 0.5, *ends, {}


@pytest.mark.parametrize(("ending", "first_action"), [("terminated", 5), ("truncated", 6)])
@pytest.mark.parametrize(
    ("make", "box"),
    [
        (lambda e: PSRL.tabular(e, 1), False),  # 1 draw in 200 fears an ending, as seed 0's does
        (lambda e: PSRL.gp(e, feature_count=16, samples=30), True),
        (lambda e: agents.UCRLEluder.tabular(e, confidence_scale=0.002), False),
        (lambda e: agents.KOVI(e, pooled=True, noise=0.01, confidence_scale=0.002), False),
        (lambda e: agents.FLSVI(e, confidence_scale=0.002), False),
    ],
)
def test_terminated_and_truncated_are_told_apart(make, box, ending, first_action):
    env = Ledge(ending, box)
    agent = make(env)
    for action in [5, 5, 6] * 12:
        following, reward, *ends, _ = env.step(action)
        agent.observe(env.here, action, reward, following, *ends)
    assert agent.act(env.here) == first_action


@pytest.mark.parametrize("link", [lambda z: z**3, torch.relu], ids=["cube", "relu"])
def test_glm_learns_through_a_link_that_is_flat_at_zero(link):
    rng, truth = np.random.default_rng(0), torch.tensor([[0.7, -0.2, 0.5], [-0.4, 0.6, -0.8]])
    pairs = torch.from_numpy(rng.uniform(-1, 1, (200, 3)))
    states, actions, following = pairs[:, :2], pairs[:, 2:], link(pairs @ truth.double().T)
    model = et.agents.GeneralizedLinearModel(
        et.envs.GeneralizedLinearSystem(2), link=link, noise=1e-4
    )
    columns = states, actions, torch.zeros(200).double(), following, torch.zeros(200).bool()
    model.update(et.agents.Transitions(*(column.numpy() for column in columns)))
    assert (model.sample(rng)(states, actions)[0] - following).abs().max() < 0.05
