"""Linear functions with any number of outputs."""

from .._dimension.sizes import Cover, Extent, Potential
from .matrix import FeatureClass


class LinearClass(FeatureClass):
    """x ↦ θ·x, for matrices θ with `outputs` rows and norm at most `radius`.

    For both norms and any number of outputs, the eluder dimension is exactly that of
    `RKHSBall(None, radius)`. Covering numbers and confidence sets do depend on them.

    Args:
        radius: The bound on θ.
        outputs: The number of outputs.
        norm: "frobenius" or "spectral".

    Examples:
        >>> et.eluder_dimension(et.LinearClass(outputs=2), torch.eye(3), epsilon=0.5).lower
        3
    """

    _STORED_AS = "LinearClass"

    def _potential(self, extent: Extent, epsilon: float, as_printed: bool) -> Potential:
        spread = 4 * self.outputs - 1 if as_printed else 3
        return Potential(2, extent.dim, spread, 2 * extent.norm * self.radius / epsilon)

    def _cover(self, extent: Extent) -> Cover:
        return Cover(self.outputs * extent.dim, self.radius * extent.norm, self.outputs)
