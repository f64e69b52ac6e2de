"""Errors name the argument, its value and a remedy."""

import math

import gpytorch
import pytest
import torch

import eluder_torch as et

X = torch.arange(10.0).reshape(5, 2)
NAN = torch.tensor([[0.0, 1.0], [2.0, math.nan]])
RBF = et.kernels.RBF(1.0)
BOX = et.Box([0, 0], [1, 1])
HUGE = torch.zeros(1, 1).expand(2_000_000, 1)
K = gpytorch.kernels


def gain(x=X, **options):
    return et.information_gain(x, **{"noise": 0.1, **options})


def greedy(x=X, size=2, **options):
    return et.greedy_design(x, size, **{"noise": 0.1, **options})


def best(x=X, size=2, **options):
    return et.maximize_gain(x, size, **{"noise": 0.1, **options})


class Coarse(K.Kernel):
    def forward(self, x1, x2, **params):
        return (x1 @ x2.mT).float()


def broken():
    kernel = K.RBFKernel()
    kernel.raw_lengthscale.data.fill_(math.nan)
    return kernel


CASES = [
    (lambda: gain(NAN), r"x must be finite, but x\[1, 1\] is nan\. Remove"),
    (lambda: gain(given=[[math.inf, 0]]), r"given\[0, 0\] is inf"),
    (lambda: gain(noise=0), r"noise must be positive, but noise is 0\..*small positive"),
    (lambda: gain(noise=-0.1, kernel=RBF), "noise is -0.1"),
    (lambda: gain(noise=[1, 1, -2, 1, 1]), r"noise\[2\] is -2"),
    (lambda: gain(noise=math.nan), "noise is nan"),
    (lambda: gain(noise=[1, 1]), r"noise has shape \(2,\) but there are 5 points"),
    (lambda: gain(noise=torch.ones(5), given=X), "Pass given_noise"),
    (lambda: gain(noise=1e-320, kernel=RBF), "overflows"),
    (lambda: gain(given=torch.ones(2, 3)), r"given has shape \(2, 3\) but x has 2 columns"),
    (lambda: gain(X.expand(3, 5, 2), given=X.expand(4, 5, 2)), r"x \(3,\), given \(4,\)"),
    (lambda: gain(X.expand(3, 5, 2), kernel=K.RBFKernel(batch_shape=torch.Size([2]))), "unsqueeze"),
    (lambda: gain([[1, 2], [3]]), "x is not a rectangular array"),
    (lambda: gain("points"), "x must hold real numbers, got 'points'"),
    (lambda: gain(X * 1j), "x must be real"),
    (lambda: gain(3.0), r"x must have shape .* got \(\)"),
    (lambda: gain(method="lu"), "method is 'lu'. Use one of 'auto'"),
    (lambda: gain(kernel="rbf"), "kernel must be a GPyTorch kernel, got 'rbf'"),
    (lambda: gain(kernel=K.RBFKernel(ard_num_dims=3)), "ard_num_dims=3 but it gets 2 columns"),
    (lambda: gain(kernel=RBF + K.RQKernel(active_dims=[2])), r"active_dims=\[2\]"),
    (lambda: gain(kernel=broken()), r"kernel.raw_lengthscale\[0, 0\] is nan"),
    (lambda: gain(kernel=Coarse()), "returned torch.float32"),
    (lambda: gain(HUGE, kernel=RBF), r"x with shape \(2000000, 1\).*GB.*fewer points"),
    (lambda: et.InformationGain(noise=-1), "noise is -1"),
    (lambda: et.target_gain(X, [], noise=1), "targets is empty"),
    (lambda: greedy(NAN), r"candidates\[1, 1\] is nan"),
    (lambda: greedy(size=6), "size is 6, but there are only 5 candidates.*replace=True"),
    (lambda: greedy(size=-1), "size is -1"),
    (lambda: greedy(size=2.5), "size must be a whole number, got 2.5"),
    (lambda: greedy(X[:0], replace=True), "only 0 candidates"),
    (lambda: greedy(X[None]), r"candidates must have shape \(points, dimensions\)"),
    (lambda: greedy(HUGE, 1_000_000, kernel=RBF), "size 1,000,000.*GB"),
    (lambda: greedy(HUGE.repeat(10, 1), 5000, kernel=RBF), "on 20,000,000 candidates.*GB"),
    (lambda: greedy(size=10**13, replace=True), "size.*GB"),
    (lambda: et.Posterior(K.MultitaskKernel(RBF, 2), noise=1).add(X), "kernel has 2 outputs"),
    (
        lambda: et.Posterior(K.RBFKernel(batch_shape=torch.Size([2])), noise=1).add(X),
        r"batch shape \(2,\)",
    ),
    (lambda: greedy(BOX), "use maximize_gain"),
    (lambda: greedy(replace="no"), "replace is 'no'"),
    (lambda: greedy(forbidden=[7]), r"forbidden\[0\] is 7, but there are 5"),
    (lambda: greedy(forbidden=[True, False]), "forbidden is a mask of shape"),
    (lambda: greedy(budget=3), "budget is 3 but costs is None"),
    (lambda: greedy(costs=[1, 1, -1, 1, 1]), r"costs\[2\] is -1"),
    (lambda: greedy(costs=[5] * 5, budget=3), "5 dearer than budget=3"),
    (lambda: greedy(min_spacing=1, replace=True), "Drop one"),
    (lambda: greedy(min_spacing=100), "min_spacing=100 greedy search placed only 1"),
    (lambda: greedy(time_limit=-1), "time_limit is -1"),
    (lambda: greedy(target_noise=1), "targets is None"),
    (lambda: best(min_spacing=100), "No 2 candidates are min_spacing=100 apart"),
    (lambda: best(start=[1, 1]), "start repeats a candidate"),
    (lambda: best(start=[1], forbidden=[1]), "start holds candidate 1"),
    (lambda: best(BOX, start=[[0.5, 2]]), r"start\[0\] is \[0.5, 2.0\]"),
    (lambda: best(BOX, noise=[1, 2]), r"noise \(on a Box\) must be one number"),
    (lambda: best(BOX, costs=[1]), "costs needs a pool"),
    (lambda: best(BOX, 10**6, kernel=RBF), "GB"),
    (lambda: et.Box([0, 2], [1, 1]), r"empty: lower\[1\] is 2"),
    (lambda: et.Box([0], [1, 1]), "lower has 1 entries and upper 2"),
    (lambda: et.Box([0], [math.inf]), r"upper\[0\] is inf"),
    (lambda: et.Box([0], [1], equalities=([1, 1], 1)), r"A of shape \(1, 2\)"),
    (lambda: et.Box([0], [1], levels={0: [2]}), "outside the bounds"),
    (lambda: best(et.Box([0], [1], constraint=lambda x: x > 0.5)), "returned torch.bool"),
    (lambda: et.critical_gain(X, noise=1, c=0), "c is 0"),
    (lambda: et.critical_gain(X, noise=1, c=1e-18), "c is 1e-18"),
    (lambda: et.width(X, given=X, epsilon=0), "epsilon is 0"),
    (lambda: et.width(X, given=X, epsilon=1, radius=-1), "radius is -1"),
    (lambda: et.width(HUGE[:2], kernel=RBF, given=HUGE, epsilon=1), "2,000,000 given points.*GB"),
    (lambda: et.RKHSBall(RBF, 0), "radius is 0"),
    (lambda: et.eluder_dimension(RBF, X, epsilon=1), "Pass et.RKHSBall"),
    (lambda: et.eluder_dimension(et.RKHSBall(), epsilon=1), "domain is None"),
    (lambda: et.eluder_dimension(et.RKHSBall(), NAN, epsilon=1), r"domain\[1, 1\] is nan"),
    (lambda: et.kernels.RBF([1, 0]), "lengthscale is 0"),
    (lambda: et.LinearClass(1e200), r"radius is 1e\+200"),
    (lambda: et.FiniteClass([1, 2]), r"values has shape \(2,\)"),
    (lambda: et.eluder_dimension(et.FiniteClass(X), epsilon=1e200), "overflows when squared"),
    (lambda: et.GeneralizedLinearClass(torch.nn.PReLU(), (0.2, 1)), "link failed"),
    (lambda: et.theory.Family("a", None, 1, 1), "function_class is a str"),
    (
        lambda: et.eluder_dimension(et.NetworkClass(torch.nn.Embedding(3, 1)), [5], epsilon=1),
        "module failed",
    ),
    (lambda: et.kernels.Matern(1, nu=2), "nu is 2"),
]


@pytest.mark.parametrize(("call", "message"), CASES, ids=[message[:40] for _, message in CASES])
def test_error(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("given_noise", lambda: et.information_gain([[1.0]], noise=1, given_noise=2)),
        (
            "restarts",
            lambda: et.eluder_dimension(et.FiniteClass([[0], [1]]), epsilon=0.5, restarts=3),
        ),
        (
            "time_limit",
            lambda: et.theory.gp_ucb_regret_bound(
                [[1.0]], noise=1, steps=9, delta=0.1, gain=3, time_limit=1
            ),
        ),
        (
            "last_dim_is_batch",
            lambda: et.kernels.Categorical().forward(*torch.ones(2, 3, 2), last_dim_is_batch=True),
        ),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused(name, call):
    with pytest.raises(ValueError, match=name):
        call()
