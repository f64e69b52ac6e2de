"""A time limit holds on wide features, where one product can take longer than all of it."""

import time

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import eluder_torch as et

SPEED = 1e10  # operations in a pretended second


def bracket(rows, effort, monkeypatch):
    """On a clock that only matrix products move. Returns the result and the time that it took."""
    aten = torch.ops.aten
    in_place = {aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        monkeypatch.setattr(time, "monotonic", lambda: counter.get_total_flops() / SPEED)
        found = et.eluder_dimension(et.RKHSBall(), rows, epsilon=1, effort=effort, time_limit=1)
        return found, time.monotonic()


def unit_rows(decay):
    return torch.nn.functional.normalize(torch.randn(4096, 2048) * torch.arange(1, 2049) ** -decay)


@pytest.mark.slow
@pytest.mark.parametrize("effort", ["quick", "default"])
def test_rows_near_a_subspace_get_two_useful_ends(effort, monkeypatch):
    found, seconds = bracket(unit_rows(1.0), effort, monkeypatch)
    assert seconds < 1.2
    assert found.timed_out
    assert found.verify()
    # With no limit, a sequence of some 270 is found and proved, and the upper end is near 500.
    assert 130 < found.lower < 270 < found.upper < 2048


@pytest.mark.slow
def test_rows_in_every_direction_get_a_long_sequence(monkeypatch):
    found, seconds = bracket(unit_rows(0.0), "quick", monkeypatch)
    assert seconds < 1.2
    assert found.lower > 700
    assert found.verify()
