"""Jacobian, ResponseSurface, Geographic and Precomputed."""

import itertools
import math

import gpytorch
import numpy as np
import pytest
import torch
from pytest import approx

import eluder_torch as et
from eluder_torch._covariance.recognise import as_scalar_covariance
from eluder_torch._domain.box import region_of
from eluder_torch._domain.envelope import envelope_of

from oracles import rand

ours = et.kernels
RADIUS = 6371.0088


def dense(kernel, x):
    return kernel(torch.as_tensor(x, dtype=torch.float64)).to_dense().detach().numpy()


def log_det(gram, noise):
    return np.linalg.slogdet(np.eye(len(gram)) + np.asarray(gram) / noise)[1]


def compartments(x, theta):
    return theta[2] * ((-theta[0] * x[:, 0]).exp() - (-theta[1] * x[:, 0]).exp())


def michaelis_menten(x, theta):
    return theta[0] * x / (theta[1] + x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "guess", "end", "optimum"),
    [
        (compartments, [0.05884, 4.298, 21.8], 48, [0.229, 1.389, 18.42]),
        (michaelis_menten, [212.7, 0.064], 1.1, [0.064 * 1.1 / (2 * 0.064 + 1.1), 1.1]),
    ],
)
def test_published_locally_optimal_designs(model, guess, end, optimum):
    kernel = ours.Jacobian(model, guess)
    design = et.maximize_gain(et.Box([0], [end]), len(guess), kernel=kernel, noise=1e-9)
    assert sorted(design.points.flatten().tolist()) == approx(optimum, rel=1e-3)


class FirstOrderExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.result = torch.from_numpy(np.exp(x.detach().numpy()))
        return ctx.result.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, upstream):
        return upstream * ctx.result


@pytest.mark.parametrize("exp", [torch.exp, FirstOrderExp.apply])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_jacobian_features_are_the_derivatives(exp, mode):
    def model(x, theta):
        assert x.dtype == theta.dtype == torch.float64
        return theta[0] * exp(-theta[1] * x[:, 0]) if theta[0].item() > 0 else None

    x = rand(2, 5, 2).float()
    t = x[1, :, 1].double().numpy()
    slopes = np.stack([np.exp(-0.5 * t), -2 * t * np.exp(-0.5 * t), 0 * t], 1) * [1, 3, 1]
    with mode():
        kernel = ours.Jacobian(model, [2, 0.5, 7], prior_std=[1, 3, 1], active_dims=[1])
        gain = et.information_gain(x, kernel=kernel, noise=0.01)
    assert gain[1].item() == approx(log_det(slopes @ slopes.T, 0.01), rel=1e-6)


def test_jacobian_is_differentiable_in_points_and_parameters():
    def gain(x, guess):
        return et.information_gain(x, kernel=ours.Jacobian(compartments, guess), noise=0.1)

    x, guess = rand(4, 1).requires_grad_(), (rand(3) + 0.5).requires_grad_()
    assert torch.autograd.gradcheck(gain, (x, guess))
    kernel = ours.Jacobian(compartments, guess.detach())
    by_func = torch.func.grad(lambda x: et.information_gain(x, kernel=kernel, noise=0.1))(x)
    torch.testing.assert_close(by_func, torch.autograd.grad(gain(x, guess), x)[0])


@pytest.mark.parametrize(
    ("model", "terms"),
    [
        ("linear", lambda a, b: [1, a, b]),
        ("interactions", lambda a, b: [1, a, b, a * b]),
        ("quadratic", lambda a, b: [1, a, b, a * b, a * a, b * b]),
        ("scheffe", lambda a, b: [(a + 1) / 2, (b + 1) / 2, (a + 1) * (b + 1) / 4]),
    ],
)
def test_response_surfaces_are_in_coded_units(model, terms):
    coded = 2 * rand(7, 2) - 1
    raw = torch.stack([2e5 + 1e5 * coded[:, 0], coded[:, 0], 2e-6 + 1e-6 * coded[:, 1]], 1)
    kernel = ours.ResponseSurface(model, [1e5, 1e-6], [3e5, 3e-6], active_dims=[0, 2])
    matrix = np.array([terms(*row) for row in coded.tolist()])
    assert dense(kernel, raw) == approx(matrix @ matrix.T, abs=1e-12)
    gain = et.information_gain(raw, kernel=kernel, noise=1e-3)
    assert gain.item() == approx(log_det(matrix @ matrix.T, 1e-3))


