"""Foreign code is one fixed covariance in float64, or it is refused."""

import copy
import functools
import itertools
import types

import gpytorch
import pytest
import torch
from pytest import approx
from torch import nn

import eluder_torch as et

import oracles
from oracles import Spec, rand

K = gpytorch.kernels
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def rbf(x1, x2):
    return (-2 * (x1[..., :, None, :] - x2[..., None, :, :]).square().sum(-1)).exp()


class Own(K.Kernel):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, x1, x2, **params):
        return self.formula(self, x1, x2)


UNFIXED = {
    "centred": lambda: Own(lambda _, a, b: rbf(a - a.mean(-2), b - b.mean(-2))),
    "own width": lambda: Own(lambda _, a, b: rbf(a, b) ** (1 / torch.cat([a, b]).var())),
    "random": lambda: Own(lambda _, a, b: rbf(a, b) * (1 + torch.rand(()))),
    "nugget": lambda: Own(
        lambda _, a, b: rbf(a, b) + (0.01 * torch.eye(len(a)) if torch.equal(a, b) else 0)
    ),
    "mode": lambda: Own(lambda self, a, b: rbf(a, b) * (1 + self.training)),
    "inducing": lambda: K.InducingPointKernel(
        K.RBFKernel(), rand(3, 2), gpytorch.likelihoods.GaussianLikelihood()
    ).eval(),
    "moving grid": lambda: K.ScaleKernel(K.GridInterpolationKernel(K.RBFKernel(), 8, 2)),
}
ROUTES = {
    "layer": lambda x, k: et.information_gain(x, kernel=k, noise=0.1),
    "design": lambda x, k: et.greedy_design(x, 2, kernel=k, noise=0.1),
    "dimension": lambda x, k: et.eluder_dimension(et.RKHSBall(k), x, epsilon=0.1),
    "one at a time": lambda x, k: list(map(et.Posterior(k, noise=0.1).add, x[:, None])),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", UNFIXED)
def test_a_kernel_that_is_not_one_covariance_is_refused(name, route):
    kernel = K.ScaleKernel(UNFIXED[name]()) + et.kernels.RBF(1)
    before = [part.training for part in kernel.modules()]
    with pytest.raises(ValueError, match="not one fixed covariance"):
        ROUTES[route](rand(9, 2), kernel)
    assert [part.training for part in kernel.modules()] == before


def test_eval_mode_settles_a_kernel_that_has_modes():
    x = rand(5, 2)
    found = et.information_gain(x, kernel=UNFIXED["mode"]().eval(), noise=0.1)
    assert found.item() == approx(oracles.gain(Spec("rbf").gram(x), 0.1))


def test_newton_girard_keeps_its_digits():
    x, kernel = rand(40, 4), K.NewtonGirardAdditiveKernel(K.RBFKernel(), 4, max_degree=3).double()
    kernel.base_kernel.lengthscale = torch.tensor(2.0).double()
    each = [Spec("rbf", 2.0).gram(column[:, None]) for column in x.T]
    gram = sum(
        weight * functools.reduce(lambda a, b: a * b, parts)
        for degree, weight in enumerate(kernel.outputscale.tolist(), 1)
        for parts in itertools.combinations(each, degree)
    )
    found = et.information_gain(x, kernel=kernel, noise=1e-8)
    assert found.item() == approx(oracles.gain(gram, 1e-8), abs=1e-4)


def stored_in_float32(_, x1, x2):
    result = torch.empty(x1.shape[-2], x2.shape[-2])
    result[:] = rbf(x1, x2)
    return result.double()


@pytest.mark.parametrize("formula", [stored_in_float32, lambda _, a, b: rbf(a, b).float().double()])
def test_hidden_float32_is_announced_where_it_shows(formula):
    x = torch.linspace(0, 1, 10).double()[:, None]
    right = oracles.gain(Spec("rbf").gram(x), 1.0)
    for gain in (
        lambda noise: et.Posterior(Own(formula), noise=noise).add(x).sum().item(),
        lambda noise: et.information_gain(x, kernel=Own(formula), noise=noise).item(),
        lambda noise: et.greedy_design(x, 10, kernel=Own(formula), noise=noise).gain,
    ):
        assert gain(1.0) == approx(right)
        with pytest.warns(et.PrecisionWarning):
            gain(1e-4)


def patched(network):
    """As libraries that wrap a forward method do."""
    network.inner = network.forward
    network.forward = functools.partial(lambda module, x: module.inner(x), network)
    return network


def compiled_in_place(network):
    network.compile(backend="eager")
    return network


WRAPPERS = {
    "compile": lambda net: torch.compile(net, backend="eager"),
    "compile inside": lambda net: nn.Sequential(torch.compile(net, backend="eager")),
    "compile in place": compiled_in_place,
    "script": torch.jit.script,
    "patched": patched,
}
CLOSURES = {
    "lambda": lambda net: lambda x: net(x),
    "method": lambda net: net.forward,
    "partial": lambda net: functools.partial(lambda parts, x: parts[0](x), [net]),
    "attribute": lambda net: (lambda holder: lambda x: holder.net(x))(
        types.SimpleNamespace(net=net)
    ),
    "global": lambda net: types.FunctionType((lambda x: nn(x)).__code__, {"nn": net}),
    "compiled function": lambda net: torch.compile(lambda x: net(x), backend="eager"),
}


@pytest.mark.slow
@pytest.mark.parametrize("inner", [None, et.kernels.RBF(9)])
@pytest.mark.parametrize("name", [*WRAPPERS, *CLOSURES])
def test_a_wrapped_network_gives_the_plain_ones_design(name, inner):
    network, x = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Dropout()), 9 * rand(20, 2)
    features = copy.deepcopy(network).double().eval()(x).detach()
    right = et.greedy_design(features, 4, kernel=inner, noise=0.01)
    wrapped = (
        WRAPPERS[name](network) if name in WRAPPERS else CLOSURES[name](network.double().eval())
    )
    kernel = et.kernels.Transformed(wrapped, inner)
    with torch.compiler.set_stance("force_eager" if name in CLOSURES else "default"):
        design = et.greedy_design(x, 4, kernel=kernel, noise=0.01)
        assert (design.indices.tolist(), design.gain) == (
            right.indices.tolist(),
            approx(right.gain),
        )
        assert all(part.training == (name in WRAPPERS) for part in network.modules())

        posterior = et.Posterior(kernel, noise=0.01)
        posterior.add(x[:1])
        for parameter in network.parameters():
            parameter.data.zero_()
        assert posterior.variance(x[:1]) == approx(posterior.variance(x[1:2]))


