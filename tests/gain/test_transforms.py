"""torch.func against loops over ordinary autograd, which other tests hold to finite differences."""

import math

import gpytorch
import pytest
import torch
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, stack_module_state, vmap
from torch.testing import assert_close

import eluder_torch as et

from oracles import f64, rand

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")

K = gpytorch.kernels
KERNELS = {
    "features": lambda: None,
    "rbf": lambda: K.ScaleKernel(K.RBFKernel(ard_num_dims=2)),
    "matern12": lambda: et.kernels.Matern(0.5, nu=0.5),
    "matern52": lambda: K.MaternKernel(active_dims=[1]),
    "sum": lambda: K.MaternKernel(1.5) * et.kernels.Categorical() + K.LinearKernel(),
    "surface": lambda: et.kernels.ResponseSurface("quadratic"),
    "globe": lambda: et.kernels.Geographic(50.0),
    "network": lambda: et.kernels.Transformed(torch.nn.Linear(2, 3), K.RBFKernel()),
    "opaque": lambda: K.PeriodicKernel() * K.RQKernel() + K.PolynomialKernel(2),
    "index": lambda: K.IndexKernel(2, active_dims=[1]) * K.RBFKernel(active_dims=[0]),
    "multitask": lambda: K.LCMKernel([K.RBFKernel(), K.LinearKernel()], 2),
}
FUNCTIONS = [et.information_gain, et.gain_increments]
TIGHT = {"rtol": 1e-10, "atol": 1e-10}


def looped_gradients(function, *batches):
    found = []
    for one in zip(*batches, strict=True):
        leaves = [t.clone().requires_grad_() for t in one if t.is_floating_point()]
        value = function(*leaves, *one[len(leaves) :])
        found.append(torch.autograd.grad(value, leaves, materialize_grads=True))
    return tuple(map(torch.stack, zip(*found, strict=True)))


@pytest.mark.parametrize("name", ["features", "rbf", "matern52"])
def test_gradients_of_64_sets_equal_the_loop(name):
    layer, sets = et.InformationGain(KERNELS[name](), noise=0.01), rand(64, 12, 2)
    assert_close(vmap(grad(layer))(sets), looped_gradients(layer, sets)[0], **TIGHT)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("name", KERNELS)
def test_every_argument_can_be_mapped(name, function):
    kernel = KERNELS[name]()

    def total(x, noise, given, given_noise, mask):
        options = {"given": given, "given_noise": given_noise, "mask": mask}
        return function(x, kernel=kernel, noise=noise, **options).square().sum()

    mask = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 1]]).bool()
    x = rand(3, 4, 2).where(mask[..., None], math.nan)
    inputs = x, rand(3, 4) + 0.1, rand(3, 2, 2), rand(3, 1) + 0.1, mask
    found = vmap(grad(total, (0, 1, 2, 3)))(*inputs)
    assert_close(found, looped_gradients(total, *inputs), **TIGHT)


@pytest.mark.parametrize("kernel", [None, et.kernels.RBF(0.5)])
@pytest.mark.parametrize("method", ["auto", "slogdet", "cholesky", "qr"])
def test_nested_maps_over_different_arguments(kernel, method):
    def gain(x, noise):
        return et.information_gain(x, kernel=kernel, noise=noise, method=method)

    x, noise = rand(5, 3, 2), rand(4) + 0.1
    expected = gain(x.movedim(1, 0), noise[:, None, None])
    assert_close(vmap(vmap(gain, (1, None)), (None, 0))(x, noise), expected, **TIGHT)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("name", ["features", "matern52", "sum", "opaque"])