@pytest.mark.parametrize(
    ("model", "count"), [("linear", 6), ("interactions", 15), ("quadratic", 17), ("scheffe", 9)]
)
def test_categories_add_no_redundant_term_and_favour_no_value(model, count):
    kernel = ours.ResponseSurface(model, categories={0: [0, 1, 2], 3: [0.1, 7]})
    x = torch.tensor([*itertools.product([0, 1, 2], [0, 1, 3], [0, 2, 3], [0.1, 7])])
    matrix = kernel.features(x.double())
    assert matrix.shape[1] == np.linalg.matrix_rank(matrix) == count
    renamed = x.clone()
    renamed[:, 0] = (x[:, 0] + 1) % 3
    assert dense(kernel, renamed) == approx(dense(kernel, x))


@pytest.mark.slow
def test_scheffe_design_in_percent_is_the_simplex_lattice():
    box = et.Box([0] * 3, [100] * 3, equalities=([1, 1, 1], 100))
    kernel = ours.ResponseSurface("scheffe", box.lower, box.upper)
    design = et.maximize_gain(box, 6, kernel=kernel, noise=1e-8)
    assert design.gain + 6 * math.log(1e-8) == approx(math.log(1 / 4096), abs=1e-4)
    assert design.gain <= design.upper_bound < design.gain + 0.1


def test_a_response_surface_on_a_box_is_certified():
    box = et.Box([1e5, 0], [3e5, 1], levels={1: [0, 1]})
    kernel = ours.ResponseSurface("quadratic", box.lower, box.upper, categories={1: [0, 1]})
    design = et.maximize_gain(box, 6, kernel=kernel, noise=1e-6)
    best = np.array([[1, a, c, a * c, a * a] for a in (-1, 0, 1) for c in (-1, 1)])
    assert design.gain == approx(log_det(best @ best.T, 1e-6), abs=1e-5)
    assert design.gain <= design.upper_bound < design.gain + 0.1


def test_the_certificate_of_a_quadratic_is_near_the_continuous_optimum():
    """On a cube that optimum lies on the three-level grid, where a multiplicative rule finds it."""
    kernel, runs, noise = ours.ResponseSurface("quadratic"), 14, 1e-8
    terms = kernel.features([*itertools.product([-1, 0, 1], repeat=3)]).numpy()
    weights = np.full(27, 1 / 27)
    for _ in range(300):
        weights *= (terms @ np.linalg.inv(terms.T * weights @ terms) * terms).sum(1) / 10
    best = log_det(runs * terms.T * weights @ terms, noise)
    design = et.maximize_gain(et.Box([-1] * 3, [1] * 3), runs, kernel=kernel, noise=noise)
    assert best <= design.upper_bound < best + 0.5


