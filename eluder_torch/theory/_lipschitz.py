"""The Lipschitz constant K of the future value, Osband's condition (3)."""

import torch
from torch import Tensor

from .._util.checks import TensorLike, as_count, as_number, as_tensor, require_finite
from .._util.modes import detached
from .._util.seeds import make_generator
from ._results import Bound


@detached
def tabular_lipschitz(
    transitions: TensorLike, rewards: TensorLike, *, horizon: int, own_only: bool = False
) -> Bound:
    """The exact K of a tabular MDP with one-hot states: max ‖V − mean V‖₂ over its future values.

    Args:
        transitions: Probabilities (states, actions, states).
        rewards: Mean rewards (states, actions).
        horizon: The length of an episode.
        own_only: Compare only this MDP's own next-state distributions, as the paper defines K.
            Theorem 1 compares those of two MDPs, so it needs the default.

    Returns:
        K, for this one MDP.

    Examples:
        >>> stay = torch.eye(2)[:, None]
        >>> round(et.theory.tabular_lipschitz(stay, [[0], [1]], horizon=2).value, 4)
        0.7071
    """
    moves = as_tensor(transitions, "transitions").double()
    pay = as_tensor(rewards, "rewards").to(moves)
    if pay.ndim != 2 or pay.numel() == 0 or moves.shape != (*pay.shape, len(pay)):
        raise ValueError(
            f"transitions has shape {tuple(moves.shape)} and rewards {tuple(pay.shape)}. "
            "Pass (states, actions, states) and (states, actions)."
        )
    require_finite(pay, "rewards")
    if not ((moves >= 0).all() and ((moves.sum(-1) - 1).abs() < 1e-6).all()):
        raise ValueError("transitions are not probabilities. Make each row sum to 1.")
    rows, value, largest = moves.flatten(0, 1).unique(dim=0), torch.zeros_like(pay[:, 0]), 0.0
    apart = torch.pdist(rows) if own_only else None
    for _ in range(as_count(horizon, "horizon", least=1) - 1):
        value = (pay + moves @ value).amax(1)
        centred = value - value.mean()
        if apart is None:
            largest = max(largest, centred.norm().item())
        elif len(apart):
            largest = max(largest, (torch.pdist((rows @ centred)[:, None]) / apart).max().item())
    note = "It is exact for this MDP; Theorem 1 needs the largest over the whole class."
    return Bound(largest, "condition (3), by dynamic programming", note=note)


def _riccati(
    dynamics: TensorLike, cost: TensorLike, horizon: int
) -> tuple[Tensor, Tensor, list[Tensor], float]:
    """The checked system, its optimal gains from the first step on, and the largest eigenvalue."""
    moves = as_tensor(dynamics, "dynamics").double()
    price = as_tensor(cost, "cost").to(moves)
    shaped = moves.ndim == 2 and 0 < len(moves) <= moves.shape[1]
    if not shaped or price.shape != (moves.shape[1],) * 2:
        raise ValueError(
            f"dynamics has shape {tuple(moves.shape)} and cost {tuple(price.shape)}. Pass "
            "(states, states + actions), and a square matrix of side states + actions."
        )
    require_finite(torch.cat([moves, price]), "dynamics and cost", "Use finite numbers.")
    price = (price + price.T) / 2
    if (least := torch.linalg.eigvalsh(price)[0]) < -1e-12 * price.abs().max():
        raise ValueError(f"cost has the eigenvalue {least:g}. Make it positive semi-definite.")
    n = len(moves)
    value, largest = moves.new_zeros(n, n), 0.0
    gains: list[Tensor] = []
    for _ in range(as_count(horizon, "horizon", least=1)):
        joint = price + moves.T @ value @ moves
        require_finite(joint, "The cost to go", "The system cannot be stabilised: shorten horizon.")
        gains.insert(0, -torch.linalg.pinv(joint[n:, n:], hermitian=True) @ joint[n:, :n])
        value = joint[:n, :n] + joint[:n, n:] @ gains[0]
        largest = max(largest, torch.linalg.eigvalsh(value)[-1].item())
    return moves, price, gains, largest


@detached
def lqr_lipschitz(
    dynamics: TensorLike, cost: TensorLike, *, horizon: int, state_bound: float
) -> Bound:
    """2Cλ₁ from the Riccati recursion: the K that Osband's Appendix D gives for a bounded LQR.

    It is the slope of the unbounded system's value within the ball. It does not hold once states
    are projected onto the ball, so compare it with `measured_lqr_slope`.

    Args:
        dynamics: B, shape (states, states + actions). The next state is B·(s, a), plus noise.
        cost: A, square. The reward is −(s, a)ᵀ·A·(s, a).
        horizon: The length of an episode.
        state_bound: C, the radius of the ball.

    Returns:
        2Cλ₁, marked as not proved.

    Examples:
        >>> et.theory.lqr_lipschitz([[1, 1]], torch.eye(2), horizon=2, state_bound=1)
        Bound(3, Appendix D, not proved)
    """
    value = 2 * as_number(state_bound, "state_bound") * _riccati(dynamics, cost, horizon)[3]
    return Bound(value, "Appendix D", False, "Projection onto the ball can make the value steeper.")


@detached
def measured_lqr_slope(
    dynamics: TensorLike, cost: TensorLike, *, horizon: int, state_bound: float, seed: int = 0
) -> float:
    """An estimate of the steepest slope of a bounded LQR's value, for comparing with 2Cλ₁.

    It is the largest gradient at 20,000 random states, under the Riccati policy and with no noise.

    Args:
        dynamics: B, shape (states, states + actions). The next state is B·(s, a).
        cost: A, square. The reward is −(s, a)ᵀ·A·(s, a).
        horizon: The length τ of an episode.
        state_bound: C, the radius of the ball.
        seed: Seeds the states.

    Returns:
        The largest slope seen, which can fall short of the steepest.

    Examples:
        >>> round(et.theory.measured_lqr_slope([[1, 1]], torch.eye(2), horizon=2, state_bound=1), 2)
        3.0
    """
    moves, price, gains, _ = _riccati(dynamics, cost, horizon)
    radius, generator = as_number(state_bound, "state_bound"), make_generator(seed)
    normal = torch.randn(20_000, len(moves), generator=generator, dtype=torch.float64)
    lengths = torch.rand(20_000, 1, generator=generator, dtype=torch.float64) ** (1 / len(moves))
    start = (radius * lengths * normal / normal.norm(dim=1, keepdim=True)).to(moves)
    with torch.enable_grad():
        state, total = start.requires_grad_(), start.new_zeros(())
        for gain in gains:
            pair = torch.cat([state, state @ gain.T], 1)
            total, state = total + ((pair @ price) * pair).sum(), pair @ moves.T
            state = state * (radius / state.norm(dim=1, keepdim=True).clamp_min(radius))
        (slopes,) = torch.autograd.grad(total, start)
    return float(slopes.norm(dim=1).max())
