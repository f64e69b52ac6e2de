"""Gain plus gradient, eager and compiled, beside exact routes through GPyTorch; and the methods."""

import functools
import math
import statistics

import gpytorch
import torch

import eluder_torch as et

from timing import alternate, chosen_device, header, product_speed, row

NOISE, LENGTHSCALE = 0.01, 0.5
SHAPES = {(16, 8): 300, (64, 32, 8): 100, (16, 128, 8): 30, (512, 8): 30, (2048, 8): 5}  # rounds


def by_hand(x, kernel):
    gram = kernel(x).to_dense()
    return torch.linalg.slogdet(torch.eye(x.shape[-2], device=x.device) + gram / NOISE)[1]


def by_operator(x, kernel):
    with gpytorch.settings.fast_computations(False, False, False):
        return (kernel(x) / NOISE).add_jitter(1.0).logdet()


def with_gradient(gain, x, kernel):
    return torch.autograd.grad(gain(x, kernel).sum(), [x, *kernel.parameters()])


def ours(x, kernel, method="auto"):
    return et.information_gain(x, kernel=kernel, noise=NOISE, method=method)


def kernels(device):
    for kind in (gpytorch.kernels.RBFKernel, gpytorch.kernels.MaternKernel):
        kernel = kind().to(device)
        kernel.lengthscale = LENGTHSCALE
        yield kernel


def seconds_of(rival, gain, shape, kernel, device):
    """In pairs, so that each finds the caches as the other left them."""
    x = torch.rand(shape).to(device).requires_grad_()
    first, second = (functools.partial(with_gradient, each, x, kernel) for each in (rival, gain))
    torch.testing.assert_close(second(), first())
    return alternate(SHAPES[shape], first=first, second=second).values()


def beside_gpytorch(device):
    header("Kernel", "Points", "slogdet, ms", "Ours, ms", "Speed-up", "Over the operator", "Share")
    speed_ups = []
    for kernel in kernels(device):
        for shape in SHAPES:
            hand, own = seconds_of(by_hand, ours, shape, kernel, device)
            operator, again = seconds_of(by_operator, ours, shape, kernel, device)
            speed_ups.append(min(hand / own, operator / again))
            # A factor and an inverse of n points take n³ operations.
            speed = math.prod(shape[:-2]) * shape[-2] ** 3 / own
            share = f"{speed / product_speed(torch.float64, device):.0%}" * (shape[-2] >= 128)
            times = f"{1e3 * hand:.3g}", f"{1e3 * own:.3g}", f"{hand / own:.2f}×"
            row(type(kernel).__name__, shape, *times, f"{operator / again:.2f}×", share)
    mean = statistics.geometric_mean(speed_ups)
    print(f"\nGeometric mean {mean:.2f}×, least {min(speed_ups):.2f}×")


def nothing(x, kernel):
    return (x * kernel.raw_lengthscale).sum()


def compiled(device):
    """The last column is for a compiled function that does no work: no gain can be faster."""
    header("Kernel", "Points", "Eager slogdet, ms", "Compiled, ms", "Speed-up", "At most")
    for kernel in kernels(device):
        for shape in ((16, 8), (64, 32, 8), (512, 8)):
            torch.compiler.reset()
            fast, idle = (torch.compile(each, fullgraph=True) for each in (ours, nothing))
            hand, own = seconds_of(by_hand, fast, shape, kernel, device)
            x = torch.rand(shape).to(device).requires_grad_()
            runs = (functools.partial(with_gradient, each, x, kernel) for each in (by_hand, idle))
            again, least = alternate(SHAPES[shape], hand=next(runs), idle=next(runs)).values()
            times = f"{1e3 * hand:.3g}", f"{1e3 * own:.3g}", f"{hand / own:.2f}×"
            row(type(kernel).__name__, shape, *times, f"{again / least:.1f}×")


def methods(device):
    # A sum of kernels takes the general path, where "auto" chooses between these two.
    kernel = (et.kernels.RBF(LENGTHSCALE) + et.kernels.Linear()).to(device)
    header("Points", "cholesky ÷ slogdet", "qr ÷ slogdet")
    for shape in ((16, 8), (128, 8), (512, 8), (2048, 8), (16, 128, 8)):
        x = torch.rand(shape).to(device).requires_grad_()
        rivals = {
            name: functools.partial(with_gradient, functools.partial(ours, method=name), x, kernel)
            for name in ("slogdet", "cholesky", "qr")
        }
        base, *others = alternate(3 if shape[0] > 500 else 30, **rivals).values()
        row(shape, *(f"{seconds / base:.2f}" for seconds in others))


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    beside_gpytorch(chosen_device())
    compiled(chosen_device())
    methods(chosen_device())
