"""Everything runs on its input's device, and gives there what it gives on the CPU.

Without a GPU these are skipped, unless PRETEND_CUDA=1 runs them on a stand-in for one.
"""

import contextlib
import dataclasses
import os
import warnings

import gpytorch
import pytest
import torch
import torch.distributed as dist
from pretend_cuda import PretendCuda
from pytest import approx

import eluder_torch as et
from eluder_torch._design.arguments import gain_problem
from eluder_torch._dimension.searches.walk import narrowest_first
from eluder_torch._util import memory
from eluder_torch._util.clock import Clock

from oracles import f64, rand

PRETEND = PretendCuda() if os.environ.get("PRETEND_CUDA") == "1" else None
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
pytestmark = [] if PRETEND else needs_cuda


@pytest.fixture(autouse=True)
def _device(monkeypatch):
    if PRETEND:
        monkeypatch.setattr(memory, "available_bytes", lambda device: 10**10)
    with PRETEND or contextlib.nullcontext():
        yield


KERNELS = {
    "features": lambda: None,
    "rbf": lambda: et.kernels.RBF([0.4, 0.5, 0.6]),
    "matern12": lambda: et.kernels.Matern(0.7, nu=0.5),
    "matern52": lambda: et.kernels.Matern(0.7, active_dims=[0, 2]),
    "linear": lambda: et.kernels.Linear(outputscale=2.0),
    "float32": lambda: gpytorch.kernels.ScaleKernel(gpytorch.kernels.RQKernel()),
    "sum": lambda: et.kernels.Sum([et.kernels.RBF(0.5), et.kernels.Linear()]),
    "product": lambda: et.kernels.Product(
        [et.kernels.RBF(0.5, active_dims=[0, 1]), et.kernels.Categorical(active_dims=[2])]
    ),
    "unchecked": lambda: gpytorch.kernels.PolynomialKernel(2),
    "network": lambda: et.kernels.Transformed(torch.nn.Linear(3, 5)),
}
kernels = pytest.mark.parametrize("name", KERNELS)


def assert_alike(found, expected, tolerance):
    """Every tensor in `found` is on the GPU, and everything matches `expected`."""
    if isinstance(expected, torch.Tensor):
        assert found.is_cuda
        torch.testing.assert_close(found.cpu(), expected, rtol=tolerance, atol=tolerance)
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair, tolerance)
    elif dataclasses.is_dataclass(expected):
        assert_alike(list(vars(found).values()), list(vars(expected).values()), tolerance)
    else:
        assert found == (approx(expected, tolerance, 1e-7) if type(expected) is float else expected)


def compare(work, tolerance=1e-7):
    """Run `work(put)` twice on the same random data. `put` moves a tensor or module."""
    results = []
    for device in ("cuda", "cpu"):
        torch.manual_seed(0)
        results.append(work(lambda item, to=device: None if item is None else item.to(to)))
    assert_alike(*results, tolerance)


@kernels
@pytest.mark.parametrize("method", ["auto", "slogdet", "cholesky", "qr"])
@pytest.mark.parametrize("shape", [(12, 3), (4, 9, 3), (300, 3)])
def test_gain_and_its_gradients(name, method, shape):
    def work(put):
        x, kernel = put(rand(*shape)).requires_grad_(), put(KERNELS[name]())
        inputs = [x, *(kernel.parameters() if kernel else ())]
        gains = [
            et.information_gain(x, kernel=kernel, noise=0.1, given=seen, method=method)
            for seen in (None, put(rand(5, 3)))
        ]
        return gains, torch.autograd.grad(sum(gains).sum(), inputs)

    compare(work, 1e-5)


