"""The fitted model, with checked arguments."""

import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._covariance.recognise import Kernel, require_kernel
from .._io.states import require_stamp, stamped
from .._util.checks import (
    LARGEST_VALUE,
    TensorLike,
    as_count,
    as_number,
    as_points,
    as_points_like,
    as_tensor,
    require_finite,
    result_dtype,
)
from .._util.modes import detached
from .._util.seeds import stream
from .auto_kernel import AutoKernel, as_columns
from .kernel_prior import HeldKernel
from .kernel_regression import KernelRegression
from .likelihood import Data
from .linear_regression import LinearRegression

MOST_FITTED = 1000  # points on which hyperparameters are compared


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def as_mean(value: Any) -> float | None:
    if value is None:
        return None
    mean = as_tensor(value, "prior_mean")
    if mean.numel() != 1 or not abs(mean.item()) < LARGEST_VALUE:
        raise ValueError(f"prior_mean is {reprlib.repr(value)}. Pass one finite number, or None.")
    return mean.item()


def as_values(y: TensorLike, points: Tensor, remedy: str) -> Tensor:
    """One finite value for each point. `remedy` is for a missing one."""
    values, count = as_tensor(y, "y").to(points), points.shape[0]
    if values.shape not in ((count,), (count, 1)) and (values.ndim, count) != (0, 1):
        raise ValueError(
            f"y has shape {tuple(values.shape)} but x has {count} points. Pass one value for each."
        )
    values = values.reshape(-1)
    if not all(abs(value) < LARGEST_VALUE for value in values.tolist()):
        require_finite(values, "y", remedy)
        raise ValueError(f"y reaches {values.abs().max():g}. Rescale it to within ±1e100.")
    return values


def require_no_categories(columns: Sequence[int]) -> None:
    if columns:
        raise ValueError(
            f"categorical is {columns}, but a kernel is given, which decides that. Drop one."
        )


