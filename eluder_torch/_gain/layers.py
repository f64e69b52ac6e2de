"""Information gain and its increments, as layers."""

import numbers
from typing import Any

from torch import Tensor, nn

from .._covariance.recognise import Kernel, require_kernel
from .._util.checks import TensorLike, as_points, as_positive_tensor, require_choice
from .functional import gain_increments, information_gain
from .logdet import METHODS, Method
from .targets import target_gain


class GainLayer(nn.Module):
    """Holds a kernel and a noise level. Each forward pass refactorises, so nothing goes stale."""

    _version = 1  # of the state dict
    noise: float | Tensor

    def __init__(self, kernel: Kernel | None = None, *, noise: TensorLike) -> None:
        super().__init__()
        require_kernel(kernel)
        checked = as_positive_tensor(noise, "noise")
        self.kernel = kernel
        if isinstance(noise, nn.Parameter):
            self.noise = noise
        elif isinstance(noise, numbers.Real):
            self.noise = float(noise)  # not a buffer, which .half() would round to 0
        else:
            self.register_buffer("noise", checked.clone())

    def _arguments(self, given: TensorLike | None, variance: TensorLike | None) -> dict[str, Any]:
        return {"kernel": self.kernel, "noise": self.noise, "given": given, "given_noise": variance}

    def extra_repr(self) -> str:
        shown = self.noise if isinstance(self.noise, float) else f"shape {tuple(self.noise.shape)}"
        return f"noise={shown}"


class InformationGain(GainLayer):
    """`information_gain` as a layer, from (..., n, d) to (...).

    Args:
        kernel: Any GPyTorch kernel, kept as a submodule. None is the inner product of the rows.
        noise: A number is a fixed setting, a tensor a buffer, and an `nn.Parameter` is trained.
        method: How the log-determinant is taken.

    Examples:
        >>> layer = et.InformationGain(et.kernels.RBF(0.2), noise=0.01)
        >>> layer(torch.rand(4, 10, 2)).shape
        torch.Size([4])
    """

    def __init__(
        self, kernel: Kernel | None = None, *, noise: TensorLike, method: Method = "auto"
    ) -> None:
        super().__init__(kernel, noise=noise)
        require_choice(method, "method", METHODS)
        self.method = method

    def forward(
        self, x: TensorLike, given: TensorLike | None = None, given_noise: TensorLike | None = None
    ) -> Tensor:
        return information_gain(x, method=self.method, **self._arguments(given, given_noise))


class GainIncrements(GainLayer):
    """`gain_increments` as a layer, from (..., n, d) to (..., n). See `InformationGain`."""

    def forward(
        self, x: TensorLike, given: TensorLike | None = None, given_noise: TensorLike | None = None
    ) -> Tensor:
        return gain_increments(x, **self._arguments(given, given_noise))


class TargetGain(GainLayer):
    """`target_gain` as a layer, from (..., n, d) to (...). The targets are a buffer."""

    targets: Tensor
    target_noise: Tensor | None

    def __init__(
        self,
        targets: TensorLike,
        kernel: Kernel | None = None,
        *,
        noise: TensorLike,
        target_noise: TensorLike | None = None,
    ) -> None:
        super().__init__(kernel, noise=noise)
        self.register_buffer("targets", as_points(targets, "targets").detach().clone())
        if target_noise is not None:
            target_noise = as_positive_tensor(target_noise, "target_noise").detach().clone()
        self.register_buffer("target_noise", target_noise)

    def forward(
        self, x: TensorLike, given: TensorLike | None = None, given_noise: TensorLike | None = None
    ) -> Tensor:
        arguments = self._arguments(given, given_noise)
        return target_gain(x, self.targets, target_noise=self.target_noise, **arguments)
