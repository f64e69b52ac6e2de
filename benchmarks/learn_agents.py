"""How well the agents learn. Name sections to run only those. Tuning used seeds from 100."""

import functools
import math
import statistics
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.sparse import dok_array

import eluder_torch as et
from eluder_torch import envs, theory
from eluder_torch.agents import FLSVI, GPUCB, KOVI, PSRL, GPThompson, UCRLEluder

from timing import header, row, timed

PRACTICAL = {
    "UCRL-Eluder": functools.partial(UCRLEluder.tabular, confidence_scale=0.01),
    "KOVI": functools.partial(KOVI, pooled=True, confidence_scale=0.01),
    "F-LSVI": functools.partial(FLSVI, confidence_scale=0.003),
}
FIXED = functools.partial(PSRL.tabular, learn_prior=False)
THEORY = {"UCRL-Eluder": UCRLEluder.tabular, "KOVI": KOVI, "F-LSVI": FLSVI}


class Uniform(et.agents.Agent):
    def __init__(self, env, seed):
        self.rng, self.count = np.random.default_rng(seed), env.action_space.n

    def act(self, observation):
        return int(self.rng.integers(self.count))

    def observe(self, *step):
        pass


def final(make, env, episodes, seeds):
    found = et.compare({"": make}, env, episodes=episodes, seeds=seeds, progress=False)
    mean, error = found.curve("")
    return f"{mean[-1]:.1f} ± {error[-1]:.1f}"


def tables():
    header("Regret at 10,000 steps", "Seeds", "RiverSwim", "Random MDPs")
    agents = [
        ("PSRL", PSRL.tabular, 50),
        ("PSRL, fixed prior", FIXED, 50),
        ("Random actions", Uniform, 10),
    ]
    agents += [(f"{name}, practical", make, 10) for name, make in PRACTICAL.items()]
    agents += [(f"{name}, theory's scale", make, 3) for name, make in THEORY.items()]
    for name, make, seeds in agents:
        row(name, seeds, *(final(make, e, 500, seeds) for e in (envs.RiverSwim(), envs.RandomMDP)))


def deep_sea():
    header("DeepSea", "Prior", "Seeds", "Median episode solved", "Range")
    for size, learns, episodes, seeds in (
        (10, False, 350, 21),
        (10, True, 100, 21),
        (20, True, 400, 5),
    ):
        solved = []
        for seed in range(seeds):
            env = envs.DeepSea(size, seed)
            agent = PSRL.tabular(env, seed, learn_prior=learns)
            result = et.run(agent, env, episodes=episodes, seed=seed, progress=False)
            solved.append(env.solved_at(result.returns) or math.inf)
        row(
            size,
            "learned" if learns else "fixed",
            seeds,
            statistics.median(solved),
            f"{min(solved)} to {max(solved)}",
        )


def sticky_door():
    """A 6×6 grid where staying at the start pays 0.05. Going right from the first row's far corner
    leads, one time in ten, into a room that pays 1 a step. All else is deterministic."""
    moves, pay = np.zeros((37, 4, 37)), np.zeros((37, 4))
    for line, column, action in np.ndindex(6, 6, 4):
        reached = np.add((line, column), [(-1, 0), (1, 0), (0, -1), (0, 1)][action]).clip(0, 5)
        moves[6 * line + column, action, reached @ (6, 1)] = 1
    moves[5, 3, [5, 36]] = 0.9, 0.1
    moves[36, :, 36], pay[36], pay[0, [0, 2]] = 1, 1, 0.05
    return envs.TabularMDP(moves, pay, horizon=30)


def door():
    header("Sticky door", "Seeds", "Stuck after 300 episodes", "Median regret", "Worst")
    for name, make in (("learned prior", PSRL.tabular), ("fixed prior", FIXED)):
        found = et.compare({"": make}, sticky_door(), episodes=300, seeds=60, progress=False)
        regret = torch.stack([one.regret for one in found.runs[""]])
        stuck = regret[:, -20:].mean(1) > sticky_door().optimal_return / 2
        totals = regret.sum(1)
        for seeds in (15, 60):
            figures = stuck[:seeds].sum(), totals[:seeds].median(), totals[:seeds].max()
            row(name, seeds, *(f"{figure:.0f}" for figure in figures))


class Judged(gym.Wrapper):
    """Gives each episode's policy its exact regret, from the table that the task publishes."""

    def __init__(self, name):
        super().__init__(gym.make(name))
        task = self.unwrapped
        states, actions = task.observation_space.n, task.action_space.n
        self.moves, self.pay = dok_array((states * actions, states)), np.zeros((states, actions))
        for state, action in np.ndindex(states, actions):
            for chance, following, reward, ends in task.P[state][action]:
                self.moves[state * actions + action, following] += chance * (not ends)
                self.pay[state, action] += chance * reward
        self.moves = self.moves.tocsr()

    def value(self, horizon, policy=None):
        values, every = np.zeros(len(self.pay)), np.arange(len(self.pay))
        for step in reversed(range(horizon)):
            q = self.pay + (self.moves @ values).reshape(self.pay.shape)
            values = q.max(1) if policy is None else q[every, policy(step, every)]
        return values @ self.unwrapped.initial_state_distrib

    def policy_regret(self, policy):
        return self.best - self.value(self.steps, policy), "exact"


