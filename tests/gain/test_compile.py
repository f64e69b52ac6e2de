"""torch.compile against eager calls, which other tests hold to independent answers."""

import json
import math

import gpytorch
import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import eluder_torch as et

from oracles import f64, rand

# The compiler's own use of torch.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")

K, C = gpytorch.kernels, gpytorch.constraints
KERNELS = {
    "features": lambda: None,
    "ours": lambda: et.kernels.Matern([0.4, 0.6], nu=1.5, active_dims=[0, 2]),
    "batch": lambda: K.ScaleKernel(
        K.RBFKernel(lengthscale_constraint=C.Interval(0.1, 3), batch_shape=(2, 1)),
        outputscale_prior=gpytorch.priors.GammaPrior(2.0, 1.0),
    ),
    "tree": lambda: K.PeriodicKernel() * K.RQKernel() + K.LinearKernel() * et.kernels.Categorical(),
    "forms": lambda: (
        et.kernels.ResponseSurface("linear", [0] * 3, [2] * 3)
        + et.kernels.Geographic(50.0, nu=math.inf, active_dims=[0, 1])
    ),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


def counted(function, **options):
    graphs = []
    return compiled(function, backend=lambda g, _: graphs.append(g) or g, **options), graphs


def forward_twice(function):
    return jacfwd(jacfwd(function))


def with_gradients(value, leaves):
    weights = torch.linspace(1, 2, value.numel()).reshape(value.shape)
    return value, torch.autograd.grad((value * weights).sum(), leaves)


@pytest.mark.slow
@pytest.mark.parametrize(
    "objective",
    [
        et.neural.GainRegularizer(noise=0.1),
        et.neural.GainRegularizer(noise=0.1, kernel=et.kernels.RBF(1.0), gather=True),
        et.neural.SoftEluderDimension(epsilon=0.5, normalize="centered"),
    ],
)
def test_a_model_with_an_objective_is_one_graph_for_every_batch_size(objective):
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), objective)
    fast, leaves = compiled(model, dynamic=True), list(model.parameters())
    for size, stance in ((7, "default"), (4, "fail_on_recompile"), (200, "fail_on_recompile")):
        x = torch.randn(size, 3)
        with torch.compiler.set_stance(stance):
            found = with_gradients(fast(x), leaves)
        assert_close(found, with_gradients(model(x), leaves))


@pytest.mark.parametrize("name", KERNELS)
def test_layers_with_every_argument(name):
    kernel, noise = KERNELS[name](), nn.Parameter(rand(4) + 0.1)
    layers = et.InformationGain(kernel, noise=noise), et.GainIncrements(kernel, noise=noise)

    def both(x, given, mask):
        gain, increments = (layer(x, given, 0.2, mask=mask) for layer in layers)
        return gain[..., None] * increments

    mask = rand(3, 4) < 0.7
    x, given = rand(3, 4, 3).where(mask[..., None], math.nan), rand(2, 3)
    leaves = [x.requires_grad_(), given.requires_grad_(), *layers[0].parameters()]
    found = with_gradients(compiled(both)(x, given, mask), leaves)
    assert_close(found, with_gradients(both(x, given, mask), leaves))


def test_lists_and_the_other_gains():
    kernel = et.kernels.Precomputed([[1, 0.5], [0.5, 2]])
    variance = et.VarianceGain(kernel, noise=0.1, targets=[[1.0]])

    def gains(x):
        steps = et.gain_increments(x, kernel=kernel, noise=[0.1, 0.2], mask=[True, False])
        return steps + variance(x) + et.target_gain(x, [1.0], kernel=kernel, noise=1)

    assert_close(compiled(gains)(torch.arange(2)), gains(torch.arange(2)))


