"""Searches in blocks make the same picks, within the limit, and their bounds hold."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import gpytorch
import numpy as np
import pytest
import torch
from allocations import Allocations
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import eluder_torch as et
from eluder_torch._covariance.recognise import as_covariance
from eluder_torch._design.distributed import footprint, shard
from eluder_torch._design.search import chooser
from eluder_torch._util import memory

import oracles
from oracles import Spec, f64, noises, point_sets, rand, specs

COUNT = 12_000
LIMITS = {
    "none": lambda: {},
    "repeats": lambda: {"replace": True, "noise": 0.01 + 0.05 * rand(COUNT)},
    "spacing": lambda: {"min_spacing": 0.2, "given": rand(3, 3), "forbidden": rand(COUNT) < 0.3},
    "budget": lambda: {"costs": 1 + rand(COUNT), "budget": 25.0},
    "targets": lambda: {"targets": rand(4, 3)},
}


@pytest.mark.parametrize(
    ("spec", "dims"),
    [(Spec("rbf", 0.2), 2), (Spec("rbf", 0.001), 3), (Spec("matern12"), 3), (Spec("features"), 20)],
)
def test_blocks_make_the_plain_loops_picks(spec, dims):
    x = rand(COUNT, dims)
    design = et.greedy_design(x, 50, kernel=spec.kernel(), noise=0.01, memory_limit=3e6)
    assert design.indices.tolist() == oracles.plain_greedy(spec, x, 0.01, 50)
    assert design.gain == approx(oracles.gain(spec.gram(design.points), 0.01))


@pytest.mark.parametrize("limits", LIMITS)
@pytest.mark.parametrize("name", ["rbf", "features"])
def test_every_limit_gives_the_same_design_in_blocks(name, limits):
    x, options = rand(COUNT, 3), {"kernel": Spec(name).kernel(), "noise": 0.1, **LIMITS[limits]()}
    whole = et.greedy_design(x, 20, **options)
    design = et.greedy_design(x, 20, **options, memory_limit=3e6)
    assert design.indices.tolist() == whole.indices.tolist()
    assert (design.gain, design.cost) == (approx(whole.gain), whole.cost)
    assert design.upper_bound == approx(whole.upper_bound, rel=0.03)


def in_tiny_blocks():
    """Lists of two and blocks of three, so that pools small enough for brute force use them."""
    plans = mock.patch.multiple(
        footprint.Footprint, fits=lambda *_: False, plan=lambda *_: footprint.Plan(3, 2)
    )
    return plans, mock.patch.object(shard, "_NEAR_TIES", 1)


@pytest.mark.slow
@given(specs, point_sets(6, 10), noises, st.booleans(), st.booleans())
def test_the_bound_from_blocks_holds_at_every_size(spec, x, noise, repeats, budgeted):
    seen, pool, costs = x[:1], x[1:], 1 + torch.arange(len(x) - 1) % 3
    options = {"given": seen, "replace": repeats, "costs": costs, "budget": 7 if budgeted else 99}
    if not budgeted:
        del options["budget"]
    plans, ties = in_tiny_blocks()
    with plans, ties:
        design = et.greedy_design(pool, 4, kernel=spec.kernel(), noise=noise, **options)
    gram = oracles.conditioned(spec, pool, seen, noise)
    allowed = (lambda picks: costs[picks].sum() <= 7) if budgeted else None
    best = [oracles.best_gain(gram, noise, size, repeats, allowed) for size in range(1, 5)]
    assert (design.upper_bounds >= f64(best) - 1e-10).all()
    assert budgeted or design.upper_bound <= design.gain / (1 - (3 / 4) ** 4) + 1e-7


@pytest.mark.parametrize("limits", LIMITS)
@pytest.mark.parametrize("name", ["rbf", "features"])
def test_bursts_of_picks_as_on_a_gpu(name, limits, monkeypatch):
    x, options = rand(COUNT, 3), {"kernel": Spec(name).kernel(), "noise": 0.1, **LIMITS[limits]()}
    expected = et.greedy_design(x, 25, **options)
    monkeypatch.setattr(chooser, "queues_work", lambda device: True)
    for length in (1000, COUNT):
        monkeypatch.setattr(chooser, "_DEVICE_SHORTLIST", length)
        design = et.greedy_design(x, 25, **options)
        assert design.indices.tolist() == expected.indices.tolist()
        assert design.upper_bound == approx(expected.upper_bound, rel=0.03)


def test_longer_shortlists_in_few_dimensions():
    spec, x = Spec("rbf", 0.15), rand(30_000, 2)
    design = et.greedy_design(x, 130, kernel=spec.kernel(), noise=0.01)
    assert design.indices.tolist() == oracles.plain_greedy(spec, x, 0.01, 130)


@pytest.mark.parametrize(
    ("search", "kernel", "dims"),
    [
        (et.greedy_design, et.kernels.Matern(0.5), 4),
        (et.greedy_design, et.kernels.RBF(0.5) + et.kernels.Linear(), 4),
        (et.greedy_design, et.kernels.Linear(), 40),
        (et.maximize_gain, et.kernels.RBF(2.0), 2),
    ],
)
def test_the_limit_is_kept(search, kernel, dims):
    x, more = rand(COUNT, dims).float(), {"restarts": 0} if search is et.maximize_gain else {}
    with Allocations(x) as allocations:
        design = search(x, 12, kernel=kernel, noise=0.1, memory_limit=4e6, **more)
    assert 4e5 < allocations.peak < 4e6
    assert design.points.dtype == torch.float32
    whole = search(x, 12, kernel=kernel, noise=0.1, **more)
    assert 0.98 * whole.gain < design.gain < whole.upper_bound
    assert whole.gain < design.upper_bound < 1.05 * whole.upper_bound


def test_narrow_features_are_not_copied():
    x = rand(30_000, 128).float()
    with Allocations(x) as allocations:
        design = et.greedy_design(x, 5, noise=0.01)
    assert allocations.peak < x.nbytes
    assert design.indices.tolist() == oracles.plain_greedy(Spec("features"), x.double(), 0.01, 5)


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "u1", ">f8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_pool_on_disk(dtype, order, tmp_path):
    array = (200 * rand(3000, 5)).numpy().astype(dtype, order=order)
    np.save(tmp_path / "pool.npy", array)
    mapped, spec = np.load(tmp_path / "pool.npy", mmap_mode="r"), Spec("rbf", 100.0)
    design = et.greedy_design(mapped, 8, kernel=spec.kernel(), noise=0.1, memory_limit=1e6)
    assert design.indices.tolist() == oracles.plain_greedy(spec, array.astype(float), 0.1, 8)
    assert design.points.dtype == (torch.float32 if dtype in ("f4", "f2") else torch.float64)
    design.points.zero_()
    assert np.array_equal(mapped, array)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.int32, torch.bfloat16])
@pytest.mark.parametrize("limit", [None, 2e5])
def test_tensors_of_any_type(dtype, limit):
    x = (3 * rand(2000, 6)).floor().to(dtype)
    design = et.greedy_design(x, 1, noise=1.0, min_spacing=0.5, memory_limit=limit)
    assert design.indices.tolist() == oracles.plain_greedy(Spec("features"), x.double(), 1.0, 1)
    assert design.points.requires_grad_().is_floating_point()


def test_a_limit_above_the_free_memory(monkeypatch):
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "available_bytes", lambda device: 3_000_000)
    spec, x = Spec("rbf"), rand(COUNT, 4)
    with pytest.raises(et.MemoryLimitError, match="give a search a memory_limit"):
        et.greedy_design(x, 40, kernel=spec.kernel(), noise=0.1)
    design = et.greedy_design(x, 40, kernel=spec.kernel(), noise=0.1, memory_limit=1e12)
    assert design.indices.tolist() == oracles.plain_greedy(spec, x, 0.1, 40)


def test_bad_limits_and_pools_are_named():
    x, model = rand(COUNT, 2), {"kernel": et.kernels.RBF(0.5), "noise": 1.0}
    with pytest.raises(et.MemoryLimitError, match=r"5 of 12,000 .* memory_limit is 2e\+03 bytes"):
        et.greedy_design(x, 5, **model, memory_limit=2000)
    with pytest.raises(ValueError, match="memory_limit is 0"):
        et.greedy_design(x, 5, **model, memory_limit=0)
    with pytest.raises(TypeError, match="memory_limit must be one number"):
        et.greedy_design(x, 5, **model, memory_limit="2GB")
    with pytest.raises(ValueError, match="memory_limit needs a pool"):
        et.maximize_gain(et.Box([0], [1]), 5, **model, memory_limit=1e9)
    with pytest.raises(ValueError, match="placed only 1 points"):
        et.greedy_design(x, 5, **model, min_spacing=2, memory_limit=1e6)
    assert et.greedy_design(x, 5, **model, time_limit=0, memory_limit=1e6).timed_out
    assert et.greedy_design(x, 5, **model).gain > 0  # no limit outlives its call
    x[7000, 1] = -torch.inf
    with pytest.raises(ValueError, match=r"candidates\[7000, 1\] is -inf"):
        et.greedy_design(x.half().numpy(), 5, **model, memory_limit=1e6)


def test_a_budget_that_buys_far_fewer_than_size():
    x, costs = rand(5000, 3), rand(5000) + 0.2
    options = {"noise": 0.01, "costs": costs, "budget": 1.0}
    design = et.maximize_gain(x, 200, **options, memory_limit=3e6)
    assert costs[design.indices].sum() <= 1
    assert et.greedy_design(x, 200, **options).gain <= design.gain + 1e-9 <= design.upper_bound


def test_a_search_of_a_part_claims_nothing_about_the_whole():
    x = torch.cat([f64([0]), (rand(30_000) - 0.5) / 5, f64([-0.6, 0.6])])
    options = {"kernel": et.kernels.RBF(0.3), "noise": 0.01, "min_spacing": 1.0, "certify": False}
    with pytest.raises(ValueError, match="or raise memory_limit"):
        et.maximize_gain(x, 2, **options, memory_limit=1.7e6)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, **options: et.width(x, epsilon=0.1, **options),
        lambda x, **options: et.is_independent(x, epsilon=0.1, **options),
        lambda x, **options: et.greedy_design(x, 2, noise=0.1, **options),
    ],
)
def test_a_wide_history_counts_towards_the_limit(call):
    rows, ran = rand(105, 2000), []
    for limit in (2e6, 4e6, 8e6, 16e6, 32e6):
        try:
            with torch.no_grad(), Allocations(rows) as memory_used:
                call(rows[:5], given=rows[5:], memory_limit=limit)
        except et.MemoryLimitError:
            continue
        ran.append(memory_used.peak <= limit)
    assert ran
    assert all(ran)


class Differences(gpytorch.kernels.Kernel):
    """An RBF kernel of lengthscale 1, through an n × m × d array."""

    def forward(self, x1, x2, **_):
        return (x1[..., :, None, :] - x2[..., None, :, :]).square().sum(-1).mul(-0.5).exp()


def network_kernel():
    layers = torch.nn.Linear(12, 300), torch.nn.Tanh(), torch.nn.Linear(300, 5)
    return et.kernels.Transformed(torch.nn.Sequential(*layers).eval())


UNRECOGNISED = {
    "differences": Differences,
    "periodic product": lambda: (
        gpytorch.kernels.PeriodicKernel(ard_num_dims=12) * gpytorch.kernels.RQKernel()
    ),
    "spectral mixture": lambda: gpytorch.kernels.SpectralMixtureKernel(2, ard_num_dims=12),
    "network": network_kernel,
}
BRIEF = {"restarts": 0, "certify": False}
LIMITED_CALLS = {
    "greedy": lambda k, x, **o: et.greedy_design(x, 3, kernel=k, noise=0.1, **o).increments,
    "maximize": lambda k, x, **o: et.maximize_gain(x[:90], 2, kernel=k, noise=1, **BRIEF, **o).gain,
    "width": lambda k, x, **o: et.width(x[:200], kernel=k, given=x[-20:], epsilon=0.1, **o),
    "independent": lambda k, x, **o: et.is_independent(x, kernel=k, given=x[:20], epsilon=1, **o),
}


@pytest.mark.parametrize(
    ("name", "call"),
    [("differences", call) for call in LIMITED_CALLS]
    + [(name, "width") for name in UNRECOGNISED if name != "differences"]
    + [("network", "greedy")],
)
def test_a_megabyte_is_kept_by_kernels_that_are_not_recognised(name, call):
    kernel, x = UNRECOGNISED[name](), rand(700, 12)
    with Allocations(x) as allocations:
        found = LIMITED_CALLS[call](kernel, x, memory_limit=1e6)
    assert allocations.peak < 1e6
    torch.testing.assert_close(found, LIMITED_CALLS[call](kernel, x))


def test_a_bracket_keeps_a_megabyte_too():
    x, ball = rand(200, 12) / 8, et.RKHSBall(Differences())
    with Allocations(x) as allocations:
        found = et.eluder_dimension(ball, x, epsilon=1.5, time_limit=0.5, memory_limit=1e6)
    assert allocations.peak < 1e6
    assert found.verify()


def test_tiles_give_the_kernels_values():
    x, layer = rand(150, 12), gpytorch.kernels.MultitaskKernel(Differences(), num_tasks=2).double()
    tasks = layer.task_covar_module.covar_matrix.to_dense()
    with torch.no_grad(), memory.limited(1e6):
        covariance = as_covariance(layer, x)
        for other in (None, x[:37], x[:1]):
            plain = (-0.5 * torch.cdist(x, x if other is None else other).square()).exp()
            torch.testing.assert_close(covariance.matrix(x, other), torch.kron(plain, tasks))


class Slopes(gpytorch.kernels.Kernel):
    """The inner product of a function's gradients, taken by torch.func."""

    has_lengthscale = True

    def __init__(self, derivative):
        super().__init__()
        self.derivative = derivative

    def forward(self, x1, x2, **_):
        slopes = torch.vmap(self.derivative(lambda x: (x / self.lengthscale[0]).sin().prod()))
        return slopes(x1) @ slopes(x2).mT