@pytest.mark.parametrize("inner", [None, et.kernels.RBF(1)])
def test_a_function_may_keep_its_network_in_float32(inner):
    network, x = nn.Sequential(nn.Linear(2, 8), nn.Dropout()).eval(), rand(20, 2)
    kernel = et.kernels.Transformed(lambda x: network(x.float()), inner)
    design = et.greedy_design(x, 3, kernel=kernel, noise=0.1)
    right = et.greedy_design(network[0](x.float()).detach(), 3, kernel=inner, noise=0.1)
    assert design.gain == approx(right.gain, rel=1e-5)


def test_float32_features_are_no_reason_to_refuse_a_small_noise():
    kernel = et.kernels.Transformed(lambda x: 3 * x.float(), et.kernels.RBF(1))
    x, given = rand(30, 2).split([10, 20])
    gram = Spec("rbf", 1.0).gram((3 * torch.cat([given, x]).float()).double())
    right = oracles.gain(gram, 1e-7) - oracles.gain(gram[:20, :20], 1e-7)
    found = et.information_gain(x, kernel=kernel, given=given, noise=1e-7)
    assert found.item() == approx(right, abs=1e-5)
    widths = et.width(x, kernel=kernel, given=given, epsilon=1e-3)
    exact = et.width(x, kernel=et.kernels.RBF(1 / 3), given=given, epsilon=1e-3)
    assert widths.tolist() == approx(exact.tolist(), rel=1e-4)


@pytest.mark.parametrize("inner", [None, et.kernels.RBF(1)])
@pytest.mark.parametrize("name", ["lambda", "method", "partial"])
def test_a_function_around_a_network_in_training_mode_is_refused(name, inner):
    network = nn.Sequential(nn.Linear(2, 8), nn.Dropout()).double()
    kernel = et.kernels.Transformed(CLOSURES[name](network), inner)
    with pytest.raises(ValueError, match=r"not one fixed covariance.*the nn\.Module itself"):
        et.greedy_design(rand(9, 2), 2, kernel=kernel, noise=0.1)


