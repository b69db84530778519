"""What every kind of preconditioner offers."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.numerics.arrays import along_rows, inner
from jaxlogit._src.numerics.linear_cg import Operator
from jaxlogit._src.problem.objective import Objective, Point

_REACH = 30
"""A coefficient may double, or move typical logits by this much, which saturates any of them."""


class Preconditioner:
    """An approximation `M` of the Hessian at one point: a frozen dataclass and a pytree."""

    combined_rounding: Array | None = None
    """For each aliased column that is left out, the squared rounding of those that make it up."""

    def solve(self, r: Array) -> Array:
        """`M^-1 r`."""
        raise NotImplementedError

    def by_columns(self, r: Array) -> Array:
        """`solve` from the columns' means and spreads alone, for solvers that learn the rest."""
        return self.solve(r)

    def within(self, free: Array | None) -> "Preconditioner":
        """The preconditioner restricted to the `free` parameters, if this kind can be."""
        return self

    def damped(self, damping: Array) -> "Preconditioner":
        """`M + diag(damping)`. Only the kinds that serve kinks and bounds need give it."""
        raise NotImplementedError

    def _diagonal(self, shape: tuple[int, ...]) -> Array:
        """The diagonal of `M`. Only the kinds that serve a penalty with a prox need give it."""
        raise NotImplementedError


Builder = Callable[[Point], Preconditioner]


def damping_for(objective: Objective, theta: Array, residual: Array) -> Array:
    """Levenberg's damping, which keeps each step within reach and vanishes at the optimum.

    A coefficient whose rows are all saturated has a slope but no curvature to bound its step.
    """
    squares = objective.typical_squares()
    sizes = along_rows(jnp.sqrt(jnp.where(squares > 0, squares, 1)), theta)
    logits = _REACH * objective.model._loss_scale(objective.summary.labels) ** 0.5
    return jnp.abs(residual) * sizes / (jnp.abs(theta) * sizes + logits)


def damped_hessian(objective: Objective, point: Point, damping: Array) -> Operator:
    undamped = objective.hessian(point)
    return lambda direction: undamped(direction) + objective.centre(damping * direction)


def likely_gap(gradient: Array, preconditioner: Preconditioner) -> Array:
    """What a Newton step would gain, if the preconditioner were the Hessian."""
    return inner(gradient, preconditioner.solve(gradient)) / 2