@pytest.mark.slow
def test_new_values_need_no_new_graph_and_new_structures_get_one():
    def gain(x, kernel, noise):
        return et.information_gain(x, kernel=kernel, noise=noise)

    (fast, graphs), x = counted(gain, dynamic=True), rand(5, 2)
    counts = []
    for number in (0.1, 0.2, 0.3):
        kernel = et.kernels.Matern(number)
        assert_close(fast(x, kernel, number), gain(x, kernel, number))
        counts.append(len(graphs))
    assert counts[2] == counts[1]
    for other in (et.kernels.Matern(0.3, nu=0.5), et.kernels.RBF(0.3)):
        assert_close(fast(x, other, 0.1), gain(x, other, 0.1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "backend"),
    [(lambda f: vmap(grad(f)), "aot_eager"), (hessian, "aot_eager"), (forward_twice, "eager")],
)
def test_transforms_inside_a_compiled_function(transform, backend):
    layer, sets = et.InformationGain(et.kernels.Matern(0.5), noise=0.1), rand(2, 3, 1)
    function = transform(lambda x: layer(x).sum())
    assert_close(compiled(function, backend=backend)(sets), function(sets))


@pytest.mark.slow
def test_kernel_parameters_from_outside():
    layer, x = et.InformationGain(et.kernels.RBF(0.5), noise=0.1), rand(4, 2)
    values = {name: p.detach() + 0.3 for name, p in layer.named_parameters()}
    slopes = grad(lambda values: functional_call(layer, values, x))
    assert_close(compiled(slopes)(values), slopes(values))


@pytest.mark.parametrize("used", [True, False])
def test_warnings_stable_paths_and_errors_survive(used):
    layer = et.InformationGain(et.kernels.RBF(0.5), noise=1e-12)
    fast = compiled(lambda x: (layer(x), x.sum())[not used])
    for _ in range(2):
        with pytest.warns(et.PrecisionWarning):
            value = fast(f64([[0.3]] * 3))
    assert value.item() == pytest.approx(math.log(3e12) if used else 0.9, abs=1e-3)
    with pytest.raises(ValueError, match=r"x\[1, 0\] is nan"):
        fast(f64([[0.3], [math.nan], [0.3]]))


def test_an_exported_model_has_no_silent_zero_in_forward_mode():
    layer, x = et.InformationGain(noise=0.1), rand(4, 2)
    with torch.no_grad():
        exported = torch.export.export(layer, (x,)).module()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        assert_close(forward_ad.unpack_dual(exported(dual)), forward_ad.unpack_dual(layer(dual)))


@pytest.mark.parametrize(
    ("objective", "name"),
    [
        (et.neural.GainRegularizer(noise=0.1), "noise"),
        (et.neural.SoftEluderDimension(epsilon=0.5), "temperature"),
    ],
)
def test_a_schedule_for_an_objective_needs_no_new_graphs(objective, name):
    fast, x = compiled(objective), rand(5, 2)
    for step in range(1, 5):
        setattr(objective, name, 0.1 * step)
        with torch.compiler.set_stance("fail_on_recompile" if step > 2 else "default"):
            assert_close(fast(x), objective(x), rtol=1e-13, atol=0)


@pytest.mark.parametrize("kind", [et.InformationGain, et.GainIncrements])
@pytest.mark.parametrize("before", [lambda x: x, torch.sin, lambda x: 2 * x])
def test_double_backward_is_refused_and_never_zero(kind, before):
    x = rand(4, 2).requires_grad_()
    layer = kind(noise=0.1)
    value = compiled(lambda x: layer(before(x)))(x).sum()

    def twice():
        (slope,) = torch.autograd.grad(value, x, create_graph=True)
        return torch.autograd.grad(x.sum() + slope.square().sum(), x)

    with pytest.raises(RuntimeError, match="double backward"):
        twice()


def test_a_gain_that_is_kept_from_the_compiler_has_a_double_backward():
    layer, x = et.InformationGain(noise=0.1), rand(4, 2).requires_grad_()
    outside = torch.compiler.disable(layer)
    assert torch.autograd.gradgradcheck(compiled(lambda x: outside(x), fullgraph=False), x)


def test_a_later_layer_may_overwrite_the_features():
    regularizer, x = et.neural.GainRegularizer(noise=0.1), rand(4, 2).requires_grad_()

    def loss(features, relu=torch.relu_):
        return regularizer(features) + relu(features).sum()

    right = with_gradients(loss(x - 0.5, torch.relu), x)
    assert_close(with_gradients(compiled(lambda x: loss(x - 0.5))(x), x), right)
    assert_close(with_gradients(compiled(loss)(x - 0.5), x), right)


