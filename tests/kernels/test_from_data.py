import math

import gpytorch
import numpy as np
import pytest
import torch
from pytest import approx
from scipy.stats import multivariate_normal

import eluder_torch as et

import oracles
from oracles import Spec, f64, rand

K = gpytorch.kernels


def draw(count, spec=Spec("matern52", 0.3, 4.0), noise=0.04):  # noqa: B008
    x = rand(count, 2)
    root = np.linalg.cholesky(spec.gram(x) + noise * np.eye(count))
    return x, 10 + f64(root) @ torch.randn(count).double()


def test_fit_is_at_least_as_likely_as_scikit_learns():
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

    x, y = draw(120)
    fitted = et.kernels.fit(x, y)
    rival = GaussianProcessRegressor(
        ConstantKernel() * Matern([0.3, 0.3], nu=2.5) + WhiteKernel(0.1)
    )
    rival.fit(x.numpy(), y.numpy() - fitted.mean)
    assert fitted.log_likelihood == approx(rival.log_marginal_likelihood_value_, abs=1e-3)
    lengthscale = fitted.kernel.base_kernel.lengthscale.detach()[0]
    assert lengthscale.numpy() == approx(rival.kernel_.k1.k2.length_scale, rel=0.02)
    gram = Spec("matern52", 1.0, fitted.kernel.outputscale.item()).gram(x / lengthscale)
    density = multivariate_normal([fitted.mean] * 120, gram + fitted.noise * np.eye(120))
    assert fitted.log_likelihood == approx(density.logpdf(y))


def test_the_result_predicts_with_each_points_own_noise():
    (x, y), at, noise = draw(30), rand(5, 2), 0.01 + rand(30)
    fitted = et.kernels.fit(x, y, noise=noise)
    gram = fitted.kernel(torch.cat([x, at])).to_dense().detach()
    weights = torch.linalg.solve(gram[:30, :30] + noise.diag(), gram[:30, 30:])
    variance = (gram[30:, 30:] - gram[30:, :30] @ weights).diagonal()
    expected = fitted.mean + weights.T @ (y - fitted.mean), variance.sqrt()
    torch.testing.assert_close(fitted.model.predict(at), expected)
    assert len(fitted.model) == 30


def test_priors_count_as_in_gpytorch():
    class Model(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x))

    x, y = draw(40)
    base = K.RBFKernel(lengthscale_prior=gpytorch.priors.GammaPrior(400.0, 4000.0))
    fitted = et.kernels.fit(x, y, kernel=K.ScaleKernel(base), noise=0.04)
    likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.full_like(y, 0.04))
    model = Model(x, y - fitted.mean, likelihood)
    model.kernel = fitted.kernel
    value = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)(model(x), y - fitted.mean)
    slopes = torch.autograd.grad(value, list(fitted.kernel.parameters()))
    assert max(slope.abs().max() for slope in slopes) < 1e-3
    assert fitted.kernel.base_kernel.lengthscale.item() == approx(0.1, rel=0.3)


def test_fit_does_not_depend_on_units():
    x, y = draw(60)
    plain, scaled = et.kernels.fit(x, y), et.kernels.fit(4e6 + 1e4 * x, 1e-5 * y)
    assert scaled.noise == approx(1e-10 * plain.noise, rel=1e-2)
    torch.testing.assert_close(
        scaled.kernel.base_kernel.lengthscale,
        1e4 * plain.kernel.base_kernel.lengthscale,
        rtol=1e-2,
        atol=0,
    )


def test_fit_copies_the_kernel_and_respects_what_is_fixed():
    (x, y), kernel, state = draw(80), K.ScaleKernel(K.RBFKernel()), torch.get_rng_state()
    kernel.base_kernel.raw_lengthscale.requires_grad_(False)
    fitted = et.kernels.fit(x, y, kernel=kernel, noise=0.5, max_points=50)
    assert (kernel.raw_outputscale.item(), kernel.raw_outputscale.dtype) == (0, torch.float32)
    assert fitted.kernel.base_kernel.lengthscale.item() == approx(math.log(2))
    assert fitted.kernel.outputscale > 1
    assert fitted.noise == 0.5
    assert "50 of 80" in fitted.source
    assert torch.equal(state, torch.get_rng_state())