@pytest.mark.parametrize("inner", [None, et.kernels.RBF(1)])
def test_a_posterior_follows_weights_that_only_a_function_holds(inner):
    weights, x = rand(2, 3), rand(6, 2)
    posterior = et.Posterior(et.kernels.Transformed(lambda x: x @ weights, inner), noise=0.1)
    for point in x:
        posterior.add(point[None])
    weights *= 3
    features = x @ weights
    gram = Spec("rbf", 1.0).gram(features) if inner else (features @ features.T).numpy()
    assert posterior.gain == approx(oracles.gain(gram, 0.1))


def test_gradients_reach_a_compiled_float32_network():
    network, x = nn.Linear(2, 3), rand(5, 2)
    kernel = et.kernels.Transformed(torch.compile(network, backend="eager"))
    found = torch.autograd.grad(et.information_gain(x, kernel=kernel, noise=1), network.weight)
    right = torch.autograd.grad(et.information_gain(network(x.float()), noise=1), network.weight)
    torch.testing.assert_close(found, right)


@pytest.mark.parametrize("inner", [None, et.kernels.RBF(1)])
@pytest.mark.parametrize("transform", [nn.functional.dropout, lambda x: x - x.mean(0)])
def test_searches_refuse_features_that_are_no_function_of_the_point(transform, inner):
    kernel, x = et.kernels.Transformed(transform, inner), rand(9, 4)
    with pytest.raises(ValueError, match="not one fixed covariance"):
        et.greedy_design(x, 2, kernel=kernel, noise=0.1)
    assert et.information_gain(x, kernel=kernel, noise=0.1).isfinite()


def through_targets(layer):
    return lambda x, kernel: layer(kernel, x[:3])(x[3:])


SEVERAL_EVALUATIONS = {
    "width": lambda x, k: et.width(x[:3], kernel=k, given=x[3:], epsilon=0.1),
    "limited": lambda x, k: et.width(x[:3], kernel=k, given=x[3:], epsilon=0.1, memory_limit=1e6),
    "independent": lambda x, k: et.is_independent(x, kernel=k, given=x[3:], epsilon=0.1),
    "given": lambda x, k: et.information_gain(x[:3], kernel=k, given=x[3:], noise=0.1),
    "increments": lambda x, k: et.gain_increments(x[:3], kernel=k, given=x[3:], noise=0.1),
    "target": through_targets(lambda k, aims: et.TargetGain(aims, k, noise=0.1)),
    "variance": through_targets(lambda k, aims: et.VarianceGain(k, noise=0.1, targets=aims)),
}


@pytest.mark.parametrize("inner", [None, et.kernels.RBF(1)])
@pytest.mark.parametrize("call", SEVERAL_EVALUATIONS.values(), ids=SEVERAL_EVALUATIONS)
def test_a_call_that_compares_evaluations_runs_networks_in_eval_mode(call, inner):
    network = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout()).double()
    x, twin = 3 * rand(9, 2), copy.deepcopy(network).eval()
    found, right = call(x, et.kernels.Transformed(network, inner)), call(twin(x), inner)
    torch.testing.assert_close(found, right)
    assert all(part.training for part in network.modules())
    with pytest.raises(ValueError, match="not one fixed covariance"):
        call(x, et.kernels.Transformed(nn.functional.dropout, inner))


def test_gradients_of_a_width_reach_a_network_in_training_mode():
    network, x = nn.Sequential(nn.Linear(2, 8), nn.Dropout()).double(), rand(9, 2)
    call, weight = SEVERAL_EVALUATIONS["width"], network[0].weight
    found = torch.autograd.grad(call(x, et.kernels.Transformed(network)).sum(), weight)
    torch.testing.assert_close(found, torch.autograd.grad(call(network[0](x), None).sum(), weight))


def test_a_trained_design_reports_the_gain_of_the_network_in_eval_mode():
    network = nn.Sequential(nn.Linear(2, 8), nn.Dropout()).double()
    kernel, box = et.kernels.Transformed(network), et.Box([0, 0], [1, 1])
    module = et.training.DesignModule(box, 3, kernel=kernel, noise=0.1)
    features = network[0](module.points).detach()
    assert module.gain == approx(oracles.gain((features @ features.T).numpy(), 0.1))
