"""The fused gain against slogdet under autograd, at the sizes where its linear algebra changes."""

from concurrent.futures import ThreadPoolExecutor

import gpytorch
import pytest
import threadpoolctl
import torch

import eluder_torch as et

from oracles import STATIONARY, Spec, rand


def value_and_gradients(x, given, kernel, noise, method):
    gain = et.information_gain(x, kernel=kernel, noise=noise, given=given, method=method)
    inputs = [x, noise, *kernel.parameters(), *(() if given is None else (given,))]
    weights = torch.linspace(1, 2, gain.numel()).reshape(gain.shape)
    return gain, torch.autograd.grad((gain * weights).sum(), inputs)


@pytest.mark.parametrize("name", STATIONARY)
@pytest.mark.parametrize("shape", [(9, 3), (2, 3, 20, 3), (3, 70, 3), (2, 7, 100, 3), (370, 3)])
@pytest.mark.parametrize(("seen", "threads"), [(0, 1), (7, 1), (7, 2)])
def test_every_size_of_factorisation(name, shape, seen, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, noise = rand(*shape).requires_grad_(), (0.05 + rand(1)).requires_grad_()
    given = rand(seen, 3).requires_grad_() if seen else None
    arguments = x, given, Spec(name, 0.5, 3.0).kernel(), noise
    torch.testing.assert_close(
        value_and_gradients(*arguments, "auto"), value_and_gradients(*arguments, "slogdet")
    )


def test_python_threads_share_a_kernel_and_change_no_setting(monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("a process-wide number of threads was set")

    monkeypatch.setattr(threadpoolctl.ThreadpoolController, "limit", refuse)
    monkeypatch.setattr(torch, "set_num_threads", refuse)
    kernel, noise = Spec("matern52", 0.5, 3.0).kernel(), (0.05 + rand(1)).requires_grad_()
    sets = [rand(*shape).requires_grad_() for shape in [(60, 3), (370, 3), (2, 70, 3)] * 3]
    expected = [value_and_gradients(x, None, kernel, noise, "slogdet") for x in sets]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: value_and_gradients(x, None, kernel, noise, "auto"), sets))
    torch.testing.assert_close(found, expected)


class Doubled(gpytorch.kernels.RBFKernel):
    @property
    def lengthscale(self):
        return 2 * super().lengthscale


@pytest.mark.parametrize(
    "kernel",
    [
        gpytorch.kernels.MaternKernel(ard_num_dims=3),
        gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(), batch_shape=torch.Size([2])),
        gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(active_dims=[1])),
        gpytorch.kernels.RBFKernel(lengthscale_constraint=gpytorch.constraints.Interval(0.1, 3)),
        Doubled(),
    ],
)
def test_kernels_are_read_as_gpytorch_reads_them(kernel):
    x = rand(8, 3)
    gain = et.information_gain(x, kernel=kernel, noise=0.1)
    expected = (torch.eye(8) + kernel.double()(x).to_dense() / 0.1).logdet()
    torch.testing.assert_close(gain, expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize("count", [6, 60])
def test_a_vectorised_jacobian(count):
    def gain(x, noise):
        return et.information_gain(x, kernel=et.kernels.RBF(0.5), noise=noise)

    inputs, jacobian = (rand(count, 2), 0.1 + rand(1)), torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(gain, inputs, vectorize=True), jacobian(gain, inputs))
