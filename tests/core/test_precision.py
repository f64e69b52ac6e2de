"""Every route to a gain is right, states its error, or is refused."""

import math
import warnings

import pytest
import torch

import eluder_torch as et

LINE = torch.tensor([[1, 2, 3], [2, 4, 6], [3, 6, 9], [0.125, 0.25, 0.375]], dtype=torch.float64)
REPEATS = torch.tensor([[0.3]] * 4, dtype=torch.float64)


def told(kind, x, kernel, noise, pool):
    agent = kind(
        x if pool else et.Box(x.amin(0), x.amax(0) + 1), kernel=kernel, noise=noise, beta=1
    )
    for point in x:
        agent.tell(point[None], [0.0])
    return agent.gain


def greedy(x, kernel, noise):
    return et.greedy_design(x, len(x), kernel=kernel, noise=noise).gain


ROUTES = {
    "gain": lambda x, k, noise: et.information_gain(x, kernel=k, noise=noise),
    "increments": lambda x, k, noise: et.gain_increments(x, kernel=k, noise=noise).sum(),
    "posterior": lambda x, k, noise: et.Posterior(k, noise=noise).add(x).sum(),
    "design": greedy,
    "ucb": lambda *problem: told(et.agents.GPUCB, *problem, pool=True),
    "ucb on a box": lambda *problem: told(et.agents.GPUCB, *problem, pool=False),
    "thompson": lambda *problem: told(et.agents.GPThompson, *problem, pool=True),
}


def outcome(compute):
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always", et.PrecisionWarning)
        return float(compute()), bool(caught)


def rank_one_gain(x, kernel, noise):
    return math.log1p((len(x) if kernel else x.square().sum().item()) / noise)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("x", "kernel", "noise", "warns"),
    [
        (LINE, None, 1e-12, False),
        (LINE, None, 1e-23, True),
        (REPEATS, et.kernels.RBF(1), 1e-8, False),
        (REPEATS, et.kernels.RBF(1), 1e-12, True),
    ],
)
def test_all_routes_warn_alike(route, x, kernel, noise, warns):
    gain, warned = outcome(lambda: ROUTES[route](x, kernel, noise))
    assert warned == warns
    assert gain == pytest.approx(rank_one_gain(x, kernel, noise), abs=4e-3 if warns else 1e-6)


UNRESOLVED = [(LINE, None, 1e-34), *((REPEATS, et.kernels.RBF(1), n) for n in (1e-14, 1e-20))]


@pytest.mark.parametrize("route", ["gain", "increments", "posterior", "design"])
@pytest.mark.parametrize("problem", UNRESOLVED)
def test_a_gain_that_rounding_decides_is_refused(route, problem):
    with pytest.raises(ValueError, match=r"too small for float64.*Raise noise"):
        ROUTES[route](*problem)


def test_a_bandit_on_dependent_features():
    x = [[1, 2, 3], [2, 4, 6], [3, 6, 9], [0.1, 0.2, 0.3]]
    agent = et.agents.GPUCB(x, kernel=et.kernels.Linear(), noise=1e-34, beta=1)
    with pytest.raises(ValueError, match="too small for float64"):
        agent.tell(x, [0.0] * 4)
    assert (len(agent), agent.gain) == (0, 0)


@pytest.mark.parametrize(("scale", "error"), [(1e6, 1e-6), (1e10, 1e-4)])
def test_the_bonus_is_right_or_refused(scale, error):
    bonus = et.ExplorationBonus(3, noise=1.0)
    with pytest.raises(ValueError, match="float64 cannot resolve"):
        bonus.rollout(1e12 * LINE[:, None])
    gain = bonus.rollout(scale * LINE[:, None]).sum().item()
    assert gain == pytest.approx(math.log1p(scale**2 * LINE.square().sum()), abs=error)


@pytest.mark.parametrize(
    "build",
    [
        lambda env: et.agents.KOVI(env, noise=1e-28, pooled=True),
        lambda env: et.agents.KOVI(env, kernel=et.kernels.RBF(1e4), noise=1e-14),
    ],
)
def test_other_agents(build):
    env = et.envs.RiverSwim(horizon=5)
    with pytest.raises(ValueError, match="too small for float64"):
        et.run(build(env), env, episodes=2)


@pytest.mark.parametrize("kind", [et.agents.LinearQuadraticModel, et.agents.GeneralizedLinearModel])
def test_linear_models(kind):
    env = et.envs.GeneralizedLinearSystem(1, horizon=3)
    planner = et.agents.CrossEntropy(env, lookahead=2, samples=10, rounds=1)
    with pytest.raises(ValueError, match="too small for float64"):
        et.run(et.agents.PSRL(kind(env, noise=1e-28), planner), env, episodes=1)


def test_flsvi_refuses_a_gain_that_rounding_decides():
    env = et.envs.RiverSwim(3, 4)
    agent = et.agents.FLSVI(env, function_class=et.RKHSBall(et.kernels.RBF(1e4), radius=1e9))
    with pytest.raises(ValueError, match="too small for float64"):
        et.run(agent, env, episodes=3)
