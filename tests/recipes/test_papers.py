import json

import pytest

from train import demo, reproduce


@pytest.mark.slow
def test_the_papers_bounds_hold_around_the_computed_numbers(tmp_path):
    found = reproduce.main(["--quick", "--out", str(tmp_path)])
    for case in found["brackets"]:
        ends = (case[name] for name in ("theorem_lower", "lower", "upper", "theorem_upper"))
        assert all(list(row) == sorted(row) and row[1] > 0 for row in zip(*ends, strict=True))
    for case in found["gains"]:
        assert all(
            0.8 * top < low <= top for low, top in zip(case["lower"], case["upper"], strict=True)
        )
    wins = {row["dim"]: row["kovi"][-1] < row["f_lsvi"][-1] for row in found["exponents"]}
    assert wins == {1: True, 5: True, 30: False}
    *agents, bound = found["regrets"]
    assert all(0 < agent["regret"][-1] < bound["regret"][-1] for agent in agents)
    assert len(list(tmp_path.glob("*.png"))) == 4
    with pytest.raises(SystemExit, match="--overwrite"):
        reproduce.main(["--quick", "--out", str(tmp_path)])


def test_the_demo_says_what_its_steps_found(tmp_path):
    history = [{"name": "encoder", "lower": n, "upper": n + 1} for n in (1, 5, 7)]
    run = {"regret": [3.0] * 10 + [0.5] * 10, "regret_kind": "exact"}
    summaries = {
        "design": {"indices": [4, 2], "gain": 1.5, "upper_bound": 2, "refined": {"gain": 1.7}},
        "dimension": {"eluder_dimension": {"lower": 3, "upper": 4}},
        "monitor": {"accuracy": 0.97, "history": history},
        "gp-ucb": run,
        "psrl": run,
    }
    for name, summary in summaries.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "summary.json").write_text(json.dumps(summary))
        (tmp_path / name / "figure.png").touch()
    text = demo.summarise(tmp_path)
    for part in (
        "2 sensors",
        "between 3 and 4",
        "[1, 2] to [7, 8]",
        "3.000 in the first 2 to 0.500",
    ):
        assert part in text
    assert text.count("figure.png") == 5
