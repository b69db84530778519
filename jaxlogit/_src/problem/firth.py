"""Firth's bias reduction: the likelihood times Jeffreys' prior (Biometrika 80, 1993)."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics.factorizations import inverse_cholesky
from jaxlogit._src.basics.model import Model
from jaxlogit._src.design.dense import Dense
from jaxlogit._src.design.whitening import whiten
from jaxlogit._src.execution.kernels import Found, kernel
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.rows import Rows, add_offset


class _Prior(NamedTuple):
    model: Model
    matrix: Dense
    rows: Rows
    weight: Array
    basis: Array
    stretch: Array
    """From the user's units to the basis, which is triangular. It is 0 for an aliased column."""

    def value(self, theta: Array) -> Array:
        weights, y, offset = self.rows
        curvature = self.model.curvature(add_offset(self.matrix.times(theta), offset), y)
        information, kept = self.matrix.gram(weights * curvature, self.basis), self.stretch > 0
        root = 1 / jnp.diagonal(inverse_cholesky(information + jnp.diag(~kept)))
        in_user_units = root * jnp.sqrt(self.weight) / jnp.where(kept, self.stretch, 1)
        return -jnp.sum(kept * jnp.log(in_user_units)) / self.weight


@kernel
def _value_and_gradient(prior: _Prior, theta: Array) -> Found:
    return Found(sums=jax.value_and_grad(prior.value)(theta))


@kernel
def _hessian_times(prior: _Prior, theta: Array, direction: Array) -> Found:
    return Found(sums=jax.jvp(jax.grad(prior.value), (theta,), (direction,))[1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FirthObjective(Objective):
    """J less `log(det(information)) / (2 * total weight)`, which always has a finite optimum."""

    basis: Array
    """The information is formed in this basis, where it is well conditioned."""

    has_prior = True

    @classmethod
    def of(cls, plain: Objective) -> "FirthObjective":
        design, weights = xp.stop_gradient((plain.design, plain.rows.weights))
        basis = whiten(partial(design.gram, weights), xp.zeros(design.width)).vectors
        return cls(**vars(plain), basis=xp.rounded(basis))

    def _prior(self) -> _Prior:
        design = self.design
        stretch = xp.abs(xp.diagonal(self.basis)) * design.per_column(design.scale, 1.0)
        basis, stretch = design.widen(self.basis, 0, 1), design.widen(stretch)
        return _Prior(self.model, design.matrix, self.rows, self.tally.weight, basis, stretch)

    def evaluate(self, theta: Array) -> Point:
        point = super().evaluate(theta)
        value, gradient = _value_and_gradient(self._prior(), self.design.widen(point.theta)).sums
        gradient = point.gradient + self.design.trim(gradient)
        return point._replace(value=point.value + value, gradient=gradient)

    def prior_hessian_times(self, point: Point, direction: Array) -> Array:
        at, along = map(self.design.widen, (point.theta, direction))
        own = self.design.trim(_hessian_times(self._prior(), at, along).sums)
        return own + super().prior_hessian_times(point, direction)

    def base_rate(self) -> Array:
        """Half a row of each class keeps the start finite, as it does the optimum."""
        weight = self.tally.weight
        tally = self.tally._replace(labels=(weight * self.tally.labels + 0.5) / (weight + 1))
        return Objective.base_rate(replace(self, tally=tally))
