"""The wrappers among other wrappers, and under Stable-Baselines3's learners."""

import copy
import json
import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers as single
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import vector
from pytest import approx
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecCheckNan,
    VecMonitor,
    VecNormalize,
    sync_envs_normalization,
)

import eluder_torch as et
from eluder_torch.wrappers import BonusReward, SB3BonusReward, VectorBonusReward

DOCS = Path(__file__).parents[2] / "docs" / "exploration.md"
# With one constant feature, an episode's nth step has the bonus 1/n.
BONUSES = np.array([1, 1 / 2, 1 / 3])


def car(steps=3):
    return gymnasium.make("MountainCar-v0", max_episode_steps=steps)


def counting(env, scale=1.0, bonus=None):
    """Whichever of the three wrappers fits."""
    kind = VectorBonusReward if isinstance(env, gymnasium.vector.VectorEnv) else SB3BonusReward
    kind = BonusReward if isinstance(env, gymnasium.Env) else kind
    count = getattr(env, "num_envs", 1)
    bonus = bonus or et.ExplorationBonus(1, noise=1, envs=count, form="elliptical")
    return kind(env, bonus, lambda batch: torch.ones(len(batch), 1), scale=scale)


def rewards(env, steps):
    action = 0 if isinstance(env, gymnasium.Env) else np.zeros(env.num_envs, int)
    return [round(float(np.ravel(env.step(action)[1])[0]), 9) for _ in range(steps)]


def stack(env, *layers):
    for layer in layers:
        env = layer(env)
    return env


def learner(envs, kind=DQN, **options):
    options = options or {"buffer_size": 20}
    return kind("MlpPolicy", envs, policy_kwargs={"net_arch": []}, device="cpu", seed=0, **options)


@pytest.fixture(scope="module")
def documented():
    section = DOCS.read_text(encoding="utf-8").split("## Stable-Baselines3")[1]
    names = {"et": et}
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], names)
    return names


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_the_documented_learners_replay_the_bonus_and_evaluate_without_it(documented, name):
    model, evaluation = documented[name], documented[f"{name}_evaluation"]
    buffer, normalizer = model.replay_buffer, model.get_vec_normalize_env()
    before, reached, actions, stored = (
        getattr(buffer, field)[: buffer.pos].astype(float)
        for field in ("observations", "next_observations", "actions", "rewards")
    )
    own = -1.0
    if name == "sac":  # the pendulum's cost; stored actions are half the torque
        angle = np.arctan2(before[..., 1], before[..., 0])
        own = -(angle**2 + 0.1 * before[..., 2] ** 2 + 0.001 * (2 * actions[..., 0]) ** 2)
    grams = np.cumsum(reached[..., None] * reached[..., None, :], 0)
    gains = np.linalg.slogdet(np.eye(reached.shape[-1]) + grams / 0.1)[1]
    expected = own + 0.5 * np.diff(gains, axis=0, prepend=0)
    assert stored == approx(expected, abs=1e-5)
    sampled = buffer.sample(64, normalizer).rewards.cpu().numpy()
    assert np.abs(sampled - normalizer.normalize_reward(expected).ravel()).min(1).max() < 1e-5
    assert model._n_updates > 0

    plain = VecNormalize(make_vec_env(normalizer.get_attr("spec")[0].id, seed=0), training=False)
    plain.obs_rms, plain.norm_reward = normalizer.obs_rms, False
    assert evaluation.eval_env.obs_rms.mean == approx(normalizer.obs_rms.mean)
    evaluation.eval_env.seed(0)
    assert evaluation.eval_env.reset() == approx(plain.reset())
    action = np.array([plain.action_space.sample()])
    assert evaluation.eval_env.step(action)[1] == plain.step(action)[1]
    paid = evaluation.eval_env.env_method("get_episode_rewards")[0]
    assert paid == approx([evaluation.last_mean_reward])
    assert name == "sac" or paid == [-200]


