import math

import gpytorch
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch.autograd import gradcheck, gradgradcheck

import eluder_torch as et

import oracles
from oracles import Spec, f64, point_sets, rand, specs

epsilons = st.sampled_from([0.02, 0.2, 0.7, 3.0])
radii = st.sampled_from([0.5, 1.0, 3.0])


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@given(specs, point_sets(1), epsilons, radii)
def test_width_matches_a_convex_solver(spec, x, epsilon, radius):
    options = {"kernel": spec.kernel(), "given": x[:-1], "epsilon": epsilon, "radius": radius}
    right = oracles.convex_width(spec.gram(x), epsilon, radius)
    assert et.width(x[-1:], **options).item() == approx(right, abs=5e-6)
    if abs(right - epsilon) > 1e-5:
        assert et.is_independent(x[-1:], **options).item() == (right > epsilon)


@given(specs, point_sets(), epsilons, radii)
def test_lemmas_3_4_and_3_5(spec, x, epsilon, radius):
    noise = (epsilon / (2 * radius)) ** 2
    variance = oracles.conditioned(spec, x[-1:], x[:-1], noise).item()
    options = {"kernel": spec.kernel(), "given": x[:-1], "epsilon": epsilon, "radius": radius}
    if et.is_independent(x[-1:], **options):
        assert math.log1p(variance / noise) > math.log(3 / 2)
    else:
        assert math.log1p(variance / noise) <= math.log(2) + 1e-7


def test_the_proof_of_theorem_3_1_cannot_have_five_halves():
    assert et.is_independent([0.52], given=[0.51], epsilon=1.0)
    increment = et.gain_increments([0.52], noise=0.25, given=[0.51]).item()
    assert math.log(3 / 2) < increment < math.log(5 / 2)


@pytest.mark.parametrize(
    "kernel", [None, et.kernels.RBF(0.5), gpytorch.kernels.PolynomialKernel(2)]
)
def test_repeats_are_never_independent(kernel):
    x = torch.randn(300, 3, 4, dtype=torch.float64)
    options = {"kernel": kernel, "given": x, "epsilon": 0.1}
    assert not et.is_independent(x, **options).any()
    assert (et.width(x, **options) <= 0.1 + 1e-6).all()
    assert kernel is not None or not et.is_independent(-x, **options).any()


def test_batches_and_many_queries():
    spec, x, seen = Spec("matern32"), rand(2, 20_000, 2), rand(3, 1, 4, 2)
    found = et.width(x.float(), kernel=spec.kernel(), given=seen, epsilon=0.3)
    assert (found.shape, found.dtype) == ((3, 2, 20_000), torch.float32)
    for i, j, k in [(0, 1, 0), (2, 0, 19_999)]:
        right = oracles.scanned_width(spec.gram(torch.cat([seen[i, 0], x[j, k, None]])), 0.3, 1.0)
        assert found[i, j, k].item() == approx(right, rel=1e-4)


@pytest.mark.parametrize(
    ("kernel", "dims", "count", "epsilon"),
    [
        (et.kernels.RBF(0.5), 2, 4, 0.2),
        (et.kernels.Matern([0.3, 0.6], nu=1.5), 2, 4, 0.5),
        (et.kernels.RBF(0.5), 2, 2, 9.0),
        (et.kernels.RBF(0.5), 2, 0, 0.2),
        (None, 5, 3, 0.3),
        (None, 3, 4, 0.8),
        (None, 2, 5, 0.01),
        (None, 2, 2, 9.0),
        (gpytorch.kernels.PolynomialKernel(2).double(), 1, 6, 0.001),
    ],
    ids=[
        "rbf",
        "matern",
        "norm binds",
        "empty",
        "wide",
        "tall",
        "in span",
        "features' norm",
        "kernel in span",
    ],
)
def test_first_and_second_derivatives(kernel, dims, count, epsilon):
    def width(x, seen, *parameters):  # gradcheck perturbs the parameters in place
        return et.width(x, kernel=kernel, given=seen, epsilon=epsilon)

    inputs = [rand(3, dims).requires_grad_(), rand(count, dims).requires_grad_()]
    inputs += kernel.parameters() if kernel else []
    assert gradcheck(width, inputs)
    assert gradgradcheck(width, inputs)


@pytest.mark.parametrize("kernel", [None, et.kernels.Matern(0.5)])
def test_gradients_are_finite_at_kinks(kernel):
    seen = f64([[1, 0, 0], [1, 0, 0], [0, 0, 0]]).requires_grad_()
    x = f64([[1, 0, 0], [0, 0, 0], [0, 1, 0]]).requires_grad_()
    widths = et.width(x, kernel=kernel, given=seen, epsilon=0.1)
    widths.sum().backward()
    assert widths[0].item() == approx(0.1 / math.sqrt(2), rel=0.01)
    assert x.grad.abs().max() < 10
    assert seen.grad.abs().max() < 10


def test_an_epsilon_below_rounding_is_refused():
    with pytest.raises(ValueError, match="epsilon is too small"):
        et.width([0.5], kernel=et.kernels.RBF(1.0), given=torch.linspace(0, 1, 12), epsilon=1e-9)


def test_one_huge_variance_in_the_history_is_refused():
    kernel = gpytorch.kernels.PolynomialKernel(2)
    with pytest.raises(ValueError, match="could be off by"):
        et.width([3.0], kernel=kernel, given=[1.0, 2, 1000], epsilon=0.3)


@pytest.mark.parametrize("epsilon", [0.1, 1e-46, 1e39])
def test_epsilon_keeps_all_its_digits(epsilon):
    found = et.width([[1, 0], [0, 1]], given=[[1, 0]], epsilon=epsilon)
    assert found[1].item() == approx(2, rel=1e-14)
    assert epsilon != 0.1 or found[0].item() == approx(0.1, rel=1e-14)