def test_a_kernel_may_stay_on_the_cpu(monkeypatch):
    """As a float64 kernel does when its model moves to MPS."""
    layer = et.InformationGain(et.kernels.RBF(0.5), noise=0.1)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    with FakeTensorMode() as mode:
        leaves = {name: mode.from_tensor(p) for name, p in layer.named_parameters()}
        buffers = {name: mode.from_tensor(b) for name, b in layer.named_buffers()}
        value = functional_call(layer, (leaves, buffers), torch.empty(4, 2, device="meta"))
        slopes = torch.autograd.grad(value, list(leaves.values()))
    assert [slope.device.type for slope in slopes] == ["cpu", "cpu"]


class Table:
    def __array__(self, dtype=None, copy=None):
        return np.eye(2)


@pytest.mark.slow
def test_other_arguments_get_the_eager_value_or_error():
    def run(*args, **kwargs):
        return compiled(lambda: et.information_gain(*args, **kwargs), fullgraph=False)()

    assert run(Table(), noise=1).item() == pytest.approx(math.log(4))
    with pytest.raises(TypeError, match="noise must hold real numbers"):
        run(rand(4, 2), noise="0.1")
    with pytest.raises(TypeError, match="1 positional argument"):
        run(rand(4, 2), None, 0.1)
    with pytest.raises(ValueError, match=r"x \(3,\), noise \(2,\)"):
        run(rand(3, 4, 2), noise=rand(2, 1))


class Doubled(K.Kernel):
    @property
    def lengthscale(self):
        return 2 * super().lengthscale


class DoubledBehindRBF(K.RBFKernel, Doubled):
    pass


class Rough(K.MaternKernel):
    nu = property(lambda _: 0.5, lambda *_: None)


def with_another_transform():
    kernel = K.RBFKernel()
    kernel.raw_lengthscale_constraint.transform = torch.cosh
    return kernel


def with_a_plain_tensor():
    kernel = K.RBFKernel()
    del kernel.raw_lengthscale
    kernel.raw_lengthscale = torch.ones(1, 1)
    return kernel


@pytest.mark.parametrize(
    "make",
    [
        lambda: K.ScaleKernel(K.PolynomialKernel(2)),
        lambda: K.MaternKernel(nu=np.float64(1.5)),
        *(DoubledBehindRBF, Rough, with_another_transform, with_a_plain_tensor),
    ],
)
def test_other_kernels_run_at_a_graph_break(make):
    layer, x = et.InformationGain(make(), noise=0.1), rand(4, 2).requires_grad_()
    with pytest.raises(Exception, match="unrecognised_kernel"):
        compiled(layer)(x)
    torch.compiler.reset()
    leaves = [x, *layer.parameters()]
    found = with_gradients(compiled(layer, fullgraph=False)(x), leaves)
    assert_close(found, with_gradients(layer(x), leaves))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.inside = [], False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.inside = function is torch.ops.eluder_torch.gain.default
        if self.inside:
            self.calls.append((function, *args))
        result, self.inside = function(*args, **(kwargs or {})), False
        return result


@pytest.mark.slow
def test_the_operator_passes_opcheck_in_every_role(monkeypatch):
    layer = et.GainIncrements(et.kernels.RBF(0.5), noise=0.1)
    regularizer, recorder = et.neural.GainRegularizer(noise=0.1), Recorder()

    x = rand(2, 4, 3).requires_grad_()
    with monkeypatch.context() as patch, recorder:
        patch.setattr(torch.compiler, "is_compiling", lambda: not recorder.inside)
        (layer(x).sum() + regularizer(x[0])).backward()
        torch.func.jvp(vmap(regularizer), (x.detach(),), (x.detach(),))
    roles = {tuple(step[0] for step in json.loads(plan)["steps"]) for _, plan, _ in recorder.calls}
    assert roles == {(), ("vjp",), ("value_and_grad",), ("vmap",), ("vmap", "jvp")}
    for operator, plan, tensors in recorder.calls:
        first, *rest = (tensor.detach().clone() for tensor in tensors)
        torch.library.opcheck(operator, (plan, [first.requires_grad_(), *rest]))
