"""Any GPyTorch kernel gives its own float64 answer, and is left as it was."""

import copy
import math
import warnings

import gpytorch
import pytest
import torch
from pytest import approx

import eluder_torch as et
from eluder_torch._covariance.recognise import as_scalar_covariance
from eluder_torch._domain.box import region_of
from eluder_torch._domain.envelope import envelope_of

import oracles
from oracles import Spec, exact_gain, rand

K = gpytorch.kernels


class Brownian(K.Kernel):
    """A user's kernel that ignores diag and keeps a plain float32 tensor."""

    def __init__(self):
        super().__init__()
        self.mixing = torch.rand(3, 1)

    def forward(self, x1, x2, **params):
        return torch.minimum(x1 @ self.mixing.to(x1), (x2 @ self.mixing.to(x2)).mT)


class Doubled(K.RBFKernel):
    def forward(self, x1, x2, **params):
        return 2 * super().forward(x1, x2, **params)


class Indefinite(K.Kernel):
    def forward(self, x1, x2, **params):
        return 1 - 3 * self.covar_dist(x1, x2, square_dist=True)


def shared():
    inner = K.RBFKernel()
    return K.ScaleKernel(inner) + inner


def nested():
    """Scales and columns around a tree, with a part that an opaque kernel holds too."""
    inner = K.MaternKernel(active_dims=[0])
    levels = et.kernels.Categorical(active_dims=[1]).float()
    opaque = et.kernels.Transformed(torch.sin, inner * K.RBFKernel())
    return K.ScaleKernel(levels * inner + opaque, active_dims=[2, 0])


SINGLE = {
    "ard": lambda: K.ScaleKernel(K.MaternKernel(1.5, ard_num_dims=3)),
    "active_dims": lambda: K.ScaleKernel(K.RBFKernel(active_dims=[0, 2], ard_num_dims=2)),
    "product": lambda: K.RBFKernel(active_dims=[0]) * K.PeriodicKernel(active_dims=[1]),
    "scaled sum": lambda: K.ScaleKernel(K.RQKernel() + K.MaternKernel(active_dims=[2])),
    "polynomial": lambda: K.PolynomialKernel(2, active_dims=[0]),
    "linear ard": lambda: K.ScaleKernel(K.LinearKernel(ard_num_dims=3)),
    "rff": lambda: K.RFFKernel(8, num_dims=3),
    "piecewise": K.PiecewisePolynomialKernel,
    "spectral": lambda: K.SpectralMixtureKernel(2, ard_num_dims=3),
    "index": lambda: K.IndexKernel(2, active_dims=[2]) * K.RBFKernel(active_dims=[0, 1]),
    "shared": shared,
    "nested": nested,
    "subclass": Brownian,
    "override": Doubled,
}
OTHERS = {
    "batched": lambda: K.ScaleKernel(K.RBFKernel(batch_shape=torch.Size([6]))),
    "batched sum": lambda: K.RQKernel(batch_shape=torch.Size([6])) + K.RBFKernel(),
    "multitask": lambda: K.MultitaskKernel(K.MaternKernel(), 2, active_dims=[0, 1]),
    "lcm": lambda: K.LCMKernel([K.RBFKernel(), K.MaternKernel()], 3),
    "derivatives": K.RBFKernelGrad,
}


def randomised(make):
    kernel = make()
    for parameter in kernel.parameters():
        parameter.data.uniform_(-0.5, 0.5)
    return kernel


@pytest.mark.parametrize("name", [*SINGLE, *OTHERS])
def test_gain_and_gradients_match_a_float64_copy(name):
    kernel, x = randomised({**SINGLE, **OTHERS}[name]), rand(6, 3)
    twin, before = copy.deepcopy(kernel).double(), dict(kernel.named_parameters())
    gram = twin(x).to_dense()
    pivots = torch.linalg.cholesky(torch.eye(gram.shape[-1]) + gram / 0.1).diagonal(0, -2, -1)
    right = 2 * pivots.log().unflatten(-1, (6, -1)).sum(-1)

    found = et.information_gain(x, kernel=kernel, noise=0.1)
    torch.testing.assert_close(found, right.sum(-1))
    torch.testing.assert_close(
        et.gain_increments(x[2:], kernel=kernel, noise=0.1, given=x[:2]), right[..., 2:]
    )
    assert all(before[n] is p and p.dtype == torch.float32 for n, p in kernel.named_parameters())
    if before:
        ours = torch.autograd.grad(found.sum(), list(kernel.parameters()))
        theirs = torch.autograd.grad(right.sum(), list(twin.parameters()))
        torch.testing.assert_close(ours, tuple(gradient.float() for gradient in theirs))


@pytest.mark.parametrize("name", SINGLE)
def test_searches_take_any_kernel(name):
    kernel, x = randomised(SINGLE[name]), rand(7, 3)
    gram = copy.deepcopy(kernel).double()(x).to_dense().detach().numpy()
    design = et.maximize_gain(x, 3, kernel=kernel, noise=0.1, certify=False)
    assert design.gain == approx(oracles.best_gain(gram, 0.1, 3))
    found = et.width(x[-1:], kernel=kernel, given=x[:-1], epsilon=0.2).item()
    assert found == approx(oracles.convex_width(gram, 0.2, 1.0), abs=1e-5)


