"""Marks for tests that need a GPU. With PRETEND_CUDA=1, those that can run on a stand-in do."""

import os

import pytest
import torch
from pretend_cuda import PretendCuda

from eluder_torch._util import memory

real_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")
PRETENDING = os.environ.get("PRETEND_CUDA") == "1"


class _StandIn(PretendCuda):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "numpy" and (kwargs or {}).get("force"):  # copies to the host
            args = (self._move("cpu", args[0]),)
        return super().__torch_function__(function, types, args, kwargs)


@pytest.fixture(autouse=True)
def cuda_or_stand_in(request, monkeypatch):
    """Import this into a module whose tests all need a GPU."""
    if PRETENDING and real_cuda.mark not in request.node.own_markers:
        monkeypatch.setattr(memory, "available_bytes", lambda device: 10**10)
        with _StandIn():
            yield
    elif torch.cuda.is_available():
        yield
    else:
        pytest.skip("needs a GPU, or PRETEND_CUDA=1")
