"""The one look at the wrappers outside ours. Neither library links outwards, so use the stack."""

import inspect

# By name, since Stable-Baselines3 may not be installed.
_MONITORS = {"Monitor", "VecMonitor", "RecordEpisodeStatistics"}


def monitor_outside() -> str | None:
    """The name of a wrapper of episode statistics whose step is waiting for this one."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in ("step", "step_async", "step_wait"):
            kind = type(frame.f_locals.get("self"))
            if hasattr(kind, "unwrapped") and _MONITORS & {base.__name__ for base in kind.__mro__}:
                return kind.__name__
        frame = frame.f_back
    return None
