"""An argument of a search either counts or is refused, on every route to a design."""

import gpytorch
import pytest
import torch

import eluder_torch as et

from oracles import rand

LINE = et.Box([0], [1])
DOMAINS = {"pool": [0.0, 0.5, 1.0], "box": LINE, "grid": et.Box([0], [1], steps={0: 0.5})}


@pytest.mark.parametrize("domain", DOMAINS)
def test_what_would_be_ignored_is_refused(domain):
    domain = DOMAINS[domain]
    with pytest.raises(ValueError, match="given_noise is set but given is None"):
        et.maximize_gain(domain, 2, noise=1, given_noise=0.1)
    with pytest.raises(ValueError, match=r"replace=True allows repeats, which min_spacing=0\.1"):
        et.maximize_gain(domain, 2, noise=1, replace=True, min_spacing=0.1)
    with pytest.raises(ValueError, match="certify is True, but nothing can be proved"):
        et.optimal_design(torch.sum, domain, 2, certify=True)


def test_the_noise_of_no_given_points_may_be_stated():
    design = et.greedy_design([1.0, 2.0], 1, noise=1, given=[], given_noise=0.1)
    assert design.indices.tolist() == [1]


@pytest.mark.parametrize("limit", [None, 1e6])
@pytest.mark.parametrize(
    ("start", "limits", "fault"),
    [
        ([3], {"forbidden": [3]}, "holds candidate 3, which is not allowed"),
        ([3, 3], {}, "repeats a candidate"),
        ([3, 4, 5, 6], {}, "has more than size=3 entries"),
        ([3, 4], {"min_spacing": 1.5}, "breaks min_spacing"),
        ([3, 4], {"costs": 1, "budget": 1.5}, "costs more than the budget"),
        ([3, 5], {"quotas": (torch.arange(4000) % 2, {1: 1})}, "exceeds a quota"),
    ],
)
def test_a_start_must_keep_to_the_limits(start, limits, fault, limit):
    with pytest.raises(ValueError, match=f"start {fault}"):
        et.maximize_gain(torch.arange(4000), 3, noise=1, start=start, memory_limit=limit, **limits)


class Window(gpytorch.kernels.Kernel):
    """1 for near points and 0 for others: a covariance on any two points, but not on three."""

    def forward(self, x1, x2, **_):
        return (torch.cdist(x1, x2) < 0.3).to(x1) + 0 * x1.sum()


@pytest.mark.parametrize(
    "search",
    [
        lambda **model: et.greedy_design(rand(3000), 1, **model),
        lambda **model: et.greedy_design(rand(3000), 1, **model, memory_limit=1e6),
        lambda **model: et.maximize_gain(rand(50), 1, **model),
        lambda **model: et.maximize_gain(LINE, 1, **model),
        lambda **model: et.critical_gain(LINE, **model, c=1),
    ],
)
def test_a_kernel_that_is_no_covariance_is_refused_though_one_pick_would_hide_it(search):
    with pytest.raises(ValueError, match="its correlation matrix has the eigenvalue -"):
        search(kernel=Window(), noise=1.0)


@pytest.mark.parametrize(
    "search",
    [
        lambda x, **model: et.greedy_design(x, 3, **model),
        lambda x, **model: et.maximize_gain(x, 3, **model),
        lambda x, **model: et.greedy_design(x.double(), 3, given=x, **model),
        lambda x, **model: et.critical_gain(x, c=1, **model),
    ],
)
def test_times_that_float32_cannot_tell_apart_are_refused(search):
    times = 1.7e9 + 5 * torch.arange(20, dtype=torch.float64)
    model = {"kernel": et.kernels.RBF(10.0), "noise": 0.1}
    with pytest.raises(ValueError, match="float32's spacing is 128"):
        search(times.float(), **model)
    assert repr(search(times, **model)) == repr(search(times - 1.7e9, **model))
