"""A float64 copy of a GPyTorch or BoTorch model, and what it says about its own covariance."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._covariance.probe import spread_rows
from .._covariance.safe_forwards import replace_unsafe_parts
from .._covariance.shadow import DiagLinearOperator, draw_late_weights, gpytorch, to_dense
from .._util.checks import broadcast_batches
from .._util.devices import for_float64

_MOST_COMPARED = 2000  # measurements; the comparison is cubic in them
_UNSCALING = ("untransform_posterior", "_get_per_input_means_stdvs")  # Standardize's methods


def named(module: Any, name: str) -> bool:
    """isinstance for BoTorch's classes, which need not be installed."""
    return any(kind.__name__ == name for kind in type(module).__mro__)


def _copied(model: Any) -> Any:
    """deepcopy refuses tensors with a graph, which some kernels and transforms cache."""
    held = (v for m in model.modules() for v in (*vars(m).values(), *m._buffers.values()))
    memo = {id(v): v.detach().clone() for v in held if isinstance(v, Tensor) and not v.is_leaf}
    return copy.deepcopy(model, memo)


def _same_points(theirs: Tensor, ours: Tensor) -> bool:
    """To the precision of the model's own type, in each column's own units."""
    if theirs.shape[-2:] != ours.shape[-2:]:
        return False
    tolerance = torch.finfo(theirs.dtype).eps ** 0.5 * ours.abs().amax(-2, keepdim=True)
    return bool(((for_float64(theirs).double() - ours).abs() <= tolerance).all())


