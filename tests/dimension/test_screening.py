"""Float32 chooses a quick bracket's steps and weights, and neither proves nor loosens them."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.utils._python_dispatch import TorchDispatchMode

import eluder_torch as et
from eluder_torch._dimension import quick_upper
from eluder_torch._dimension.searches import level, shortlist
from eluder_torch._util import devices


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).double()


def rows(count, dims):
    return normalize(normal(count, dims) * torch.arange(1, dims + 1) ** -0.5)


def quick(x, epsilon):
    found = et.eluder_dimension(et.RKHSBall(), x, epsilon=epsilon, effort="quick")
    weights = found.witness.coefficients.numpy()
    values = weights @ found.points.numpy().T
    assert np.linalg.norm(weights, axis=1).max() <= 2
    assert np.linalg.norm(np.tril(values, -1), axis=1).max() <= epsilon < values.diagonal().min()
    assert found.verify()
    return found


def forbid_float32(monkeypatch):
    for module in (level, quick_upper):
        monkeypatch.setattr(module, "has_full_float32", lambda device: False)


class Products(TorchDispatchMode):
    """Counts the operations of matrix products, by their type."""

    def __init__(self):
        super().__init__()
        self.work = {torch.float32: 0, torch.float64: 0}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.mm.default:
            self.work[args[0].dtype] += args[0].numel() * args[1].shape[1]
        return operation(*args, **(kwargs or {}))


def float32_share(x, epsilon):
    with Products() as products:
        et.eluder_dimension(et.RKHSBall(), x, epsilon=epsilon, effort="quick")
    return products.work[torch.float32] / sum(products.work.values())


@pytest.mark.parametrize("rho", [0.25, 1.0, 10.0])
def test_a_block_is_what_inverting_at_every_step_would_choose(rho):
    x, costs = 2 * rows(60, 12).numpy(), np.linspace(0.8, 1, 60)
    y, expected = x / np.sqrt(rho), [0]
    while True:
        witnesses = x @ np.linalg.inv(rho * np.eye(12) + x[expected].T @ x[expected])
        used = np.maximum((witnesses**2).sum(1), ((witnesses @ x[expected].T) ** 2).sum(1))
        shown = (witnesses * x).sum(1) ** 2 / used
        if not (passing := shown > 1.001).any():
            break
        expected.append(np.where(passing, shown * costs, np.inf).argmin())
    gram = torch.from_numpy(y @ y.T)
    order, corner = shortlist.choose(gram, gram, costs, rho=rho, margin=1e-3, most=60)
    assert order.tolist() == expected
    assert len(expected) > 12
    factor = np.linalg.cholesky(np.eye(len(order)) + y[order] @ y[order].T)
    assert corner.tril().numpy() == pytest.approx(factor)


HARD = {
    "plain": (rows(600, 24), 0.5),
    "beyond float32's range": (1e45 * rows(600, 24), 5e44),
    "below float32's range": (1e-45 * rows(600, 24), 5e-46),
    "at the least epsilon for float32": (rows(600, 24), 0.041),
    "a tiny epsilon": (rows(600, 24), 1e-5),
    "vanishing columns": (normal(600, 24) * 0.01 ** torch.arange(24.0).double(), 0.1),
    "one huge row": (torch.cat([rows(600, 24), 1e6 * normal(1, 24, seed=1)]), 0.5),
    "a common offset": (normalize(normal(1, 48, seed=1) + 0.03 * normal(600, 48)), 0.045),
    "nearly low rank": (rows(600, 6) @ rows(6, 24) + 1e-4 * normal(600, 24), 1e-4),
    "near copies": (rows(100, 24).repeat(6, 1) + 1e-9 * normal(600, 24), 0.1),
}


@pytest.mark.parametrize("case", HARD)
def test_the_ends_are_as_tight_as_in_float64(case, monkeypatch):
    found = quick(*HARD[case])
    forbid_float32(monkeypatch)
    expected = quick(*HARD[case])
    assert found.lower >= 0.95 * expected.lower
    assert found.upper == pytest.approx(expected.upper, rel=0.01, abs=1)


def test_float32_does_most_of_the_work_unless_epsilon_is_tiny():
    assert float32_share(rows(600, 24), 0.5) > 0.6
    assert float32_share(1e45 * rows(600, 24), 5e44) > 0.6
    assert float32_share(rows(600, 6) @ rows(6, 24), 1e-4) < 0.05  # one round that is refused


def test_rows_that_pass_by_less_than_float32_resolves_are_still_taken():
    x = torch.block_diag(rows(200, 8), torch.eye(10).double() * 0.25 * (1 + 5e-6))
    assert set(range(200, 210)) <= set(quick(x, 0.5).indices.tolist())


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_coarse_products_are_not_used(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        assert float32_share(rows(300, 24), 0.5) == 0
        assert not devices.has_full_float32(torch.device("cuda"))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert devices.has_full_float32(torch.device("cuda"))


def test_autocast_changes_nothing():
    x = rows(300, 24)
    expected = quick(x, 0.5)
    with torch.autocast("cpu"):
        found = quick(x, 0.5)
    assert (found.indices.tolist(), found.upper) == (expected.indices.tolist(), expected.upper)


def test_a_wrong_screen_cannot_make_a_wrong_bracket(monkeypatch):
    x, real = rows(300, 8), quick_upper._estimated
    honest = quick(x, 0.5)

    def hopeful(*arguments):
        tangent = real(*arguments)
        return tangent._replace(plane=dataclasses.replace(tangent.plane, offset=0.0))

    monkeypatch.setattr(quick_upper, "_estimated", hopeful)
    monkeypatch.setattr(level, "to_float32", lambda values: 1.2 * values.bfloat16().float())
    found = quick(x, 0.5)
    assert found.lower < honest.lower < honest.upper <= found.upper
