"""The kernel and the noise that the flags ask for."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import kernels
from ..._covariance.profiles import PROFILES
from ..._covariance.recognise import Kernel, describe
from ..._io.tables.files import read_text
from ..._io.tables.table import Table
from ...kernels._result import one_line
from ...kernels._typed import stationary_kernel
from ..options import KERNELS
from ..output import Report
from .source import Source


class Measured(NamedTuple):
    """A table that may hold the column to fit, its points, and their noise if known."""

    table: Table
    points: Tensor
    noise: Tensor | None


def choose_model(
    options: Namespace, source: Source, tables: list[Measured]
) -> kernels.KernelAndNoise:
    x, y, known = _measurements(options.fit, tables) if options.fit else (None, None, None)
    variance = y.var().item() if y is not None and len(y.unique()) > 1 else 1.0
    if options.kernel is None or options.kernel in KERNELS:
        chosen = _named_kernel(options, source, options.outputscale or variance)
    else:
        chosen = _kernel_file(options)
    if x is None or y is None:
        return chosen if options.noise is None else replace(chosen, noise=options.noise)
    noise = options.noise if known is None else known
    fitted = kernels.fit(x, y, kernel=chosen.kernel, noise=noise, seed=options.seed)
    return replace(fitted, source=f"{fitted.source} of {options.fit}")


def _named_kernel(options: Namespace, source: Source, outputscale: float) -> kernels.KernelAndNoise:
    levels = list(source.categories)
    columns = [column for column in range(len(source.names)) if column not in levels]
    if not columns:
        raise ValueError("Every column is categorical. Add a numeric one, or pass a kernel file.")
    shared: Any = {"outputscale": outputscale, "active_dims": columns if levels else None}
    lengthscale, origin = options.lengthscale, "as given"
    if options.kernel == "linear":
        if lengthscale:
            raise ValueError("The linear kernel has no lengthscale. Drop --lengthscale.")
        kernel: Any = kernels.Linear(**shared)
    else:
        if lengthscale is None:
            guessed = describe(kernels.guess(source.points[:, columns]).kernel)
            lengthscale = guessed["lengthscale"]
            origin = (
                "lengthscale by a heuristic, half the median distance; see --lengthscale, --fit"
            )
        elif len(lengthscale) not in (1, len(columns)):
            raise ValueError(
                f"--lengthscale has {len(lengthscale)} values for the {len(columns)} columns "
                f"{', '.join(source.names[c] for c in columns[:8])}. Give one, or one for each."
            )
        kernel = stationary_kernel(PROFILES[options.kernel or "matern52"], lengthscale, **shared)
    # What the user states is not refitted.
    for name, parameter in kernel.named_parameters():
        stated = options.lengthscale if "lengthscale" in name else options.outputscale
        parameter.requires_grad_(stated is None)
    if levels:
        kernel = kernels.Product([kernel, *(kernels.Categorical(active_dims=[c]) for c in levels)])
    return kernels.KernelAndNoise(kernel, None, origin)


def _kernel_file(options: Namespace) -> kernels.KernelAndNoise:
    path = Path(options.kernel)
    if not path.is_file():
        raise ValueError(
            f"--kernel is {options.kernel!r}. Use {', '.join(KERNELS)} or a .yaml file."
        )
    if options.lengthscale or options.outputscale:
        raise ValueError(f"{path} sets the lengthscale and the outputscale. Drop those flags.")
    try:
        return replace(kernels.from_yaml(read_text(path)[0]), source=f"from {path}")
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error


def _measurements(name: str, tables: list[Measured]) -> tuple[Tensor, Tensor, Tensor | None]:
    """The rows that have a value. The others are not measured yet."""
    holding = [entry for entry in tables if entry.table.has(name)] or tables[:1]
    if not holding:
        raise ValueError(f"--fit {name} needs a table of measurements. Pass one with --given.")
    y = torch.cat([torch.from_numpy(t.numbers(t.find(name), needed=False)) for t, _, _ in holding])
    measured = ~y.isnan()
    if len(y[measured].unique()) < 2 or measured.sum() < 3:
        raise ValueError(
            f"--fit {name} finds {int(measured.sum())} measurements, and needs at least 3 that "
            "vary. Fill in more, or drop --fit."
        )
    noises = [entry.noise for entry in holding if entry.noise is not None]
    known = torch.cat(noises)[measured] if len(noises) == len(holding) else None
    usable = known is not None and bool((known > 0).all())
    x = torch.cat([entry.points for entry in holding])
    return x[measured], y[measured], known if usable else None


def describe_model(report: Report, kernel: Kernel, origin: str, noise: float | None) -> None:
    report.add("Kernel", f"{one_line(kernel)}; {origin}")
    report.data.update(kernel=describe(kernel), kernel_source=origin, noise=noise)
    report.files["kernel.yaml"] = lambda path: path.write_text(
        kernels.to_yaml(kernel, noise=noise), "utf-8"
    )
