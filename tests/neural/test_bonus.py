"""The bonus against a dense solve on the whole history."""

import copy
import io
import math
import pickle
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from pretend_cuda import PretendCuda, PretendMps
from pytest import approx
from torch.testing import assert_close

import eluder_torch as et

FIXTURES = Path(__file__).parents[1] / "fixtures"
MEMORIES = ("episodic", "lifelong", "shared")


def oracle(features, noise, memory, done, active):
    x, found = features.numpy(), np.zeros(features.shape[:2])
    steps, envs, dim = x.shape
    covariances = np.tile(noise * np.eye(dim), (envs, 1, 1))
    for step in range(steps):
        for env in np.flatnonzero(active[step]):
            found[step, env] = x[step, env] @ np.linalg.solve(covariances[env], x[step, env])
        for env in np.flatnonzero(active[step]):
            covariances[slice(None) if memory == "shared" else env] += np.outer(*[x[step, env]] * 2)
        if memory == "episodic":
            covariances[done[step].numpy()] = noise * np.eye(dim)
    return torch.from_numpy(found)


def rollout(steps, envs, dim, rate=0.05):
    features = torch.randn(steps, envs, dim, dtype=torch.float64)
    return features, torch.rand(steps, envs) < rate, torch.rand(steps, envs) > 0.1


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize(
    ("steps", "envs", "dim", "noise", "rate"),
    [(300, 3, 5, 0.1, 0.01), (90, 2, 70, 1.0, 0.1), (40, 1, 3, 1e-8, 0.1), (3, 130, 4, 0.5, 0.5)],
)
def test_steps_and_rollouts_in_any_mix_match_a_dense_solve(memory, steps, envs, dim, noise, rate):
    features, done, active = rollout(steps, envs, dim, rate)
    done[steps // 2] = True
    expected = oracle(features, noise, memory, done, active)
    for cuts in (range(1, steps), [], [1, steps // 2 + 1, steps - 1]):
        bonus = et.ExplorationBonus(dim, noise=noise, envs=envs, form="elliptical", memory=memory)
        parts = zip(*(t.tensor_split(list(cuts)) for t in (features, done, active)), strict=True)
        found = [
            bonus(x[0], d[0], a[0])[None] if len(x) == 1 else bonus.rollout(x, d, a)
            for x, d, a in parts
        ]
        assert_close(torch.cat(found), expected, rtol=1e-5 if noise < 0.1 else 1e-9, atol=1e-11)


def test_the_default_bonuses_sum_to_the_information_gain():
    features = torch.randn(50, 2, 6, dtype=torch.float64)
    total = et.ExplorationBonus(6, noise=0.3, envs=2).rollout(features).sum(0)
    by_env = features.transpose(0, 1)
    assert_close(total, torch.logdet(torch.eye(6) + by_env.mT @ by_env / 0.3))


def test_drift():
    three = torch.full((3, 1, 1), 3000.0)
    stepped, whole = (et.ExplorationBonus(1, noise=0.1, form="elliptical") for _ in range(2))
    assert [stepped(x).item() for x in three] == approx([9e7, 1.0, 0.5], rel=1e-6)
    assert whole.rollout(three).flatten().tolist() == approx([9e7, 1.0, 0.5], rel=1e-6)

    parallel = 3000 * (torch.randn(16) + 1e-5 * torch.randn(10_000, 1, 16))
    bonus = et.ExplorationBonus(16, noise=0.1)
    found = torch.cat([bonus(x) for x in parallel]).double()
    assert found.min() >= 0
    singular = torch.linalg.svdvals(parallel[:, 0].double())
    assert found.sum().item() == approx((singular**2 / 0.1).log1p().sum().item(), rel=1e-6)


@pytest.mark.parametrize("memory", MEMORIES)
def test_permuting_the_environments_permutes_the_bonuses(memory):
    data, order = rollout(30, 5, 4), torch.randperm(5)
    first, second = (
        et.ExplorationBonus(4, noise=0.1, envs=5, memory=memory, normalize=True) for _ in range(2)
    )
    assert_close(second.rollout(*(t[:, order] for t in data)), first.rollout(*data)[:, order])


def test_normalisation_divides_by_the_mean_so_far_and_is_finite_from_the_start():
    features, done, active = rollout(20, 3, 4)
    features[0], active[0] = 0, True
    raw = oracle(features, 0.1, "episodic", done, active).log1p()
    mean = raw.sum(1).cumsum(0) / active.sum(1).cumsum(0)
    expected = (raw / mean[:, None]).nan_to_num()
    whole, stepped = (et.ExplorationBonus(4, noise=0.1, envs=3, normalize=True) for _ in range(2))
    assert_close(whole.rollout(features, done, active), expected)
    assert_close(torch.stack([*map(stepped, features, done, active)]), expected)
    assert_close(whole.score(features[1]), stepped.score(features[1]))
    assert et.ExplorationBonus(1, noise=1, normalize=True)([[5.0]]).item() == approx(1)


def test_score_remembers_nothing():
    features = torch.randn(41, 2, 3)
    bonus = et.ExplorationBonus(3, noise=0.1, envs=2)
    bonus.rollout(features[:40])
    assert_close(bonus.score(features)[40], bonus(features[40]))
    shared = et.ExplorationBonus(3, noise=1, envs=2, memory="shared", form="elliptical")
    shared(torch.eye(3)[:2])
    assert shared.score(torch.eye(3)).tolist() == approx([0.5, 0.5, 1])


def test_reset_and_rebuild():
    old, new = torch.randn(2, 40, 2, 3, dtype=torch.float64)
    bonus, fresh = (et.ExplorationBonus(3, noise=0.1, envs=2) for _ in range(2))
    bonus.rollout(old)
    before = bonus.score(new[0])
    bonus.reset([True, False])
    assert_close(bonus.score(new[0]), torch.stack([fresh.score(new[0])[0], before[1]]))
    bonus.rebuild(new)
    fresh.rollout(new)
    assert_close(bonus.score(old), fresh.score(old))
    shared = et.ExplorationBonus(2, noise=1, envs=4, memory="shared", form="elliptical")
    shared.rebuild([[1, 0]] * 3)
    assert shared.score([1, 0]).item() == approx(1 / 4)


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_resume():
    bonus, other = (et.ExplorationBonus(1, noise=1, form="elliptical") for _ in range(2))
    bonus.rollout(torch.ones(2, 1, 1))
    other.load_state_dict(saved_and_loaded(bonus))
    assert other([[1.0]]).item() == approx(1 / 3)


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_resumed_bonus_continues_bit_for_bit_inside_a_half_precision_model(memory):
    def model():
        return torch.nn.Sequential(
            et.ExplorationBonus(6, noise=0.1, envs=2, memory=memory, normalize=True)
        )

    features, done, _ = rollout(90, 2, 6)
    first, second = model(), model()
    with torch.inference_mode(), torch.autocast("cpu"):
        for step in range(45):
            first[0](features[step], done[step])
    snapshot = first.half().state_dict()
    kept = copy.deepcopy(snapshot)
    second.load_state_dict(saved_and_loaded(first))
    for step in range(45, 90):
        assert torch.equal(*(m[0](features[step], done[step]) for m in (first, second)))
    assert_close(snapshot, kept, rtol=0, atol=0)


def test_parts_that_a_user_adds_are_saved_too():
    first, second = (et.ExplorationBonus(1, noise=1) for _ in range(2))
    for bonus in (first, second):
        bonus.encoder, bonus.weight = torch.nn.Linear(1, 1), torch.nn.Parameter(torch.randn(1))
    second.load_state_dict(saved_and_loaded(first))
    assert_close([*second.parameters()], [*first.parameters()])


def test_a_state_dict_of_version_1_loads():
    """Saved after 35 steps of (1, 0) in one environment and (0, 2) in the other."""
    bonus = et.ExplorationBonus(2, noise=1, envs=2, form="elliptical", normalize=True)
    bonus.load_state_dict(torch.load(FIXTURES / "bonus-v1.pt", weights_only=True))
    mean = sum(1 / (1 + k) + 4 / (1 + 4 * k) for k in range(35)) / 70
    assert (bonus.score([[1, 0], [0, 1]]) * mean).tolist() == approx([1 / 36, 1 / 141])


def test_bad_input_is_refused_and_changes_nothing():
    bonus = et.ExplorationBonus(2, noise=1, envs=2, normalize=True)
    good = torch.ones(2, 2)
    bonus(good)
    before = bonus.state_dict()
    other = et.ExplorationBonus(2, noise=2, envs=2).state_dict()
    for call, message in [
        (lambda: bonus([[1, 0], [0, math.nan]]), r"features\[1, 1\] is nan"),
        (lambda: bonus.rebuild(good[None] * math.inf), "is inf"),
        (lambda: bonus(good * 1e20), "Scale the features down"),
        (lambda: bonus(good[:1]), r"\(envs, dim\) is \(2, 2\)"),
        (lambda: bonus(good[None]), "call rollout"),
        (lambda: bonus.score(good[0]), "scores shape"),
        (lambda: bonus(good, done=[True]), r"done is \[True\]"),
        (lambda: bonus(good, active=[0, 2]), "active is"),
        (lambda: bonus.load_state_dict(other), "arguments of the saved one"),
        (lambda: bonus.load_state_dict({**before, "left": before["left"].half()}), "damaged"),
        (lambda: bonus.load_state_dict({**before, "format_version": torch.tensor(2)}), "Upgrade"),
        (lambda: et.ExplorationBonus(2, noise=0), "noise is 0"),
        (lambda: et.ExplorationBonus(2, noise=1, form="e3b"), "'gain', 'elliptical'"),
        (lambda: et.ExplorationBonus(10**6, noise=1, envs=64), "GB of memory"),
        (lambda: et.ExplorationBonus(2, noise=1, memory="shared").reset([True]), "no mask"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(RuntimeError, match="Missing key"):
        bonus.load_state_dict({})
    assert_close(bonus.state_dict(), before, rtol=0, atol=0)


def test_types_and_edges():
    bonus = et.ExplorationBonus(2, noise=1)
    found = bonus(torch.ones(1, 2, dtype=torch.bfloat16, requires_grad=True), done=True)
    assert (found.dtype, found.requires_grad) == (torch.float32, False)
    assert bonus(np.ones((1, 2)), done=np.ones(1, np.float32)).item() == approx(math.log(3))
    assert bonus([[math.nan, 0]], active=[False]).item() == 0
    assert bonus.rollout(torch.zeros(0, 1, 2), torch.zeros(0, 1)).shape == (0, 1)
    assert bonus.score(torch.zeros(0, 1, 2)).shape == (0, 1)


@pytest.mark.parametrize(("dim", "rate"), [(90, 0.0), (90, 0.02), (90, 0.15), (300, 0.0)])
def test_wide_histories_step_and_resume_through_every_stage(dim, rate):
    """Young, folded, and emptied in turn; through NumPy's products and through torch's."""
    steps, envs = dim // 2 + 50, 2 if dim < 100 else 7
    features, done, _ = rollout(steps, envs, dim, rate)
    first, second = (
        et.ExplorationBonus(dim, noise=1.0, envs=envs, form="elliptical") for _ in range(2)
    )
    found = []
    for step in range(steps):
        if step % 19 == 0:
            second.load_state_dict(first.state_dict())
        elif step % 19 == 9:
            second = pickle.loads(pickle.dumps(second))
        found.append(first(features[step], done[step]))
        assert torch.equal(second(features[step], done[step]), found[-1])
    only_first = torch.ones(steps, 1, dtype=torch.bool)
    expected = oracle(features[:, :1], 1.0, "episodic", done[:, :1], only_first)
    assert_close(torch.stack(found)[:, :1], expected, rtol=1e-11, atol=0)


def test_short_episodes_that_overlap_need_no_square_matrix():
    features, _, _ = rollout(200, 2, 80)
    done = torch.arange(200)[:, None] % 10 == torch.tensor([3, 8])
    bonus = et.ExplorationBonus(80, noise=1.0, envs=2, form="elliptical")
    expected = oracle(features, 1.0, "episodic", done, done | True)
    assert_close(torch.stack([*map(bonus, features, done)]), expected)
    assert sum(tensor.numel() for tensor in bonus.state_dict().values()) < 80**2


def test_a_shared_step_of_large_and_nearly_parallel_rows_stays_accurate():
    rows = 3000 * (torch.randn(16).double() + 1e-5 * torch.randn(20, 5, 16).double())
    bonus = et.ExplorationBonus(16, noise=0.1, envs=5, memory="shared", form="elliptical")
    found = [bonus(step) for step in rows][-1]
    _, singular, axes = torch.linalg.svd(rows[:-1].flatten(0, 1))
    expected = ((rows[-1] @ axes.T).square() / (singular**2 + 0.1)).sum(-1)
    assert_close(found, expected, rtol=1e-9, atol=0)


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("masks", ["host", "device", "device floats"])
def test_steps_on_a_gpu_never_wait(memory, masks):
    features, done, active = rollout(80, 3, 5, rate=0.04)
    here, there = (
        et.ExplorationBonus(5, noise=0.1, envs=3, memory=memory, normalize=True) for _ in range(2)
    )
    which = None if memory == "shared" else torch.tensor([True, False, False])
    expected = here.rollout(features, done, active)
    here.reset(which)
    with PretendCuda() as device:
        x, flags = features.cuda(), [done, active]
        if masks != "host":
            flags = [(mask.float() if "floats" in masks else mask).cuda() for mask in flags]
        there.score(x[0])  # moves the state
        device.waits = 0
        found = torch.stack([*map(there, x, *flags)])
        there.reset(which)
        scores = there.score(x)
        assert device.waits == 0
        assert_close((found.cpu(), scores.cpu()), (expected, here.score(features)))
        assert_close(there.to("cpu").score(features), here.score(features))


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize(
    ("entry", "message"), [(math.nan, "held nan"), (-math.inf, "held inf"), (1e20, "reach 1e")]
)
def test_a_bad_row_on_a_gpu_is_left_out_and_reported_later(memory, entry, message):
    features, _, active = rollout(4, 2, 3)
    active[:], active[1, 0], features[1, 0, 2] = True, False, entry
    here, there = (
        et.ExplorationBonus(3, noise=0.1, envs=2, memory=memory, normalize=True) for _ in range(2)
    )
    expected = here.rollout(features, None, active).masked_fill(~active, math.nan)
    with PretendCuda() as device:
        x, device.behind = features.cuda(), True
        found = [there(step) for step in x[:3]]
        pickle.dumps(there)
        device.behind = False
        with pytest.raises(ValueError, match=f"earlier call {message}"):
            there(x[3])
        found.append(there(x[3]))
        assert_close(torch.stack(found).cpu(), expected, equal_nan=True)
        with pytest.raises(ValueError, match="features"):
            there.rollout(x)


def test_a_bad_mask_on_a_gpu_is_reported_later():
    bonus = et.ExplorationBonus(1, noise=1)
    with PretendCuda():
        x = torch.ones(1, 1).cuda()
        bonus(x, done=2 * x[0])
        with pytest.raises(ValueError, match=r"done of an earlier call is \[2.0\]"):
            bonus(x)


def test_a_row_that_rounding_decides_is_refused_and_on_a_gpu_a_call_later():
    here, there = (et.ExplorationBonus(100, noise=1) for _ in range(2))
    x = torch.full((1, 100), 5e11)
    with pytest.raises(ValueError, match=r"reach 5e\+12 in norm"):
        here(x)
    assert here(x / 5e12).item() == pytest.approx(math.log(2))
    with PretendCuda():
        assert there(x.cuda()).isnan().all()
        with pytest.raises(ValueError, match=r"earlier call reach 5e\+12 in norm"):
            there(x.cuda())


@pytest.mark.parametrize("memory", MEMORIES)
def test_on_a_device_without_float64_the_state_stays_on_the_cpu(memory):
    features, done, active = rollout(50, 2, 3)

    def work(device):
        bonus = et.ExplorationBonus(3, noise=0.1, envs=2, memory=memory, normalize=True).to(device)
        x, *masks = (t.to(device) for t in (features.float(), done, active.float()))
        found = [bonus.rollout(x, *masks), bonus(x[0], masks[0][0]), bonus.score(features=x)]
        bonus.rebuild(x, *masks)
        bonus.reset(None if memory == "shared" else masks[0][3])
        bonus.load_state_dict(bonus.to(device).state_dict())
        assert all(tensor.is_cpu for tensor in bonus.state_dict().values())
        found.append(bonus(x[1]))
        assert {each.device.type for each in found} == {device}
        return [each.cpu() for each in found]

    with PretendMps():
        assert_close(work("mps"), work("cpu"))


def test_inside_a_function_transform_or_a_compiled_function():
    features, _, _ = rollout(70, 2, 3)
    plain, inner, compiled = (et.ExplorationBonus(3, noise=0.1, envs=2) for _ in range(3))
    expected = plain.rollout(features)
    gradient = torch.func.grad(lambda x: x[:, 0] @ inner(x))
    assert_close(torch.stack([gradient(x)[:, 0] for x in features]), expected)
    doubled = torch.compile(lambda x: 2 * compiled(x), backend="eager")
    assert_close(torch.stack([doubled(x) for x in features]), 2 * expected)
    with pytest.raises(TypeError, match="Call it outside"):
        torch.vmap(inner)(features)


@pytest.mark.parametrize(
    "wrap", [torch.func.grad, lambda function: torch.compile(function, backend="eager")]
)
def test_rebuild_and_reset_inside_a_transform_or_a_compiled_function(wrap):
    bonus = et.ExplorationBonus(1, noise=1, envs=2, form="elliptical")

    def work(x):
        bonus.rebuild(x)
        bonus.reset(torch.tensor([True, False]))
        return x.sum()

    wrap(work)(torch.ones(40, 2, 1))
    assert bonus(torch.ones(2, 1)).tolist() == approx([1, 1 / 41])


def test_a_copy_for_another_process_has_its_own_mean():
    bonus = et.ExplorationBonus(1, noise=1, form="elliptical", normalize=True)
    bonus([[1.0]])
    pickle.loads(ForkingPickler.dumps(bonus))([[10.0]])
    assert bonus.score([[1.0]]).item() == approx(1 / 2)


def test_numpys_settings_and_limits_do_not_show():
    bonus = et.ExplorationBonus(2, noise=1, form="elliptical")
    tiny = torch.tensor([[1, 1e-200]], dtype=torch.float64)
    with np.errstate(all="raise"):
        assert [bonus(tiny).item() for _ in range(3)] == approx([1, 1 / 2, 1 / 3])
    assert bonus(torch.tensor([[1j, 0]]).conj().imag).item() == approx(1 / 4)


def test_a_wrapper_hands_out_no_nan_from_a_gpu():
    bonus, rows = et.ExplorationBonus(1, noise=1, form="elliptical"), iter([1.0, math.nan, 1.0])
    with PretendCuda():
        task = gymnasium.make("MountainCar-v0")
        env = et.wrappers.BonusReward(task, bonus, lambda _: torch.tensor([[next(rows)]]).cuda())
        env.reset(seed=0)
        env.step(0)
        with pytest.raises(ValueError, match=r"features\[0, 0\] is nan"):
            env.step(0)
        assert env.step(0)[4]["bonus"] == approx(1 / 2)
