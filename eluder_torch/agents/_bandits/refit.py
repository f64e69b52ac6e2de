"""Fit a copy of a bandit's kernel to its measurements."""

import copy
import warnings
from typing import Any

from ..._util.errors import EluderWarning, warn
from ...kernels import KernelAndNoise, fit
from .evidence import Evidence

_FEWEST_FITTED, _ENOUGH_TO_FIT = 3, 20


def refit(evidence: Evidence) -> KernelAndNoise | None:
    """None while the values say too little about a kernel."""
    evidence.compact()
    if len(evidence.values.unique()) < _FEWEST_FITTED:
        return None
    # The fit moves parameters by a limited factor, so it must start at the data's scale.
    start: Any = copy.deepcopy(evidence.kernel)
    start.to(evidence.points)
    ratio = evidence.values.var() / evidence.factor().covariance.diagonal(evidence.points).mean()
    if hasattr(start, "raw_outputscale") and start.raw_outputscale.requires_grad:
        limits, wanted = start.raw_outputscale_constraint, start.outputscale * ratio
        if limits.lower_bound < wanted < limits.upper_bound:
            start.outputscale = wanted
    with warnings.catch_warnings():
        warnings.simplefilter("error", EluderWarning)
        try:
            return fit(evidence.points, evidence.values, kernel=start, noise=evidence.noises)
        except (ValueError, EluderWarning) as error:
            failure = error
    if len(evidence.values) >= _ENOUGH_TO_FIT:  # the first few points are far apart by design
        warn(f"The refit after {evidence.count} values was skipped, and the kernel kept. {failure}")
    return None