ORDERS = [
    (counting, VecNormalize),
    (VecNormalize, counting),
    (VecMonitor, counting, VecCheckNan, VecNormalize),
    (VecMonitor, VecNormalize, VecCheckNan, counting, VecCheckNan),
    (lambda envs: VecNormalize(envs, norm_reward=False), counting),
    (lambda envs: VecNormalize(envs, norm_obs=False), counting),
    (lambda envs: VecNormalize(envs, norm_reward=False), counting, VecNormalize),
    (VecNormalize, lambda envs: counting(envs, 0.25), lambda envs: counting(envs, 0.75)),
]


@pytest.mark.parametrize("layers", ORDERS)
def test_a_replay_buffer_holds_the_bonus_in_any_order(layers):
    buffer = learner(stack(DummyVecEnv([car] * 2), *layers)).learn(12).replay_buffer
    assert approx(np.tile(BONUSES - 1, (2, 2))) == buffer.rewards[:6].T


def test_an_on_policy_learner_gets_the_normalised_reward_plus_a_bonus_from_outside():
    envs, plain = (VecNormalize(DummyVecEnv([lambda: car(9)])) for _ in range(2))
    model = learner(counting(envs, 2), PPO, n_steps=3, batch_size=3, n_epochs=1).learn(3)
    plain.reset()
    assert model.rollout_buffer.rewards.ravel() == approx(rewards(plain, 3) + 2 * BONUSES)
    assert model.get_vec_normalize_env().ret_rms.var == plain.ret_rms.var


@pytest.mark.parametrize("layers", ORDERS[2:4])
def test_evaluation_needs_the_same_layers_and_reports_the_tasks_return(layers):
    envs, twin = (stack(DummyVecEnv([car]), *layers) for _ in range(2))
    evaluation = EvalCallback(twin, n_eval_episodes=1, eval_freq=4, verbose=0)
    model = learner(envs).learn(8, evaluation)
    assert evaluation.last_mean_reward == -3
    assert [episode["r"] for episode in model.ep_info_buffer] == [-3, -3]
    with pytest.raises(AssertionError, match="wrapped the same way"):
        sync_envs_normalization(envs, VecNormalize(DummyVecEnv([car])))


def test_a_bonus_on_each_environment_needs_no_twin():
    envs = VecNormalize(make_vec_env(car, 2, wrapper_class=counting))
    evaluation = EvalCallback(VecNormalize(make_vec_env(car)), eval_freq=2, verbose=0)
    assert learner(envs).learn(6, evaluation).replay_buffer.rewards[:3, 1] == approx(BONUSES - 1)
    assert evaluation.last_mean_reward == -3


@pytest.mark.parametrize("order", [1, -1])
def test_saved_statistics_load_with_the_bonus_or_without(order, tmp_path):
    saved = learner(stack(DummyVecEnv([car]), *[counting, VecNormalize][::order])).learn(4)
    saved.get_vec_normalize_env().save(tmp_path / "statistics")

    def load(envs):
        return VecNormalize.load(tmp_path / "statistics", envs)

    resumed = learner(stack(DummyVecEnv([car]), *[counting, load][::order])).learn(3)
    assert resumed.replay_buffer.rewards[:3, 0] == approx(BONUSES - 1)
    plain = load(DummyVecEnv([car]))
    plain.reset()
    rewards(plain, 1)
    assert plain.get_original_reward() == -1


FAMILIES = [
    (car, gymnasium.Wrapper, single.RecordEpisodeStatistics),
    (car, single.Autoreset, Monitor),
    (lambda: SyncVectorEnv([car] * 2), vector.NormalizeObservation, vector.RecordEpisodeStatistics),
    (lambda: DummyVecEnv([car] * 2), lambda e: VecNormalize(e, norm_reward=False), VecMonitor),
]
families = pytest.mark.parametrize(("make", "outer", "monitor"), FAMILIES)


