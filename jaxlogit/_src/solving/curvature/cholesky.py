"""Cholesky factors of the Hessian, one a class."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.numerics.arrays import (
    cross,
    diagonal_matrix,
    diagonal_of,
    divide,
    einsum,
    matmul,
)
from jaxlogit._src.numerics.matrices.whitening import damped_factor
from jaxlogit._src.problem.models.centring import Centring
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solving.curvature.base import Builder, Preconditioner

_DAMPING = 0.1
"""Far from the optimum, a class whose rows look saturated would take far too long a step."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cholesky(Preconditioner):
    """`M^-1 = factor @ factor.T`, over `theta.ravel()`. A direction left out has a zero column."""

    centre: Centring
    factor: Array
    combined_rounding: Array | None = None

    def solve(self, r: Array) -> Array:
        step = matmul(self.factor, cross(self.factor, self.centre(r).ravel()))
        return self.centre(step.reshape(r.shape))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ClassBlocks(Preconditioner):
    """The Hessian without any coupling between classes: one factor a class."""

    centre: Centring
    factors: Array

    def solve(self, r: Array) -> Array:
        whitened = einsum("jc,cjb->cb", self.centre(r), self.factors)
        return self.centre(einsum("cjb,cb->jc", self.factors, whitened))


def by_class(objective: Objective) -> Builder:
    """One factor a class, for a dense X. `objective` may be a sample of the one that is solved."""

    def build(point: Point) -> Preconditioner:
        blocks = objective.design.gram(objective.curvature_at(point).variance)
        ridge = diagonal_matrix(objective.penalty.l2)
        if not objective.model.logit_shape:
            return Cholesky(objective.centre, damped_factor(blocks + ridge))
        total = blocks.sum(axis=0)
        distance = jnp.sqrt(divide(point.gradient.T**2, diagonal_of(total + ridge)).sum())
        blocks += _DAMPING * distance * total + ridge
        return ClassBlocks(objective.centre, jax.vmap(damped_factor)(blocks))

    return build