def test_sums_with_linear_kernels_use_no_jitter_and_no_random_numbers():
    x, state = 100 * torch.rand(900, 2), torch.get_rng_state()
    linear, rbf = et.kernels.Linear(), Spec("rbf", 30.0)
    twice = et.information_gain(x, kernel=(linear + linear).float(), noise=0.01)
    assert twice.item() == approx(oracles.gain(2 * (x.double().T @ x.double()).numpy(), 0.01))
    mixed = et.information_gain(x, kernel=rbf.kernel() + linear, noise=1.0)
    assert mixed.item() == approx(oracles.gain(rbf.gram(x) + Spec("features").gram(x), 1.0))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("weight", "valid"), [(-0.5, True), (0.0, True), (-2.0, False)])
def test_a_term_may_be_negative_if_the_sum_is_valid(weight, valid):
    free = gpytorch.constraints.Interval(-9, 9, transform=None)
    term = K.ScaleKernel(et.kernels.RBF(0.5), outputscale_constraint=free)
    term.raw_outputscale.data.fill_(weight)
    x, kernel = rand(5, 2), term + et.kernels.RBF(0.5)
    if valid:
        found = et.information_gain(x, kernel=kernel, noise=0.1).item()
        assert found == approx(oracles.gain((1 + weight) * Spec("rbf").gram(x), 0.1))
    else:
        with pytest.raises(ValueError, match="not positive semi-definite"):
            et.information_gain(x, kernel=kernel, noise=0.1)


@pytest.mark.parametrize(
    ("kernel", "foreign"),
    [
        (None, False),
        (K.RBFKernel() * et.kernels.Categorical() + K.LinearKernel(), False),
        (K.RBFKernel() + K.PolynomialKernel(2), True),
        (K.LinearKernel() + et.kernels.Transformed(torch.sin), True),
    ],
)
def test_only_structure_that_is_known_throughout_gets_an_envelope(kernel, foreign):
    covariance = as_scalar_covariance(kernel, rand(1, 2))
    assert covariance.foreign == foreign
    assert (envelope_of(covariance, region_of(et.Box([0, 0], [1, 1]))) is None) == foreign


@pytest.mark.parametrize("kind", [K.RQKernel, K.PeriodicKernel])
def test_our_own_formula_gets_no_envelope_without_a_proof(kind):
    covariance = as_scalar_covariance(K.RBFKernel() + kind(), rand(1, 2))
    assert envelope_of(covariance, region_of(et.Box([0, 0], [1, 1]))) is None


def test_a_fresh_rff_kernel_draws_once_in_its_own_dtype():
    kernel, x, state = K.RFFKernel(8), rand(5, 2), torch.get_rng_state()
    with torch.inference_mode():
        first = et.information_gain(x, kernel=kernel, noise=0.1)
    second = et.information_gain(x, kernel=kernel, noise=0.1)
    second.backward()
    assert first == second
    assert kernel.randn_weights.dtype == torch.float32
    assert torch.equal(state, torch.get_rng_state())


def test_an_exception_leaves_the_kernel_and_the_settings_alone():
    class Failing(K.Kernel):
        def forward(self, x1, x2, **params):
            raise KeyError("mine")

    kernel = Failing(active_dims=[0])
    with pytest.raises(KeyError):
        et.information_gain(rand(3, 2), kernel=kernel, noise=0.1)
    assert kernel.active_dims.tolist() == [0]
    assert gpytorch.settings.lazily_evaluate_kernels.on()


def test_a_vector_is_points_on_a_line():
    x, kernel = rand(6), et.kernels.RBF(0.5, active_dims=[0])
    found = et.information_gain(x, kernel=kernel, noise=0.1)
    assert found.item() == approx(exact_gain(Spec("rbf"), x[:, None], 0.1))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: K.MultitaskKernel(inner, 2),
        lambda inner: K.MultitaskKernel(K.ScaleKernel(inner), 2),
        lambda inner: K.LCMKernel([K.RBFKernel(), inner], 2),
        lambda inner: et.kernels.Transformed(torch.sin, K.MultitaskKernel(inner, 2)),
    ],
)
def test_inner_active_dims_that_gpytorch_would_ignore_are_refused(wrap):
    with pytest.raises(ValueError, match=r"ignores active_dims=\[0\].*outer kernel"):
        et.information_gain(rand(4, 2), kernel=wrap(K.RBFKernel(active_dims=[0])), noise=1)


def test_active_dims_on_a_multitask_kernel_itself_count():
    x, kernel = rand(4, 2), K.MultitaskKernel(K.RBFKernel(), 2, active_dims=[0]).double()
    data = Spec("rbf", math.log(2)).gram(x[:, :1])
    tasks = kernel.task_covar_module.covar_matrix.to_dense().detach()
    right = oracles.gain(torch.kron(torch.as_tensor(data), tasks).numpy(), 1)
    assert et.information_gain(x, kernel=kernel, noise=1).item() == approx(right)


