import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

import eluder_torch as et
from eluder_torch._cli.commands import design

import oracles
from oracles import Spec, rand

RBF = "--kernel rbf --lengthscale 0.5"


def save(name, header, *columns):
    rows = (",".join(map(str, row)) for row in zip(*columns, strict=True))
    Path(name).write_text("\n".join([header, *rows]))


@pytest.mark.slow
def test_measure(eluder):
    np.save("x.npy", x := rand(7, 1).numpy())
    found = eluder.json(
        f"measure x.npy {RBF} --epsilon 0.9 --noise 2 --critical 0.3 --sweep 1.5 --out o"
    )
    gram = Spec("rbf").gram(x)
    bracket = found["eluder_dimension"]
    assert bracket["lower"] == bracket["upper"] == oracles.eluder_dimension(gram, 0.9, 1.0)
    assert found["sweep"][1]["lower"] == oracles.eluder_dimension(gram, 1.5, 1.0)
    assert found["critical_gain"]["upper"] == oracles.critical_gain(gram, 2, 0.3)
    assert found["information_gain"]["value"] == approx(oracles.gain(gram, 2))
    assert json.loads(Path("o/summary.json").read_text()) == found
    assert Path("o/bracket.png").read_bytes().startswith(b"\x89PNG")


def test_the_summary_says_when_the_pool_caps_the_answer(eluder):
    np.save("x.npy", 5 * np.eye(4))
    text = eluder.text("measure x.npy --kernel linear --normalize rows --epsilon 0.1")
    assert "exactly 4" in text
    assert "the number of usable rows caps it" in text


@pytest.mark.slow
@pytest.mark.parametrize("dims", [1, 3, 7])
def test_design(eluder, dims):
    np.savetxt("x.csv", x := rand(9, dims).numpy(), delimiter=",")
    found = eluder.json(f"design x.csv --size 3 {RBF} --noise 0.01 --out o")
    best = oracles.best_gain(Spec("rbf").gram(x), 0.01, 3)
    assert oracles.gain(Spec("rbf").gram(x[found["indices"]]), 0.01) == approx(best)
    assert (found["gain"], found["upper_bound"], found["format_version"]) == (
        approx(best),
        approx(best),
        1,
    )
    written = sorted(path.name for path in Path("o").iterdir())
    assert written == ["design.csv", "gain.png", "kernel.yaml", "points.png", "summary.json"]
    assert eluder.json("design x.csv --size 3 --kernel o/kernel.yaml")["gain"] == approx(best)


@pytest.mark.slow
def test_refining_on_the_elevation_grid(eluder):
    found = eluder.json(f"design elevation --size 5 {RBF} --noise 0.01 --greedy --refine --out o")
    points = et.datasets.elevation().points
    assert (len(points), found["columns"]) == (138_632, ["east", "north"])
    assert points[found["indices"]].tolist() == found["points"]
    refined = found["refined"]
    assert refined["gain"] == approx(oracles.gain(Spec("rbf").gram(refined["points"]), 0.01))
    assert found["gain"] <= refined["gain"] <= refined["upper_bound"]


@pytest.mark.slow
def test_the_heuristic_is_printed(eluder):
    text = " ".join(eluder.text("design digits --size 2 --greedy").split())
    assert "1,797 rows" in text
    assert "64 used" in text
    assert "lengthscale by a heuristic" in text
    assert "0.01; a heuristic" in text


def test_limits_and_targets_from_columns(eluder):
    x, cost, noise = rand(14, 2).numpy(), np.arange(14) % 3 + 1, rand(14).numpy() + 0.1
    status, lake = ["Built"] * 2 + ["open"] * 12, ["no"] * 12 + ["yes"] * 2
    save("s.csv", "x,y,status,lake,cost,noise", *x.T, status, lake, ["", "", *cost[2:]], noise)
    save("area.csv", "y,x", [0, 0, 1, 1], [0, 0.5, 0.5, 0])
    found = eluder.json(
        f"design s.csv --size 3 {RBF} --existing status=built --forbidden lake "
        "--cost cost --budget 5 "
        "--noise-column noise --min-spacing 0.2 --region inside:area.csv --target-noise 0.5"
    )

    def about_targets(picks):
        return oracles.target_gain(Spec("rbf"), x[picks], noise[picks], x[x[:, 0] <= 0.5], 0.5)

    def allowed(picks):
        gaps = [math.dist(x[i], x[j]) for i in picks for j in [0, 1, *picks] if i != j]
        return cost[picks].sum() <= 5 and min(gaps) >= 0.2 and 2 <= min(picks) <= max(picks) < 12

    options = [p for size in (1, 2, 3) for p in oracles.designs(14, size) if allowed(p)]
    best = max(options, key=lambda picks: about_targets([0, 1, *picks]))
    assert (sorted(found["indices"]), found["columns"]) == (best, ["x", "y"])
    assert found["gain"] == approx(about_targets([0, 1, *best]) - about_targets([0, 1]))


