"""Check a stored state before any of it is used."""

import reprlib
from typing import Any

FORMAT_VERSION = 1


def stamped(identity: list[Any], **fields: Any) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "identity": identity, **fields}


def require_stamp(state: Any, identity: list[Any]) -> None:
    if not isinstance(state, dict) or not {"format_version", "identity"} <= state.keys():
        raise ValueError(f"state is {reprlib.repr(state)}. Pass what state_dict returned.")
    if state["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"state has format_version {state['format_version']}, and this release reads "
            f"{FORMAT_VERSION}. Upgrade eluder-torch."
        )
    if state["identity"] != identity:
        raise ValueError(
            f"state was saved by {state['identity']}, but this is {identity}. Build it with the "
            "same arguments as the one that was saved."
        )