@families
def test_a_schedule_is_given_the_steps_so_far(make, outer, monitor):
    ours = counting(make(), lambda steps: steps)
    env, count = outer(ours), getattr(ours, "num_envs", 1)
    env.reset()
    assert rewards(env, 3) == approx(count * np.arange(3) * BONUSES - 1)
    assert ours.scale == 3 * count
    ours.scale = lambda steps: -1
    env.reset()
    with pytest.raises(ValueError, match=rf"scale\({3 * count}\) is -1"):
        rewards(env, 1)
    ours.scale = 4
    assert rewards(env, 1) == [3]


def test_outer_wrappers_are_left_alone_and_set_wrapper_attr_reaches_the_scale():
    env = gymnasium.Wrapper(gymnasium.Wrapper(counting(car())))
    env.reset()
    env.set_wrapper_attr("scale", 3)
    env.scale = 10
    assert (rewards(env, 1), vars(env)["scale"]) == ([2], 10)


@pytest.mark.parametrize("each", [True, False])
def test_scale_set_by_stable_baselines_calls_counts(each):
    inner = DummyVecEnv([lambda: counting(car()) if each else car()] * 2)
    envs = VecCheckNan(inner if each else counting(inner))
    envs.reset()
    envs.set_attr("scale", 3)
    assert rewards(envs, 1) == [2]
    envs.env_method("set_wrapper_attr", "scale", 4)
    assert (rewards(envs, 1), envs.get_attr("scale"), envs.has_attr("scale")) == ([1], [4, 4], True)
    if not each:
        with pytest.raises(ValueError, match="one scale"):
            envs.set_attr("scale", 0, indices=1)


def test_the_scale_of_another_wrapper_stays_its_own():
    class Scaled(gymnasium.RewardWrapper):
        def reward(self, reward):
            return self.scale * reward

    scaled = Scaled(counting(car(), 3))
    scaled.scale = 10
    envs = counting(DummyVecEnv([lambda: scaled]), 2)
    envs.reset()
    assert rewards(envs, 1) == [10 * (3 - 1) + 2]
    envs.set_attr("scale", 100)
    assert rewards(envs, 1) == [100 * (1.5 - 1) + 1]


@families
def test_a_monitor_inside_reports_the_tasks_return_and_one_outside_is_refused(make, outer, monitor):
    inside, outside = outer(counting(monitor(make()))), monitor(outer(counting(make())))
    inside.reset()
    rewards(inside, 2)
    info = inside.step(0 if make is car else np.zeros(2, int))[-1]
    assert np.all((info[0] if isinstance(info, list) else info)["episode"]["r"] == -3)
    outside.reset()
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{monitor.__name__} is outside .* inside"):
            rewards(outside, 1)


def test_statistics_outside_are_refused_before_the_car_moves_unless_there_is_no_bonus():
    ours = BonusReward(car(200), et.ExplorationBonus(2, noise=0.1))
    env = single.RecordEpisodeStatistics(ours)
    start = env.reset(seed=0)[0]
    with pytest.raises(ValueError, match="RecordEpisodeStatistics is outside BonusReward"):
        env.step(0)
    assert env.unwrapped.state == approx(start)
    ours.scale = 0
    rewards(env, 200)
    assert list(env.return_queue) == [-200]
    env.reset()
    ours.scale = 1
    with pytest.raises(ValueError, match="is outside"):
        env.step(0)
    assert rewards(ours, 1)[0] > -1


def test_the_monitor_that_stable_baselines_adds_is_refused_with_a_remedy_that_works():
    with pytest.raises(ValueError, match="adds a Monitor outside"):
        learner(counting(car())).learn(3)
    assert learner(counting(Monitor(car()))).learn(3).ep_info_buffer[0]["r"] == -3


@pytest.mark.parametrize(
    "layers",
    [
        (single.Autoreset, counting),
        (counting, single.Autoreset),
        (single.Autoreset, single.NormalizeObservation, gymnasium.Wrapper, counting),
    ],
)
def test_the_step_that_only_resets_is_neither_paid_nor_remembered(layers):
    env = stack(car(2), *layers)
    env.reset(seed=0)
    assert rewards(env, 6) == [0, -0.5, 0, 0, -0.5, 0]
    assert env.step(0)[4]["bonus"] == 1