def test_fit_refuses_or_warns_when_there_is_nothing_to_learn():
    with pytest.raises(ValueError, match="1 different values"):
        et.kernels.fit(rand(9, 2), torch.ones(9))
    with pytest.raises(ValueError, match=r"y\[1\] is nan"):
        et.kernels.fit(rand(3, 2), [1, math.nan, 2])
    with pytest.raises(ValueError, match="singular in float64"):
        et.kernels.fit(*draw(40), kernel=et.kernels.Linear(), noise=1e-30)
    with pytest.warns(et.EluderWarning, match="almost no correlation"):
        et.kernels.fit(torch.arange(30), (-1) ** torch.arange(30))


def test_the_heuristic_is_half_the_median_distance_in_each_columns_units():
    x = torch.cat(
        [rand(301, 2) * f64([1, 1000]), torch.ones(301, 1), torch.arange(301)[:, None] % 3], 1
    )
    guessed = et.kernels.guess(x, categorical=[3])
    spread = x[:, :2].std(0, correction=0)
    right = spread * torch.pdist(x[:, :2] / spread).median() / 2
    torch.testing.assert_close(guessed.kernel.kernels[0].base_kernel.lengthscale[0, :2], right)
    assert guessed.noise == 0.01
    assert "Categorical(correlation=0.5, active_dims=[3])" in repr(guessed)


def botorch_model(outputs=1, **options):
    from botorch.models import SingleTaskGP

    x = 100 + rand(12, 2) * f64([5, 50])
    model = SingleTaskGP(x, 5 + rand(12, outputs) * f64([30, 3])[:outputs], **options)
    for parameter in model.covar_module.parameters():
        parameter.data.uniform_(0.3, 0.9)
    return model, x


@pytest.mark.filterwarnings("ignore:Data .* is not")
@pytest.mark.parametrize("case", ["plain", "normalize", "warp", "sum", "outputs", "known noise"])
@pytest.mark.parametrize("evaluating", [False, True])
def test_a_botorch_models_posterior_is_reproduced(case, evaluating):
    from botorch.models.transforms.input import ChainedInputTransform, Normalize, Warp

    options = {
        "plain": {},
        "normalize": {"input_transform": Normalize(2)},
        "warp": {"input_transform": ChainedInputTransform(a=Normalize(2), b=Warp(2, [0]))},
        "sum": {
            "input_transform": Normalize(2),
            "covar_module": K.RQKernel(active_dims=[1]) + K.RBFKernel(),
        },
        "outputs": {"input_transform": Normalize(2), "outputs": 2},
        "known noise": {
            "input_transform": Normalize(2),
            "train_Yvar": torch.full((12, 1), 0.7).double(),
        },
    }[case]
    model, x = botorch_model(**options)
    query, output = x[:4].lerp(x[4:8], 0.3), 1 if case == "outputs" else None
    if evaluating:
        model.posterior(query)
    taken = et.kernels.from_model(model, output=output)
    assert model.training != evaluating
    posterior = et.Posterior(taken.kernel, noise=taken.noise)
    posterior.add(x)
    torch.testing.assert_close(
        posterior.variance(query), model.posterior(query).variance[:, output or 0].detach()
    )


@pytest.mark.filterwarnings("ignore:Data .* is not")
def test_a_log_outcome_is_named_and_a_batch_needs_an_output():
    from botorch.models.transforms.outcome import Log

    assert "Log outcome" in et.kernels.from_model(botorch_model(outcome_transform=Log())[0]).source
    with pytest.raises(ValueError, match="output=0"):
        et.kernels.from_model(botorch_model(2)[0])


@pytest.mark.parametrize("stretch", [1, 2])
def test_a_gpytorch_model(stretch):
    class Model(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(
                x[:, 0], self.covar_module(stretch * x)
            )

    x = torch.rand(9, 2)
    model = Model(x, x[:, 0], gpytorch.likelihoods.GaussianLikelihood())
    model.covar_module, model.likelihood.noise = Spec("matern32", 0.4, 2.0).kernel().float(), 0.3
    if stretch != 1:
        with pytest.raises(ValueError, match="does more in its forward method"):
            et.kernels.from_model(model)
        return
    taken = et.kernels.from_model(model)
    found = et.information_gain(x, kernel=taken.kernel, noise=taken.noise)
    assert found.item() == approx(oracles.gain(Spec("matern32", 0.4, 2.0).gram(x), 0.3))
