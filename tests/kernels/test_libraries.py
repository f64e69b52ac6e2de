"""Every kernel of GPyTorch and every exact GP of BoTorch is right or refused, as the docs say."""

import copy
import importlib
import inspect
import pkgutil
import re
import warnings
from pathlib import Path

import botorch.models
import gpytorch
import pytest
import torch
from botorch.models import transforms
from pytest import approx

import eluder_torch as et

from oracles import rand

K = gpytorch.kernels
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:Data .* is not", "ignore:.*single precision"
)


def documented(library):
    """{class: None if it agrees, else the words that its refusal must hold}."""
    page = (Path(__file__).parents[2] / "docs/kernels.md").read_text(encoding="utf-8")
    section = page.split(f"### {library}\n")[1].split("\n#")[0]
    rows = re.findall(r"^\| (`.*) \| (?:Agrees|Refused: (.*?))(?:\. .*)? \|$", section, re.M)
    return {name: cause or None for names, cause in rows for name in re.findall(r"`(\w+)`", names)}


def exported(module, base):
    classes = (value for name, value in vars(module).items() if not name.startswith("_"))
    return {c.__name__: c for c in classes if inspect.isclass(c) and issubclass(c, base)}


def log_det(covariance, noise):
    return (torch.eye(covariance.shape[-1]) + covariance / noise).logdet()


def distance(x1, x2):
    return (x1[..., :, None, :] - x2[..., None, :, :]).square().sum(-1)


KERNELS = exported(K, K.Kernel)
KERNEL_ARGUMENTS = {
    "AdditiveKernel": lambda: (K.RBFKernel(), K.RQKernel()),
    "AdditiveStructureKernel": lambda: (K.RBFKernel(), 2),
    "ArcKernel": lambda: (K.MaternKernel(),),
    "CylindricalKernel": lambda: (3, K.MaternKernel()),
    "DistributionalInputKernel": lambda: (distance,),
    "GridInterpolationKernel": lambda: (K.RBFKernel(), 8, 2, [(-1, 2)] * 2),
    "GridKernel": lambda: (K.RBFKernel(), [torch.linspace(0, 1, 4)] * 2),
    "HammingIMQKernel": lambda: (3,),
    "IndexKernel": lambda: (3,),
    "InducingPointKernel": lambda: (K.RBFKernel(), rand(3, 2), likelihood()),
    "LCMKernel": lambda: ([K.RBFKernel(), K.MaternKernel()], 2),
    "MultiDeviceKernel": lambda: (K.RBFKernel(), [torch.device("cpu")]),
    "MultitaskKernel": lambda: (K.RBFKernel(), 2),
    "NewtonGirardAdditiveKernel": lambda: (K.RBFKernel(), 2),
    "PolynomialKernel": lambda: (2,),
    "PolynomialKernelGrad": lambda: (2,),
    "ProductKernel": lambda: (K.RBFKernel(), K.RQKernel()),
    "ProductStructureKernel": lambda: (K.RBFKernel(), 2),
    "RFFKernel": lambda: (4, 2),
    "ScaleKernel": lambda: (K.RQKernel(),),
    "SpectralDeltaKernel": lambda: (2, 4),
    "SpectralMixtureKernel": lambda: (2, 2),
}
KERNEL_POINTS = {
    "CosineKernel": lambda: rand(6, 1),
    "HammingIMQKernel": lambda: torch.eye(3)[torch.randint(3, (6, 4))].flatten(1).double(),
    "IndexKernel": lambda: torch.arange(6.0).double()[:, None] % 3,
}


def likelihood(**options):
    return gpytorch.likelihoods.GaussianLikelihood(**options)


@pytest.mark.parametrize("name", sorted(KERNELS.keys() - {"Kernel"}))
def test_every_gpytorch_kernel(name):
    cause = documented("GPyTorch's kernels")[name]
    kernel = KERNELS[name](*KERNEL_ARGUMENTS.get(name, tuple)()).double()
    x = KERNEL_POINTS.get(name, lambda: 0.7 * rand(6, 2))()
    for training in (True, False):
        options = {"kernel": kernel.train(training), "noise": 0.1}
        if cause:
            with pytest.raises((ValueError, TypeError), match=cause):
                et.information_gain(x, **options)
            continue
        whole = et.information_gain(x, **options)
        halves = et.information_gain(x[:3], **options)
        halves = halves + et.information_gain(x[3:], given=x[:3], **options)
        # MultiDeviceKernel itself runs only on GPUs.
        gram = copy.deepcopy(getattr(kernel, "module", kernel))(x).to_dense()
        found = [whole.item(), halves.item()]
        if len(gram) == len(x):
            found.append(et.greedy_design(x, len(x), **options).gain)
        assert found == approx([log_det(gram, 0.1).item()] * len(found), rel=1e-6)


