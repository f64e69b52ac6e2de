"""On a stand-in for a device without float64, the answers are those of the CPU."""

import copy

import gpytorch
import pytest
import torch
from pretend_cuda import PretendMps
from torch import nn
from torch.testing import assert_close

import eluder_torch as et


@pytest.fixture(autouse=True)
def _stand_in():
    with PretendMps():
        yield


def on_both(work):
    """`work(put)` on the stand-in and on the CPU, with the same random data."""
    results = []
    for device in ("mps", "cpu"):
        torch.manual_seed(0)
        results.append(work(lambda item, to=device: item.to(to)))
    return results


KERNELS = {
    "features": lambda: None,
    "ours": lambda: et.kernels.Matern([0.4, 0.5], active_dims=[0, 2]),
    "theirs": lambda: gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel()),
    "unrecognised": lambda: gpytorch.kernels.PolynomialKernel(2),
    "sum": lambda: et.kernels.Sum([et.kernels.Linear(), et.kernels.ResponseSurface("quadratic")]),
    "network": lambda: et.kernels.Transformed(nn.Linear(3, 5), et.kernels.RBF(1.0)),
}
LAYERS = {
    "gain": lambda kernel: et.InformationGain(kernel, noise=torch.full((6,), 0.1)),
    "increments": lambda kernel: et.GainIncrements(kernel, noise=nn.Parameter(torch.tensor(0.1))),
    "target": lambda kernel: et.TargetGain([[0.1, 0.2, 0.3]], kernel, noise=0.1),
    "variance": lambda kernel: et.VarianceGain(kernel, noise=0.1, targets=torch.rand(4, 3)),
    "regulariser": lambda kernel: et.neural.GainRegularizer(noise=0.1, kernel=kernel),
    "soft": lambda kernel: et.neural.SoftEluderDimension(epsilon=0.5, kernel=kernel),
}


def test_the_stand_in_refuses_float64():
    x = torch.ones(2).to("mps")
    for cast in (x.double, lambda: x.to("cpu", torch.float64), lambda: x.cpu().double().to("mps")):
        with pytest.raises(TypeError, match="float64"):
            cast()


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_model_with_a_layer_moves_and_gets_its_gradients(layer, kernel):
    def work(put):
        model = put(nn.Sequential(nn.Linear(2, 3), LAYERS[layer](KERNELS[kernel]())))
        value = model(put(torch.rand(6, 2)))
        return value, *torch.autograd.grad(value.sum(), list(model.parameters()))

    found, expected = on_both(work)
    assert (found[0].device.type, found[0].dtype) == ("mps", torch.float32)
    assert_close([tensor.cpu() for tensor in found], list(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_functions_answer_on_the_device(dtype):
    def work(put):
        x, given = put((4 * torch.rand(2, 5, 3)).to(dtype)), put(torch.rand(2, 3))
        model = {"kernel": put(et.kernels.RBF(2.0)), "given": given}
        mask, noise = put(torch.rand(2, 5) < 0.7), put(torch.tensor(0.1))
        return (
            et.information_gain(x=x, noise=noise, mask=mask, **model),
            et.gain_increments(x, noise=noise, mask=mask, **model),
            et.target_gain(x, given + 1, noise=noise, **model),
            et.width(x, epsilon=0.5, **model),
            et.is_independent(x, epsilon=0.5, **model),
            et.neural.GainRegularizer(noise=0.1)(x, mask=mask),
        )

    for found, expected in zip(*on_both(work), strict=True):
        assert found.device.type == "mps"
        assert_close(found.cpu(), expected.to(found.dtype))


@pytest.mark.slow
def test_searches_posteriors_and_bandits_answer_on_the_cpu():
    def work(put):
        x, y = put(torch.rand(12, 2)), put(torch.rand(12))
        model = {"kernel": put(et.kernels.RBF(0.5)), "noise": 0.1}
        box = et.Box(put(torch.zeros(2)), put(torch.ones(2)))
        posterior, bandit = et.Posterior(**model), et.agents.GPUCB(x, **model, beta=2)
        posterior.add(x)
        bandit.tell(x[:3], y[:3])
        network = et.NetworkClass(put(nn.Linear(2, 1)))
        return (
            et.greedy_design(x, 3, **model, costs=y + 1, budget=5.0, given=x[:1]).points,
            et.maximize_gain(x, 3, **model, forbidden=y > 0.8).indices,
            et.maximize_gain(box, 2, **model, restarts=0).points,
            et.eluder_dimension(et.RKHSBall(), x, epsilon=0.5).indices,
            et.eluder_dimension(network, x[:3], epsilon=0.5, restarts=0).indices,
            et.eluder_dimension(et.FiniteClass(x), epsilon=0.5).indices,
            posterior.mean(y, x),
            bandit.ask(),
            torch.tensor(et.kernels.fit(x, y).noise),
            torch.tensor(et.kernels.fit(x, y, kernel=put(gpytorch.kernels.RBFKernel())).noise),
            et.greedy_design(put(torch.eye(4).to_sparse()), 2, noise=0.1).increments,
            et.optimal_design(lambda rows: torch.pdist(rows).min(), x, 3, restarts=0).indices,
            et.theory.ConfidenceSet(et.LinearClass(), x, y / 9, beta=1).width(x).upper,
        )

    assert_close(*on_both(work))


@pytest.mark.parametrize(
    ("layer", "reduce"),
    [
        ("0", "flatten"),
        ("0", "token_mean"),
        ("0", "spatial_mean"),
        (et.neural.Gradients(None), "flatten"),
        (et.neural.Gradients(8), "flatten"),
    ],
    ids=str,
)
def test_features_of_a_network_on_the_device(layer, reduce):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Flatten(), nn.Linear(6, 3)), torch.randn(9, 2, 4)

    def work(put):
        moved = put(copy.deepcopy(model))
        found = et.neural.measure_features(moved, layer, put(x), epsilon=1.0, reduce=reduce)
        picks = et.neural.select_batch(moved, None, put(x), 3, noise=0.1)
        return found.features, found.lower, found.upper, picks

    assert_close(*on_both(work))


def test_a_point_set_returns_to_its_box():
    def work(put):
        points = put(et.PointSet(torch.rand(3, 2), et.Box([0, 0], [1, 1])))
        with torch.no_grad():
            points.points.add_(5)
        return points().cpu()

    assert_close(*on_both(work))


def test_a_design_module_keeps_its_float64_points():
    module = et.training.DesignModule(et.Box([0, 0], [1, 1]), 3, noise=0.1)
    before = module.points
    assert_close(module.to("mps").points, before)
