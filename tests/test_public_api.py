"""Programs written against a release keep working."""

import json

import pytest

import public_api


def test_nothing_recorded_is_lost_and_nothing_new_is_unrecorded():
    recorded, current = json.loads(public_api.RECORD.read_text()), public_api.current()
    assert not recorded.keys() - current.keys()
    broken = {name: list(public_api.breaks(old, current[name])) for name, old in recorded.items()}
    assert not {name: reasons for name, reasons in broken.items() if reasons}
    assert current == recorded, "These additions will be promises. Run tests/public_api.py."


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        (["x", "size=", "*", "noise"], True),
        (["x", "size=", "more=", "*", "seed=", "noise"], True),
        (["x=", "size=", "*", "noise="], True),
        (["x", "more=", "size=", "*", "noise"], False),
        (["x", "*", "size=", "noise"], False),
        (["x", "size", "*", "noise"], False),
        (["x", "size=", "*", "variance"], False),
        (["x", "size=", "*", "noise", "seed"], False),
    ],
)
def test_breaks_are_recognised(new, compatible):
    assert (not list(public_api.breaks(["x", "size=", "*", "noise"], new))) == compatible