class ModelCopy:
    """Variances come in the outcome's own units, with one row for each independent output."""

    def __init__(self, model: Any) -> None:
        self.name, self.own = type(model).__name__, _copied(model)
        own = self.own
        # In eval mode BoTorch holds its inputs twice, and set_train_data changes only one copy.
        held = own.train_inputs[0] if getattr(own, "_has_transformed_inputs", False) else None
        with self._asking("be put in eval mode"):
            if hasattr(own, "_revert_to_original_inputs"):
                batch = own.train_inputs[0].shape[:-2]  # which fantasies' original inputs lack
                own._revert_to_original_inputs()
                own.train_inputs = (own.train_inputs[0].expand(*batch, -1, -1),)
            self.raw_inputs: Tensor = own._apply(for_float64).double().train_inputs[0]
            draw_late_weights(own.eval().covar_module, own.train_inputs[0])
        if held is not None and not _same_points(held, own.train_inputs[0]):
            raise self.refusal(
                "holds training inputs that are not the transform of its raw ones, as after "
                "set_train_data in eval mode",
                "Call model.train(), then set_train_data with the raw inputs, then model.eval().",
            )
        self.kernel = _copied(own.covar_module)
        self.transform = getattr(own, "input_transform", None)
        replace_unsafe_parts(own)  # so that GPyTorch's rounding is not taken for a difference
        self.scale, self.notes = self._outcome_scale()
        with self._asking("evaluate its prior"):
            self._like = own.forward(own.train_inputs[0][..., :1, :])
        # Whether the outputs are the last dimension of one distribution, and not a batch of them.
        self._joint = isinstance(self._like, gpytorch.distributions.MultitaskMultivariateNormal)
        self.batch: tuple[int, ...] = (
            (*self._like.batch_shape, self._like.num_tasks)
            if self._joint
            else broadcast_batches(prior=self._like.batch_shape, y=own.train_targets.shape[:-1])
        )

    def refusal(self, cause: str, remedy: str = "Pass kernel and noise yourself.") -> ValueError:
        return ValueError(f"model ({self.name}) {cause}. {remedy}")

    @contextmanager
    def _asking(self, what: str) -> Iterator[None]:
        """Run the model's own code exactly and quietly. Any failure of it is a refusal."""
        settings = gpytorch.settings
        exact = settings.fast_computations(False, False, False), settings.max_cholesky_size(2**31)
        with warnings.catch_warnings(), exact[0], exact[1], settings.min_variance(double_value=0.0):
            warnings.simplefilter("ignore")
            try:
                yield
            except Exception as error:
                cause = f"could not {what} at points like its training inputs, so cannot be checked"
                raise self.refusal(f"{cause}: {str(error).rstrip('. ')}") from error

    def _outcome_scale(self) -> tuple[Tensor, str]:
        """What multiplies the latent variances. The copy then loses its outcome transform."""
        transform = self.own._modules.pop("outcome_transform", None)
        chained = named(transform, "ChainedOutcomeTransform")
        steps = list(transform.values()) if chained else [] if transform is None else [transform]
        scale = self.raw_inputs.new_ones(1, 1)
        for step in reversed(steps):
            if not named(step, "Standardize"):
                return scale, f", on the scale of its {type(step).__name__} outcome transform"
            base = next(kind for kind in type(step).__mro__ if kind.__name__ == "Standardize")
            if any(getattr(type(step), n, None) is not getattr(base, n, None) for n in _UNSCALING):
                cause = f"has a {type(step).__name__}, which may scale each point differently"
                raise self.refusal(cause, "Use Standardize, or pass kernel and noise yourself.")
            scale = scale * step.stdvs.reshape(-1, 1).square()
        return scale, ""

    def _by_output(self, values: Tensor, last_is_output: bool) -> Tensor:
        values = values.mT if last_is_output else values
        rows = values.reshape(-1, values.shape[-1])
        return (rows * self.scale).expand(max(self.batch, default=1), -1)

    def _seen(self, x: Tensor) -> Tensor:
        """Raw points (n, d) as the model's forward method gets them."""
        x = x.expand(*self.raw_inputs.shape[:-2], -1, -1)
        return x if self.transform is None else self.transform(x)

    def prior(self, x: Tensor, output: int) -> Tensor:
        """The prior covariance of one output at raw points."""
        with self._asking("evaluate its prior"):
            prior = self.own.forward(self._seen(x))
            gram: Tensor = to_dense(prior.lazy_covariance_matrix)
            if self._joint:
                order = torch.arange(gram.shape[-1], device=gram.device)
                rows = order.view(len(x), -1).T if prior._interleaved else order.view(-1, len(x))
                gram = gram[rows[:, :, None], rows[:, None, :]]
            return self._by_output(gram.flatten(-2), False)[output].view(gram.shape[-2:])

    def _independent(self, variances: Tensor) -> Any:
        """The model's kind of distribution, with these variances and no correlation."""
        operator = DiagLinearOperator(variances.flatten(-1 - self._joint))
        return type(self._like)(torch.zeros_like(variances), operator)

    def _zeros(self, count: int) -> Tensor:
        shape = (count, *self.batch) if self._joint else (*self.batch, count)
        return self.raw_inputs.new_zeros(shape)

    def given_noise(self) -> Tensor:
        """Of the training measurements."""
        inputs = list(self.own.train_inputs)

        def added(prior: Tensor) -> Tensor:
            noisy: Tensor = self.own.likelihood(self._independent(prior), inputs).variance
            return noisy - prior

        with self._asking("give its noise"):
            noise = added(self._zeros(inputs[0].shape[-2]))
            if not torch.allclose(added(noise), noise, rtol=1e-12, atol=0):
                # An outlier's noise can grow with the prior variance.
                noise = added(self.own.forward(*inputs).variance)
            return self._by_output(noise, self._joint)

    def noise(self, x: Tensor) -> Tensor:
        """Of new measurements at raw points."""
        if self.knows_noise and not hasattr(self.own, "_apply_noise"):
            return self.given_noise().mean(-1, keepdim=True).expand(-1, len(x))
        with self._asking("give its noise"):
            seen, exact = self._seen(x), self._independent(self._zeros(len(x)))
            if hasattr(self.own, "_apply_noise"):
                noisy = self.own._apply_noise(X=seen, mvn=exact, observation_noise=True)
            else:
                noisy = self.own.likelihood(exact, seen)
            return self._by_output(noisy.variance, self._joint)

    @property
    def knows_noise(self) -> bool:
        """Whether each measurement came with its own noise variance."""
        return isinstance(self.own.likelihood, gpytorch.likelihoods.FixedNoiseGaussianLikelihood)

    def thin(self) -> list[int]:
        """Drop measurements from the copy if it has very many. Returns the rows that stay."""
        own, count = self.own, self.raw_inputs.shape[-2]
        rows = spread_rows(count, _MOST_COMPARED)
        if len(rows) < count:
            kept = torch.tensor(rows, device=self.raw_inputs.device)
            targets = own.train_targets.index_select(-1 - self._joint, kept)
            own.set_train_data(own.train_inputs[0][..., rows, :], targets, strict=False)
            if self.knows_noise:
                own.likelihood.noise_covar.noise = own.likelihood.noise_covar.noise[..., rows]
        return rows

    def variance(self, x: Tensor) -> Tensor:
        """The posterior variance at raw points."""
        with self._asking("evaluate its posterior"):
            if hasattr(self.own, "posterior"):
                return self._by_output(self.own.posterior(x).variance, True)
            return self._by_output(self.own(self._seen(x)).variance, self._joint)
