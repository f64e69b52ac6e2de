import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import eluder_torch as et

import oracles
from oracles import f64, rand


def sphere(count, dims):
    return nn.functional.normalize(torch.randn(count, dims, dtype=torch.float64))


def meets_definition(differences, epsilon):
    gaps = np.linalg.norm(np.atleast_3d(differences), axis=-1)
    return np.linalg.norm(np.tril(gaps, -1), axis=1).max() <= epsilon < gaps.diagonal().min()


@pytest.mark.parametrize("norm", ["frobenius", "spectral"])
def test_linear_classes_reduce_to_one_output(norm):
    import cvxpy

    x = rand(6, 3)
    found = et.eluder_dimension(et.LinearClass(0.5, outputs=2, norm=norm), x, epsilon=0.4)
    assert found.lower == found.upper == oracles.eluder_dimension((x @ x.T).numpy(), 0.4, 0.5)
    assert found.verify()
    # The reduction itself: a matrix of either norm reaches no further than a vector.
    theta = cvxpy.Variable((2, 3))
    limits = [cvxpy.norm(theta, "fro" if norm == "frobenius" else 2) <= 1]
    limits.append(cvxpy.norm(theta @ x[:2].T.numpy(), "fro") <= 0.4)
    reach = cvxpy.Problem(
        cvxpy.Maximize(np.array([0.6, 0.8]) @ theta @ x[2].numpy()), limits
    ).solve("CLARABEL")
    assert et.width(x[2:3], given=x[:2], epsilon=0.4, radius=0.5).item() == pytest.approx(
        reach, abs=1e-5
    )


def test_quadratic_classes():
    x = torch.randn(7, 2).double()
    gram = ((x @ x.T) ** 2).numpy()
    frobenius = et.eluder_dimension(et.QuadraticClass(), x, epsilon=1.5)
    assert frobenius.lower == frobenius.upper == oracles.eluder_dimension(gram, 1.5, 1.0)
    spectral = et.eluder_dimension(et.QuadraticClass(norm="spectral"), x, epsilon=1.5)
    assert (spectral.lower, spectral.upper) == (
        frobenius.lower,
        oracles.eluder_dimension(gram, 1.5, 2**0.5),
    )
    matrices = spectral.witness.coefficients.reshape(-1, 2, 2) / 2
    assert torch.linalg.matrix_norm(matrices, 2).max() <= 1
    assert meets_definition(
        2 * torch.einsum("ia,tab,ib->ti", spectral.points, matrices, spectral.points), 1.5
    )


@pytest.mark.parametrize(("outputs", "norm"), [(1, "frobenius"), (2, "spectral")])
def test_a_generalised_linear_class(outputs, norm):
    kind = et.GeneralizedLinearClass(torch.tanh, (0.78, 1.0), 0.5, outputs=outputs, norm=norm)
    found = et.eluder_dimension(kind, sphere(80, 2), epsilon=0.3)
    first, second = (
        pair.reshape(-1, outputs, 2) for pair in (found.witness.first, found.witness.second)
    )
    assert torch.linalg.matrix_norm(torch.cat([first, second]), 2).max() <= 0.5
    assert meets_definition(
        (found.points @ first.mT).tanh() - (found.points @ second.mT).tanh(), 0.3
    )
    assert 6 <= found.lower <= found.upper < 80
    assert found.certificate == "relaxation"


@pytest.mark.slow
def test_the_links_upper_bound_holds_where_the_truth_is_known():
    """A link of slope 2 doubles the radius, and loose slopes must not lower the bound."""
    x = sphere(100, 2)
    linear = et.eluder_dimension(et.RKHSBall(None, 2.0), x, epsilon=0.5)
    for slopes in ((2, 2), (1.5, 2), (2, 3)):
        kind = et.GeneralizedLinearClass(lambda z: 2 * z, slopes)
        found = et.eluder_dimension(kind, x, epsilon=0.5)
        assert found.lower <= linear.upper
        assert found.upper >= linear.upper - 1


def test_wrong_slopes_are_caught():
    kind = et.GeneralizedLinearClass(torch.sigmoid, (0.2, 0.25), radius=3)
    with pytest.raises(ValueError, match=r"slope runs from 0\.045"):
        et.eluder_dimension(kind, torch.eye(2), epsilon=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("dims", "epsilon"), [(3, 0.5), (5, 0.1)])