def test_mountain_cars_third_step_under_autoreset():
    env = BonusReward(single.Autoreset(car(2)), et.ExplorationBonus(2, noise=0.1))
    env.reset(seed=0)
    assert rewards(env, 3)[2] == 0


def test_orders_that_cannot_work_are_named():
    class Restarting(gymnasium.Wrapper):
        def step(self, action):
            observation, *rest = self.env.step(action)
            return self.env.reset()[0] if rest[2] else observation, *rest

    env = counting(Restarting(car()))
    env.reset()
    with pytest.raises(gymnasium.error.ResetNeeded, match="inside the wrapper that resets"):
        rewards(env, 4)
    env = counting(vector.DictInfoToList(SyncVectorEnv([car])))
    env.reset()
    with pytest.raises(TypeError, match="VectorBonusReward inside"):
        rewards(env, 4)


@pytest.mark.parametrize("make", [family[0] for family in FAMILIES[1:]])
def test_an_episodic_bonus_serves_one_wrapper_at_a_time(make):
    first = counting(make())
    second = counting(make(), 0, first.bonus)
    first.reset()
    second.reset()
    rewards(second, 3)
    assert rewards(first, 2) == [0, -0.5]
    second.reset()
    with pytest.raises(ValueError, match="its own ExplorationBonus"):
        rewards(first, 1)


def test_a_copy_goes_on_and_a_lifelong_bonus_can_be_shared():
    env = counting(car())
    env.reset()
    rewards(env, 1)
    assert rewards(copy.deepcopy(env), 1) == rewards(env, 1) == [-0.5]
    bonus = et.ExplorationBonus(1, noise=1, form="elliptical", memory="lifelong")
    envs = DummyVecEnv([lambda: counting(car(), 1, bonus)] * 3)
    envs.reset()
    assert envs.step(np.zeros(3, int))[1] == approx(BONUSES - 1)


def test_a_spec_with_the_wrapper_goes_to_json_and_back():
    bonus = et.ExplorationBonus(6, noise=0.5, form="elliptical", memory="lifelong")
    env = BonusReward(gymnasium.make("eluder_torch.envs:eluder/RiverSwim-v0"), bonus, scale=2)
    assert gymnasium.make(env.spec).bonus is bonus
    saved = json.loads(single.Autoreset(env).spec.to_json())
    # What users have saved names these.
    assert saved["entry_point"] == "eluder_torch.envs._registry:RiverSwim"
    ours = saved["additional_wrappers"][0]
    assert ours["entry_point"] == "eluder_torch.wrappers._gymnasium:BonusReward"
    again = gymnasium.make(EnvSpec.from_json(json.dumps(saved)))
    again.reset(seed=0)
    assert rewards(again, 2) == approx([0.005 + 2 / 0.5, 0.005 + 2 / 1.5])
    assert repr(again.env.bonus) == repr(bonus)
    ours["kwargs"]["bonus"]["format_version"] += 1
    with pytest.raises(ValueError, match="The saved spec"):
        gymnasium.make(EnvSpec.from_json(json.dumps(saved)))


def test_a_spec_holds_a_schedule_and_its_json_asks_for_it():
    env = BonusReward(car(), et.ExplorationBonus(2, noise=1), scale=lambda steps: 7 + steps)
    assert gymnasium.make(env.spec).scale == 7
    with pytest.raises(ValueError, match=r"scale was a function.*kwargs\['scale'\]"):
        gymnasium.make(EnvSpec.from_json(env.spec.to_json()))


def test_an_encoder_that_json_left_out_is_asked_for():
    spec = EnvSpec.from_json(counting(car(), np.float32(3)).spec.to_json())
    with pytest.raises(ValueError, match=r"encoder was a function.*kwargs\['encoder'\]"):
        gymnasium.make(spec)
    spec.additional_wrappers[0].kwargs["encoder"] = lambda batch: torch.ones(1, 1)
    env = gymnasium.make(spec)
    env.reset()
    assert rewards(env, 3) == approx(3 * BONUSES - 1)
