"""Preconditioners from the curvature that a point's own pass added up."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import cross, epsilon, inner, matmul
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.curvature.diagonal import column_scaling
from jaxlogit._src.curvature.factored import from_factor
from jaxlogit._src.design import Design
from jaxlogit._src.design.whitening import damped_inverse_factor, whiten
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.streaming.objective import StreamObjective

_COUPLED_TRUST = 0.1


@dataclass(frozen=True)
class _KnownMoments(Design):
    """Its weights are the moments themselves."""

    def moments(self, weights: Any) -> tuple[Array, Array]:
        return weights


def by_diagonal(objective: StreamObjective, point: Point) -> Preconditioner:
    design = _KnownMoments(**vars(objective.design))
    return column_scaling(replace(objective, design=design), point.logits, 8 * epsilon(point.theta))


class _Grams:
    """All that `whiten` asks of a design. Only a nearly singular Hessian costs further passes."""

    def __init__(self, objective: StreamObjective, point: Point) -> None:
        self._objective, self._point = objective, point
        self.width = objective.design.width
        self.refined = False

    def gram(self, _: Array, basis: Array) -> Array:
        matrices = self._point.logits
        if not np.array_equal(basis, np.eye(self.width)):
            matrices, self.refined = self._objective.hessian_in(basis, self._point), True
        return jnp.asarray(np.einsum("gcicj->ij", matrices))


def by_factors(objective: StreamObjective, point: Point) -> Preconditioner:
    grams: Any = _Grams(objective, point)
    basis = whiten(grams, objective.weights, objective.penalty.l2)
    if point.theta.ndim == 1:
        return from_factor(objective, basis, 0.5)

    # The basis has made the features well conditioned. What is left is between the classes.
    if grams.refined:
        matrices = objective.hessian_in(basis, point)
    else:
        wide = np.asarray(basis, float)
        matrices = jnp.asarray(
            np.einsum("gcidj,ia,jb->gcadb", point.logits, wide, wide, optimize=True)
        )
    groups, classes, width = matrices.shape[:3]
    ridge = jnp.kron(jnp.eye(classes), cross(basis, objective.penalty.hessian_times(basis)))
    factors = jnp.stack([damped_inverse_factor(m.reshape(ridge.shape) + ridge) for m in matrices])

    def solve(r: Array) -> Array:
        rotated = cross(objective.centre(r), basis).reshape(groups, -1, 1)
        step = matmul(factors, matmul(factors.mT, rotated))
        return objective.centre(matmul(basis, step.reshape(-1, width).T))

    return Preconditioner(solve, lambda r: inner(r, solve(r)) / (2 * _COUPLED_TRUST))
