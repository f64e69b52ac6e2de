"""Gymnasium's own tasks, with default settings."""

import ast
import inspect
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import scipy.stats
import torch
from pytest import approx

import eluder_torch as et
from eluder_torch._rollout.tables import action_values
from eluder_torch.agents import FLSVI, KOVI, PSRL, TabularModel, Transitions, UCRLEluder
from eluder_torch.agents._models.learned_prior import draw_random_pairs, draw_transitions

FIXTURES = Path(__file__).parents[1] / "fixtures"
CLIFF = max(name for name in gym.registry if name.startswith("CliffWalking-"))


@pytest.mark.slow
def test_psrl_finds_the_edge_of_a_cliff_that_has_no_time_limit():
    env = gym.make(CLIFF)
    result = et.run(PSRL.tabular(env), env, episodes=140)
    assert result.steps.max() == 200
    assert result.returns[-30:].tolist() == [-13] * 30  # up, eleven across, and down


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1000, 0), (1, -1), (50, 20)])
def test_psrl_finds_a_distant_reward_in_any_units(factor, offset):
    env = gym.wrappers.TransformReward(et.envs.DeepSea(6), lambda r: factor * r + offset)
    runs = et.compare({"": PSRL.tabular}, env, episodes=80).runs[""]
    ends = [one.returns[-10:].median().item() for one in runs]
    # At 1000 the prior's scale is about one step's cost, and one seed in five is still searching.
    assert ends.count(approx(0.99 * factor + 6 * offset)) >= (3 if factor == 1000 else 5)


def sticky_door():
    """A 6×6 grid where staying at the start pays 0.05. Going right from the first row's far corner
    leads, one time in ten, into a room that pays 1 a step. All else is deterministic."""
    moves, pay = np.zeros((37, 4, 37)), np.zeros((37, 4))
    for row, column, action in np.ndindex(6, 6, 4):
        reached = np.add((row, column), [(-1, 0), (1, 0), (0, -1), (0, 1)][action]).clip(0, 5)
        moves[6 * row + column, action, reached @ (6, 1)] = 1
    moves[5, 3, [5, 36]] = 0.9, 0.1
    moves[36, :, 36], pay[36], pay[0, [0, 2]] = 1, 1, 0.05
    return et.envs.TabularMDP(moves, pay, horizon=30)


def opens_the_door(agent, env, seed, factor=1):
    """Within 400 episodes. Staying at the start returns 1.5, and the best policy 16.6."""
    blocks = (et.run(agent, env, episodes=20, seed=100 * seed + k).returns for k in range(20))
    return any(returns.mean() > 8 * factor for returns in blocks)


@pytest.mark.slow
def test_psrl_keeps_trying_a_door_that_seldom_opens():
    env = sticky_door()
    assert sum(opens_the_door(PSRL.tabular(env, seed), env, seed) for seed in range(15)) >= 14


@pytest.mark.parametrize("factor", [1, 1000])
def test_psrl_returns_to_a_door_after_a_long_run_of_bad_luck(factor):
    plain = sticky_door()
    env = gym.wrappers.TransformReward(plain, lambda reward: factor * reward)
    agent = PSRL.tabular(env, reward_scale=factor, learn_prior=True)
    states, actions = np.divmod(np.arange(144), 4)
    tries = np.where(states == 0, 50_000, 400)
    tries[5 * 4 + 3] = 15
    reached = plain._successors[states, actions, 0]  # the likeliest, so the door stayed shut
    columns = states, actions, factor * plain._rewards[states, actions], reached, states < 0
    agent.model.update(Transitions(*(column.repeat(tries) for column in columns)))
    assert opens_the_door(agent, env, 0, factor)


def test_one_failed_try_does_not_close_the_way_forward():
    model = TabularModel(et.envs.RiverSwim(), learn_prior=True)
    steps = [(0, 0, 0.005, 0, False)] * 500 + [(0, 1, 0.0, 0, False)]
    model.update(Transitions(*map(np.array, zip(*steps, strict=True))))
    rng = np.random.default_rng(0)
    assert np.mean([model.sample(rng)[0][0, 1, 0] < 0.9 for _ in range(300)]) > 0.1


