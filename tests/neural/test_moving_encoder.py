"""A lifelong bonus under an encoder that learns is rebuilt, or refused."""

import io
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from pytest import approx
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import eluder_torch as et
from eluder_torch.wrappers import BonusReward, SB3BonusReward, VectorBonusReward

FIXTURES = Path(__file__).parents[1] / "fixtures"
PLACES = np.sin(np.arange(12.0) ** 2).reshape(4, 3)
NOISE = 0.01


class Places(gymnasium.Env):
    """Each action leads to a place of its own."""

    observation_space, action_space = (
        gymnasium.spaces.Box(-1, 1, (3,), float),
        gymnasium.spaces.Discrete(4),
    )

    def reset(self, *, seed=None, options=None):
        return PLACES[0].copy(), {}

    def step(self, action):
        return PLACES[action].copy(), 0.0, False, False, {}


def network():
    with torch.random.fork_rng([]):
        net = torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Tanh()).double()
    torch.nn.utils.vector_to_parameters(
        torch.arange(64.0).double().square().sin(), net.parameters()
    )
    return net


def move(net, size, seed=0):
    """Through `.data`, which leaves no mark on the parameters' version counters."""
    generator = torch.Generator().manual_seed(seed)
    for weight in net.parameters():
        weight.data += size * torch.randn(weight.shape, generator=generator)


KINDS = {
    BonusReward: Places,
    VectorBonusReward: lambda: SyncVectorEnv([Places]),
    SB3BonusReward: lambda: DummyVecEnv([Places]),
}


def wrapped(
    encoder, kind=BonusReward, memory="lifelong", bonus=None, inside=lambda e: e, **options
):
    bonus = bonus or et.ExplorationBonus(16, noise=NOISE, form="elliptical", memory=memory)
    env = kind(inside(KINDS[kind]()), bonus, encoder, **options)
    env.reset()
    return env


def visit(env, *places):
    single = isinstance(env, BonusReward)
    return [np.ravel(env.step(at if single else np.array([at]))[1])[0] for at in places][-1]


def deserved(net, seen, place):
    rows = net(torch.from_numpy(PLACES)).detach().numpy()
    return rows[place] @ np.linalg.solve(
        NOISE * np.eye(16) + rows[seen].T @ rows[seen], rows[place]
    )


@pytest.mark.parametrize("memory", ["lifelong", "shared"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_moved_encoder_is_refused_by_default_and_nothing_changes(kind, memory):
    env = wrapped(net := network(), kind, memory)
    visit(env, *[1] * 5)
    weights = {name: weight.clone() for name, weight in net.state_dict().items()}
    move(net, 0.1)
    with pytest.raises(ValueError, match=r"encoder has changed.*Pass keep"):
        visit(env, 1)
    net.load_state_dict(weights)
    assert visit(env, 1) == approx(deserved(net, [1] * 5, 1))


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_moved_encoder_is_followed_from_the_kept_steps(kind, hidden):
    net = network()
    env = wrapped((lambda x: net(x.mul_(2) / 2)) if hidden else net, kind, keep=6)
    visit(env, 3, 2, *[1] * 5)
    move(net, 0.1)
    assert visit(env, 1) == approx(deserved(net, [2] + [1] * 5, 1))
    move(net, 0.1, seed=1)
    assert visit(env, 0) == approx(deserved(net, [1] * 6, 0))


def test_small_steps_of_training_keep_the_bonus_close_and_seldom_rebuild():
    net, encoded = network(), []
    env = wrapped(lambda x: encoded.append(len(x)) or net(x), keep=1000)
    seen, errors = [], []
    for step, place in enumerate(np.random.default_rng(0).integers(3, size=300).tolist()):
        errors.append(abs(visit(env, place) / deserved(net, seen, place) - 1))
        seen.append(place)
        move(net, 5e-4, step)
    # Only a sample of the past is watched, so a single bonus may pass the 10% that it allows.
    assert np.mean(errors) < 0.1
    assert max(errors) < 0.5
    assert 0 < sum(count > 1 for count in encoded) < 50


def test_a_users_own_rebuild_is_accepted():
    env = wrapped(net := network())
    visit(env, 1, 2)
    move(net, 0.1)
    env.bonus.rebuild(net(torch.from_numpy(PLACES[[1, 2], None])))
    assert visit(env, 1) == approx(deserved(net, [1, 2], 1))


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_wrapper_follows_an_encoder_that_moved_meanwhile(kind):
    first = wrapped(network(), kind, keep=9)
    visit(first, 1, 2, 1)
    torch.save(first.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    with pytest.raises(ValueError, match="3 steps, but keep is 2"):
        wrapped(network(), kind, keep=2).load_state_dict(state)
    move(net := network(), 0.1)
    second = wrapped(net, kind, keep=9, scale=lambda n: n)
    second.load_state_dict(state)
    assert visit(second, 1) == approx(3 * deserved(net, [1, 2, 1], 1))


def test_a_stored_wrapper_of_version_1_loads():
    """Saved by `wrapped(network(), keep=9)` after the places 1, 2 and 1."""
    move(net := network(), 0.1)
    env = wrapped(net, keep=9, scale=lambda steps: steps)
    env.load_state_dict(torch.load(FIXTURES / "bonus-wrapper-v1.pt", weights_only=True))
    assert visit(env, 2) == approx(3 * deserved(net, [1, 2, 1], 2))


@pytest.mark.parametrize("way", ["loaded", "shared"])
def test_a_history_that_came_from_elsewhere_is_not_thrown_away(way):
    first = wrapped(net := network(), keep=9)
    visit(first, 1, 1)
    second = wrapped(net, bonus=first.bonus if way == "shared" else None, keep=9)
    if way == "loaded":
        second.bonus.load_state_dict(first.bonus.state_dict())
    assert visit(second, 1) == approx(deserved(net, [1, 1], 1))
    move(net, 0.1)
    with pytest.raises(ValueError, match="loaded, replaced or shared"):
        visit(second, 1)
    second.rebuild()
    assert visit(second, 1) == approx(deserved(net, [1], 1))


@pytest.mark.parametrize(
    ("kind", "normalizer", "switch"),
    [
        (BonusReward, gymnasium.wrappers.NormalizeObservation, "update_running_mean"),
        (VectorBonusReward, gymnasium.wrappers.vector.NormalizeObservation, "update_running_mean"),
        (SB3BonusReward, VecNormalize, "training"),
    ],
)
def test_a_normaliser_inside_is_refused_while_it_moves(kind, normalizer, switch):
    env = wrapped(network(), kind, inside=normalizer)
    with pytest.raises(ValueError, match="inside the normaliser"):
        visit(env, 1)
    setattr(env.venv if kind is SB3BonusReward else env.env, switch, False)
    assert visit(env, 1, 1, 1) == approx(1 / 2, rel=0.01)


def test_nested_observations_and_text_are_kept_and_encoded_again():
    def nested(env):
        return gymnasium.wrappers.TransformObservation(env, lambda x: {"a": (x, "text")}, None)

    net = network()
    env = wrapped(lambda x: net(x["a"][0][: len(x["a"][1])]), inside=nested, keep=9)
    visit(env, 1, 2, 3)
    move(net, 0.1)
    assert visit(env, 2) == approx(deserved(net, [1, 2, 3], 2))
