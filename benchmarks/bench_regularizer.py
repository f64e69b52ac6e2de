"""The layer and the regulariser, forward and backward on float32 unit rows, beside slogdet."""

import functools

import torch
from torch import nn
from torch.nn.functional import normalize

import eluder_torch as et

from timing import alternate, chosen_device, header, product_speed, row

NOISE = 0.1  # of the layer; the regulariser has its default
SHAPES = {(256, 128): 300, (512, 768): 40, (4096, 512): 20}  # rounds


def network_features(count, dims):
    """Of an untrained network on the digits. They share a large mean, as real features do."""
    digits = et.datasets.digits().points.float() / 16
    network = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, dims), nn.ReLU())
    return network(digits[torch.randint(len(digits), (count,))]).detach()


BATCHES = {
    "spread": torch.randn,
    "network": network_features,
    "collapsed": lambda n, p: torch.randn(p) + 1e-3 * torch.randn(n, p),
}


def gain_by_hand(z, noise=NOISE):
    gram = z @ z.T if len(z) <= z.shape[1] else z.T @ z
    return torch.linalg.slogdet(torch.eye(len(gram), device=z.device) + gram / noise)[1]


def loss_by_hand(x):
    return -gain_by_hand(normalize(x), len(x) / 128)


def gradient(loss, x):
    return torch.autograd.grad(loss(x), x)[0]


def compare(name, batch, x, by_hand, ours):
    rivals = {"hand": by_hand, "ours": ours}
    rivals = {key: functools.partial(gradient, loss, x) for key, loss in rivals.items()}
    right = gradient(by_hand, x.double())
    errors = [f"{(run() - right).norm() / right.norm():.0e}" for run in rivals.values()]
    hand, own = alternate(SHAPES[x.shape], **rivals).values()
    # Half a Gram matrix, a factor with its inverse, and the gradient's product.
    side, length = sorted(x.shape)
    share = (3 * length * side**2 + side**3) / own / product_speed(x.dtype, x.device)
    times = f"{1e3 * hand:.3g}", f"{1e3 * own:.3g}", f"{hand / own:.2f}×"
    row(name, batch, tuple(x.shape), *times, f"{share:.0%}", *errors)


if __name__ == "__main__":
    torch.manual_seed(0)
    timings = "By hand, ms", "Ours, ms", "Speed-up", "Share"
    header("Work", "Features", "Batch", *timings, "Its error", "Our error")
    for batch, draw in BATCHES.items():
        for shape in SHAPES:
            x = normalize(draw(*shape)).to(chosen_device()).requires_grad_()
            compare("layer", batch, x, gain_by_hand, et.InformationGain(noise=NOISE))
            compare("regulariser", batch, x, loss_by_hand, et.neural.GainRegularizer())