@pytest.mark.parametrize(
    ("rewards", "constant"),
    [
        (np.full(50, 0.1, np.float32), True),
        (np.full(50, 1e30 / 3), True),
        (np.tile([1, 1 + 2.0**-23], 25), True),
        (np.tile([1e6 - 1, 1e6 + 1], 25), False),
    ],
)
def test_rounding_is_told_from_noise(rewards, constant):
    model, zeros = TabularModel(et.envs.RiverSwim(2), learn_prior=True), np.zeros(50, int)
    model.update(Transitions(zeros, zeros, rewards, zeros, zeros > 0))
    rng = np.random.default_rng(0)
    stays = [model.sample(rng)[0][0, 0, 0] == 1 for _ in range(40)]
    assert (np.mean(stays) > 0.8) == constant  # a pair whose pay varies is random in every way


@pytest.mark.slow
def test_passing_the_displayed_defaults_changes_nothing():
    env = et.envs.TabularMDP(np.ones((1, 3, 1)), [[-5.0, -2.0, -7.0]], horizon=20)
    for make in (PSRL.tabular, UCRLEluder.tabular, KOVI, FLSVI):
        shown = list(inspect.signature(make).parameters.values())[1:]
        typed = {each.name: ast.literal_eval(repr(each.default)) for each in shown}
        found = [et.run(make(env, **given), env, episodes=8) for given in ({}, typed)]
        assert torch.equal(found[0].returns, found[1].returns)
        if make == PSRL.tabular:
            draws = [
                make(env, **given).model.sample(np.random.default_rng(0)) for given in ({}, typed)
            ]
            assert np.array_equal(draws[0][1], draws[1][1])


@pytest.mark.parametrize("setting", ["concentration", "reward_scale"])
def test_a_setting_that_is_passed_fixes_the_prior_whatever_its_value(setting):
    env = et.envs.RiverSwim()
    agents = PSRL.tabular(env, **{setting: 1.0}), PSRL.tabular(env, learn_prior=False)
    assert torch.equal(*(et.run(agent, env, episodes=8).regret for agent in agents))


@pytest.mark.parametrize(
    ("mass", "repeats"), [(1, [1, 1, 1 / 2, 1 / 5]), (2, [1, 1, 1 / 3, 1 / 15])]
)
def test_random_pairs_follow_bayes_rule(mass, repeats):
    visits, rng = np.array([0, 1, 2, 5, 9]), np.random.default_rng(0)
    kinds = np.array([(*kind, 1) for kind in np.ndindex(2, 2, 2, 2)])  # the last pair has varied
    shares, count = np.linspace(0, 1, 11)[:, None], kinds.sum(1)
    prior = (shares**count * (1 - shares) ** (5 - count)).sum(0)
    posterior = prior * np.prod(np.array(repeats) ** kinds[:, :4], 1)
    drawn = [draw_random_pairs(visits, visits == 9, mass, rng) for _ in range(3000)]
    assert np.mean(drawn, 0) == approx(posterior @ kinds / posterior.sum(), abs=0.03)


@pytest.mark.parametrize("width", [4, 90])
def test_a_deterministic_pair_has_one_outcome(width):
    outcomes, random = np.zeros((4, width)), np.array([False, False, True, True])
    outcomes[::2, 1] = 2
    drawn = draw_transitions(outcomes, random, 1.0, np.random.default_rng(0))
    assert (drawn[0, 1], drawn[1].max()) == (1, 1)
    assert drawn.sum(1) == approx(1)


@pytest.mark.parametrize(("width", "mass"), [(4, 1.5), (90, 1.5), (4, 0.1)])
def test_transitions_follow_their_dirichlet(width, mass):
    outcomes = np.zeros((3000, width))
    outcomes[:1500, :2] = 3, 1  # the other pairs are untried
    drawn = draw_transitions(outcomes, np.ones(3000, bool), mass, np.random.default_rng(0))
    even = (4 * width / 3000) ** 2
    share = (1500 + even) / (3000 + width * even)
    tried = scipy.stats.beta(3 + mass * share, 1 + mass * (1 - share))
    assert drawn.sum(1) == approx(1, abs=1e-12)
    assert scipy.stats.kstest(drawn[:1500, 0], tried.cdf).pvalue > 0.01
    assert drawn[1500:, 0].mean() == approx(share, abs=0.04)
    assert drawn[1500:, 0].var() == approx(share * (1 - share) / (mass + 1), rel=0.1)