@kernels
def test_layers_take_kernels_and_lists_from_the_cpu(name):
    def work(put):
        x, kernel, noise = put(rand(2, 8, 3).float()), KERNELS[name](), 0.1 + rand(8)
        aims, seen = rand(4, 3), rand(3, 3).tolist()
        options = {"kernel": kernel, "noise": noise, "given": seen, "given_noise": 0.2}
        return (
            et.gain_increments(x, **options),
            et.target_gain(x, aims, **options),
            et.InformationGain(kernel, noise=noise)(x),
            put(et.GainIncrements(kernel, noise=noise))(x),
            put(et.TargetGain(aims, kernel, noise=noise))(x),
        )

    compare(work, 1e-5)


@needs_cuda
def test_second_derivatives_and_autocast():
    def work(put):
        x, kernel = put(rand(5, 3)), et.kernels.Matern(0.5)
        with torch.autocast(x.device.type, dtype=torch.bfloat16):
            half = et.information_gain(x.half(), kernel=kernel, noise=1e-4)
        return half, torch.autograd.functional.hessian(
            lambda x: et.information_gain(x, kernel=kernel, noise=0.1), x
        )

    compare(work, 1e-6)


@kernels
def test_posterior(name):
    def work(put):
        pool, y = put(rand(40, 3)), rand(7)
        posterior = et.Posterior(KERNELS[name](), noise=0.1, candidates=pool)
        added = posterior.add(put(rand(4, 3))), posterior.add_candidates([3, 1, 4])
        draws = posterior.sample(y, count=4000, generator=torch.Generator().manual_seed(0))
        assert (draws.mean(0) - posterior.mean(y)).abs().max() < 0.1
        answers = posterior.variance(), posterior.score(pool[:5]), posterior.covariance()
        return added, answers, posterior.mean(y, pool[:5]), posterior.gain, posterior.points

    compare(work)


def summary(design):
    assert design.gain <= design.upper_bound
    assert design.upper_bounds.device == design.points.device
    return design.points, design.indices, design.gain, design.increments


LIMITS = {
    "none": lambda count: {},
    "repeats": lambda count: {"replace": True, "given": rand(3, 3)},
    "spacing": lambda count: {"min_spacing": 0.2, "forbidden": [0, 5], "given": rand(3, 3)},
    "budget": lambda count: {"costs": 1 + rand(count), "budget": 13.0},
    "targets": lambda count: {"targets": rand(6, 3)},
}


@kernels
@pytest.mark.parametrize("limits", LIMITS)
def test_greedy(name, limits):
    def work(put):
        x, noise = put(rand(5000, 3)), 0.1 + rand(5000)
        options = {"kernel": KERNELS[name](), "noise": noise, **LIMITS[limits](5000)}
        options |= {"given_noise": 0.1} if "given" in options else {}
        return summary(et.greedy_design(x, 20, **options))

    compare(work)


@pytest.mark.parametrize("name", ["features", "rbf"])
def test_greedy_on_a_large_pool(name):
    def work(put):
        x, options = put(rand(400_000, 3)), {"kernel": KERNELS[name](), "noise": 0.01}
        return summary(et.greedy_design(x, 300, **options)), et.greedy_order(x[:50], **options)

    compare(work)


@pytest.mark.parametrize("name", ["features", "rbf", "sum"])
@pytest.mark.parametrize("limits", LIMITS)
@pytest.mark.parametrize("count", [12, 200])
def test_search_on_a_pool(name, limits, count):
    def work(put):
        options = {"kernel": KERNELS[name](), "noise": 0.1, **LIMITS[limits](count)}
        design = et.maximize_gain(put(rand(count, 3)), 4, **options, restarts=2, start=[1])
        assert design.continuous.weights.device == design.points.device
        return design.gain, design.upper_bound, design.increments

    compare(work, 1e-2)


BOXES = {
    "plain": {},
    "linear": {"equalities": ([1, 1, 1], 1), "inequalities": ([1, -1, 0], 0.2)},
    "curved": {"constraint": lambda x: x.square().sum(-1) - 1},
    "levels": {"levels": {2: [0, 0.5, 1]}, "inequalities": ([1, 0, 1], 1.5)},
    "finite": {"levels": {column: [0, 0.4, 1] for column in range(3)}},
}


