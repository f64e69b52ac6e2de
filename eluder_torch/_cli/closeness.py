"""How far from the best a design can be, in the terms of its criterion."""

import math
from typing import Any

import torch

from .. import kernels
from .._covariance.recognise import as_scalar_covariance
from .._design.result import Design
from .._gain.layers import VarianceGain
from .._util.errors import warn
from .inputs.design_request import Request
from .inputs.model import on_scale

_LEAST_FROM_RUNS = 0.9  # below this the prior shapes the design, and no classical figure suits it


def judge(design: Design, request: Request, criterion: str) -> tuple[str, dict[str, Any]]:
    """One sentence, and its figures for the JSON. Each is rounded the safe way."""
    gap = max(0.0, design.upper_bound - design.gain + design.gain_error)
    (terms, from_runs), share = _model_terms(design, request), design.efficiency
    figures: dict[str, Any] = {"model_terms": terms} if terms else {}
    if criterion == "variance":
        share = figures["i_efficiency"] = math.exp(-gap)
        figures["mean_variance"] = _variance_before(request) * math.exp(-design.gain)
        claim = (
            f"has a mean variance at the targets more than {_percent(share)[1]} below this one's"
        )
    elif from_runs > _LEAST_FROM_RUNS and request.shared["targets"] is None:
        # A share of the gain would flatter: most of it is terms · log(1/noise), for any design.
        # The gap compares determinants that include the prior, and a D-efficiency has none.
        share = figures["d_efficiency"] = from_runs * math.exp(-gap / terms)
        claim = (
            f"has a generalised variance per coefficient more than {_percent(share)[1]} below "
            f"this one's, so this one's D-efficiency is at least {_percent(share)[0]}"
        )
    elif 0 < design.upper_bound < math.inf:
        step = 10.0 ** (math.floor(math.log10(design.upper_bound)) - 5)
        claim = (
            f"gives more than {math.ceil(design.upper_bound / step) * step:.6g} nats, so this one "
            f"has at least {_percent(share)[0]} of the most information possible"
        )
    else:
        claim = "is better"
    short = (
        "these runs cannot estimate every term of the model; " if terms and not from_runs else ""
    )
    if design.upper_bound == math.inf:
        return f"{short}unknown: no bound is proved here, so a better design may exist", figures
    claim = "is better" if design.exact else claim
    sentence = f"{short}no design within the same limits {claim} (proved by {design.certificate})"
    loose = "; the bound is wide here, and the true gap may be far smaller"
    return sentence + loose * (share < 0.5 and not design.exact), figures


def _percent(share: float) -> tuple[str, str]:
    """The share rounded down, and the rest rounded up."""
    tenths = math.floor(1000 * share)
    return f"{tenths / 10:g}%", f"{(1000 - tenths) / 10:g}%"


def _variance_before(request: Request) -> float:
    """The mean variance at the targets that the existing points leave."""
    kernel, targets, given = (request.shared[name] for name in ("kernel", "targets", "given"))
    prior = as_scalar_covariance(kernel, targets).diagonal(targets).mean().item()
    if len(given) == 0:
        return prior
    noise = request.shared["given_noise"]
    noise = request.shared["noise"] if noise is None else noise
    return prior * math.exp(-VarianceGain(kernel, noise=noise, targets=targets)(given).item())


def _model_terms(design: Design, request: Request) -> tuple[int, float]:
    """How many terms of a polynomial model the domain tells apart; 0 for other kernels.

    Also a lower bound on (det M / det(I + M))^(1/terms), for the runs' information matrix M: the
    share of the precision that comes from the runs, and not from the prior.
    """
    kernel, source = on_scale(request.model.kernel), request.source
    if not isinstance(kernel, kernels.ResponseSurface):
        return 0, 0.0
    runs = torch.cat([design.points, request.shared["given"]])
    embed = as_scalar_covariance(kernel, runs).embed
    estimable, terms = (
        int(torch.linalg.matrix_rank(embed(source.scaled(points)), rtol=1e-7))
        for points in (runs, torch.cat([runs, source.points]))
    )
    if estimable < terms:
        lower = "Raise" if len(runs) < terms else "Lower --noise, raise"
        warn(
            f"The model has {terms} independent terms, but these runs can estimate only "
            f"{estimable}. {lower} --size, or choose a smaller --model."
        )
        return terms, 0.0
    noise, given_noise = request.shared["noise"], request.shared["given_noise"]
    noises = (noise[design.indices] if isinstance(noise, torch.Tensor) else noise, given_noise)
    most = torch.cat(
        [torch.as_tensor(n, dtype=runs.dtype).reshape(-1) for n in noises if n is not None]
    ).max()
    information = torch.linalg.svdvals(embed(source.scaled(runs)))[:terms].square() / most
    return terms, (information / (1 + information)).log().mean().exp().item()
