"""Quotas by label, and searches under a batch of kernels or a kernel with several outputs."""

import collections
import itertools

import gpytorch
import mpmath
import numpy as np
import pytest
import torch
from pytest import approx

import eluder_torch as et

import small_designs

POOL = np.random.default_rng(0).random((3000, 2))
PLATES = ["east" if x > 0.8 else "west" if x < 0.2 else "middle" for x in POOL[:, 0]]
MODEL = {"kernel": et.kernels.RBF(0.4), "noise": 0.05}


@pytest.mark.parametrize("memory_limit", [None, 1e6])
@pytest.mark.parametrize("limit", [4, {"east": 1, "west": 0}])
def test_greedy_within_quotas(limit, memory_limit):
    caps = collections.defaultdict(lambda: 99, limit if limit != 4 else dict.fromkeys(PLATES, 4))
    picks = []
    for _ in range(11):
        cross = np.exp(-((POOL[picks, None] - POOL) ** 2).sum(-1) / 0.32)
        noisy = cross[:, picks] + 0.05 * np.eye(len(picks))
        explained = (cross * np.linalg.solve(noisy, cross)).sum(0)
        used = collections.Counter(PLATES[pick] for pick in picks)
        explained[picks] = explained[[used[plate] >= caps[plate] for plate in PLATES]] = 9
        picks.append(int(explained.argmin()))
    design = et.greedy_design(POOL, 11, **MODEL, quotas=(PLATES, limit), memory_limit=memory_limit)
    assert design.indices.tolist() == picks


def test_quotas_with_a_function_and_with_repeats():
    values, labels = [[5.0], [4.0], [3.0], [1.0]], torch.tensor([7, 7, 7, 8])
    design = et.optimal_design(torch.sum, values, 3, quotas=(labels, 2), restarts=2)
    assert sorted(design.indices.tolist()) == [0, 1, 3]
    design = et.maximize_gain(values, 5, noise=1, replace=True, quotas=(labels, {7: 2}))
    assert (sorted(design.indices.tolist()), design.exact) == ([0, 0, 3, 3, 3], True)


@pytest.mark.parametrize(
    ("quotas", "error", "message"),
    [
        (2, TypeError, r"pair \(labels, limit\)"),
        (("abc", 1), TypeError, r"pair \(labels, limit\)"),
        ((["a", "b"], 1), ValueError, "2 labels but there are 3"),
        ((["a", None, "b"], 1), ValueError, "None for candidate 1"),
        ((np.array([1, np.nan, 2]), 1), ValueError, "nan for candidate 1"),
        ((["a", "a", "b"], {"A": 1}), ValueError, "limit for 'A', but no candidate"),
        ((["a", "a", "b"], 0.5), TypeError, "limit in quotas must be a whole number"),
        ((["a", "a", "b"], 1), ValueError, "quotas allow only 2"),
    ],
)
def test_bad_quotas(quotas, error, message):
    with pytest.raises(error, match=message):
        et.maximize_gain(POOL[:3], 3, noise=1, quotas=quotas)


def test_quotas_need_a_pool():
    with pytest.raises(ValueError, match="quotas needs a pool"):
        et.maximize_gain(et.Box([0], [1]), 2, noise=1, quotas=([0], 1))


def several(name, count):
    case, rng = small_designs.Case(0), np.random.default_rng(1)
    case.kernel, case.matrix = small_designs.kernel_and_matrix(name, rng)
    case.pool, case.given, case.level = rng.random((count, 2)), rng.random((2, 2)), 0.05
    case.targets = case.given[:1]
    case.noise = rng.uniform(0.02, 0.1, count)
    return case, {
        "kernel": case.kernel,
        "noise": case.noise,
        "given": case.given,
        "given_noise": 0.05,
    }


@pytest.mark.parametrize("name", ["batch", "tasks"])
def test_greedy_and_exchange_on_several_kernels_or_outputs(name):
    case, options = several(name, 12)
    picks = []
    for _ in range(4):
        picks.append(max(set(range(12)) - set(picks), key=lambda pick: case.value([*picks, pick])))
    assert et.greedy_design(case.pool, 4, **options).indices.tolist() == picks
    best = max(case.value(list(picks)) for picks in itertools.combinations(range(12), 4))
    design = et.maximize_gain(case.pool, 4, **options, restarts=10)
    assert design.gain == approx(best)
    assert best <= design.upper_bound < 1.25 * best


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batch", "tasks"])
def test_shortlists_and_blocks_pick_alike(name):
    case, options = several(name, 2500)
    whole, blocks = (et.greedy_design(case.pool, 5, **options, memory_limit=m) for m in (None, 1e6))
    assert whole.indices.tolist() == blocks.indices.tolist()
    assert whole.gain == approx(case.value(whole.indices.tolist()))


def test_a_batch_of_kernels_on_a_box():
    kernel = gpytorch.kernels.LinearKernel(batch_shape=torch.Size([2])).double()
    kernel.variance = torch.tensor([1.0, 4.0]).view(2, 1, 1)
    design = et.maximize_gain(et.Box([-1, -1], [1, 1]), 2, kernel=kernel, noise=1.0)
    assert design.gain == approx(np.log(3) + np.log(9))  # two orthogonal corners


def test_targets_need_one_kernel():
    case, options = several("batch", 12)
    with pytest.raises(ValueError, match=r"batch shape \(2,\).*about targets"):
        et.maximize_gain(case.pool, 2, **options, targets=case.pool)


@pytest.mark.parametrize("seed", range(6))
def test_the_simple_bound_for_outputs_that_nearly_repeat(seed):
    kernel = gpytorch.kernels.MultitaskKernel(et.kernels.RBF(0.3), 3).double()
    tasks = kernel.task_covar_module
    tasks.covar_factor.data = torch.tensor(np.random.default_rng(seed).normal(size=(3, 1)))
    tasks.raw_var.data.fill_(-18)
    design = et.greedy_design([[0.0], [0.4]], 1, kernel=kernel, noise=1e-8)
    with mpmath.workdps(50):
        own = 1 + mpmath.log1p(mpmath.exp(-18)) / 1e-8
        shared = sum(mpmath.mpf(value) ** 2 for value in tasks.covar_factor[:, 0].tolist()) / 1e-8
        assert design.upper_bound >= mpmath.log(own**2 * (own + shared))


def test_too_many_outputs_are_named():
    kernel = gpytorch.kernels.MultitaskKernel(et.kernels.RBF(0.3), 60).double()
    with pytest.raises(ValueError, match="over its 60 outputs"):
        et.greedy_design([[0.0]], 1, kernel=kernel, noise=1e-7)


def test_a_part_of_the_pool_holds_what_the_limits_need():
    line, labels = torch.linspace(0, 1, 3000).double(), torch.arange(3000) == 1234
    options = {"restarts": 0, "memory_limit": 5e5}
    assert 1234 in et.optimal_design(torch.sum, line, 2, quotas=(labels, 1), **options).indices
    options.update(kernel=et.kernels.RBF(0.05), noise=0.1, memory_limit=6e6)
    with pytest.raises(ValueError, match=r"min_spacing=0.008 the search placed at most"):
        et.maximize_gain(line, 200, min_spacing=0.008, **options)