@pytest.mark.parametrize("kind", BOXES)
@pytest.mark.parametrize("name", ["features", "rbf"])
def test_search_in_a_box(kind, name):
    def work(put):
        box = et.Box(put(f64([0, 0, 0])), [1, 1, 1], **BOXES[kind])
        options = {"kernel": KERNELS[name](), "noise": 0.5, "restarts": 0, "certify": True}
        design = et.maximize_gain(box, 4, **options, min_spacing=0.1 * (kind == "linear"))
        assert design.points.device == box.lower.device
        return box.contains(design.points), design.gain, design.upper_bound

    compare(work, 2e-2)


def test_point_set_and_critical_gain():
    def work(put):
        model = {"kernel": et.kernels.RBF(0.5), "noise": 0.1}
        points = et.PointSet(put(torch.ones(4, 2)), et.Box([0, 0], [1, 1]))
        et.information_gain(points(), **model).backward()
        domains = put(rand(4, 2)), put(rand(300, 2)), et.Box(put(f64([0])), [1])
        brackets = [et.critical_gain(domain, **model, c=1.0) for domain in domains]
        return points(), points.points.grad, [(float(b.lower), float(b.upper)) for b in brackets]

    compare(work, 0.05)


@kernels
def test_width(name):
    def work(put):
        x = put(rand(2, 30, 3)).requires_grad_()
        options = {"kernel": KERNELS[name](), "given": rand(6, 3), "epsilon": 0.3}
        widths = et.width(x, **options)
        return widths, torch.autograd.grad(widths.sum(), x), et.is_independent(x, **options)

    compare(work, 1e-5)


CLASSES = {
    "features": lambda put: et.RKHSBall(),
    "rbf": lambda put: et.RKHSBall(et.kernels.RBF(1.0)),
    "sum": lambda put: et.RKHSBall(KERNELS["sum"]()),
    "linear": lambda put: et.LinearClass(outputs=2),
    "quadratic": lambda put: et.QuadraticClass(norm="spectral"),
    "link": lambda put: et.GeneralizedLinearClass(torch.tanh, (0.1, 1.0)),
    "network": lambda put: et.NetworkClass(put(torch.nn.Linear(3, 1)), lipschitz=2.0),
}


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("domain", [8, 120, "box"])
def test_eluder_dimension(kind, domain, tmp_path):
    def measure(device):
        torch.manual_seed(0)
        function_class = CLASSES[kind](lambda module: module.to(device))
        x = rand(1 if domain == "box" else domain, 3).to(device)
        where = et.Box(x[0] * 0.9, x[0]) if domain == "box" else x
        return function_class, et.eluder_dimension(function_class, where, epsilon=0.7, restarts=0)

    (function_class, found), (_, expected) = measure("cuda"), measure("cpu")
    assert found.points.is_cuda
    assert found.verify()
    assert found.witness(found.points).is_cuda
    assert found.lower == approx(expected.lower, rel=0.15, abs=1)
    assert found.upper == approx(expected.upper, rel=0.02, abs=1)
    found.save(tmp_path / "found.pt")
    assert et.EluderDimension.load(tmp_path / "found.pt", function_class).lower == found.lower


