"""Seeded small design problems, with every design's value from dense NumPy.

`python tests/small_designs.py 10000` checks that many; the tests check the first few.
"""

import collections
import functools
import itertools
import sys
import warnings
from unittest import mock

import gpytorch
import numpy as np
import torch

import eluder_torch as et
from eluder_torch._design.bounds import relaxation
from eluder_torch._design.bounds.certificate import Bounds
from eluder_torch._design.search import pool_search

KERNELS = ("rbf", "matern12", "matern52", "linear", "sum", "batch", "tasks")


def kernel_and_matrix(name, rng):
    """A kernel, and its matrices (kernels, n·outputs, m·outputs) written out independently."""
    length, scale = 10 ** rng.uniform(-1, 0.3), 10 ** rng.uniform(-1, 1)

    def distance(a, b):
        return np.linalg.norm(a[:, None] - b, axis=-1) / length

    def rbf(a, b):
        return np.exp(-(distance(a, b) ** 2) / 2)

    def matern52(a, b):
        r = 5**0.5 * distance(a, b)
        return (1 + r + r * r / 3) * np.exp(-r)

    plain = et.kernels.RBF(length, outputscale=scale)
    if name == "batch":
        kernel = gpytorch.kernels.RBFKernel(batch_shape=torch.Size([2])).double()
        kernel.lengthscale = torch.tensor([length, length / 2], dtype=torch.float64).view(2, 1, 1)
        return kernel, lambda a, b: np.stack([rbf(a, b), rbf(a, b) ** 4])
    if name == "tasks":
        kernel = gpytorch.kernels.MultitaskKernel(plain, 2).double()
        tasks = kernel.task_covar_module
        tasks.covar_factor.data = torch.tensor(rng.normal(size=(2, 1)))
        between = (tasks.covar_factor @ tasks.covar_factor.T + tasks.var.diag()).detach().numpy()
        return kernel, lambda a, b: np.kron(scale * rbf(a, b), between)[None]
    kernel, matrix = {
        "rbf": (plain, lambda a, b: scale * rbf(a, b)),
        "matern12": (et.kernels.Matern(length, nu=0.5), lambda a, b: np.exp(-distance(a, b))),
        "matern52": (et.kernels.Matern(length), matern52),
        "linear": (None, lambda a, b: a @ b.T),
        "sum": (plain + et.kernels.Linear(), lambda a, b: scale * rbf(a, b) + a @ b.T),
    }[name]
    return kernel, lambda a, b: matrix(a, b)[None]