@pytest.mark.parametrize(
    "kernel",
    [
        ours.ResponseSurface("quadratic", [0, 50], [40, 90], outputscale=3),
        ours.ResponseSurface("interactions", active_dims=[1, 1]),
        ours.ResponseSurface("scheffe") + ours.ResponseSurface("quadratic", active_dims=[1]),
        *(ours.Geographic(km, nu=nu) for km in (3e3, 1e5) for nu in (0.5, 1.5, 2.5, math.inf)),
    ],
)
def test_envelopes_hold(kernel):
    """The feature map's distance from its chord along each column, from the kernel's own matrix."""
    box = et.Box([-30, -100], [60, 170])
    envelope = envelope_of(as_scalar_covariance(kernel, box.lower[None]), region_of(box))
    sides = (box.upper - box.lower) / 4
    for column, start in itertools.product(range(2), box.lower + 3 * sides * rand(4, 2)):
        step = sides * (torch.arange(2) == column)
        gram = dense(kernel, start + torch.tensor([[0], [0.5], [1]]) * step)
        weights = np.array([0.5, -1, 0.5])
        assert weights @ gram @ weights <= envelope.error(sides)[column] ** 2 + 1e-13 * gram.max()
        assert envelope.least * (1 - 1e-12) <= gram[1, 1] <= envelope.most * (1 + 1e-12)


def kilometres(a, b, lengthscale=100.0):
    return -lengthscale * math.log(dense(ours.Geographic(lengthscale, nu=0.5), [a, b])[0, 1])


def test_geographic_distances():
    across = kilometres((0, 179.5), (0, -179.5))
    assert across == approx(kilometres((0, 0), (0, 1)), rel=1e-14)
    assert across == approx(111.2, abs=0.01)
    assert kilometres((10, 350), (10, -10)) == kilometres((90, 0), (90, 77)) == 0
    step = 2.0**-40  # a tenth of a micrometre
    for a, b, degrees in [
        ((60, 180 - step), (60, step - 180), step),
        ((90 - step, 0), (90 - step, 180), 2 * step),
    ]:
        assert kilometres(a, b, 1e-10) == approx(RADIUS * math.radians(degrees), rel=1e-12, abs=0)


@pytest.mark.parametrize("lengthscale", [500, 2e4])
def test_geographic_is_a_kernel_of_space_on_the_sphere(lengthscale):
    x = (2 * rand(40, 2) - 1) * torch.tensor([90, 360])
    north, east = x.deg2rad().T
    space = torch.stack([north.cos() * east.cos(), north.cos() * east.sin(), north.sin()], 1)
    gram = np.exp(-0.5 * (torch.cdist(space, space).numpy() * RADIUS / lengthscale) ** 2)
    kernel = ours.Geographic(lengthscale, nu=math.inf, outputscale=2, active_dims=[1, 0])
    gain = et.information_gain(x.flip(1), kernel=kernel, noise=0.01)
    assert gain.item() == approx(log_det(2 * gram, 0.01), rel=1e-9)


@pytest.mark.slow
def test_geographic_designs_and_fits():
    kernel = ours.Geographic(6000)
    design = et.maximize_gain(et.Box([-90, -180], [90, 180]), 4, kernel=kernel, noise=0.01)
    a = math.sqrt(5 * 8 / 3) * RADIUS / 6000  # from the edge of a tetrahedron
    gram = np.where(np.eye(4), 1, (1 + a + a * a / 3) * math.exp(-a))
    assert design.gain == approx(log_det(gram, 0.01), abs=1e-4)
    assert design.gain <= design.upper_bound < math.inf

    x = rand(60, 2) * torch.tensor([10, 20]) + torch.tensor([40, 170])
    root = np.linalg.cholesky(dense(ours.Geographic(300), x) + 1e-3 * np.eye(60))
    y = root @ np.random.default_rng(0).normal(size=60)
    fitted = ours.fit(x, y, kernel=ours.Geographic(2000))
    assert fitted.kernel.base_kernel.lengthscale.item() == approx(300, rel=0.3)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_precomputed_takes_a_singular_sample_covariance(dtype):
    matrix = torch.cov((rand(9, 5) * torch.logspace(-1, 1, 9)[:, None]).to(dtype))
    kernel, exact = ours.Precomputed(matrix), matrix.double().numpy()
    design = et.maximize_gain(torch.arange(9), 3, kernel=kernel, noise=0.01)
    best = max(log_det(exact[np.ix_(s, s)], 0.01) for s in itertools.combinations(range(9), 3))
    assert design.gain == approx(best, rel=1e-5)
    assert np.linalg.eigvalsh(dense(kernel, np.arange(9))).min() > -1e-13