@pytest.mark.parametrize("shape", [(2500, 6), (40, 60)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_quick_bracket(shape, dtype):
    x, options = (rand(*shape) - 0.5).to(dtype), {"epsilon": 1.0, "effort": "quick", "restarts": 1}
    found, expected = (et.eluder_dimension(et.RKHSBall(), on, **options) for on in (x.cuda(), x))
    assert found.indices.is_cuda
    assert found.verify()
    assert found.lower == approx(expected.lower, rel=0.15, abs=1)
    assert found.upper == approx(expected.upper, rel=0.02, abs=1)


def test_finite_class(tmp_path):
    def work(put):
        table = et.FiniteClass(put(torch.randint(4, (12, 7, 2))))
        found = et.eluder_dimension(table, epsilon=0.5)
        found.save(tmp_path / "found.pt")
        assert et.EluderDimension.load(tmp_path / "found.pt", table).verify()
        near = et.theory.ConfidenceSet(table, [0, 1], rand(2, 2), beta=9.0)
        sizes = et.theory.log_covering_number(table, alpha=0.1), near.contains(3)
        return found.lower, found.upper, found.indices, found.witness([0]), near.width([2]), sizes

    compare(work)


@pytest.mark.parametrize("kind", CLASSES)
def test_theory_of_a_class(kind):
    def work(put):
        function_class, x, theory = CLASSES[kind](put), put(rand(10, 3)), et.theory
        y = x[:, : function_class.outputs].cpu() / 2
        near = theory.ConfidenceSet(function_class, x, y, beta=0.1)
        queries = rand(3, 3).tolist()
        family = theory.Family(function_class, x, 1.0, 0.1, outputs=function_class.outputs)
        return (
            near.estimate(queries),
            near.width(queries).upper,
            near.contains(near.estimate),
            near.contains(lambda x: y + 1),
            theory.eluder_bound(function_class, x, epsilon=0.1),
            theory.log_covering_number(function_class, x, alpha=0.1),
            theory.kolmogorov_dimension(function_class, x),
            theory.psrl_regret_bound(family, family, steps=100, horizon=5, lipschitz=1.0),
            theory.psrl_regret_rate(family, family, steps=100, lipschitz=1.0),
        )

    compare(work, 1e-3)


def test_theory_of_tensors():
    def work(put):
        theory, x = et.theory, put(rand(60, 2))
        moves = put(rand(4, 2, 4).softmax(-1))
        system = {"dynamics": put(rand(2, 3)), "cost": torch.eye(3), "horizon": 4}
        near = theory.ConfidenceSet(et.LinearClass(), x, x[:, 0] / 2, beta=0.1)
        return (
            near.contains([0.5, 0.0]),
            theory.trace_width(x, [[2, 1], [1, 2]], epsilon=0.1),
            theory.fit_eigendecay(et.kernels.Matern(0.3), x),
            theory.tabular_lipschitz(moves, rand(4, 2), horizon=5),
            theory.tabular_lipschitz(moves, rand(4, 2), horizon=5, own_only=True),
            theory.lqr_lipschitz(**system, state_bound=1.0),
            theory.measured_lqr_slope(**system, state_bound=1.0),
            theory.gp_ucb_regret_bound(x, noise=0.1, steps=20, delta=0.1),
            theory.gain_rate(put(et.kernels.RBF(0.2)), dim=2),
        )

    compare(work, 1e-3)


def test_choosing_kernels():
    from botorch.models import SingleTaskGP
    from botorch.models.transforms import Normalize

    def work(put):
        x = put(rand(30, 2))
        y = (3 * x).sin().sum(1) + 0.05 * put(rand(30))
        model = SingleTaskGP(x, y[:, None], input_transform=Normalize(2))
        chosen = [
            et.kernels.guess(x),
            et.kernels.guess(x.round(), categorical=[1]),
            et.kernels.fit(x, y),
            et.kernels.fit(x, y.cpu(), noise=0.01, kernel=et.kernels.RBF(0.5)),
            et.kernels.from_model(model),
        ]
        chosen.append(et.kernels.from_yaml(et.kernels.to_yaml(put(chosen[0].kernel), noise=0.1)))
        assert all(repr(one) for one in chosen)
        return [et.information_gain(x, kernel=one.kernel, noise=one.noise) for one in chosen]

    compare(work, 1e-2)


def synchronisations(work):
    """How often `work` makes the host wait for the GPU."""
    if PRETEND:
        before = PRETEND.waits
        work()
        return PRETEND.waits - before
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("name", ["features", "rbf"])
def test_layers_wait_no_more_often_for_more_points(name):
    def count(points):
        x, model = rand(points, 3).cuda().requires_grad_(), {"kernel": KERNELS[name](), "noise": 1}
        return synchronisations(
            lambda: (
                et.information_gain(x, **model).backward(),
                et.gain_increments(x, **model).sum().backward(),
                et.width(x, kernel=model["kernel"], given=x[:10], epsilon=0.5),
            )
        )

    assert 0 < count(1000) <= count(50)


@pytest.mark.parametrize("name", ["features", "rbf", "matern12"])
@pytest.mark.parametrize("limits", ["none", "repeats", "targets"])
def test_greedy_does_not_wait_for_each_pick(name, limits):
    x, options = rand(20_000, 3).cuda(), {"kernel": KERNELS[name](), **LIMITS[limits](20_000)}
    few, many = (
        synchronisations(lambda size=size: et.greedy_design(x, size, noise=1.0, **options))
        for size in (1024, 2048)
    )
    assert many - few < 1024 / 8


@pytest.mark.parametrize(("name", "dims", "epsilon"), [("features", 60, 0.1), ("rbf", 3, 0.2)])
def test_sequences_do_not_wait_for_each_step(name, dims, epsilon):
    x, generator, found = rand(3000, dims).cuda(), torch.Generator().manual_seed(0), []
    pool = gain_problem(x, KERNELS[name](), (epsilon / 2) ** 2, generator).pool
    count = synchronisations(lambda: found.append(narrowest_first(pool, generator, Clock(), 0.5)))
    assert count < len(found[0]) / 2


def test_a_quick_bracket_waits_for_blocks_and_not_for_steps():
    x, found = rand(3000, 200).cuda() - 0.5, []
    options = {"epsilon": 1.0, "effort": "quick"}
    count = synchronisations(lambda: found.append(et.eluder_dimension(et.RKHSBall(), x, **options)))
    assert count < 0.75 * found[0].lower


def test_a_class_with_only_a_width():
    class Lines(et.FunctionClass):
        def width(self, x, given, epsilon):
            return et.width(x, given=given, epsilon=epsilon)

    def work(put):
        found = et.eluder_dimension(Lines(), put(rand(20, 2)), epsilon=0.5)
        return found.indices, found.witness.widths, found.verify()

    compare(work, 1e-6)


@pytest.mark.parametrize("name", ["features", "rbf", "sum"])
@pytest.mark.parametrize("limits", LIMITS)
def test_searches_within_a_memory_limit(name, limits):
    def work(put):
        x, options = put(rand(60_000, 3).float()), {"kernel": KERNELS[name](), "noise": 0.1}
        options.update(LIMITS[limits](60_000), memory_limit=2e7)
        design = et.greedy_design(x, 20, **options)
        assert et.maximize_gain(x, 20, **options, restarts=0).gain >= design.gain - 1e-9
        return summary(design)

    compare(work)


@needs_cuda
def test_the_limit_holds_in_the_gpus_memory():
    x, options = rand(500_000, 3).cuda(), {"kernel": KERNELS["rbf"](), "noise": 0.1}
    et.greedy_design(x[:9000], 40, **options)  # the libraries allocate on first use
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    et.greedy_design(x, 40, **options, memory_limit=5e7)
    assert torch.cuda.max_memory_allocated() - before < 5e7


@needs_cuda
def test_a_group_that_carries_only_cuda_tensors(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    x, model = rand(9000, 3), {"kernel": KERNELS["rbf"](), "noise": 0.1}
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        shared = et.greedy_design(x.cuda(), 30, **model, group=dist.group.WORLD)
    finally:
        dist.destroy_process_group()
    assert_alike(summary(shared), summary(et.greedy_design(x, 30, **model)), 1e-7)
