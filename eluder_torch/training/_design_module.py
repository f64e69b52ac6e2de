"""Gradient ascent of a design as a LightningModule."""

from typing import Any

import torch
from torch import Tensor

from .._covariance.recognise import Kernel, as_scalar_covariance
from .._domain.box import Box, region_of
from .._domain.point_set import PointSet, require_bounds_only
from .._gain.functional import gain_of
from .._gain.request import check_request
from .._io.states import require_stamp, stamped
from .._util.checks import TensorLike, as_count, as_number, as_points_like
from .._util.devices import KeepsFloat64
from .._util.seeds import make_generator
from ._stepped import SteppedModule


class DesignModule(KeepsFloat64, SteppedModule):
    """Move random points in a box up the gradient of their gain, by Adam. It logs that gain.

    This is a local search. `et.maximize_gain` searches harder, takes constraints, and certifies.

    Args:
        box: An `et.Box` of d columns, with bounds and `log` alone.
        size: How many points.
        kernel: A GPyTorch kernel, which is not trained. None is the inner product of the rows.
        noise: The noise variance.
        given: Points that are already observed, shape (m, d).
        learning_rate: Adam's, as a share of the box's sides, each on its own scale.
        seed: Seeds the starting points.

    Attributes:
        gains: The gain before each step so far.

    Examples:
        >>> import lightning
        >>> line, kernel = et.Box([0], [1]), et.kernels.RBF(1.0)
        >>> module = et.training.DesignModule(line, 2, kernel=kernel, noise=0.1)
        >>> quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
        >>> lightning.Trainer(max_steps=5, devices=1, **quiet).fit(module)
        >>> module.points.shape, module.gain > module.gains[0]
        (torch.Size([2, 1]), True)
    """

    def __init__(
        self,
        box: Box,
        size: int,
        *,
        kernel: Kernel | None = None,
        noise: float,
        given: TensorLike | None = None,
        learning_rate: float = 0.02,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_bounds_only(box)
        shape = as_count(size, "size", least=1), box.dim
        start = torch.rand(shape, generator=make_generator(seed), dtype=torch.float64)
        as_scalar_covariance(kernel, start)
        self._unit = PointSet(start, Box([0.0] * box.dim, [1.0] * box.dim), seed=seed)
        self._box, self._region = box, region_of(box)
        self._rate = as_number(learning_rate, "learning_rate")
        # In a dict, so that the kernel is no submodule: it is neither trained nor recast.
        self._problem: dict[str, Any] = {
            "kernel": kernel,
            "noise": as_number(noise, "noise"),
            "given": as_points_like(given, "given", start, "the box", batched=False).detach(),
        }
        self.gains: list[float] = []

    def forward(self) -> Tensor:
        """The design, as a function of the parameters.

        Returns:
            Points inside the box, shape (size, d), in float64 and with a gradient.
        """
        unit = self._unit().double()
        lower, upper = self._box.lower.to(unit), self._box.upper.to(unit)
        return self._region.between(lower, upper, unit)

    @property
    def points(self) -> Tensor:
        """The design now, shape (size, d)."""
        return self.forward().detach()

    @property
    def gain(self) -> float:
        """Its gain, which is a lower bound on the best."""
        with torch.no_grad():
            return self._gain_of(self.points).item()

    def _gain_of(self, points: Tensor) -> Tensor:
        return gain_of(check_request(points, **self._problem, given_noise=None, fixed=True)[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self._unit.parameters(), lr=self._rate)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        gain = self._gain_of(self.forward())
        self.gains.append(gain.item())
        self.log("information_gain", self.gains[-1], batch_size=1, prog_bar=True)
        return -gain

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        loss.backward(inputs=[self._unit.points])  # the user's kernel gets no gradient

    def get_extra_state(self) -> dict[str, Any]:
        return stamped(["design"], gains=torch.tensor(self.gains, dtype=torch.float64))

    def set_extra_state(self, state: dict[str, Any]) -> None:
        require_stamp(state, ["design"])
        self.gains = state["gains"].tolist()
