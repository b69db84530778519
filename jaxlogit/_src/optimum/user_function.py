"""A user's own function as a problem for the solvers, judged by its gradient's norm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxlogit._src.basics.arrays import cross, divide, epsilon, matmul
from jaxlogit._src.basics.factorizations import few_at_a_time
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.problem.objective import Hessian, Point
from jaxlogit._src.stopping.certificate import Verdict


@dataclass(frozen=True)
class UserFunction:
    function: Callable[[Any], Array]
    as_tree: Callable[[Array], Any]

    convex = False

    def from_tree(self, tree: Any) -> Array:
        return ravel_pytree(tree)[0]

    def _value(self, theta: Array) -> Array:
        return self.function(self.as_tree(theta))

    def evaluate(self, theta: Array) -> Point:
        value, gradient = lax.stop_gradient(jax.value_and_grad(self._value)(theta))
        return Point(theta, value.astype(theta.dtype), gradient)

    def hessian(self, point: Point) -> Hessian:
        def times(v: Array) -> tuple[Array, None]:
            return lax.stop_gradient(jax.jvp(jax.grad(self._value), (point.theta,), (v,))[1]), None

        return times

    def no_scaling(self, point: Point) -> Preconditioner:
        return Preconditioner(lambda r: r, jnp.linalg.norm)

    def newton_scaling(self, point: Point) -> Preconditioner:
        """The Hessian with its eigenvalues made positive, so that every step descends."""
        hessian = lax.stop_gradient(jax.hessian(self._value)(point.theta))
        diagonal = jnp.abs(jnp.diagonal(hessian))
        scale = jnp.where(diagonal > 0, jnp.sqrt(divide(1, diagonal)), 1)
        values, vectors = few_at_a_time(jnp.linalg.eigh, scale[:, None] * hessian * scale)
        values = jnp.maximum(jnp.abs(values), 10 * epsilon(values))
        basis = scale[:, None] * vectors
        return Preconditioner(lambda r: matmul(basis, cross(basis, r) / values), jnp.linalg.norm)


@dataclass(frozen=True)
class GradientNorm:
    tol: Array

    def goal(self, point: Point) -> Array:
        return self.tol

    def estimate(self, point: Point, preconditioner: Preconditioner, cautious: bool) -> Array:
        return jnp.linalg.norm(point.gradient)

    def examine(self, point: Point, preconditioner: Preconditioner, wanted: Array) -> Verdict:
        norm = jnp.linalg.norm(point.gradient)
        solved = norm <= self.tol
        return Verdict.unexamined(point)._replace(gap=norm, solved=solved, finished=solved)