def test_a_large_sparse_table_has_the_values_of_plain_induction():
    rng, value = np.random.default_rng(0), np.zeros(200)
    moves = (rng.random((200, 2, 200)) < 0.02) * rng.random((200, 2, 200)) / 8
    rewards = rng.normal(size=(200, 2))
    for found in action_values(moves, rewards, 5)[::-1]:
        expected = rewards + np.einsum("sat,t->sa", moves, value)
        assert found == approx(expected)
        value = expected.max(1)


def test_a_stored_state_with_a_learned_prior_loads_whole():
    stored = torch.load(FIXTURES / "agents-v1-learned-prior.pt", weights_only=True)
    agent = PSRL.tabular(et.envs.RiverSwim(3, 4))
    agent.load_state_dict(stored)
    for key, value in agent.state_dict()["knowledge"].items():
        torch.testing.assert_close(value, stored["knowledge"][key], rtol=0, atol=0)
    assert agent.metrics() == approx({"information_gain": np.log(20 * 2), "width": 0.25})


PRACTICAL = [
    lambda env: UCRLEluder.tabular(env, confidence_scale=0.01),
    lambda env: KOVI(env, pooled=True, confidence_scale=0.01),
    lambda env: FLSVI(env, confidence_scale=0.003),
]


@pytest.mark.parametrize("make", PRACTICAL)
def test_optimistic_agents_tell_negative_rewards_apart(make):
    env = et.envs.TabularMDP(np.ones((1, 3, 1)), [[-5.0, -2.0, -7.0]], horizon=10)
    agent = make(env)
    assert et.run(agent, env, episodes=12).returns[-3:].tolist() == [-20] * 3
    resumed = make(env)
    resumed.load_state_dict(agent.state_dict())
    assert et.run(resumed, env, episodes=1).returns.item() == -20
    et.run(agent, env, episodes=1)
    assert resumed.metrics() == agent.metrics()


@pytest.mark.parametrize("make", PRACTICAL)
@pytest.mark.parametrize("rewards", [[-0.3, -0.01, -0.2], [1.05, 1.35, 1.1]])
def test_rewards_just_outside_the_default_range_are_not_clipped(make, rewards):
    env = et.envs.TabularMDP(np.ones((1, 3, 1)), [rewards], horizon=1)
    agent = make(env)
    for action in [0, 1, 2] * 3:
        agent.observe(0, action, rewards[action], 0, False, True)
    assert et.run(agent, env, episodes=5).regret.sum() == 0


def test_noise_that_was_declared_widens_nothing():
    env = et.envs.RandomMDP(reward_noise=4.0)
    agents = (
        UCRLEluder.tabular(env, reward_noise=4.0, confidence_scale=0.01, **given)
        for given in ({}, {"reward_range": (0, 1 + 1e-15)})
    )
    assert torch.equal(*(et.run(agent, env, episodes=10).regret for agent in agents))


@pytest.mark.parametrize("make", [UCRLEluder.tabular, KOVI, FLSVI])
def test_a_range_that_the_rewards_contradict_is_refused(make):
    env = et.envs.TabularMDP(np.ones((1, 2, 1)), [[-5.0, -2.0]], horizon=20)
    agent = make(env, reward_range=(0, 1))
    with pytest.raises(ValueError, match=r"reward_range is \(0, 1\).*leave it out"):
        et.run(agent, env, episodes=1)
    assert agent.metrics()["information_gain"] == 0


MAKERS = [PSRL.tabular, PSRL.lqr, PSRL.glm, PSRL.gp, PSRL.neural, KOVI, FLSVI]
MAKERS += [UCRLEluder.tabular, UCRLEluder.linear, UCRLEluder.gp]


@pytest.mark.parametrize("task", [CLIFF, "Blackjack-v1", "CartPole-v1", "Pendulum-v1"])
def test_an_agent_takes_a_task_or_names_one_that_does(task):
    env, takers, named = gym.make(task), set(), set()
    for make in MAKERS:
        try:
            make(env)
            takers.add(make.__qualname__)
        except (TypeError, ValueError) as error:
            named.add(re.findall(r"PSRL\.\w+", str(error))[-1])
    assert named
    assert named <= takers
