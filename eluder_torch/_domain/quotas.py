"""Check the argument `quotas`: the most picks with each label."""

import reprlib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._util.checks import as_count
from .limits import Limits

Quotas: TypeAlias = tuple[Iterable[Any], int | Mapping[Any, int]]

_UNLIMITED = 2**40


def with_quotas(limits: Limits, quotas: Quotas, points: Tensor) -> Limits:
    if not (isinstance(quotas, tuple | list) and len(quotas) == 2 and _is_list(quotas[0])):
        raise TypeError(
            f"quotas is {reprlib.repr(quotas)}. Pass a pair (labels, limit), with one label for "
            "each candidate."
        )
    labels, limit = [_plain(label) for label in _plain(quotas[0])], quotas[1]
    if len(labels) != len(points):
        raise ValueError(
            f"quotas has {len(labels)} labels but there are {len(points)} candidates. "
            "Pass one label for each."
        )
    places: dict[Any, int] = {}
    for row, label in enumerate(labels):
        if label is None or not isinstance(label, Hashable) or label != label:
            raise ValueError(
                f"quotas has the label {reprlib.repr(label)} for candidate {row}. Give every "
                "candidate one number or text."
            )
        places.setdefault(label, len(places))
    if isinstance(limit, Mapping):
        stated = {_plain(k): as_count(v, f"The quota for {k!r}") for k, v in limit.items()}
        for unknown in (label for label in stated if label not in places):
            raise ValueError(
                f"quotas has a limit for {unknown!r}, but no candidate has that label. The labels "
                f"are {reprlib.repr(list(places))}."
            )
        caps = [min(stated.get(label, _UNLIMITED), _UNLIMITED) for label in places]
    else:
        caps = [min(as_count(limit, "The limit in quotas"), _UNLIMITED)] * len(places)
    codes, most = (
        torch.tensor(values, dtype=torch.long, device=points.device)
        for values in ([places[label] for label in labels], caps)
    )
    return replace(limits, labels=codes, caps=most)


def _is_list(labels: Any) -> bool:
    return isinstance(_plain(labels), Iterable) and not isinstance(labels, str | Mapping)


def _plain(value: Any) -> Any:
    """Tensors hash by identity, so they become Python's own values."""
    return value.tolist() if hasattr(value, "tolist") else value


def require_within_quotas(limits: Limits, size: int, barred: Tensor) -> None:
    if limits.labels is None or limits.budgeted:  # under a budget the size is only a ceiling
        return
    counts = limits.labels[~barred].bincount(minlength=len(limits.caps))
    usable = limits.caps * (counts > 0) if limits.repeats else limits.caps.minimum(counts)
    if (most := int(usable.clamp_max(size).sum())) < size:
        raise ValueError(
            f"size is {size}, but the quotas allow only {most} of the candidates that may be "
            "picked. Lower size, or raise the quotas."
        )