class GaussianProcess:
    """Regression with error bars, in your own units, which needs no settings.

    It fits whatever you do not give, under priors that take their scale from the data. While there
    are at most 60 different points, it averages over 16 draws of the hyperparameters. A few wild
    values do not spoil the fit elsewhere, and are still believed near their own points. All
    results are estimates, and carry no gradient. They are float32 only if points and values are.

    Args:
        kernel: "auto" is a Matérn 5/2 kernel with a lengthscale for each column. A GPyTorch kernel
            is used as it is; if you train it, the model notices. None is linear in the rows: a
            Bayesian last layer, which keeps d×d numbers and not its rows, and has no outliers.
        noise: The variance of a measurement's noise, in the units of y squared. "auto" fits it.
        prior_mean: The function's constant prior mean. By default it is fitted.
        categorical: For the "auto" kernel: the columns that hold codes with no order.
        seed: Seeds the generator that `sample` uses. A fit depends only on its data.

    Examples:
        >>> x = torch.linspace(20, 80, 13, dtype=torch.float64)
        >>> model = et.GaussianProcess().fit(x, 1000 + (x - 40) ** 2)
        >>> mean, deviation = model.predict([42.0])
        >>> bool(abs(mean - 1004) < 2 * deviation < 10)
        True
    """

    def __init__(
        self,
        kernel: Kernel | Literal["auto"] | None = "auto",
        noise: float | Literal["auto"] = "auto",
        *,
        prior_mean: float | None = None,
        categorical: Sequence[int] = (),
        seed: int = 0,
    ) -> None:
        self._categorical = as_columns(categorical)
        if not is_auto(kernel):
            require_kernel(kernel)
            require_no_categories(self._categorical)
        self._kernel: Any = kernel
        self._noise = None if is_auto(noise) else as_number(noise, "noise")
        self._mean, self._rng = as_mean(prior_mean), stream(seed, "draws")
        self._engine: KernelRegression | LinearRegression | None = None
        self._like, self._is_double = torch.empty(0, 0), False  # whether some value was float64

    def _new(self, like: Tensor) -> KernelRegression | LinearRegression:
        if self._kernel is None:
            return LinearRegression(self._noise, self._mean, like)
        columns = as_columns(self._categorical, like.shape[1])
        auto = AutoKernel(like.new_zeros(like.shape[1]), columns)
        prior = auto if is_auto(self._kernel) else HeldKernel(self._kernel)
        return KernelRegression(prior, self._noise, self._mean, like, most_fitted=MOST_FITTED)

    @property
    def _fitted(self) -> KernelRegression | LinearRegression:
        if self._engine is None:
            raise ValueError("This model has no measurements yet. Call fit or add first.")
        return self._engine

    def __len__(self) -> int:
        return 0 if self._engine is None else self._engine.count

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        noise = "" if self._engine is None else f", noise={self.noise:.4g}"
        return f"GaussianProcess({len(self):,} measurements{noise})"

    @property
    @detached
    def kernel(self) -> Kernel | None:
        """The kernel that was passed, or the likeliest fitted one. It goes into any design."""
        return self._fitted.kernel

    @property
    def noise(self) -> float:
        """The noise variance that was passed, or the likeliest fitted one."""
        return self._fitted.noise

    @property
    def outliers(self) -> Tensor:
        """The points whose values the fit takes for wild, in float64, shape (k, d)."""
        engine = self._fitted
        return engine.outliers if isinstance(engine, KernelRegression) else self._like.clone()

    @detached
    def fit(
        self, x: TensorLike | Iterable[tuple[TensorLike, TensorLike]], y: TensorLike | None = None
    ) -> "GaussianProcess":
        """Forget all earlier measurements, and learn these. After an error nothing has changed.

        Args:
            x: The points, shape (n, d). Or, without `y`, batches (x, y) such as a data loader's.
            y: The measured values, shape (n,).

        Returns:
            The model itself.
        """
        engine, like, kept, is_double = None, None, [], False
        for batch in _as_batches(x, y):
            points, values = _checked(batch[0], batch[1], like)
            if not len(values):
                continue
            is_double |= as_tensor(batch[1], "y").dtype == torch.float64
            if engine is None:
                like = points[:0].clone()
                engine = self._new(like)
            if isinstance(engine, LinearRegression):
                engine.absorb(points, values)
            else:
                engine.require_resolved(batch[0], "x")
                kept.append((points.clone(), values.clone()))
        if engine is None or like is None:
            raise ValueError("x has no points. Pass at least one, with its value.")
        if isinstance(engine, LinearRegression):
            engine.fit()
        else:
            engine.record(*(torch.cat(parts) for parts in zip(*kept, strict=True)))
        self._engine, self._like, self._is_double = engine, like, is_double
        return self

    @detached
    def add(self, x: TensorLike, y: TensorLike) -> "GaussianProcess":
        """Learn further measurements. After an error nothing has changed.

        The hyperparameters are fitted again whenever the measurements have grown by 15%, and
        sooner after a value that the model did not expect.

        Args:
            x: The points, shape (n, d).
            y: The measured values, shape (n,).

        Returns:
            The model itself.
        """
        points, values = _checked(x, y, None if self._engine is None else self._like)
        if len(values) and self._engine is None:
            return self.fit(x, y)
        if isinstance(self._engine, KernelRegression):
            self._engine.require_resolved(x, "x")
        if len(values):
            self._fitted.record(points, values)
            self._is_double |= as_tensor(y, "y").dtype == torch.float64
        return self

    def _points(self, x: TensorLike) -> tuple[Tensor, torch.dtype]:
        points = as_points(x, "x", batched=False).detach()
        dtype = torch.float64 if self._is_double else result_dtype(points)
        return as_points_like(points, "x", self._like, "the model"), dtype

    @detached
    def predict(self, x: TensorLike) -> tuple[Tensor, Tensor]:
        """Estimate the function. A new measurement would vary by `noise` on top of this.

        Args:
            x: Points, shape (m, d).

        Returns:
            The posterior mean and standard deviation, each of shape (m,).
        """
        engine, (points, dtype) = self._fitted, self._points(x)
        mean, deviation = engine.predict(points)
        return mean.to(dtype), deviation.to(dtype)

    @detached
    def sample(self, x: TensorLike, count: int = 1) -> Tensor:
        """Draw the function's values jointly at several points, without the noise.

        Args:
            x: Points, shape (m, d).
            count: How many draws.

        Returns:
            The draws, shape (count, m).
        """
        engine, (points, dtype) = self._fitted, self._points(x)
        return engine.sample(points, as_count(count, "count"), self._rng).T.to(dtype)

    def _identity(self) -> list[Any]:
        kind = "linear" if self._kernel is None else "auto" if is_auto(self._kernel) else "given"
        return ["GaussianProcess", kind, self._noise, self._mean, sorted(self._categorical)]

    @detached
    def state_dict(self) -> dict[str, Any]:
        """Save what was learned, and the generator. A kernel that you passed is yours to save.

        Returns:
            Tensors and plain values, which `torch.load` opens with `weights_only=True`.
        """
        model = None if self._engine is None else self._engine.state_dict()
        generator = self._rng.bit_generator.state
        data = {"like": self._like.clone(), "is_double": self._is_double}
        return stamped(self._identity(), model=model, generator=generator, **data)

    @detached
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a saved state, on its device. One that does not fit changes nothing.

        Args:
            state: The `state_dict` of a model that was built with the same arguments.
        """
        require_stamp(state, self._identity())
        try:
            like, rng, engine = state["like"].clone(), stream(0, "draws"), None
            rng.bit_generator.state, is_double = state["generator"], bool(state["is_double"])
            if state["model"] is not None:
                engine = self._new(like)
                engine.load_state_dict(state["model"])
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"state does not fit this model ({type(error).__name__}: {error}). Pass the whole "
                "state_dict of one that was built with the same arguments."
            ) from error
        self._engine, self._like, self._rng, self._is_double = engine, like, rng, is_double


def holding(kernel: Kernel, noise: float, mean: float, data: Data) -> GaussianProcess:
    """A model with nothing to fit. It factorises only when it first predicts."""
    model, like = GaussianProcess(kernel, noise, prior_mean=mean), data.points[:0].clone()
    model._like, model._engine = like, KernelRegression(HeldKernel(kernel), noise, mean, like)
    seen = model._engine.observations
    seen.replace(seen.rows_of(data.points, data.values, data.counts))
    seen.count = len(data.values)  # the counts are weights
    return model


def _as_batches(x: Any, y: TensorLike | None) -> Iterable[Any]:
    if y is not None:
        yield x, y
        return
    for batch in x if isinstance(x, Iterable) else [x]:
        if (
            not isinstance(batch, tuple | list)
            or len(batch) != 2
            or not hasattr(batch[0], "__len__")
        ):
            raise TypeError(
                f"y is missing, and x gave {reprlib.repr(batch)}. Pass the values as y, or pass "
                "batches (x, y) alone."
            )
        yield batch


def _checked(x: TensorLike, y: TensorLike, like: Tensor | None) -> tuple[Tensor, Tensor]:
    points = as_points(x, "x", batched=False).detach().double()
    points = points if like is None else as_points_like(points, "x", like, "the model")
    return points, as_values(y, points, "Leave out the points that have no value.").detach()