MIXED = [
    ours.ResponseSurface(
        "quadratic", [0, 0], [2, 80], categories={2: [0, 1, 2]}, outputscale=2, active_dims=[2, 0]
    ),
    ours.Geographic(900, nu=math.inf, active_dims=[0, 1])
    * ours.Precomputed([[2, 1, 0], [1, 2, 0], [0, 0, 3]], active_dims=[2]),
    ours.ResponseSurface("linear") + ours.Geographic(300, nu=1.5, active_dims=[1, 0]),
]


@pytest.mark.parametrize("kernel", MIXED)
def test_they_work_wherever_kernels_do(kernel):
    x = torch.cat([20 * rand(9, 2), torch.arange(9)[:, None] % 3], 1)
    gram, loaded = dense(kernel, x), ours.from_yaml(ours.to_yaml(kernel))
    assert dense(loaded.kernel, x) == approx(gram, rel=1e-11)
    assert "active_dims" in repr(loaded)
    assert kernel(x, diag=True).detach().numpy() == approx(gram.diagonal())
    design = et.greedy_design(x, 4, kernel=kernel, noise=0.1)
    assert design.gain == approx(log_det(gram[np.ix_(design.indices, design.indices)], 0.1))
    tasks = gpytorch.kernels.MultitaskKernel(ours.Sum([kernel]), 1).double()
    gain = et.information_gain(x, kernel=tasks, noise=0.1)
    assert gain.item() == approx(log_det(dense(tasks, x), 0.1))
    assert et.eluder_dimension(et.RKHSBall(kernel), x, epsilon=0.5).verify()


@pytest.mark.parametrize(
    ("build", "x", "message"),
    [
        (lambda: ours.Geographic(1), [[120, 30]], "latitude 120"),
        (lambda: ours.Geographic(1), [[1, 2, 3]], "gets 3 columns"),
        (lambda: ours.Geographic([1, 2]), None, "lengthscale must be one number"),
        (lambda: ours.Precomputed(np.eye(2)), [0, 2], "from 0 to 1"),
        (lambda: ours.Precomputed(np.eye(2)), [-1], "point is -1"),
        (lambda: ours.Precomputed(np.eye(2)), [0.5], "point is 0.5"),
        (lambda: ours.Precomputed(np.eye(2)), np.eye(2), "gets 2 columns"),
        (lambda: ours.Precomputed(np.ones((3, 2))), None, "square"),
        (lambda: ours.Precomputed([[1, 0.5], [0.4, 1]]), None, r"matrix\[1, 0\] is 0.4"),
        (lambda: ours.Precomputed([[1e-9, 2], [2, 1e9]]), None, "eigenvalue -1"),
        (lambda: ours.Precomputed([[0, 1], [1, 0]]), None, "not positive semi-definite"),
        (lambda: ours.ResponseSurface("cubic"), None, "'scheffe'"),
        (lambda: ours.ResponseSurface("linear", [1], [0]), None, "lower at most upper"),
        (lambda: ours.ResponseSurface("linear", [0], [1]), [[1, 2]], "bounds for 1 columns"),
        (lambda: ours.ResponseSurface("linear", categories={0: [0, 1]}), [2], "has 2 in a column"),
        (lambda: ours.ResponseSurface("linear", categories=[0]), None, "each column's values"),
        (lambda: ours.Jacobian(lambda x, t: t * x * x[:, 0], [1]), [1, 2], r"returned \(2, 2\)"),
        (lambda: ours.Jacobian(lambda x, t: t.item() * x, [1]), [1], "no gradient"),
        (lambda: ours.Jacobian(lambda x, t: t * x.log(), [1]), [0], "must be finite"),
    ],
)
def test_bad_input(build, x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        et.information_gain(x, kernel=build(), noise=1)
