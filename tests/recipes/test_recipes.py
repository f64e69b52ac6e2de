"""Every recipe runs from its config, and the short runs show what the long ones do."""

import json
import math

import pytest
import torch
from pytest import approx

from models.deep_kernel import deep_kernel, marginal_loss
from models.encoder import FourierEncoder
from train import active_learning, classifier, deep_kernel_ucb, dqn, ppo, recipe, self_supervised


def quick(module, *arguments):
    return module.main(["--quick", "--out=null", *arguments])


@pytest.mark.slow
def test_the_classifier_learns_and_writes_its_files(tmp_path):
    results = quick(classifier, f"--out={tmp_path}")
    assert results["accuracy"] > 0.7
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["format_version"], summary["config"]["steps"]) == (1, 40)
    assert [(r["step"], r["name"]) for r in summary["history"][-2:]] == [
        (40, "encoder"),
        (40, "head"),
    ]
    assert (tmp_path / "monitor.png").is_file()
    assert "eluder/head/upper" in next(tmp_path.rglob("metrics.csv")).read_text()


@pytest.mark.slow
def test_the_monitor_sees_the_collapse_that_the_regulariser_prevents():
    results = quick(self_supervised)
    start, plain, _, regularized = results["history"]
    assert plain["effective_dimension"] < start["effective_dimension"] / 2
    assert plain["upper"] < regularized["lower"]
    assert results["regularized_accuracy"] > results["plain_accuracy"] + 0.3


@pytest.mark.slow
def test_active_learning_labels_new_items():
    results = quick(active_learning)
    assert len(set(results["labeled"])) == 40
    assert results["labeled"][20:] != list(range(20, 40))
    assert results["accuracy"] > 0.5


@pytest.mark.slow
def test_the_deep_kernel_bandit_beats_chance():
    results = quick(deep_kernel_ucb)
    assert len(results["rewards"]) == 150
    assert results["final_accuracy"] > 0.25


@pytest.mark.slow
def test_dqn_with_the_bonus_solves_a_small_deep_sea():
    results = dqn.main(["--env=DeepSea-6", "--steps=300", "--out=null"])
    assert results["greedy_return"] == approx(0.99)


def test_dqn_stores_no_reset_step_and_tells_a_time_limit_from_the_end():
    def played(steps, *arguments):
        agent = dqn.DQN(recipe.load(dqn.Config, "dqn", ["--envs=1", *arguments]))
        for _ in range(steps):
            agent.act()
        return [column[: agent.stored] for column in agent.replay], agent.returns

    (before, *_, terminated), _ = played(4, "--env=DeepSea-2")
    assert terminated.tolist() == [False, True, False]
    assert before[2].argmax() == 0
    (*_, terminated), returns = played(
        202, f"--config={recipe.CONFIGS}/dqn_mountain_car.yaml", "--envs=1"
    )
    assert (len(terminated), terminated.any(), returns) == (201, False, [-200])
    targets = dqn.td_target(torch.tensor(1.0), torch.tensor(10.0), torch.tensor([False, True]), 0.9)
    assert targets.tolist() == approx([10, 1])


@pytest.mark.slow
def test_ppo_reports_returns_without_the_bonus():
    assert quick(ppo)["returns"] == [[-200], [-200]]


@pytest.mark.parametrize("argument", ["--format_version=2", "--stepz=3", "--steps=many"])
def test_a_bad_config_is_refused(argument, capsys):
    with pytest.raises(SystemExit):
        quick(classifier, argument)
    assert argument[2:].split("=")[0] in capsys.readouterr().err.split("error:")[1]


def test_fourier_features_approximate_their_kernel():
    x = torch.rand(6, 2) * torch.tensor([1, 10])
    rows = FourierEncoder(torch.zeros(2), torch.tensor([1, 10]), 20_000, 0.5)(x)
    scaled = x / torch.tensor([0.5, 5])
    expected = torch.exp(-torch.cdist(scaled, scaled).square() / 2)
    torch.testing.assert_close(rows @ rows.T, expected, rtol=0, atol=0.03)


def test_the_marginal_loss_of_one_point():
    loss = marginal_loss(deep_kernel(3, outputscale=0.5), torch.ones(1, 4), torch.ones(1), 1.5)
    assert loss.item() == approx((1 / 2 + math.log(2 * math.pi * 2)) / 2)
