"""The Hessian's diagonal on centred columns: for any number of features."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import along_rows, divide, epsilon
from jaxlogit._src.curvature.base import Builder, Preconditioner
from jaxlogit._src.design.factors import level_columns
from jaxlogit._src.execution.control import surely
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.objective import Centring, Objective, Point

_INTERCEPT_TRUST = 1e-2
"""Centring has made the intercept independent of the features, so far more can be counted on."""
_SHARE_ROUNDING = 100
"""In last digits: a factor's shares may be this far from adding up to 1."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Diagonal(Preconditioner):
    centre: Centring
    mean: Array | None
    """Of each feature, if there is an intercept; 0 for that itself."""
    likely: Array
    """1 over the curvature, and 0 where there is none."""
    cautious: Array
    """The same, for the share of it that the bound counts on."""
    unmeasured: Array
    together: tuple[Array, ...] = ()
    """For each factor, 1 over the curvature when all its levels move alike."""
    levels: tuple[int, ...] = field(default=(), metadata={"static": True})

    @classmethod
    def of(
        cls, objective: Objective, moments: tuple[Array, ...], trust: float, terms: Any = 0.0
    ) -> "Diagonal":
        """`trust` is the share of the curvature, of data and `terms`, that the bound counts on."""
        (total, first, second), design, mean, spread = moments, objective.design, None, moments[2]
        if design.intercept:
            mean = along_rows(design.per_column(1.0), first) * first * divide(1, total)
            # The difference cancels, and is rounding below a few epsilons of its terms.
            spread = xp.maximum(second - mean * first, 16 * epsilon() * second)
        spread, ridge = spread + terms, along_rows(objective.penalty.l2, spread)
        counted = along_rows(design.per_column(trust, _INTERCEPT_TRUST), spread) * spread
        likely, cautious = divide(1, spread + ridge), divide(1, counted + ridge)
        plain = cls(objective.centre, mean, likely, cautious, ~(spread + ridge > 0))
        if mean is None or not (levels := design.matrix.levels):
            return plain

        def together(factor: slice) -> Array:
            # The intercept undoes such a move, so the levels' own curvatures say nothing of it.
            share = mean[factor].sum(axis=0)
            curvature = total * share * (1 - share) + ridge[factor].sum(axis=0)
            return divide(curvature > _SHARE_ROUNDING * epsilon() * total, curvature)

        factors = level_columns(design.width, levels)
        return replace(plain, together=tuple(map(together, factors)), levels=levels)

    def within(self, open: Array | None) -> "Diagonal":
        if open is None:
            return self
        return replace(self, likely=open * self.likely, cautious=open * self.cautious, levels=())

    def diagonal(self, shape: tuple[int, ...]) -> Array:
        return divide(1, self.likely)

    def _centred(self, r: Array) -> Array:
        return r if self.mean is None else r - self.mean * r[0]

    def solve(self, r: Array) -> Array:
        centred = self._centred(self.centre(r))
        step = self.likely * centred
        if self.levels:
            factors = level_columns(len(r), self.levels)
            each = zip(factors, self.together, strict=True)
            moved = [
                step[factor] + inverse * centred[factor].sum(axis=0) for factor, inverse in each
            ]
            step = xp.concatenate([step[: factors[0].start], *moved])
        if self.mean is not None:
            step = xp.concatenate([(step[0] - (self.mean * step).sum(axis=0))[None], step[1:]])
        return self.centre(step)

    def bound(self, r: Array) -> Array:
        centred = self._centred(r)
        found = xp.inner(centred, self.cautious * centred) / 2
        if surely(~self.unmeasured.any()):
            return found
        return xp.where((self.unmeasured & (r != 0)).any(), np.inf, found)


def diagonal(objective: Objective) -> Builder:
    def build(point: Point) -> Preconditioner:
        terms = sum(term.diagonal(point.theta) for term in objective.smooth_terms)
        # Collinear columns can leave no more of a diagonal's curvature than its rounding.
        return Diagonal.of(objective, objective.moments_at(point), 8 * epsilon(), terms)

    return build
