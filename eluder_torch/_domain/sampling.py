"""Feasible points of a box, with plenty on its boundary, where good designs put theirs."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .ascent import nearest_feasible
from .listing import empty_region, level_combinations
from .moves import repaired, tied_levels, uniform
from .region import Region
from .rows import first_occurrences

_VERTEX_SOLVES = 96
_PLENTY = 32  # feasible points among 256 proposals
_MOST_NODES = 2000  # of a search among whole numbers of steps
_MOST_COMBINATIONS = 20_000  # of levels that are listed; with more, chance finds allowed ones


class Sampler:
    """Draws feasible points. Building one proves the linear constraints solvable, or raises."""

    def __init__(self, box: Region, generator: torch.Generator) -> None:
        self._box, self._generator = box, generator
        linear = box.half_spaces()[0]
        self._linear = linear.any(0)  # the columns that enter a linear constraint
        # Levels that enter a linear constraint decide which polytope the other columns lie in.
        # With too many combinations to visit, they are drawn as ranges, and rounded like steps.
        self._tied = tied_levels(box)
        self._combinations = math.prod(len(box.levels[column]) for column in self._tied)
        self._grouped = self._tied if self._combinations <= _VERTEX_SOLVES else []
        rules = box.combinations
        self._ruled = box.mask(rules.involved(c for match in rules.forbidden for c in match))
        self._allowed = self._find_allowed() if rules.forbidden else None
        self._vertices = self._find_vertices() if len(linear) else []
        self._anchors = self._find_anchors()

    def draw(self, count: int) -> Tensor:
        """About `count` different feasible points, and at least one."""
        box, found = self._box, [self._anchors]
        for attempt in range(8):
            tried = self._propose(4 * count if attempt else count)
            if len(self._anchors) > 1:
                mixed = self._repaired(self._mixtures(self._anchors, count // 4 + 1))
                tried = torch.cat([tried, mixed])
            found.append(tried[box.contains(tried)])
            if sum(map(len, found)) >= count // 2:
                break
        points = torch.cat(found)
        if len(points) == 0:
            raise ValueError(
                "The box's region looks empty: neither sampling nor an optimiser found a point "
                "that meets its constraints. A point is allowed where constraint(x) ≤ 0."
            )
        return self._shuffled(points[first_occurrences(points)])[:count]

    def _find_allowed(self) -> Tensor | None:
        """The combinations of levels that are not forbidden, which may be too rare to hit."""
        box, rest = self._box, self._box.combinations.rest.tolist()
        others = {column: rest[column] for column in range(box.dim) if not self._ruled[column]}
        allowed = level_combinations(box.holding(others), _MOST_COMBINATIONS)
        if allowed is not None and len(allowed) == 0:
            raise empty_region("every combination of its levels is forbidden")
        return allowed

    def _find_anchors(self) -> Tensor:
        """An optimiser reaches a curved boundary, and a region too small to hit by chance."""
        box = self._box
        found = [box.lower.new_empty(0, box.dim)]
        if self._vertices and (box.grids or box.at_most or self._tied != self._grouped):
            found.append(self._rare_points())
        if box.constraint is not None and box.ranged.any():
            tried = torch.cat([*found, self._shuffled(self._propose(256))])
            inside = box.contains(tried)
            # Such solves are slow, and often fail on the wrong columns, so are kept for need.
            spared = (box.grids or box.at_most or box.log) and inside.sum() >= _PLENTY
            outside = tried[~inside][: 4 if spared else 16 + 4 * box.dim]
            found += [nearest_feasible(box, point) for point in outside]
        return torch.cat(found)

    def _rare_points(self) -> Tensor:
        """Where rounding seldom meets the linear constraints, solve for whole steps."""
        box, found = replace(self._box, constraint=None), self._propose(256)
        if box.contains(found).sum() >= _PLENTY:
            return found[:0]
        solved = (
            self._vertex(box.lower, box.upper, exact=True) for _ in range(_VERTEX_SOLVES // 6)
        )
        found = repaired(box, torch.stack([found[0], *(v for v in solved if v is not None)]))
        return found[self._box.contains(found)]

    def _repaired(self, points: Tensor) -> Tensor:
        box = self._box
        if not (box.grids or box.at_most or box.log or self._tied or box.combinations.only_with):
            return points
        priority, dither = uniform(points.expand(2, -1, -1), self._generator)
        return repaired(box, points, priority, 0.998 * (dither - 0.5))

    def _shuffled(self, points: Tensor) -> Tensor:
        return points[torch.randperm(len(points), generator=self._generator).to(points.device)]

    def _uniform(self, *shape: int) -> Tensor:
        return uniform(self._box.lower[0].expand(shape), self._generator)

    def _propose(self, count: int) -> Tensor:
        box = self._box
        # For a range of 2**28 up to 2**32, randint's stream depends on the release of torch.
        seed = int(torch.randint(2**62, (), generator=self._generator)) % 2**31
        unit = torch.quasirandom.SobolEngine(box.dim, scramble=True, seed=seed)
        # Stretched past the box and clamped, so that faces, edges and corners are all hit.
        stretch = 1.1 + (self._uniform(count, 1) ** 4) * box.dim**2 / 2
        spread = (unit.draw(count, dtype=torch.float64).to(box.lower.device) - 0.5) * stretch + 0.5
        points = box.between(box.lower, box.upper, spread.clamp(0, 1))
        if self._vertices:
            share = math.ceil(count / len(self._vertices))
            mixed = torch.cat([self._mixtures(corners, share) for corners in self._vertices])
            # Columns outside every constraint keep their even spread.
            mixed = torch.where(self._linear, mixed, points[torch.arange(len(mixed)) % count])
            points = torch.cat([mixed, points])
        for column, values in box.levels.items():
            rows = slice(-count if column in self._tied else 0, None)
            picks = (self._uniform(len(points[rows])) * len(values)).long()
            points[rows, column] = values[picks]
        if self._allowed is not None:
            others = self._allowed[(self._uniform(len(points)) * len(self._allowed)).long()]
            points = others.where(
                box.combinations.is_forbidden(points)[:, None] & self._ruled, points
            )
        return self._repaired(points.clamp(box.lower, box.upper))

    def _mixtures(self, corners: Tensor, count: int) -> Tensor:
        """Random convex combinations of a few vertices each."""
        most = min(
            len(corners), int(self._box.ranged.sum()) + len(self._tied) - len(self._grouped) + 1
        )
        used = (self._uniform(count, 1) ** 0.5 * most).long() + 1
        chosen = self._uniform(count, len(corners)).topk(most).indices
        weights = -self._uniform(count, most).clamp_min(1e-300).log()
        weights *= torch.arange(most, device=used.device) < used
        # As offsets from one vertex, so that columns they all share stay exact.
        weights /= weights.sum(1, keepdim=True)
        return corners[0] + ((corners[chosen] - corners[0]) * weights[..., None]).sum(1)

    def _find_vertices(self) -> list[Tensor]:
        """Vertices of the feasible polytope, one group for each combination of tied levels."""
        box = self._box
        groups: dict[tuple[float, ...], list[Tensor]] = {}
        for _ in range(min(_VERTEX_SOLVES, 8 * self._combinations) if self._grouped else 1):
            vertex = self._vertex(box.lower, box.upper)
            if vertex is None:
                raise empty_region("no point meets its bounds, levels and linear constraints")
            groups.setdefault(tuple(vertex[self._grouped].tolist()), [vertex])
        for group in groups.values():
            lower, upper = box.lower.clone(), box.upper.clone()
            lower[self._grouped] = upper[self._grouped] = group[0][self._grouped]
            solves = max(4, min(_VERTEX_SOLVES, 12 * box.dim) // len(groups))
            group += [v for _ in range(solves) if (v := self._vertex(lower, upper)) is not None]
        return [torch.stack(group).unique(dim=0) for group in groups.values()]

    def _vertex(self, lower: Tensor, upper: Tensor, *, exact: bool = False) -> Tensor | None:
        """Minimise a random linear function; each grouped level has a 0/1 variable of its own.

        If `exact`, steps are whole, and all tied levels and columns of `at_most` have one too.
        """
        from scipy.optimize import Bounds, LinearConstraint, milp

        box = self._box
        # x = origin + basis·u, with every u from 0 to `most`.
        origin, span = lower.clone(), upper - lower
        open_levels = [c for c in (self._tied if exact else self._grouped) if span[c] > 0]
        origin[open_levels], span[open_levels] = 0.0, 0.0
        unit = torch.eye(box.dim).to(span)
        blocks = [unit[:, column, None] * box.levels[column] for column in open_levels]
        counted = list(box.at_most[0]) if exact and box.at_most else []
        basis = torch.cat([span.diag(), *blocks, 0 * unit[:, counted]], 1)
        widths = [box.dim, *(block.shape[1] for block in blocks), len(counted)]
        owner = np.repeat(range(-1, len(blocks) + 1), widths)
        most, whole = np.ones(len(owner)), owner >= 0
        for column, step in box.steps.items() if exact else ():
            basis[column, column], whole[column] = step, True
            most[column] = round(span[column].item() / step)

        constraints = [LinearConstraint(1.0 * (owner == i), 1, 1) for i in range(len(blocks))]
        for (matrix, right), equal in ((box.equalities, True), (box.inequalities, False)):
            if len(right):
                scale = (matrix @ basis).abs().amax(1).clamp_min(1e9 * box.slack(matrix) + 1e-300)
                rows = (matrix @ basis / scale[:, None]).cpu().numpy()
                limit = ((right - matrix @ origin) / scale).cpu().numpy()
                constraints.append(LinearConstraint(rows, limit if equal else -np.inf, limit))
        if counted and box.at_most:
            reach = (upper - box.unused)[counted].clamp_min(1e-300)
            rows = (basis[counted] / reach[:, None]).cpu().numpy()
            rows[:, -len(counted) :] = -np.eye(len(counted))
            limit = ((box.unused - origin)[counted] / reach).cpu().numpy()
            constraints.append(LinearConstraint(rows, -np.inf, limit))
            constraints.append(LinearConstraint(1.0 * (owner == len(blocks)), 0, box.at_most[1]))
        costs = (self._uniform(len(owner)).cpu().numpy() - 0.5) * np.where(owner < 0, 1, 100)
        found = milp(
            costs / most.clip(1),
            constraints=constraints,
            bounds=Bounds(0, most),
            integrality=whole,
            options={"node_limit": _MOST_NODES, "mip_rel_gap": 0.5} if exact else {},
        )
        if exact and found.status == 2:
            raise empty_region("no point meets its levels, steps, at_most and linear constraints")
        if found.x is None:
            return None
        solution = np.where(whole, found.x.round(), found.x)
        vertex = (origin + basis @ torch.from_numpy(solution).to(basis)).clamp(lower, upper)
        unused = [
            c for c, on in zip(counted, solution[owner == len(blocks)], strict=True) if not on
        ]
        vertex[unused] = lower[unused]
        return vertex