def test_an_ill_conditioned_general_kernel_keeps_far_clusters_apart():
    x = torch.cat([rand(4, 1), 1e8 + rand(4, 1)])
    gram = (1 + (x - x.T).square() / 2 / torch.tensor(2.0).double().log() ** 3) ** -torch.tensor(
        2.0
    ).double().log()
    found = et.information_gain(x, kernel=K.RQKernel().double(), noise=0.01)
    assert found.item() == approx(oracles.gain(gram.numpy(), 0.01), rel=1e-7)


CALLS = {
    "gain": lambda x, k, noise: et.information_gain(x, kernel=k, noise=noise),
    "slogdet": lambda x, k, noise: et.information_gain(x, kernel=k, noise=noise, method="slogdet"),
    "increments": lambda x, k, noise: et.gain_increments(x, kernel=k, noise=noise),
    "greedy": lambda x, k, noise: et.greedy_design(x, 2, kernel=k, noise=noise),
    "box": lambda x, k, noise: et.maximize_gain(et.Box([0, 0], [2, 2]), 2, kernel=k, noise=noise),
    "critical": lambda x, k, noise: et.critical_gain(x, kernel=k, noise=noise, c=1),
    "width": lambda x, k, noise: et.width(x[:1], kernel=k, given=x[1:], epsilon=0.1),
    "dimension": lambda x, k, noise: et.eluder_dimension(et.RKHSBall(k), x, epsilon=0.1),
    "posterior": lambda x, k, noise: et.Posterior(k, noise=noise).add(x),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("noise", [0.01, 1000.0])
@pytest.mark.parametrize("kind", [Indefinite, K.CosineKernel])
def test_indefinite_kernels_are_refused_even_when_the_noise_hides_it(call, noise, kind):
    with pytest.raises(ValueError, match="kernel is not positive semi-definite"):
        CALLS[call](2 * rand(12, 2), kind(), noise)


@pytest.mark.slow
def test_whole_periods_far_from_the_origin_are_one_point():
    kernel = K.PeriodicKernel().double()
    kernel.raw_period_length.data.fill_(24.0)
    x = 1.7e12 + torch.tensor([1.0, 25, 49, 73]).double()
    assert et.information_gain(x, kernel=kernel, noise=1e-6).item() == approx(math.log1p(4e6))
    assert et.eluder_dimension(et.RKHSBall(kernel), x, epsilon=1e-4).lower == 1


@pytest.mark.parametrize(
    "kind", [K.RQKernel, K.PeriodicKernel, K.PiecewisePolynomialKernel, Doubled]
)
def test_an_offset_never_breaks_a_bound(kind):
    kernel, x = kind().double(), torch.arange(6).double() / 4
    best = oracles.best_gain(kernel(x).to_dense().detach().numpy(), 0.01, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        design = et.maximize_gain(1.7e12 + x, 3, kernel=kernel, noise=0.01, restarts=0)
    assert design.gain - design.gain_error <= best <= design.upper_bound
    assert design.gain == approx(best, rel=1e-12) or caught[0].category is et.PrecisionWarning


def test_a_kernel_that_loses_its_digits_far_from_the_origin_is_refused():
    kernel, x = Doubled().double(), 1.7e12 + torch.arange(6).double() / 4
    with pytest.raises(ValueError, match="subtract an offset"):
        et.information_gain(x, kernel=kernel, noise=1e-4)
    with pytest.raises(ValueError, match="subtract an offset"):
        et.width(x[:1], kernel=kernel, given=x[1:], epsilon=0.01)


@pytest.mark.parametrize("inner", [None, et.kernels.RBF(1.0)])
def test_a_network_in_training_mode_is_still_one_kernel(inner):
    layers = torch.nn.ReLU(inplace=True), torch.nn.BatchNorm1d(3), torch.nn.Dropout()
    network, x = torch.nn.Sequential(*layers), torch.randn(6, 3, dtype=torch.float64)
    kept, kernel = x.clone(), et.kernels.Transformed(network, inner)
    gain = et.Posterior(kernel, noise=0.1).add(x).sum()
    expected = et.information_gain(kept.relu() / (1 + 1e-5) ** 0.5, kernel=inner, noise=0.1)
    torch.testing.assert_close(gain, expected)
    assert et.eluder_dimension(et.RKHSBall(kernel), x, epsilon=0.5).verify()
    del network[2]
    by_batch = torch.nn.functional.batch_norm(kept.relu(), None, None, training=True)
    torch.testing.assert_close(
        et.information_gain(x, kernel=kernel, noise=0.1),
        et.information_gain(by_batch, kernel=inner, noise=0.1),
    )
    assert network.training
    assert torch.equal(x, kept)


def test_a_function_around_a_float32_network_is_explained():
    network = torch.nn.Linear(2, 2)
    with pytest.raises(TypeError, match="Module itself"):
        et.information_gain([[1, 2]], kernel=et.kernels.Transformed(lambda x: network(x)), noise=1)