def test_the_network_search_nearly_matches_the_exact_one(dims, epsilon):
    x = sphere(120, dims)
    kind, state = et.NetworkClass(nn.Linear(dims, 1, bias=False)), torch.get_rng_state()
    exact, found = (et.eluder_dimension(k, x, epsilon=epsilon) for k in (et.RKHSBall(), kind))
    assert 0.8 * exact.lower <= found.lower <= exact.upper
    assert meets_definition((found.witness.first - found.witness.second) @ found.points.T, epsilon)
    assert (found.witness.first - kind.module.weight).norm(dim=1).max() <= 1
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_one_relu_unit_outlasts_every_linear_sequence():
    x, unit = sphere(150, 4), nn.Sequential(nn.Linear(4, 1), nn.ReLU())
    for parameter in unit.parameters():
        parameter.data.zero_()
    found = et.eluder_dimension(et.NetworkClass(unit), x, epsilon=0.05)
    with_bias = nn.functional.pad(x, (0, 1), value=1.0)
    assert found.lower > et.eluder_dimension(et.RKHSBall(), with_bias, epsilon=0.05).upper
    rows = with_bias[found.indices].T
    assert meets_definition(
        (found.witness.first @ rows).relu() - (found.witness.second @ rows).relu(), 0.05
    )


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if self.weight.sum() > -99 else x


@pytest.mark.parametrize(
    ("module", "x"),
    [
        (
            nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Dropout(), nn.Tanh()),
            torch.rand(4, 1, 3, 3),
        ),
        (nn.Embedding(4, 2), torch.arange(4)),
        (Branching(4, 1), torch.eye(4)),
    ],
    ids=["images", "tokens", "no vmap"],
)
def test_any_module(module, x):
    found = et.eluder_dimension(et.NetworkClass(module), torch.cat([x, x]), epsilon=0.01)
    assert (found.lower, found.upper, found.verify(), module.training) == (4, 4, True, True)


@pytest.mark.slow
def test_a_network_on_a_box_has_no_upper_bound():
    found = et.eluder_dimension(et.NetworkClass(nn.Linear(1, 1)), et.Box([0], [1]), epsilon=1.8)
    assert found.lower >= 2
    assert (found.upper, found.verify()) == (float("inf"), True)


@pytest.mark.slow
def test_tampering_with_a_pair_is_caught():
    found = et.eluder_dimension(et.NetworkClass(nn.Linear(2, 1)), sphere(20, 2), epsilon=0.5)
    shifted = dataclasses.replace(
        found.witness, first=found.witness.first + 3, second=found.witness.second + 3
    )
    assert found.verify()
    assert not dataclasses.replace(found, witness=shifted).verify()
    assert not dataclasses.replace(found, points=found.points.flip(0)).verify()


def zeroed():
    module = nn.Linear(2, 1)
    for parameter in module.parameters():
        parameter.data.zero_()
    return module


CLASSES = {
    "rkhs": lambda scale: et.RKHSBall(et.kernels.RBF(0.5), scale),
    "linear": lambda scale: et.LinearClass(scale, outputs=2),
    "quadratic": lambda scale: et.QuadraticClass(scale),
    "glm": lambda scale: et.GeneralizedLinearClass(torch.tanh, (0.1, 1), scale),
    "network": lambda scale: et.NetworkClass(zeroed(), scale),
    "finite": lambda scale: et.FiniteClass(scale * torch.eye(4, 3)),
}


def measured(name):
    domain = None if name == "finite" else f64([[1, 0], [0, 1], [0.7, 0.7]])
    return et.eluder_dimension(CLASSES[name](1.0), domain, epsilon=0.1)


@pytest.mark.parametrize("name", CLASSES)
def test_saving_and_loading(name, tmp_path):
    found, path = measured(name), tmp_path / "result.pt"
    found.save(path)
    loaded = et.EluderDimension.load(path, CLASSES[name](1.0))
    assert repr(loaded) == repr(found)
    assert torch.equal(loaded.witness(loaded.points), found.witness(found.points))
    assert list(tmp_path.iterdir()) == [path]
    for scale in (0.01, 1.5):  # in the larger class the sequence holds, but not the upper bound
        with pytest.raises(ValueError, match="does not hold for this function_class"):
            et.EluderDimension.load(path, CLASSES[name](scale))


@pytest.mark.parametrize("name", ["rkhs", "network", "finite"])
def test_format_version_1_still_opens(name):
    path = Path(__file__).parents[1] / "fixtures" / f"result-v1-{name}.pt"
    assert et.EluderDimension.load(path, CLASSES[name](1.0)).lower == 3


def test_other_files_are_refused(tmp_path):
    torch.save(nn.Linear(1, 1), path := tmp_path / "model.pt")
    with pytest.raises(ValueError, match="not a saved result"):
        et.EluderDimension.load(path, et.RKHSBall())
    measured("finite").save(path)
    with pytest.raises(TypeError, match="measured on a FiniteClass"):
        et.EluderDimension.load(path, et.RKHSBall())
