"""Differentiable information gain, optimal designs and a certified eluder dimension.

The names in `__all__` are the public API. Each loads on first use, so importing this is free.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from . import agents as agents
    from . import datasets as datasets
    from . import envs as envs
    from . import kernels as kernels
    from . import neural as neural
    from . import theory as theory
    from . import training as training
    from . import wrappers as wrappers
    from ._classes.finite import FiniteClass as FiniteClass
    from ._classes.generalized_linear import GeneralizedLinearClass as GeneralizedLinearClass
    from ._classes.linear import LinearClass as LinearClass
    from ._classes.network import NetworkClass as NetworkClass
    from ._classes.quadratic import QuadraticClass as QuadraticClass
    from ._classes.rkhs_ball import RKHSBall as RKHSBall
    from ._design.api import greedy_design as greedy_design
    from ._design.api import greedy_order as greedy_order
    from ._design.api import maximize_gain as maximize_gain
    from ._design.critical import critical_gain as critical_gain
    from ._design.optimal import optimal_design as optimal_design
    from ._design.result import Bracket as Bracket
    from ._design.result import ContinuousDesign as ContinuousDesign
    from ._design.result import Design as Design
    from ._dimension.api import eluder_dimension as eluder_dimension
    from ._dimension.function_class import FunctionClass as FunctionClass
    from ._dimension.result import EluderDimension as EluderDimension
    from ._dimension.width import is_independent as is_independent
    from ._dimension.width import width as width
    from ._dimension.witness import Witness as Witness
    from ._domain.box import Box as Box
    from ._domain.point_set import PointSet as PointSet
    from ._gain.functional import gain_increments as gain_increments
    from ._gain.functional import information_gain as information_gain
    from ._gain.layers import GainIncrements as GainIncrements
    from ._gain.layers import InformationGain as InformationGain
    from ._gain.layers import TargetGain as TargetGain
    from ._gain.targets import target_gain as target_gain
    from ._neural.bonus import ExplorationBonus as ExplorationBonus
    from ._posterior.posterior import Posterior as Posterior
    from ._rollout.comparison import Comparison as Comparison
    from ._rollout.comparison import compare as compare
    from ._rollout.loop import run as run
    from ._rollout.result import Run as Run
    from ._util.errors import EluderWarning as EluderWarning
    from ._util.errors import MemoryLimitError as MemoryLimitError
    from ._util.errors import PrecisionWarning as PrecisionWarning
else:
    # Hidden from type checkers, so that they still report a misspelt name.
    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f".{name}", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
        return value


_SUBMODULES = ("agents", "datasets", "envs", "kernels", "neural", "theory", "training", "wrappers")
_EXPORTS = {
    "._util.errors": ("EluderWarning", "MemoryLimitError", "PrecisionWarning"),
    "._posterior.posterior": ("Posterior",),
    "._gain.functional": ("gain_increments", "information_gain"),
    "._gain.layers": ("GainIncrements", "InformationGain", "TargetGain"),
    "._gain.targets": ("target_gain",),
    "._design.api": ("greedy_design", "greedy_order", "maximize_gain"),
    "._domain.box": ("Box",),
    "._design.critical": ("critical_gain",),
    "._design.optimal": ("optimal_design",),
    "._domain.point_set": ("PointSet",),
    "._design.result": ("Bracket", "ContinuousDesign", "Design"),
    "._dimension.api": ("eluder_dimension",),
    "._classes.finite": ("FiniteClass",),
    "._dimension.function_class": ("FunctionClass",),
    "._classes.rkhs_ball": ("RKHSBall",),
    "._classes.generalized_linear": ("GeneralizedLinearClass",),
    "._classes.linear": ("LinearClass",),
    "._classes.network": ("NetworkClass",),
    "._classes.quadratic": ("QuadraticClass",),
    "._dimension.result": ("EluderDimension",),
    "._dimension.width": ("is_independent", "width"),
    "._dimension.witness": ("Witness",),
    "._neural.bonus": ("ExplorationBonus",),
    "._rollout.comparison": ("Comparison", "compare"),
    "._rollout.loop": ("run",),
    "._rollout.result": ("Run",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted([*_HOMES, *_SUBMODULES])


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