MODELS = {
    name: kind
    for module in pkgutil.walk_packages(botorch.models.__path__, "botorch.models.")
    for name, kind in exported(
        importlib.import_module(module.name), gpytorch.models.ExactGP
    ).items()
    if kind.__module__.startswith("botorch") and not name.startswith("Abstract")
}
PARTS = {"a": [0], "b": [1]}
HIERARCHY = {2: {0: [0], 1: [1]}}
MODEL_ARGUMENTS = {
    "HeterogeneousMTGP": lambda x, y: (
        *([part[:6], part[6:]] for part in (x[:, :2], y)),
        None,
        [[0, 1], [0, 2]],
        3,
    ),
    "HierarchicalConditionalKernelGP": lambda x, y: (x, y, HIERARCHY),
    "HierarchicalConditionalKernelMultiTaskGP": lambda x, y: (x[:, [0, 1, 2, 2]], y, 3, HIERARCHY),
    "HigherOrderGP": lambda x, y: (x, rand(len(x), 2, 2)),
    "KroneckerMultiTaskGP": lambda x, y: (x, rand(len(x), 2)),
    "LCEAGP": lambda x, y: (x[:, :2], y, None, PARTS),
    "LCEMGP": lambda x, y: (x, y, 2),
    "LatentKroneckerGP": lambda x, y: (x, rand(2, 1), rand(len(x), 2)),
    "MixedSingleTaskGP": lambda x, y: (x, y, [2]),
    "MultiTaskGP": lambda x, y: (x, y, 2),
    "SACGP": lambda x, y: (x[:, :2], y, None, PARTS),
    "SaasFullyBayesianMultiTaskGP": lambda x, y: (x, y, 2),
    "SingleTaskMultiFidelityGP": lambda x, y: (x, y, None, None, [1]),
}


def with_tasks(count, tasks=(0, 1)):
    column = torch.tensor(tasks)[torch.arange(count) % len(tasks)]
    return torch.cat([rand(count, 2), column[:, None]], 1)


def shaken(model):
    for name, parameter in model.named_parameters():
        if "rho" not in name:
            parameter.data *= 1 + 0.5 * torch.rand_like(parameter)
    return model


def samples(model):
    """Two made-up draws of each hyperparameter, in place of a sampler that needs JAX."""
    columns = model.pyro_model.ard_num_dims
    shapes = {"lengthscale": [columns], "weight_variance": [columns], "task_lengthscale": [2]}
    shapes |= {"outputscale": [], "noise": [], "mean": [], "latent_features": [2, 2]}
    if hasattr(model, "num_tasks"):
        shapes["mean"] = [2]
    return {name: 0.3 + rand(2, *shape) for name, shape in shapes.items()}


def assert_same_gain(model, new, output=None, **options):
    """The gain at new points is log det(I + C/noise), with the model's own C and noise."""
    taken = et.kernels.from_model(model, output=output, **options)
    for training in (False, True):
        found = et.information_gain(
            new,
            kernel=taken.kernel.train(training),
            noise=taken.noise,
            given=taken.given,
            given_noise=taken.given_noise,
        )
        latent, noisy = (
            model.posterior(new, observation_noise=flag).distribution.covariance_matrix
            for flag in (False, True)
        )
        right = (noisy.logdet() - (noisy - latent).logdet()).flatten()[output or 0]
        assert found.item() == approx(right.item(), rel=1e-6)
    return taken


@pytest.mark.filterwarnings("ignore:SparseOutlierNoise")
@pytest.mark.parametrize("name", sorted(MODELS))
def test_every_botorch_model(name, monkeypatch):
    reshaped = name in ("LatentKroneckerGP", "SaasFullyBayesianMultiTaskGP")
    if reshaped and botorch.__version__ < "0.18":
        pytest.skip("this BoTorch builds the model from other arguments")
    cause, x = documented("BoTorch's models")[name], with_tasks(12)
    for module in (botorch.models.fully_bayesian, botorch.models.fully_bayesian_multitask):
        monkeypatch.setattr(module, "_check_jax_available", lambda: None, raising=False)
        monkeypatch.setattr(module, "jnp", importlib.import_module("numpy"), raising=False)
    model = MODELS[name](*MODEL_ARGUMENTS.get(name, lambda *data: data)(x, rand(12, 1)))
    if hasattr(model, "pyro_model"):
        model.load_mcmc_samples(samples(model))
    new = shaken(model).train_inputs[0].flatten(0, -2)[:4].clone()
    new[:, :2] = rand(4, 2)
    if cause:
        with pytest.raises((ValueError, TypeError), match=rf"model \({name}\).*{cause}"):
            et.kernels.from_model(model, at=new)
    else:
        assert_same_gain(model, new, 1 if getattr(model, "_is_ensemble", False) else None, at=new)