class Caching(Differences):
    has_lengthscale = True

    def forward(self, x1, x2, **_):
        scale = vars(self).setdefault("scale", 2 * self.lengthscale)
        return super().forward(x1 / scale, x2 / scale)


DIFFERENTIATED = {
    "features": lambda _: None,
    "rational": lambda _: gpytorch.kernels.RQKernel(ard_num_dims=2),
    "jacobian": lambda w: et.kernels.Jacobian(lambda x, p: (x * p).sin().sum(-1), w),
    "reverse": lambda _: Slopes(torch.func.jacrev),
    "forward": lambda _: Slopes(torch.func.jacfwd),
    "caching": lambda _: Caching(),
    "closure": lambda w: et.kernels.Transformed(lambda x: x * w, et.kernels.RBF(1.0)),
}


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_a_width_under_a_limit_has_the_same_gradient(name):
    x, seen, weights = (tensor.requires_grad_() for tensor in (rand(60, 2), rand(9, 2), rand(2)))
    kernel = DIFFERENTIATED[name](weights)
    leaves = [x, seen, weights, *(() if kernel is None else kernel.double().parameters())]

    def gradients(limit):
        found = et.width(x * weights, kernel=kernel, given=seen, epsilon=0.1, memory_limit=limit)
        return torch.autograd.grad(found.square().sum(), leaves)

    torch.testing.assert_close(gradients(3e5), gradients(None))