def test_second_derivatives_in_every_order_of_modes(name, function):
    kernel, given = KERNELS[name](), rand(2, 2)

    def total(flat):
        options = {"noise": flat[6:], "given": given, "given_noise": 0.2}
        return function(flat[:6].view(3, 2), kernel=kernel, **options).square().sum()

    flat = rand(9) + 0.1
    expected = torch.autograd.functional.hessian(total, flat)
    assert_close(vmap(hessian(total))(flat[None])[0], expected)
    for outer, inner in ((jacrev, jacrev), (jacfwd, jacfwd), (jacrev, jacfwd)):
        assert_close(outer(inner(total))(flat), expected)


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "features"])
def test_an_ensemble_of_kernels_and_learned_noise(name):
    def member():
        layer = et.InformationGain(KERNELS[name](), noise=torch.nn.Parameter(rand(1))).double()
        for parameter in layer.parameters():
            parameter.data += rand(*parameter.shape) / 4
        return layer

    def gain(parameters, buffers):
        return functional_call(layers[0], (parameters, buffers), x)

    layers, x = [member(), member()], rand(4, 2)
    found = vmap(grad(gain))(*stack_module_state(layers))
    for index, layer in enumerate(layers):
        expected = torch.autograd.grad(layer(x), list(layer.parameters()))
        assert_close([each[index] for each in found.values()], list(expected), **TIGHT)


def test_target_and_variance_gains():
    kernel, targets, sets = et.kernels.RBF(0.5), rand(3, 2), rand(2, 4, 2)
    for kind in (et.TargetGain, et.VarianceGain):
        layer = kind(kernel=kernel, noise=0.1, targets=targets)
        assert_close(vmap(grad(layer))(sets), looped_gradients(layer, sets)[0], **TIGHT)


TRANSFORMS = {
    "vmap": lambda f: lambda x: vmap(f)(torch.stack([x.nan_to_num() + rand(*x.shape), x]))[1],
    "grad": lambda f: lambda x: torch.func.grad_and_value(f)(x)[1],
    "jvp": lambda f: lambda x: torch.func.jvp(f, (x,), (x,))[0],
    "hessian": lambda f: (
        lambda x: jacfwd(jacrev(lambda x: (f(x),) * 2, has_aux=True), has_aux=True)(x)[1]
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_warnings_stable_paths_and_errors_survive(transform):
    layer = et.InformationGain(et.kernels.RBF(0.5), noise=1e-12)
    with pytest.warns(et.PrecisionWarning) as caught:
        gain = transform(layer)(f64([[0.3]] * 3))
    assert gain.item() == pytest.approx(math.log(3e12), abs=1e-3)
    assert caught.pop(et.PrecisionWarning).filename == __file__  # torch's first jvp warns too
    with pytest.raises(ValueError, match="too small for float64"):
        transform(et.InformationGain(et.kernels.RBF(0.5), noise=1e-20))(f64([[0.3]] * 3))
    collapsed = transform(et.InformationGain(noise=1e-16))(f64([[1, 2]] * 3))
    assert collapsed.item() == pytest.approx(math.log(15e16), rel=1e-12)
    with pytest.raises(ValueError, match=r"x\[(1, )?1, 0\] is nan"):
        transform(layer)(f64([[0.3], [math.nan]]))


class Indefinite(K.Kernel):
    def forward(self, x1, x2, **params):
        return 1 - 3 * self.covar_dist(x1, x2, square_dist=True)


class Coarse(K.Kernel):
    def forward(self, x1, x2, **params):
        return (-self.covar_dist(x1, x2, square_dist=True)).exp().float().double()


class Branching(K.Kernel):
    def forward(self, x1, x2, **params):
        return x1 @ x2.mT if x1.sum() > 0 else 2 * x1 @ x2.mT


def test_faults_in_kernels_and_noise_are_named_under_vmap():
    sets = 3 * rand(2, 6, 1)
    with pytest.raises(ValueError, match=r"noise\[1\] is -1"):
        vmap(lambda noise: et.information_gain(sets, noise=noise))(f64([1, -1]))
    with pytest.raises(et.MemoryLimitError):
        vmap(et.InformationGain(K.RBFKernel(), noise=1))(rand(500, 1).expand(10**4, -1, -1))
    with pytest.raises(ValueError, match="not positive semi-definite"):
        vmap(et.InformationGain(Indefinite(), noise=100))(sets)
    with pytest.raises(ValueError, match="own code uses float32"):
        vmap(et.InformationGain(Coarse(), noise=1e-6))(sets / 100)
    with pytest.raises(NotImplementedError, match=r"kernel \(Branching\).*leading dimensions"):
        vmap(et.InformationGain(Branching(), noise=1))(sets)