def test_the_docs_list_nothing_else():
    if (gpytorch.__version__, botorch.__version__) >= ("1.15", "0.18"):
        assert documented("GPyTorch's kernels").keys() == KERNELS.keys() - {"Kernel"}
        assert documented("BoTorch's models").keys() == MODELS.keys()


@pytest.mark.parametrize("case", ["mixed", "batch", "batch with warp", "float32", "many"])
def test_input_transforms(case, monkeypatch):
    x, y, output = with_tasks(12) * torch.tensor([9, 5, 1]), rand(12, 1), None
    new, normalize = x[:4] + torch.tensor([1, -0.3, 0]), transforms.Normalize(3, indices=[0, 1])
    if case.startswith("batch"):
        batch = torch.Size([2])
        transform, output = transforms.Normalize(3, batch_shape=batch), int("warp" in case)
        if output:
            warp = transforms.Warp(3, [0], batch_shape=batch)
            transform = transforms.ChainedInputTransform(first=transform, second=warp)
        both = torch.stack([x, 3 * x]), torch.stack([y, 2 * y])
        model = MODELS["SingleTaskGP"](*both, input_transform=transform)
    elif case == "many":
        monkeypatch.setattr("eluder_torch.kernels._model_copy._MOST_COMPARED", 5)
        model = MODELS["SingleTaskGP"](x, y, 0.01 + 0.1 * y, input_transform=normalize)
    else:
        model = MODELS["MixedSingleTaskGP"](x, y, [2], input_transform=normalize)
    if case == "float32":
        taken = et.kernels.from_model(model.float().eval())
        torch.testing.assert_close(taken.given, x.float().double())
    else:
        assert_same_gain(shaken(model), new, output, **({"at": new} if case == "many" else {}))


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("output", [0, 1])
def test_outputs_on_shared_inputs(joint, output):
    batch, noises, x = torch.Size([2]), torch.tensor([0.01, 1.0]).double(), rand(9, 2)

    class Model(gpytorch.models.ExactGP):
        def forward(self, x):
            mean = x.new_zeros(2, x.shape[-2])
            each = gpytorch.distributions.MultivariateNormal(mean, self.covar_module(x))
            together = gpytorch.distributions.MultitaskMultivariateNormal
            return together.from_batch_mvn(each) if joint else each

    if joint:
        noise = gpytorch.likelihoods.MultitaskGaussianLikelihood(2, has_global_noise=False)
        model = Model(x, rand(9, 2), noise.double())
        model.likelihood.task_noises = noises
    else:
        model = Model(x, rand(2, 9), likelihood(batch_shape=batch).double())
        model.likelihood.noise = noises[:, None]
    model.covar_module = K.ScaleKernel(K.RBFKernel(batch_shape=batch)).double()
    model.covar_module.base_kernel.lengthscale = torch.tensor([0.3, 0.8]).view(2, 1, 1)
    taken = et.kernels.from_model(model, output=output)
    assert taken.noise == approx(noises[output].item())
    right = model.covar_module(x).to_dense()[output]
    torch.testing.assert_close(taken.kernel(x).to_dense(), right)


def test_tasks_with_gaps():
    x = with_tasks(12, (0, 2, 3))
    model = shaken(MODELS["MultiTaskGP"](x, rand(12, 1), 2, likelihood=likelihood()))
    taken = assert_same_gain(model, with_tasks(4, (2, 3)))
    with pytest.raises(ValueError, match=r"task 1 in column 2.*\[0, 2, 3\]"):
        et.information_gain(with_tasks(2), kernel=taken.kernel, noise=1)


@pytest.mark.parametrize("case", ["gaps", "learned", "known"])
def test_a_noise_for_each_task(case):
    tasks = (0, 2, 3) if case == "gaps" else (0, 1, 2)
    x, noises = with_tasks(12, tasks), torch.tensor([0.01, 0.1, 1.0]).double()
    if case == "known":
        model = MODELS["MultiTaskGP"](x, rand(12, 1), 2, noises.repeat(4)[:, None])
    else:
        model = MODELS["MultiTaskGP"](x, rand(12, 1), 2)
        if model.likelihood.noise.numel() == 1:
            pytest.skip("this BoTorch gives all tasks one noise")
        model.likelihood.noise = noises
    with pytest.raises(ValueError, match=f"task 0: .*task {tasks[-1]}: "):
        et.kernels.from_model(model)
    if case != "gaps":  # where BoTorch itself gives the last task no noise
        new = with_tasks(5, tasks)
        assert "noise from" in repr(assert_same_gain(model, new, at=new))
        assert isinstance(assert_same_gain(model, new[::3], at=new[::3]).noise, float)