def test_the_gradient_is_that_of_the_kernel_as_it_was_called():
    kernel, x = gpytorch.kernels.ScaleKernel(Differences()).double(), rand(1, 2)
    with torch.inference_mode():
        seen = rand(0, 2)
    found = et.width(x, kernel=kernel, given=seen, epsilon=0.1, memory_limit=1e6)
    raw, kernel.raw_outputscale = kernel.raw_outputscale, torch.nn.Parameter(f64(5.0))
    found.backward()
    assert raw.grad.item() == approx(0.5 / np.log(2) ** 0.5)  # of 2·√softplus, at 0


def test_the_limit_is_kept_in_inference_mode():
    class Cosine(gpytorch.kernels.Kernel):
        def forward(self, x1, x2, **_):
            sizes.append(len(x1) * x2.nbytes)  # of the product inside
            return torch.cosine_similarity(x1[:, None], x2, dim=-1)

    x, sizes = rand(300, 64), []
    with torch.inference_mode(), memory.limited(1e6):
        found = as_covariance(Cosine(), x).matrix(x)
    assert max(sizes) < 1e6
    torch.testing.assert_close(found, x @ x.T / x.norm(dim=1).outer(x.norm(dim=1)))


def test_measuring_a_kernel_leaves_random_numbers_alone():
    drawn = []

    def features(x):
        with ThreadPoolExecutor(1) as other:
            other.submit(lambda: drawn.append(torch.rand(1).item())).result()
        return x

    kernel = et.kernels.Transformed(features)
    et.width(rand(30, 2), kernel=kernel, given=None, epsilon=0.1, memory_limit=1e6)
    assert len(set(drawn)) == len(drawn) > 2


