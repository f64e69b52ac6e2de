"""What `eluder_dimension` returns.

On disk it is tensors and plain values only, so that loading runs no code: a dictionary of
`_FIELDS`, "format_version", "function_class" (the class's stored name), "fingerprint", and
"witness", a dictionary of that witness's stored tensors.
"""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._design.result import Bracket
from .._io.files import write_whole
from .._io.states import FORMAT_VERSION, require_version
from .function_class import FunctionClass, require_class
from .witness import Witness

_FIELDS = (
    *("lower", "upper", "timed_out", "points", "indices", "epsilon", "epsilon_used"),
    *("certificate", "capped_by_pool", "theorem_lower", "theorem_upper"),
)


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
        certificate: Where `upper` comes from: "exhaustive search", "relaxation", "rank-aware",
            "feature count", "Theorem 3.1", "pool size", "pairs of functions", "prior variance" or
            "none".
        capped_by_pool: Whether `upper` is just the number of different usable candidates. More
            candidates from the same source might then give a larger dimension.
        theorem_lower: The lower bound of Theorem 3.2 of Huang et al. (2021), at its best c. None
            at quick effort, and unless the class is an RKHS ball or lies between two.
        theorem_upper: The upper bound of their Theorem 3.1, from a certified critical gain.
        saturated: Whether `upper` is the number of distinct rows: `capped_by_pool` by another name.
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

    @property
    def saturated(self) -> bool:
        """Whether `upper` is the number of distinct rows, so that the pool may have set the answer.

        It is `capped_by_pool`: rows that no sequence can hold together count once, as x and −x do
        for features, and rows too short ever to be independent do not count.
        """
        return self.capped_by_pool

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
        stored = {name: getattr(self, name) for name in _FIELDS} | {
            "format_version": FORMAT_VERSION,
            "function_class": self.function_class._STORED_AS,
            "fingerprint": self._fingerprint(),
            "witness": {name: getattr(self.witness, name) for name in self.witness._STORED},
        }

        def save(scratch: Path) -> None:
            with scratch.open("wb") as file:  # given a path, torch refuses some names
                torch.save(stored, file)

        write_whole({Path(path).name: save}, Path(path).parent)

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
        require_class(function_class)
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
            stored = None
        if not isinstance(stored, dict) or "witness" not in stored:
            raise ValueError(f"{path} is not a saved result. Write one with EluderDimension.save.")
        require_version(stored.get("format_version"), str(path))
        device = _device_of(function_class)
        try:
            fields, then = _moved({n: stored[n] for n in _FIELDS}, device), stored["fingerprint"]
            if stored["function_class"] != function_class._STORED_AS:
                raise TypeError(
                    f"{path} was measured on a {stored['function_class']}, but function_class is "
                    f"a {function_class._STORED_AS}. Pass the class that was measured."
                )
            witness = function_class._read_witness(
                _moved(stored["witness"], device), fields["points"]
            )
        except KeyError as error:
            raise ValueError(f"{path} has no {error}, so it is damaged. Measure again.") from None
        result = cls(**fields, function_class=function_class, witness=witness)
        now = result._fingerprint()
        if then.shape != now.shape or not then.allclose(now, 1e-9, 1e-300, equal_nan=True):
            raise ValueError(
                f"The bracket in {path} does not hold for this function_class. Pass the class "
                "that was measured, with the same parameters and radius."
            )
        if not result.verify():
            raise ValueError(
                f"The sequence in {path} fails its recheck: the file is damaged, or function_class "
                "is not the one that was measured. Measure again."
            )
        return result

    def _fingerprint(self) -> Tensor:
        points = self.points
        probe = points[:16] if len(points) else points.new_ones(1, *points.shape[1:])
        parts = self.function_class._fingerprint(self.witness, probe)
        return torch.cat([part.detach().flatten().double().cpu() for part in parts])

    def _summary(self) -> str:
        capped = ", capped by the pool's size" if self.capped_by_pool else ""
        return f"{super()._summary()}, epsilon={self.epsilon:g}{capped}"


def _moved(fields: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {name: v.to(device) if isinstance(v, Tensor) else v for name, v in fields.items()}


def _device_of(function_class: FunctionClass) -> torch.device:
    """Where the class keeps its table or its parameters."""
    for held in vars(function_class).values():
        for tensor in held.parameters() if isinstance(held, nn.Module) else [held]:
            if isinstance(tensor, Tensor):
                return tensor.device
    return torch.device("cpu")
