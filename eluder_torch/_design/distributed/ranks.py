"""The processes that share a pool. Every message has a size that does not depend on the pool's."""

import reprlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._domain.limits import Limits
from ..._util.errors import MemoryLimitError

_ERRORS = (MemoryLimitError, ValueError, TypeError, Exception)
_ERROR_BYTES = 1024


class Ranks:
    """The ranks of a process group, or with None this process alone."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self._group, self.rank, self.size = group, 0, 1
        self._device = torch.device("cpu")
        if group is None:
            return
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"group is {reprlib.repr(group)}. Pass a process group that this rank belongs to, "
                "such as torch.distributed.group.WORLD."
            )
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        # Not the backend's name, which is "undefined" by default. NCCL carries no CPU tensors.
        carried = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
        if "cpu" not in carried:
            self._device = torch.device(carried[0])

    def gather(self, message: Tensor) -> Tensor:
        """Every rank's message, all of one shape, stacked in the order of the ranks."""
        if self._group is None:
            return message[None]
        own = message.to(self._device).contiguous()
        received = [torch.empty_like(own) for _ in range(self.size)]
        try:
            dist.all_gather(received, own, group=self._group)
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {self.rank} lost contact with its group: another rank has died, or did not "
                "answer within the group's timeout. Check the other ranks' output, and that every "
                f"rank makes this call. The backend said: {error}"
            ) from error
        return torch.stack(received).to(message.device)

    def numbers(self, *values: float) -> Tensor:
        return self.gather(torch.tensor(values, dtype=torch.float64))

    @contextmanager
    def together(self) -> Iterator[None]:
        """Work without communication. If it fails on one rank it fails on all, so none waits."""
        if self._group is None:
            yield
            return
        try:
            yield
        except Exception as error:
            self._report(error)
            raise
        if (other := self._report(None)) is not None:
            raise other

    def _report(self, error: Exception | None) -> Exception | None:
        kind = next((n for n, base in enumerate(_ERRORS, 1) if isinstance(error, base)), 0)
        kinds = self.numbers(kind)[:, 0].long()
        if not kinds.any():
            return None
        text = str(error).encode()[:_ERROR_BYTES].ljust(_ERROR_BYTES)
        texts = self.gather(torch.tensor(list(text), dtype=torch.uint8))
        rank = int(kinds.nonzero()[0])
        said = bytes(texts[rank].tolist()).decode(errors="ignore").rstrip()
        base = _ERRORS[int(kinds[rank]) - 1]
        return (RuntimeError if base is Exception else base)(f"On rank {rank}: {said}")

    def require_same(self, arguments: dict[str, list[Any]]) -> None:
        """Raise unless each named list of tensors and plain values is the same on every rank."""
        digests = self.numbers(*map(_digest, arguments.values()))
        for rank, column in (digests != digests[0]).nonzero()[:1].tolist():
            raise ValueError(
                f"{list(arguments)[column]} differs between ranks 0 and {rank}. Only candidates, "
                "and noise, forbidden and costs for each of them, belong to one rank: pass the "
                "rest alike on all, and an empty shard with shape (0, columns)."
            )


def _digest(values: list[Any]) -> int:
    digest = 0
    for value in values:
        if isinstance(value, Tensor):
            digest = zlib.crc32(value.detach().double().cpu().numpy().tobytes(), digest)
        else:
            digest = zlib.crc32(repr(value).encode(), digest)
    return digest


@dataclass(frozen=True, eq=False, kw_only=True)
class SharedLimits(Limits):
    """Limits whose totals run over the candidates of every rank, so all must ask at once."""

    ranks: Ranks

    def best_values(self, values: Tensor, count: int) -> Tensor:
        return self.ranks.gather(super().best_values(values, count)).flatten().topk(count).values