def test_blocks_work_out_an_unrecognised_kernels_variances_once():
    x, seen = 4 * rand(3000, 2), []

    class Scaled(Differences):
        def forward(self, x1, x2, **_):
            seen.append(len(x1) * torch.equal(x1, x2))
            return x1[:, :1].add(1) * super().forward(x1, x2) * x2[:, 0].add(1)

    with Allocations(x) as allocations:
        design = et.greedy_design(x, 20, kernel=Scaled(), noise=0.1, memory_limit=1e6)
    assert allocations.peak < 1e6
    assert sum(seen) < 4 * len(x)
    assert torch.equal(design.indices, et.greedy_design(x, 20, kernel=Scaled(), noise=0.1).indices)


def test_a_kernel_that_cannot_keep_the_limit_is_refused():
    class Hungry(Differences):
        def forward(self, x1, x2, **_):
            return super().forward(x1, x2) * x1.new_ones(100_000).mean()

    x, table = torch.arange(400.0), et.kernels.Precomputed(torch.eye(400))
    for kernel, message in [(Hungry(), "on a few points needs"), (table, "copy of the kernel")]:
        with pytest.raises(et.MemoryLimitError, match=message):
            et.greedy_design(x, 2, kernel=kernel, noise=0.1, memory_limit=1e6)
        assert et.greedy_design(x, 2, kernel=kernel, noise=0.1, memory_limit=5e6).gain > 0
