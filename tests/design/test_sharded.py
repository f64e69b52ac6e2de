"""Greedy on a pool that two real processes share, over the loopback interface."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pretend_cuda import PretendCuda
from pytest import approx

import eluder_torch as et

import oracles
from oracles import Spec, rand

WORKER = Path(__file__).with_name("shard_worker.py")


def run_ranks(folder):
    settings = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(et.__file__).parents[1]),
    }
    command = [sys.executable, WORKER, folder]
    ranks = [subprocess.Popen(command, env={**os.environ, **settings, "RANK": r}) for r in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


def check_designs(ranks):
    for name, (x, _, each, options) in runpy.run_path(str(WORKER))["problems"]().items():
        alone = et.greedy_design(x, **options, **each)
        for found in (rank[name] for rank in ranks):
            assert isinstance(found, dict), found
            assert found["indices"].tolist() == alone.indices.tolist(), name
            assert found["points"].dtype == alone.points.dtype
            assert torch.equal(found["points"], alone.points)
            assert (found["gain"], found["cost"]) == (approx(alone.gain), alone.cost)
            assert found["upper_bound"] == approx(alone.upper_bound, rel=0.03), name
            assert torch.equal(found["upper_bounds"], ranks[0][name]["upper_bounds"])
        if name == "small":
            gram = Spec("rbf", 1.5).gram(x)
            for size, bound in enumerate(ranks[0][name]["upper_bounds"], 1):
                assert bound >= oracles.best_gain(gram, 0.01, size)


def check_failures(first, second):
    assert second["nan"].startswith("ValueError: candidates must be finite")
    assert first["nan"].startswith("ValueError: On rank 1: candidates must be finite")
    assert second["no memory"].startswith("MemoryLimitError: On rank 0:")
    for rank in (first, second):
        assert "size differs between ranks 0 and 1" in rank["other size"]
        assert "kernel differs between ranks 0 and 1" in rank["other kernel"]
        assert "kernel differs between ranks 0 and 1" in rank["other function"]
        assert "only 38 candidates are allowed (2 forbidden)" in rank["too few"]
        assert (rank["late"]["timed_out"], len(rank["late"]["points"])) == (True, 0)
    assert "Rank 0 lost contact" in first["silent"]
    assert "RuntimeError: Rank 0 lost contact" in first["dead"]
    assert "dead" not in second


@pytest.mark.slow
def test_two_processes(tmp_path):
    """One test, since starting the processes takes longer than all that they do."""
    ranks = run_ranks(tmp_path)
    check_designs(ranks)
    check_failures(*ranks)
    small_pool, large_pool = ranks[0]["largest message"]
    assert small_pool == large_pool


def test_a_group_must_be_a_group():
    with pytest.raises(TypeError, match="group is 'world'"):
        et.greedy_design(rand(5, 2), 2, noise=1, group="world")


def test_a_default_backend_that_carries_only_cuda_tensors(tmp_path, monkeypatch):
    sent = []

    def all_gather(received, own, group):
        sent.append(own.is_cuda)
        received[0].copy_(own)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:  # what init_process_group() reports on a machine with a GPU
        monkeypatch.setattr(dist, "get_backend", lambda group: "undefined")
        monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
        monkeypatch.setattr(dist, "all_gather", all_gather)
        with PretendCuda():
            design = et.greedy_design([[1.0], [3.0], [2.0]], 1, noise=1, group=dist.group.WORLD)
    finally:
        dist.destroy_process_group()
    assert design.indices.tolist() == [1]
    assert set(sent) == {True}