class Case:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.kind = ("gain", "gain", "variance", "target")[seed % 4]
        name = rng.choice(KERNELS if self.kind == "gain" else KERNELS[:5])
        kernel, self.matrix = kernel_and_matrix(name, rng)
        count, dims = rng.integers(4, 10), rng.integers(1, 7 if name == "linear" else 4)
        self.pool = rng.random((count, dims)) - 0.3
        if rng.random() < 0.15:
            self.pool[-1] = self.pool[0] + rng.choice([0, 1e-6])
        limits = self.limits = {"replace": bool(rng.random() < 0.25)}
        self.size = int(rng.integers(1, 5 if limits["replace"] else count))
        level = 10 ** rng.uniform(-4, 1)
        self.noise = level * (rng.uniform(0.3, 3, count) if rng.random() < 0.3 else np.ones(count))
        self.given, self.level = rng.random((rng.choice([0, 0, 1, 3]), dims)), level
        limits.update(given=self.given, given_noise=level)
        if rng.random() < 0.25:
            limits["forbidden"] = [int(rng.integers(count))]
        if rng.random() < 0.2 and not limits["replace"]:
            limits["min_spacing"] = rng.uniform(0.02, 0.2)
        if rng.random() < 0.2:
            limits.update(costs=rng.uniform(0, 1, count), budget=rng.uniform(0.4, 0.6) * self.size)
        if rng.random() < 0.3:
            limits["quotas"] = rng.integers(0, 3, count), int(rng.integers(1, 4))
        self.targets = rng.random((rng.integers(1, 6), dims))
        model = {"kernel": kernel, "noise": self.noise}
        self.layer = {
            "gain": lambda: et.InformationGain(**model),
            "variance": lambda: et.VarianceGain(**model, targets=self.targets),
            "target": lambda: et.TargetGain(self.targets, **model, target_noise=0.1),
        }[self.kind]()

    @functools.cached_property
    def _joint(self):
        """Of the candidates and then the targets, after the given points."""
        points = np.vstack([self.pool, self.targets])
        cross, seen = self.matrix(self.given, points), self.matrix(self.given, self.given)
        noisy = seen + self.level * np.eye(seen.shape[-1])
        return self.matrix(points, points) - cross.swapaxes(1, 2) @ np.linalg.solve(noisy, cross)

    def value(self, picks):
        joint, count = self._joint, len(self.pool)
        outputs = joint.shape[-1] // (count + len(self.targets))
        rows = (outputs * np.array(picks, int)[:, None] + np.arange(outputs)).ravel()
        noise = np.repeat(self.noise[picks], outputs)
        noisy = joint[:, rows[:, None], rows] + np.diag(noise)
        if self.kind == "gain":
            return np.linalg.slogdet(noisy)[1].mean() - np.log(noise).sum()
        before, cross = joint[0, count:, count:], joint[0, rows, count:]
        after = before - cross.T @ np.linalg.solve(noisy[0], cross)
        if self.kind == "variance":
            return np.log(before.trace() / after.trace())
        ridge = 0.1 * np.eye(len(before))
        return np.linalg.slogdet(ridge + before)[1] - np.linalg.slogdet(ridge + after)[1]

    def allows(self, picks):
        limits, points = self.limits, self.pool[picks]
        gaps = np.linalg.norm(points[:, None] - np.vstack([points, self.given]), axis=-1)
        labels, most = limits.get("quotas", (np.arange(len(self.pool)), np.inf))
        return (
            not set(picks) & set(limits.get("forbidden", ()))
            and (limits["replace"] or len(set(picks)) == len(picks))
            and not np.triu(gaps < limits.get("min_spacing", 0), 1).any()
            and ("costs" not in limits or limits["costs"][picks].sum() <= limits["budget"])
            and np.bincount(labels[picks], minlength=1).max() <= most
        )

    def best(self):
        """Of each size; under a budget, of at most that size."""
        repeats = self.limits["replace"]
        choose = itertools.combinations_with_replacement if repeats else itertools.combinations
        best = []
        for size in range(1, self.size + 1):
            allowed = filter(self.allows, map(list, choose(range(len(self.pool)), size)))
            best.append(max(map(self.value, allowed), default=-np.inf))
        return np.maximum.accumulate(best) if "budget" in self.limits else np.array(best)


def check(seed):
    """Every bound that is offered, not only the least. Returns the sources that were finite."""
    case, offered, offer = Case(seed), [], Bounds.offer
    best = case.best()

    def record(bounds, values, source):
        offered.append((source, np.broadcast_to(np.asarray(values), bounds.values.shape)))
        offer(bounds, values, source)

    # Enumeration would settle these at once, and keep the other certificates from being tried.
    work = pool_search.enumeration_work if seed % 5 == 0 else lambda *_: np.inf
    refusal = ""
    with (
        mock.patch.object(Bounds, "offer", record),
        mock.patch.multiple(pool_search, enumeration_work=work, _CLOSE_ENOUGH=0),
        # A tangent holds wherever the iteration stops, so it is stopped anywhere.
        mock.patch.multiple(relaxation, _MOST_ROUNDS=1, _STEPS_A_ROUND=1 + seed % 23),
    ):
        try:
            design = et.optimal_design(case.layer, case.pool, case.size, restarts=0, **case.limits)
        except ValueError as error:
            refusal = str(error)
    if refusal:  # a search can miss a tight packing, and says so
        assert best[-1] == -np.inf or "min_spacing" in refusal, (seed, refusal)
        return ["refused"]
    picks = design.indices.tolist()
    assert case.allows(picks), seed
    assert abs(design.gain - case.value(picks)) < 1e-7, seed
    for source, values in offered:  # the tolerance is for NumPy's own rounding
        assert (values >= best[: len(values)] - 1e-9).all(), (seed, source, values, best)
    return list({source for source, values in offered if len(values) and values[-1] < np.inf})


if __name__ == "__main__":
    warnings.simplefilter("ignore", et.PrecisionWarning)
    seeds = range(*map(int, sys.argv[1:]))
    print(collections.Counter(source for seed in seeds for source in ["cases", *check(seed)]))
