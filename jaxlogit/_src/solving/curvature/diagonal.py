"""The Hessian's diagonal on centred columns: for any number of features."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.numerics.arrays import along_rows, divide
from jaxlogit._src.numerics.matrices.factors import level_columns
from jaxlogit._src.problem.models.centring import Centring
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solving.curvature.base import Builder, Preconditioner

_SHARE_ROUNDING = 100
"""A factor's shares may be this many epsilons from adding up to 1."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Diagonal(Preconditioner):
    centre: Centring
    mean: Array | None
    """Each feature's weighted mean, and 0 for the intercept; or None without an intercept."""
    inverse: Array
    """1 over the curvature, and 0 where there is none."""
    together: tuple[Array, ...] = ()
    """For each factor, 1 over the curvature when all its levels move alike."""
    levels: tuple[int, ...] = field(default=(), metadata={"static": True})

    @classmethod
    def of(
        cls, objective: Objective, moments: tuple[Array, ...], terms: Array | float = 0.0
    ) -> "Diagonal":
        """Build it from `Design.moments` of the rows' curvatures, and any `terms`' diagonal."""
        (total, first, second), design, mean, spread = moments, objective.design, None, moments[2]
        epsilon = float(jnp.finfo(objective.curvature_dtype).eps)
        if design.intercept:
            mean = along_rows(design.per_column(1.0), first) * first
            mean *= divide(1, total + objective.penalty.l2[0])
            # The difference cancels, and is rounding below a few epsilons of its terms.
            spread = jnp.maximum(second - mean * first, 16 * epsilon * second)
        spread, ridge = spread + terms, along_rows(objective.penalty.l2, spread)
        by_column = cls(objective.centre, mean, divide(1, spread + ridge))
        if mean is None or not (levels := design.matrix.levels):
            return by_column

        def together(factor: slice) -> Array:
            # The intercept undoes such a move, so the levels' own curvatures say nothing of it.
            share = mean[factor].sum(axis=0)
            curvature = total * share * (1 - share) + ridge[factor].sum(axis=0)
            return divide(curvature > _SHARE_ROUNDING * epsilon * total, curvature)

        factors = level_columns(design.width, levels)
        return replace(by_column, together=tuple(map(together, factors)), levels=levels)

    def within(self, free: Array | None) -> "Diagonal":
        if free is None:
            return self
        return replace(self, inverse=free * self.inverse, levels=())

    def damped(self, damping: Array) -> "Diagonal":
        return replace(self, inverse=divide(1, divide(1, self.inverse) + damping))

    def _diagonal(self, shape: tuple[int, ...]) -> Array:
        return divide(1, self.inverse)

    def _centred(self, r: Array) -> Array:
        return r if self.mean is None else r - self.mean * r[0]

    def solve(self, r: Array) -> Array:
        centred = self._centred(self.centre(r))
        step = self.inverse * centred
        if self.levels:
            factors = level_columns(len(r), self.levels)
            each = zip(factors, self.together, strict=True)
            moved = [
                step[factor] + inverse * centred[factor].sum(axis=0) for factor, inverse in each
            ]
            step = jnp.concatenate([step[: factors[0].start], *moved])
        if self.mean is not None:
            step = jnp.concatenate([(step[0] - (self.mean * step).sum(axis=0))[None], step[1:]])
        return self.centre(step)


def diagonal(objective: Objective) -> Builder:
    def build(point: Point) -> Preconditioner:
        terms = sum(term.diagonal(point.theta) for term in objective.smooth_terms)
        return Diagonal.of(objective, objective.moments_at(point), terms)

    return build
