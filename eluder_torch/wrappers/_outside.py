"""The wrappers outside ours. Neither library links outwards, so only the call stack shows them."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

_MONITORS = {"Monitor", "VecMonitor", "RecordEpisodeStatistics"}


def callers() -> Iterator[Any]:
    """The environments and wrappers whose steps are waiting for this one, from the inside out."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in ("step", "step_wait"):
            caller = frame.f_locals.get("self")
            if hasattr(type(caller), "unwrapped"):
                yield caller
        frame = frame.f_back


def is_monitor(caller: Any) -> bool:
    # By name, since Stable-Baselines3 may not be installed.
    return any(base.__name__ in _MONITORS for base in type(caller).__mro__)


def take_stray_scales(inner: Any) -> Iterator[Any]:
    """Remove and yield each `scale` that was assigned to a wrapper around `inner` to no effect."""
    same_family = True
    for caller in callers():
        if caller is inner:
            continue
        kind: type = type(caller)
        if _has_own_scale(kind):
            return
        held = vars(caller)
        same_family &= held.get("venv", held.get("env")) is inner
        if "scale" in held:
            scale = held.pop("scale")
            if not same_family:
                raise ValueError(
                    f"scale was set to {scale} on {kind.__name__}, but each environment "
                    f"has its own bonus. Call set_attr('scale', {scale}) on the vector of them."
                )
            yield scale
        inner = caller


@functools.lru_cache
def _has_own_scale(kind: type) -> bool:
    """Whether the class defines `scale`, or any method of it reads or writes one."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return hasattr(kind, "scale") or any("scale" in each.__code__.co_names for each in methods)