@pytest.mark.filterwarnings("ignore:SparseOutlierNoise")
def test_uneven_noise_is_never_averaged_in_silence():
    x, y, new = rand(12, 2), rand(12, 1), rand(4, 2)
    robust = MODELS["RobustRelevancePursuitSingleTaskGP"](x, y)
    assert_same_gain(robust, new)
    robust.train().likelihood.noise_covar.expand_support([3])
    robust.likelihood.noise_covar.raw_rho.data.fill_(0.9)
    with pytest.raises(ValueError, match="no one noise is right"):
        et.kernels.from_model(robust)
    assert_same_gain(robust, new, at=new)
    known = assert_same_gain(MODELS["SingleTaskGP"](x, y, 0.01 + y), new)
    assert "the mean of its uneven given_noise" in repr(known)
    assert known.noise == approx(0.01 + y.mean().item())


@pytest.mark.parametrize("count", [12, 15])
def test_training_data_that_was_replaced_in_eval_mode(count):
    x, y, new = 5 * rand(12, 2), rand(12, 1), 5 * rand(4, 2)
    model = MODELS["SingleTaskGP"](x, y, input_transform=transforms.Normalize(2)).eval()
    other = 5 * rand(count, 2), rand(count)
    model.set_train_data(*other, strict=False)
    with pytest.raises(ValueError, match=r"set_train_data in eval mode.*model\.train\(\)"):
        et.kernels.from_model(model)
    model.train().set_train_data(*other, strict=False)
    assert_same_gain(model.eval(), new)


def test_subclasses_of_standardize():
    from botorch.models.transforms.outcome import Standardize

    class Renamed(Standardize):
        pass

    class Otherwise(Standardize):
        def untransform_posterior(self, posterior, X=None):
            return posterior

    x, y, new = rand(12, 2), 20 * rand(12, 1), rand(4, 2)
    model = MODELS["SingleTaskGP"](x, y, outcome_transform=Renamed(1))
    taken = et.kernels.from_model(model)
    posterior = et.Posterior(taken.kernel, noise=taken.noise)
    posterior.add(taken.given)
    torch.testing.assert_close(posterior.variance(new), model.posterior(new).variance[:, 0])
    with pytest.raises(ValueError, match="Otherwise, which may scale each point differently"):
        et.kernels.from_model(MODELS["SingleTaskGP"](x, y, outcome_transform=Otherwise(1)))


def test_fantasies_and_weights_that_are_drawn_late():
    from botorch.sampling import IIDNormalSampler

    x, y, new = 5 * rand(12, 2), rand(12, 1), rand(4, 2)
    model = MODELS["SingleTaskGP"](x, y, input_transform=transforms.Normalize(2))
    model.posterior(new)
    fantasies = model.fantasize(rand(2, 2), IIDNormalSampler(torch.Size([3])))
    if len(fantasies._original_train_inputs) > len(x):  # older BoTorch forgets the new raw points
        assert_same_gain(fantasies, new, 1)
    fresh = MODELS["SingleTaskGP"](x, y, covar_module=K.RFFKernel(4))
    assert et.kernels.from_model(fresh).kernel.base_kernel.randn_weights.shape == (2, 4)


def test_a_model_that_has_cached_tensors_with_a_graph():
    if "OrthogonalAdditiveGP" not in MODELS:
        pytest.skip("not in this BoTorch")
    model, new = MODELS["OrthogonalAdditiveGP"](rand(12, 2), rand(12, 1)), rand(4, 2)
    model.posterior(new)
    assert_same_gain(model, new)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("own posterior", "has the posterior variance"),
        ("training only", "transforms training and new points differently"),
        ("perturbations", "turns each point into several"),
        ("inducing points", "Pass its base_kernel"),
    ],
)
def test_a_model_that_differs_is_refused(case, cause):
    class Tempered(MODELS["SingleTaskGP"]):
        def posterior(self, x, **options):
            return super().posterior(x, observation_noise=True)

    x, shared = 5 * rand(12, 2), likelihood()
    options = {
        "own posterior": {},
        "training only": {"input_transform": transforms.Normalize(2, transform_on_eval=False)},
        "perturbations": {"input_transform": transforms.input.InputPerturbation(rand(2, 2))},
        "inducing points": {
            "likelihood": shared,
            "covar_module": K.InducingPointKernel(K.RBFKernel(), x.clone(), shared),
        },
    }[case]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = (MODELS["SingleTaskGP"] if options else Tempered)(x, rand(12, 1), **options)
    with pytest.raises(ValueError, match=cause):
        et.kernels.from_model(model)