def toy_text():
    header("Task", "Optimal", "Episodes until 100 in a row average within 5%", "Last 100")
    taxi = max(name for name in gym.registry if name.startswith("Taxi"))
    for name, episodes in (("FrozenLake-v1", 2500), ("CliffWalking-v1", 300), (taxi, 1300)):
        env, needed, last = Judged(name), [], []
        for seed in range(5):
            agent = PSRL.tabular(env, seed)
            env.steps, env.best = agent.horizon, env.value(agent.horizon)
            regret = et.run(agent, env, episodes=episodes, seed=seed, progress=False).regret
            means = regret.unfold(0, 100, 1).mean(1)
            close = (means <= 0.05 * abs(env.best)).nonzero()
            needed.append(close[0].item() + 100 if len(close) else math.inf)
            last.append(f"{env.best - means[-1]:.3g}")
        row(name, f"{env.best:.3g}", needed, ", ".join(last))


def pendulum():
    header("Pendulum-v1 seed", "Mean return, episodes 4 to 8", "Seconds")
    means = []
    for seed in range(5):
        env = gym.make("Pendulum-v1")
        work = functools.partial(et.run, PSRL.gp(env, seed=seed), env, episodes=8, seed=seed)
        seconds, result = timed(work)
        means.append(result.returns[3:].mean().item())
        row(seed, f"{means[-1]:.0f}", f"{seconds:.0f}")
    row("mean", f"{statistics.mean(means):.0f}", "")


def lqr():
    episodes, horizon, radius = 1000, 20, 3.0
    steps = horizon * np.arange(1, episodes + 1)
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    header(
        "LQR states",
        "Regret at 20,000 steps",
        "Slope from 2,000",
        "The same, less the first 10 episodes",
        "2Cλ₁",
        "Measured slope of V",
    )
    for states, colour in ((2, "#0072B2"), (4, "#D55E00"), (8, "#009E73")):
        make = functools.partial(envs.BoundedLQR, states)
        found = et.compare({"": PSRL.lqr}, make, episodes=episodes, seeds=5, progress=False)
        mean, error = (part.numpy() for part in found.curve(""))
        # The first episodes cost far more than the rest, which flattens the plain curve.
        slope, later = (
            np.polyfit(np.log(steps[99:]), np.log(mean[99:] - start), 1)[0]
            for start in (0, mean[9])
        )
        systems = [(make(seed=seed)._dynamics, make(seed=seed)._cost) for seed in range(5)]
        claimed, measured = (
            max(float(of(*system, horizon=horizon, state_bound=radius)) for system in systems)
            for of in (theory.lqr_lipschitz, theory.measured_lqr_slope)
        )
        row(
            states,
            f"{mean[-1]:.1f} ± {error[-1]:.1f}",
            f"{slope:.2f}",
            f"{later:.2f}",
            f"{claimed:.1f}",
            f"{measured:.1f}",
        )
        rate = theory.lqr_regret_rate(dim=states, noise_std=0.1, lipschitz=claimed)
        axes.loglog(steps, mean, color=colour, label=f"{states} states: slope {slope:.2f}")
        axes.loglog(steps, rate.factor * steps**rate.exponent, "--", color=colour)
    axes.plot([], [], "k--", label="Corollary 2, constant 1 (not proved)")
    axes.set(xlabel="steps, T", ylabel="regret (estimate, mean of 5 systems)")
    axes.set_title("PSRL on the bounded LQR")
    axes.grid(alpha=0.3)
    axes.legend()
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/lqr.png", dpi=110)


def bandits():
    header("Regret", "Measured", "Bound", "Trivial bound")
    arms = torch.from_numpy(np.random.default_rng(0).random((200, 2)))
    model = {"kernel": et.kernels.RBF(0.2), "noise": 0.01}
    bound = theory.gp_ucb_regret_bound(arms, steps=1000, delta=0.05, **model)
    agents = {
        "GP-UCB": lambda env, seed: GPUCB(arms, beta="srinivas", seed=seed, **model),
        "GP Thompson sampling": lambda env, seed: GPThompson(arms, seed=seed, **model),
    }
    bandit = functools.partial(envs.GPBandit, arms, **model)
    for name, runs in et.compare(agents, bandit, episodes=1000, seeds=20).runs.items():
        totals = [one.regret.sum().item() for one in runs]
        limits = (f"{bound.value:.0f}", f"{bound.trivial:.0f}") if name == "GP-UCB" else ("", "")
        row(name, f"mean {statistics.mean(totals):.1f}, worst {max(totals):.1f}", *limits)


if __name__ == "__main__":
    sections = {f.__name__: f for f in (tables, deep_sea, door, toy_text, pendulum, lqr, bandits)}
    for name in sys.argv[1:] or sections:
        sections[name]()
