"""On a GPU the answers are those of the CPU."""

import copy

import lightning
import pytest
import torch
from devices import cuda_or_stand_in, real_cuda  # noqa: F401
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import eluder_torch as et


@pytest.mark.parametrize("memory", ["episodic", "lifelong", "shared"])
def test_the_bonus_follows_its_features_between_devices(memory):
    features, done = torch.randn(300, 3, 16, dtype=torch.float64), torch.rand(300, 3) < 0.02
    here, there, loaded = (
        et.ExplorationBonus(16, noise=0.1, envs=3, memory=memory, normalize=True) for _ in range(3)
    )
    expected = here.rollout(features, done)
    found = [there.rollout(features[:40], done[:40]).cuda()]
    found += [there(features[t].cuda(), done[t].numpy())[None] for t in range(40, 80)]
    found += [there.rollout(features[80:].cuda(), done[80:].cuda())]
    assert_close(torch.cat(found).cpu(), expected)
    loaded.load_state_dict(there.state_dict())
    assert_close(loaded.score(features), here.score(features))
    there.reset(None if memory == "shared" else [True, False, True])


@real_cuda
@pytest.mark.parametrize(
    "layer", ["0", "", et.neural.Gradients(None), et.neural.Gradients(16)], ids=str
)
def test_features_measurements_and_selection(layer):
    model = nn.Sequential(nn.Linear(4, 3), nn.GRU(3, 3, batch_first=True)).double()
    x, moved = torch.randn(20, 5, 4, dtype=torch.float64), copy.deepcopy(model).cuda()
    state = torch.cuda.get_rng_state()
    expected = et.neural.measure_features(model, layer, x, epsilon=1.0)
    for inputs in (x, x.cuda()):
        found = et.neural.measure_features(moved, layer, inputs, epsilon=1.0)
        assert found.features.device == inputs.device
        assert_close(found.features.cpu(), expected.features)
        assert found.bracket.verify()
        assert found.lower <= expected.upper
        picks = et.neural.select_batch(moved, layer, inputs, 4, noise=0.1, labeled=[0])
        assert torch.equal(
            picks, et.neural.select_batch(model, layer, x, 4, noise=0.1, labeled=[0])
        )
    assert torch.equal(torch.cuda.get_rng_state(), state)


@real_cuda
def test_objectives_under_autocast():
    for objective in (
        et.neural.GainRegularizer(noise=0.1),
        et.neural.SoftEluderDimension(epsilon=0.5),
    ):
        z = torch.randn(32, 8, requires_grad=True)
        with torch.autocast("cuda"):
            found = objective(z.cuda())
        assert_close(torch.autograd.grad(found, z), torch.autograd.grad(objective(z), z))


def test_a_wrapper_with_its_encoder_on_the_gpu():
    import gymnasium

    encoder, rewards = nn.Linear(2, 8).double(), []
    for network in (encoder, copy.deepcopy(encoder).cuda()):
        bonus = et.ExplorationBonus(8, noise=0.1)
        env = et.wrappers.BonusReward(gymnasium.make("MountainCar-v0"), bonus, network, keep=5)
        env.reset(seed=0)
        env.step(0)
        env.rebuild()
        rewards.append(env.step(0)[1])
    assert rewards[1] == pytest.approx(rewards[0])


@real_cuda
@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
@pytest.mark.filterwarnings("ignore:EluderMonitor's bracket .* is saturated")
def test_the_monitor_leaves_a_float16_run_unchanged():
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout())

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return (self(batch) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def run(*callbacks):
        torch.manual_seed(0)
        model = Model()
        lightning.Trainer(
            accelerator="cuda",
            devices=1,
            precision="16-mixed",
            max_steps=8,
            enable_model_summary=False,
            callbacks=list(callbacks),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        ).fit(model, DataLoader(x, 8, shuffle=True))
        return model.state_dict()

    x = torch.randn(32, 3)
    monitor = et.training.EluderMonitor(
        ["net", et.neural.Gradients(8)], x, epsilon=1, every_n_steps=4
    )
    assert_close(run(monitor), run(), rtol=0, atol=0)
    assert len(monitor.history) == 6
