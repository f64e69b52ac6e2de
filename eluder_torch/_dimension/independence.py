"""Decide independence with proof: a witness bounds the width below, and a dual vector above.

Everything is in units where ε = 1 and the norm bound on differences is 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._numerics.linalg import diagonal
from .geometry import FeatureGeometry, Geometry, GramGeometry
from .spectrum import Spectrum

# The search allows for this many times the rounding error, so that a recheck which allows for it
# once still passes after making rounding errors of its own.
SAFETY = 4.0


class Decision(NamedTuple):
    """A query that is neither `independent` nor `dependent` is within rounding of a tie."""

    independent: Tensor  # (..., m)
    dependent: Tensor
    witness: Tensor  # (..., m, d) weights, or (..., m, n + 1) coefficients with the query's last


class Unscaled(NamedTuple):
    """A function, before scaling. `mass` bounds the size of the terms that were summed."""

    value: Tensor  # at the query
    norm_squared: Tensor
    energy_squared: Tensor  # Σ g(xᵢ)² over the history
    mass: Tensor

    def scaled(self, prior: Tensor, trace: Tensor, error: float) -> tuple[Tensor, Tensor]:
        """The largest multiple that surely meets both constraints, and its least value."""
        rounding = SAFETY * error * self.mass
        norm = (self.norm_squared.clamp_min(0) + 2 * rounding * self.mass).sqrt()
        energy = self.energy_squared.clamp_min(0).sqrt() + rounding * trace.sqrt()
        multiple = 1 / ((1 + SAFETY * error) * torch.maximum(norm, energy)).clamp_min(1e-150)
        return multiple, multiple * (self.value - rounding * prior.sqrt())


def decide(geometry: Geometry) -> Decision:
    spectrum = geometry.spectrum()
    rho = spectrum.best_rho()
    if isinstance(geometry, FeatureGeometry):
        return _decide_on_features(geometry, spectrum, rho)
    return _decide_on_gram(geometry, spectrum, rho)


def _decide_on_features(geometry: FeatureGeometry, spectrum: Spectrum, rho: Tensor) -> Decision:
    history, queries, error = geometry.history, geometry.queries, geometry.error
    assert spectrum.directions is not None
    assert spectrum.outside is not None
    prior, squares = queries.square().sum(-1), history.square().sum(-1)
    inside = spectrum.coordinates * spectrum.inverse_shifted(rho)

    options = []
    for weights in (
        inside @ spectrum.directions + spectrum.outside / rho[..., None],
        (inside * spectrum.resolved[..., None, :]) @ spectrum.directions,
    ):
        norm, energy = weights.square().sum(-1), (weights @ history.mT).square().sum(-1)
        function = Unscaled((weights * queries).sum(-1), norm, energy, norm.sqrt())
        options.append((weights, *function.scaled(prior, squares.sum(-1, keepdim=True), error)))

    dual = spectrum.ridge_weights(rho)
    mass = prior.sqrt() + (dual.abs() @ squares.sqrt()[..., None])[..., 0]
    distance = (queries - dual @ history).norm(dim=-1) + SAFETY * error * mass
    return _decision(options, distance, dual, error)


def _decide_on_gram(geometry: GramGeometry, spectrum: Spectrum, rho: Tensor) -> Decision:
    gram, cross, prior, error = geometry.gram, geometry.cross, geometry.prior, geometry.error
    variances = diagonal(gram).clamp_min(0)

    def function_of(others: Tensor, own: float) -> Unscaled:
        """For own·k(·, x) + Σ others·k(·, xᵢ)."""
        on_history, value = others @ gram + own * cross, (others * cross).sum(-1) + own * prior
        mass = own * prior.sqrt() + (others.abs() @ variances.sqrt()[..., None])[..., 0]
        norm = (others * on_history).sum(-1) + own * value
        return Unscaled(value, norm, on_history.square().sum(-1), mass)

    dual = spectrum.ridge_weights(rho)
    # For a query in the history's span, the first function is lost in rounding; the second is not.
    reach = torch.where(spectrum.resolved, spectrum.values.rsqrt(), 0.0)[..., None, :]
    in_span = (spectrum.coordinates * spectrum.inverse_shifted(rho) * reach) @ spectrum.vectors.mT
    functions, options = [], []
    for others, own in ((-dual, 1.0), (in_span, 0.0)):
        functions.append(function_of(others, own))
        scaled = functions[-1].scaled(prior, variances.sum(-1, keepdim=True), error)
        options.append((torch.nn.functional.pad(others, (0, 1), value=own), *scaled))

    residual = functions[0]
    distance = residual.norm_squared.clamp_min(0) + 2 * SAFETY * error * residual.mass.square()
    return _decision(options, distance.sqrt(), dual, error)


def _decision(
    options: list[tuple[Tensor, Tensor, Tensor]], distance: Tensor, dual: Tensor, error: float
) -> Decision:
    """For any a, g(x) = ⟨g, φ(x) − Σ aᵢφ(xᵢ)⟩ + Σ aᵢg(xᵢ) ≤ that distance + ‖a‖."""
    (first, first_multiple, first_value), (second, second_multiple, second_value) = options
    witness = torch.where(
        (first_value >= second_value)[..., None],
        first * first_multiple[..., None],
        second * second_multiple[..., None],
    )
    ceiling = (distance + dual.norm(dim=-1)) * (1 + SAFETY * error)
    return Decision((first_value > 1) | (second_value > 1), ceiling <= 1, witness)