def test_fit_uses_the_rows_that_have_a_value(eluder):
    x = np.linspace(0, 3000, 60)
    y = np.sin(x / 300) + 0.1 * torch.randn(60).numpy()
    save("s.csv", "x,rain", x, [*y[:50], *[""] * 10])
    found = eluder.json("design s.csv --size 1 --kernel rbf --fit rain --existing x<2500")
    assert "50 measurements of rain" in found["kernel_source"]
    assert 300 < found["kernel"]["lengthscale"] < 1000
    assert 0.005 < found["noise"] < 0.02
    assert found["indices"] == [59]


FACTORS = """
factors:
  a: {min: 0, max: 1}
  b: {min: 0, max: 1}
  heat: {fixed: 20}
  cure: {categories: [no, "-"]}
constraints: [a + b = 1, 0.1 <= a <= 2*b, a*b >= 0.16]
"""


@pytest.mark.slow
def test_factors_and_a_second_batch(eluder):
    Path("f.yaml").write_text(FACTORS)
    first = eluder.json("design f.yaml --size 2 --lengthscale 5 --out first")
    second = eluder.json("design f.yaml --size 2 --lengthscale 5 --pending first/design.csv")
    runs = sorted(
        (round(a, 5), round(a + b, 9), *rest) for a, b, *rest in first["points"] + second["points"]
    )
    assert runs == [(a, 1, 20, cure) for a in (0.2, 0.66667) for cure in ("-", "no")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a + b = 1", "a + b = 3", "empty"),
        ("a + b = 1", "a + c = 1", "uses 'c'"),
        ("a + b = 1", "\"print('x') = 1\"", "uses \"print('x')\""),
        ("a + b = 1", "a < b", "cannot be read"),
        ("a + b = 1", "a*b = 1", "nonlinear equality"),
        ("fixed: 20", "min: 20", "needs min and max"),
    ],
)
def test_bad_factors(eluder, old, new, message):
    Path("f.yaml").write_text(FACTORS.replace(old, new))
    assert message in eluder.error("design f.yaml --size 2")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--size 9", "only 3 candidates. Lower size, or pass --replace"),
        ("--columns z", "has no column 'z'. It has 'x', 'kind'"),
        ("--forbidden kind", "row 2, column 'kind': 'a' is neither yes nor no"),
        ("--forbidden kind=q", "no row has 'q'"),
        ("--lengthscale 1,2", "2 values for the 1 columns"),
        ("--kernel cubic", "Use rbf"),
        ("--budget 3", "--budget needs --cost"),
        ("--given none.csv", "none.csv: No such file"),
        ("--fit y", "has no column 'y'"),
        ("--out s.csv/o", "not a writable folder"),
    ],
)
def test_bad_flags(eluder, flags, message):
    save("s.csv", "x,kind", [0.5, 1.5, 3], "abc")
    assert message in eluder.error(f"design s.csv {'--size 1' * ('--size' not in flags)} {flags}")


@pytest.mark.slow
def test_tiny_noise_is_called_an_estimate_or_refused(eluder):
    np.save("x.npy", np.zeros((9, 1)))
    assert "too small for float64" in eluder.error(f"design x.npy --size 4 {RBF} --noise 1e-20")
    status, out, err = eluder.run(f"design x.npy --size 4 {RBF} --noise 1e-12 --greedy")
    assert status == 0
    assert "(an estimate)" in out
    assert "warning: noise" in err


@pytest.mark.slow
def test_nothing_is_overwritten_or_half_written(eluder, monkeypatch):
    np.save("x.npy", rand(9, 2).numpy())
    line = "design x.npy --greedy --out o --size"
    eluder.text(f"{line} 2")
    before = {path: path.read_bytes() for path in Path("o").iterdir()}
    assert "--overwrite" in eluder.error(f"{line} 3")
    assert "is an input" in eluder.error(f"{line} 3 --overwrite --given o/design.csv")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(design, "draw_points", interrupt)
    assert eluder.run(f"{line} 3 --overwrite")[0] == 130
    assert {path: path.read_bytes() for path in Path("o").iterdir()} == before


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "from eluder_torch._cli import main, options; options.build_parser().format_help()",
            "torch",
        ),
        (
            "import eluder_torch as et; et.InformationGain(noise=1)([[1]])",
            "matplotlib lightning gymnasium",
        ),
    ],
)
def test_imports_are_lazy(code, absent):
    script = f"import sys; {code}; assert not sys.modules.keys() & {absent.split()}"
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["design digits --size 5 --greedy", "measure digits --epsilon 1"]
)
def test_a_memory_limit_reaches_the_search(eluder, command):
    assert "--memory-limit" in eluder.error(f"{command} --lengthscale 30 --memory-limit 1e3")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_an_oversized_request_under_ulimit_gets_one_line(tmp_path):
    np.save(tmp_path / "x.npy", rand(200_000, 3).numpy())
    script = """if True:
        import resource, sys, psutil
        from eluder_torch._cli import main
        from eluder_torch._cli.commands import design
        most = psutil.Process().memory_info().vms + 10**9
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        sys.exit(main.main(sys.argv[1:]))"""
    flags = ["--size", "2000", "--greedy", "--lengthscale", "0.01"]
    line = [sys.executable, "-c", script, "design", tmp_path / "x.npy", *flags]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "GB of memory" in done.stderr
