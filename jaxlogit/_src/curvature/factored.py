"""Cholesky factors of the Hessian, one a class, from all rows or from a sample of them."""

from dataclasses import dataclass, field
from functools import partial

import jax
import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import along_rows, epsilon, norm
from jaxlogit._src.curvature.base import Builder, Preconditioner
from jaxlogit._src.curvature.sampling import draw_rows, row_importance
from jaxlogit._src.design.design import take_rows
from jaxlogit._src.design.whitening import Whitening, least_damped, whiten
from jaxlogit._src.execution.control import vmap
from jaxlogit._src.execution.kernels import cheap_row_map
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.objective import Centring, Objective, Point

# The Hessian is taken to be at least this share of its stand-in.
EXACT_TRUST, _SAMPLED_TRUST = 0.5, 0.05
_BY_CLASS_TRUST = 1e-3
"""Of the data's curvature alone. The coupling that is left out cancels much of it."""
_DAMPING = 0.1
"""Far from the optimum, a direction whose rows look saturated would take a wild step."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factor(Preconditioner):
    """`M^-1 = factor @ factor.T`, over `theta.ravel()`."""

    centre: Centring
    factor: Array
    trust: float = field(metadata={"static": True})

    def solve(self, r: Array) -> Array:
        step = xp.matmul(self.factor, xp.cross(self.factor, self.centre(r).ravel()))
        return self.centre(step.reshape(r.shape))

    def bound(self, r: Array) -> Array:
        whitened = xp.cross(self.factor, self.centre(r).ravel())
        return xp.inner(whitened, whitened) / (2 * self.trust)


def has_digits(inflation: Array) -> Array:
    """Whether a Gram matrix, as the columns give it, is right to a few percent in any direction."""
    return inflation * epsilon() < 1e-3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ClassBlocks(Preconditioner):
    """Softmax's Hessian without its coupling between classes: one factor a class."""

    centre: Centring
    likely: Array
    cautious: Array

    def _whiten(self, factors: Array, r: Array) -> Array:
        return xp.matmul(self.centre(r).T[:, None, :], factors)

    def solve(self, r: Array) -> Array:
        return self.centre(
            xp.matmul(self.likely, self._whiten(self.likely, r).swapaxes(1, 2))[:, :, 0].T
        )

    def bound(self, r: Array) -> Array:
        return (self._whiten(self.cautious, r) ** 2).sum() / 2


def by_class(objective: Objective, sample: int) -> Builder:
    """From a `sample` of so many rows, if it is not 0."""
    importance = row_importance(objective, sample) if sample else None

    def build(point: Point) -> Preconditioner:
        design, (variance, total, _) = objective.design, objective.curvature_at(point)
        gram, draft = partial(design.gram, total), None
        if sample:
            rows, boost = draw_rows(_chance(total, objective.rows.weights, importance), sample)
            design = design.take(rows)
            variance, total = (_boosted(take_rows(a, rows), boost) for a in (variance, total))
            draft = design.gram(total)
        basis = whiten(gram, objective.penalty.l2, draft)
        if objective.model.coupled:
            return _class_blocks(objective, point, basis, design.gram(variance, basis.vectors))
        trust = _SAMPLED_TRUST if sample else EXACT_TRUST
        return Factor(objective.centre, basis.vectors, trust)

    return build


@cheap_row_map
def _chance(variance: Array, weights: Array, importance: Array) -> Array:
    # A saturated row may still be all the curvature that a rare column has.
    return (variance + 0.3 * weights * variance.sum()) * importance


def _boosted(variance: Array, boost: Array) -> Array:
    return along_rows(boost, variance) * (np.asarray(variance) if xp.on_host else variance)


def _ridge(objective: Objective, basis: Array) -> Array:
    return xp.cross(basis, objective.penalty.hessian_times(basis))


def _class_blocks(
    objective: Objective, point: Point, whitening: Whitening, data: Array
) -> Preconditioner:
    """Factored in a basis that has made the features well conditioned."""
    basis, (width, k) = whitening.vectors, objective.shape
    floor = _DAMPING * norm(xp.cross(basis, point.gradient)) * xp.eye(width)
    both = xp.concatenate([data + floor, _BY_CLASS_TRUST * data]) + _ridge(objective, basis)
    factors = xp.matmul(basis, vmap(lambda matrix: least_damped(matrix)[0], both))
    return ClassBlocks(objective.centre, factors[:k], factors[k:])
