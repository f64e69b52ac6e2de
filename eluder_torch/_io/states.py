"""Check a stored state before any of it is used."""

import reprlib
from typing import Any

FORMAT_VERSION = 1


def require_version(found: object, what: str, newest: int = FORMAT_VERSION) -> None:
    """Refuse a stored format that this release cannot read. YAML gives the version as text."""
    if str(found) not in map(str, range(1, newest + 1)):
        raise ValueError(
            f"{what} has format_version {found}, and this release reads up to {newest}. "
            "Upgrade eluder-torch."
        )


def stamped(identity: list[Any], **fields: Any) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "identity": identity, **fields}


def require_stamp(state: Any, identity: list[Any], newest: int = FORMAT_VERSION) -> None:
    if not isinstance(state, dict) or not {"format_version", "identity"} <= state.keys():
        raise ValueError(f"state is {reprlib.repr(state)}. Pass what state_dict returned.")
    require_version(state["format_version"], "state", newest)
    if state["identity"] != identity:
        raise ValueError(
            f"state was saved by {state['identity']}, but this is {identity}. Build it with the "
            "same arguments as the one that was saved."
        )
