"""torch.compile against eager calls, which other tests hold to independent answers."""

import math
import re
import shutil

import gpytorch
import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, vmap
from torch.testing import assert_close

import eluder_torch as et
from eluder_torch._util import modes

from oracles import f64, rand

# The compiler's own use of torch.
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore:The .grad attribute",
    "ignore:Attempted to insert a get_attr Node",  # torch 2.6, on an exported constant
    "ignore:Node lifted_tensor",
)

# The compiler of torch 2.6 cannot read an exception, so a fault in shapes breaks its graph.
READS_ERRORS = torch.__version__ >= "2.7"
K, C = gpytorch.kernels, gpytorch.constraints
KERNELS = {
    "features": lambda: None,
    "lone": K.RBFKernel,
    "scaled": lambda: K.ScaleKernel(K.MaternKernel(ard_num_dims=3)),
    "bounded": lambda: K.ScaleKernel(
        K.MaternKernel(0.5, lengthscale_constraint=C.GreaterThan(0.1)),
        outputscale_constraint=C.LessThan(2.3),
    ),
    "ours": lambda: et.kernels.Matern([0.4, 0.6], nu=1.5, active_dims=[0, 2]),
    "batch": lambda: K.ScaleKernel(
        K.RBFKernel(lengthscale_constraint=C.Interval(0.1, 3), batch_shape=(2, 1)),
        outputscale_prior=gpytorch.priors.GammaPrior(2.0, 1.0),
    ),
    "tree": lambda: K.PeriodicKernel() * K.RQKernel() + K.LinearKernel() * et.kernels.Categorical(),
    "forms": lambda: (
        et.kernels.ResponseSurface("quadratic", [0] * 3, [2] * 3)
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


def exported(layer, *example):
    return torch.export.export(layer, example).module()


def operators(layer, x):
    """The names of ours in the compiler's graph of the layer."""
    fast, graphs = counted(layer)
    fast(x)
    return set(re.findall(r"ops\.eluder_torch\.(\w+)", graphs[0].code)) - {"once_differentiable"}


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


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("shape", [(5, 3), (90, 3)])
def test_compiled_and_exported_layers_have_the_eager_gradients_and_refusals(name, shape):
    layer = et.InformationGain(KERNELS[name](), noise=0.1)
    x = rand(*shape).requires_grad_()
    right = with_gradients(layer(x), [x, *layer.parameters()])
    for fast in (compiled(layer), exported(layer, x)):
        assert_close(with_gradients(fast(x), [x, *fast.parameters()]), right)
        bad = x.detach().index_fill(0, torch.tensor(1), math.inf).requires_grad_()
        with pytest.raises(ValueError, match=r"x\[1, 0\] is inf"):
            fast(bad)


@pytest.mark.slow
@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_a_guess_is_used_only_where_it_is_right(nu):
    """The first set suits compiled code. Repeats, far points and odd nuggets then test it."""
    kernel = et.kernels.Matern([0.3, 0.5], nu=nu)
    fast, x = compiled(et.InformationGain(kernel, noise=0.01)), rand(2, 6, 2)
    cases = [(x, 2.0), (x[:, [0, 0, 1, 1, 2, 3]], 1.0), (x + 1e9, 1.0), (x, 1e-12), (x, 1e7)]
    for points, variance in cases:
        kernel.outputscale = f64(variance)
        leaves = [points.clone().requires_grad_(), *kernel.parameters()]
        right = et.information_gain(leaves[0], kernel=kernel, noise=0.01, method="cholesky")
        found = with_gradients(fast(leaves[0]), leaves)
        assert_close(found, with_gradients(right, leaves), rtol=1e-8, atol=1e-12 * variance)


def broken(kernel, **raw):
    for name, value in raw.items():
        owner = next(part for part in kernel.modules() if name in part._parameters)
        getattr(owner, name).data.fill_(value)
    return kernel


FAULTS = {
    "parameter": (lambda: broken(et.kernels.RBF(1.0), raw_lengthscale=math.inf), rand(3, 2)),
    "zero": (lambda: broken(et.kernels.RBF(1.0), raw_outputscale=-math.inf), rand(3, 2)),
    "part": (lambda: broken(K.RQKernel() + K.LinearKernel(), raw_alpha=math.nan), rand(3, 2)),
    "coarse": (K.RBFKernel, 1.7e9 + 100 * torch.arange(4.0)[:, None]),
    "rounding": (lambda: et.kernels.RBF(1.0, outputscale=1e20), f64([[0.3]] * 3)),
    "columns": (lambda: et.kernels.RBF(1.0, active_dims=[5]), rand(3, 2)),
    "lengthscales": (lambda: et.kernels.RBF([1.0, 2.0, 3.0]), rand(3, 2)),
    "latitude": (lambda: et.kernels.Geographic(50.0), 100 + rand(3, 2)),
    "row": (lambda: et.kernels.Precomputed(torch.eye(2)), f64([[0], [7]])),
    "level": (lambda: et.kernels.ResponseSurface("linear", categories={0: [0, 1]}), rand(3, 2)),
    "overflow": (lambda: None, 1e200 * rand(3, 2)),
    "memory": (lambda: K.RQKernel(), torch.zeros(10**6, 1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_refusal_reads_as_in_eager_code(name):
    layer, x = et.InformationGain(FAULTS[name][0](), noise=0.1), FAULTS[name][1]
    messages = []
    for run in (layer, compiled(layer, fullgraph=READS_ERRORS or name != "lengthscales")):
        with pytest.raises(ValueError, match=r"\w") as caught:
            run(x)
        # The compiler may add lines of its own, and the free memory varies.
        messages.append(re.sub(r"[\d.,]+ GB is free", "", str(caught.value).splitlines()[0]))
    assert messages[0] == messages[1]


def test_a_part_may_have_no_variance():
    kernel = K.RBFKernel() + broken(K.ScaleKernel(K.LinearKernel()), raw_outputscale=-math.inf)
    x, layer = rand(4, 2).requires_grad_(), et.InformationGain(kernel, noise=0.1)
    leaves = [x, *kernel.parameters()]
    assert_close(with_gradients(compiled(layer)(x), leaves), with_gradients(layer(x), leaves))


@pytest.mark.parametrize(
    ("layer", "count", "wanted"),
    [
        (et.InformationGain(noise=1), 4, {"finite", "feature_gain"}),
        (et.neural.GainRegularizer(), 4, {"regularizer_gain"}),
        (et.InformationGain(K.RBFKernel(), noise=1), 4, {"lone_gain"}),
        (et.InformationGain(K.RBFKernel(active_dims=[0]), noise=1), 200, {"stationary_gain"}),
        (et.InformationGain(K.RQKernel(), noise=1), 200, {"squared_distance", "logdet1p"}),
    ],
)
def test_fast_paths_are_operators(layer, count, wanted):
    assert operators(layer, rand(count, 2)) >= wanted


def test_small_sets_leave_only_checks_to_operators():
    found = operators(et.InformationGain(K.RQKernel(), noise=1), rand(4, 2))
    assert found == {"finite", "finite_parameters", "positive", "resolved_gram"}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="the default backend needs a C++ compiler")
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning:torch")
def test_the_default_backend_keeps_the_checks_before_the_work():
    lone = et.InformationGain(et.kernels.Matern(0.5), noise=0.1)
    table = et.InformationGain(et.kernels.Precomputed([[1, 0.5], [0.5, 2]]), noise=0.1)

    def both(x, rows):
        return lone(x) + table(rows)

    fast, x = compiled(both, backend="inductor"), rand(4, 2).requires_grad_()
    leaves, rows = [x, *lone.parameters()], f64([0, 1])
    assert_close(with_gradients(fast(x, rows), leaves), with_gradients(both(x, rows), leaves))
    with pytest.raises(ValueError, match="not a row"):
        fast(x, f64([0, 1e9]))
    with pytest.raises(ValueError, match="is nan"):
        fast((math.nan * x).detach().requires_grad_(), rows)


def test_a_plain_tensor_may_stand_for_a_parameter():
    layer, x = et.InformationGain(with_a_plain_tensor(), noise=0.1), rand(4, 2)
    assert_close(compiled(layer)(x), layer(x))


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
@pytest.mark.parametrize("transform", [lambda f: vmap(grad(f)), hessian])
@pytest.mark.parametrize("kernel", [None, et.kernels.Matern(0.5)])
def test_transforms_inside_a_compiled_function(transform, kernel):
    layer, given = et.InformationGain(kernel, noise=0.1), rand(2, 2)
    regularizer = et.neural.GainRegularizer(kernel=kernel)
    function = transform(lambda x: layer(x, given).sum() + regularizer(x.reshape(-1, 2)))
    fast, sets = compiled(function), rand(2, 3, 2)
    assert_close(fast(sets), function(sets))
    sets[1, 2, 0] = math.nan
    with pytest.raises(ValueError, match=r"x\[1, 2, 0\] is nan"):
        fast(sets)


@pytest.mark.slow
def test_forward_mode_within_forward_mode_runs_at_a_graph_break():
    layer, x = et.InformationGain(et.kernels.Matern(0.5), noise=0.1), rand(3, 1)
    assert_close(compiled(jacfwd(jacfwd(layer)), fullgraph=False)(x), hessian(layer)(x))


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


@pytest.mark.parametrize("name", ["features", "scaled", "tree"])
def test_an_exported_model_has_every_derivative(name):
    layer, x = et.InformationGain(KERNELS[name](), noise=0.1), rand(4, 3)
    with torch.no_grad():
        program = exported(layer, x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        assert_close(forward_ad.unpack_dual(program(dual)), forward_ad.unpack_dual(layer(dual)))
    assert torch.autograd.gradgradcheck(program, x.requires_grad_())


@pytest.mark.parametrize("name", ["features", "scaled", "tree"])
def test_an_exported_model_is_saved_and_takes_any_number_of_points(name, tmp_path):
    layer, sizes = (
        et.InformationGain(KERNELS[name](), noise=0.1),
        [{0: torch.export.Dim("n", max=10**6)}],
    )
    program = torch.export.export(layer, (rand(4, 3),), dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "layer.pt2")
    loaded = torch.export.load(tmp_path / "layer.pt2").module()
    for x in (rand(2, 3), rand(150, 3)):
        assert_close(loaded(x), layer(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("name", "count"), [("features", 4), ("scaled", 4), ("tree", 140)])
def test_a_decomposed_program_has_the_gradient_and_refuses_the_rest(name, count):
    layer, x = et.InformationGain(KERNELS[name](), noise=0.1), rand(count, 3)
    program = torch.export.export(layer, (x,)).run_decompositions().module()
    x.requires_grad_()
    found = with_gradients(program(x), [x, *program.parameters()])
    assert_close(found, with_gradients(layer(x), [x, *layer.parameters()]))
    with pytest.raises(NotImplementedError, match="only first derivatives"):
        torch.autograd.grad(program(x), x, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="only first"):
        program(forward_ad.make_dual(x.detach(), x.detach()))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, et.kernels.RBF(0.5), K.RQKernel()])
def test_padding_changes_no_refusal_and_no_value(kernel):
    x, mask = torch.ones(400, 2, dtype=torch.float64), torch.arange(400) % 150 == 0
    for gain in (et.information_gain, et.gain_increments):
        fast = compiled(lambda noise, gain=gain: gain(x, kernel=kernel, noise=noise, mask=mask))
        assert_close(fast(f64(0.1)), gain(x, kernel=kernel, noise=0.1, mask=mask))
        with pytest.raises(ValueError, match="too small for float64"):
            fast(f64(1e-27 if kernel is None else 1e-14))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["features", "scaled", "tree"])
def test_inference_mode_inside_a_compiled_function(name):
    layer, x = et.InformationGain(KERNELS[name](), noise=0.1), rand(4, 3)

    def evaluate(x):
        with torch.inference_mode():
            return layer(x)

    assert_close(compiled(evaluate)(x), layer(x).detach())


@pytest.mark.slow
def test_a_variance_gain_is_one_graph_for_every_size():
    layer = et.VarianceGain(et.kernels.RBF(0.5), noise=0.1, targets=rand(3, 2))
    fast = compiled(layer, dynamic=True)
    for size, stance in ((7, "default"), (4, "fail_on_recompile"), (50, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_close(fast(x := rand(size, 2)), layer(x))


def test_faults_that_show_while_tracing_are_raised_as_they_are():
    third = compiled(lambda x: et.gain_increments(x=x, noise=x[0])[2], fullgraph=READS_ERRORS)
    with pytest.raises(ValueError, match="there are 4 points"):
        third(rand(4, 2))
    masked = compiled(lambda x, m: et.information_gain(x, noise=1, mask=m), fullgraph=READS_ERRORS)
    with pytest.raises(TypeError, match="mask must be boolean"):
        masked(rand(4, 2), rand(4))


def test_export_names_a_kernel_that_it_cannot_take():
    layer = et.InformationGain(K.PolynomialKernel(2), noise=0.1)
    with pytest.raises(NotImplementedError, match="PolynomialKernel"):
        torch.export.export(layer, (rand(4, 2),), strict=False)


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


@pytest.mark.parametrize("kernel", [None, K.RBFKernel()])
@pytest.mark.parametrize("kind", [et.InformationGain, et.GainIncrements])
@pytest.mark.parametrize("before", [lambda x: x, lambda x: 2 * x])
def test_double_backward_is_refused_and_never_zero(kernel, kind, before):
    x = rand(4, 2).requires_grad_()
    layer = kind(kernel, noise=0.1)
    value = compiled(lambda x: layer(before(x)))(x).sum()

    def twice():
        (slope,) = torch.autograd.grad(value, x, create_graph=True)
        return torch.autograd.grad(x.sum() + slope.square().sum(), x)

    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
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
    monkeypatch.setattr(modes, "is_exporting", lambda: True)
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
        *(DoubledBehindRBF, Rough, with_another_transform),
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "places", "upstream", "options"),
    [
        ("feature_gain", [0, 1], None, ("auto", True)),
        ("feature_increments", [0, 2], rand(2, 4), (True,)),
        ("stationary_gain", [0, 4], rand(2), (rand(1, 3), "rbf")),
    ],
)
def test_operators_pass_opcheck(name, places, upstream, options):
    operator = getattr(torch.ops.eluder_torch, f"{name}_and_slopes").default
    sets = rand(2, 3, 4).mT, 0.1 + rand(1, 1), rand(2, 3), 0.1 + rand(1, 1)
    torch.library.opcheck(operator, (places, upstream, *sets, *options))
