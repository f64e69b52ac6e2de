"""What `eluder_dimension` returns."""

import os
from dataclasses import dataclass

import torch
from torch import Tensor

from .._design.result import Bracket
from .function_class import FunctionClass
from .storage import read_result, write_result
from .witness import Witness


@dataclass(frozen=True, eq=False, repr=False)
class EluderDimension(Bracket):
    """A bracket on the eluder dimension, with the sequence that proves its lower end.

    Attributes:
        lower: The length of the sequence.
        upper: No sequence is longer. Infinity if nothing is proved.
        timed_out: Whether the time limit cut the search short, leaving a looser bracket.
        points: The sequence, shape (lower, d). For a `FiniteClass`, the indices again.
        indices: Its rows in the pool; None on a `Box`.
        witness: For each step, two functions that show its independence; for your own class, the
            widths that it reported.
        function_class: The class that was measured.
        epsilon: The scale ε.
        epsilon_used: The ε′ ≥ ε at which the sequence is independent. Only for a `FiniteClass` can
            it be above ε.
        certificate: Where `upper` comes from: "exhaustive search", "relaxation", "Theorem 3.1",
            "pool size", "pairs of functions", "prior variance" or "none".
        capped_by_pool: Whether `upper` is just the number of different usable candidates. More
            candidates from the same source might then give a larger dimension.
        theorem_lower: The lower bound of Theorem 3.2 of Huang et al. (2021), at its best c. None
            unless the class is an RKHS ball, or lies between two.
        theorem_upper: The upper bound of their Theorem 3.1, from a certified critical gain.
        exact: Whether the two ends meet.

    Examples:
        >>> found = et.eluder_dimension(et.RKHSBall(), torch.eye(2), epsilon=0.5)
        >>> found.exact, found.points.shape, found.certificate
        (True, torch.Size([2, 2]), 'pool size')
    """

    points: Tensor
    indices: Tensor | None
    witness: Witness
    function_class: FunctionClass
    epsilon: float
    epsilon_used: float
    certificate: str
    capped_by_pool: bool
    theorem_lower: int | None = None
    theorem_upper: int | float | None = None

    def verify(self) -> bool:
        """Recheck every step of the sequence from its witness, with room for rounding.

        It evaluates the stored functions, with a kernel as it was when measured, and tests the
        definition. For your own class it can only ask `width` again, so it does not check that
        method. The upper end is not rechecked.

        Returns:
            Whether the lower end holds.
        """
        with torch.no_grad():
            proved = self.witness._proves(self.function_class, self.points, self.epsilon_used)
        return proved and len(self.points) == self.lower and self.epsilon_used >= self.epsilon

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result and its witness, whole or not at all. The class is not saved.

        Args:
            path: The file to write. It holds only tensors and plain values.
        """
        write_result(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], function_class: FunctionClass) -> "EluderDimension":
        """Read a saved result, running no code from the file.

        Args:
            path: A file that `save` wrote.
            function_class: The class that was measured.

        Returns:
            The result, once its sequence has passed `verify`.

        Examples:
            >>> et.eluder_dimension(et.RKHSBall(), torch.eye(2), epsilon=0.5).save("found.pt")
            >>> et.EluderDimension.load("found.pt", et.RKHSBall()).lower
            2
        """
        result = cls(**read_result(path, function_class))
        if not result.verify():
            raise ValueError(
                f"The sequence in {path} fails its recheck: the file is damaged, or function_class "
                "is not the one that was measured. Measure again."
            )
        return result

    def _summary(self) -> str:
        capped = ", capped by the pool's size" if self.capped_by_pool else ""
        return f"{super()._summary()}, epsilon={self.epsilon:g}{capped}"
