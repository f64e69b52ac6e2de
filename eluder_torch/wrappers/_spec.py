"""The bonus and the encoder in an `EnvSpec`, whose JSON can hold only plain values."""

from typing import Any

from .._io.states import FORMAT_VERSION, require_version
from .._neural.bonus import ExplorationBonus

_SETTINGS = ("dim", "noise", "envs", "form", "memory", "normalize")


class _Record(dict[str, Any]):
    """JSON keeps the items alone, while a spec in memory keeps the object too."""

    original: Any = None


def recorded(value: Any) -> _Record | None:
    if value is None:
        return None
    record = _Record(format_version=FORMAT_VERSION, type=type(value).__name__)
    if type(value) is ExplorationBonus:
        record["settings"] = {name: getattr(value, name) for name in _SETTINGS}
    record.original = value
    return record


def restored(value: Any, name: str) -> Any:
    """What a record stands for. Anything else is returned as it is."""
    if not isinstance(value, dict) or "format_version" not in value:
        return value
    if (original := getattr(value, "original", None)) is not None:
        return original
    require_version(value["format_version"], "The saved spec")
    if "settings" not in value:
        raise ValueError(
            f"{name} was a {value['type']}, which a spec's JSON cannot hold. Put it back first: "
            f"set kwargs[{name!r}] on BonusReward's entry in spec.additional_wrappers."
        )
    return ExplorationBonus(**value["settings"])
