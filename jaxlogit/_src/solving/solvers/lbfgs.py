"""Limited-memory BFGS (Nocedal and Wright, Numerical Optimization, section 7.2)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.numerics.arrays import diagonal_of, divide, inner, integer, matmul, pick
from jaxlogit._src.numerics.linear_cg import Operator
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solving.curvature.base import Preconditioner
from jaxlogit._src.solving.solvers.base import Problem, Solver, Step
from jaxlogit._src.solving.solvers.line_search import line_search

_MEMORY = 10
"""The usual choice: more pairs cost more at each step, and seldom save one."""


_LARGE = 2**18
"""With more parameters the pairs are kept in float32, since they take most of a fit's memory."""


class _Memory(NamedTuple):
    """A row for each of the last steps. An empty place has zeros in `inverse`."""

    steps: Array
    changes: Array
    """The change in the gradient over each step."""
    inverse: Array
    """The inverse of `steps @ changes.T`, less the products of a step with an older change."""
    newest: Array
    """The place of the last step. The places are used in turn, so no row is ever moved."""

    def with_pair(self, step: Array, change: Array, keeps: Array) -> "_Memory":
        """Add a pair, or a blank if its curvature is not positive. Unless `keeps`, clear all."""
        step, change = (a.ravel().astype(self.steps.dtype) for a in (step, change))
        place = (self.newest + 1) % _MEMORY
        steps, changes = _put(self.steps, step, place), _put(self.changes, change, place)
        products, is_new = matmul(steps, change), jnp.arange(_MEMORY) == place
        older = jnp.where(is_new | is_new[:, None], 0, self.inverse)
        column = jnp.where(is_new, 1, -matmul(older, products)) * divide(1, pick(products, place))
        inverse = jnp.where(is_new, column[:, None], older)
        return _Memory(steps, changes, jnp.where(keeps, inverse, 0), place)


def _put(rows: Array, row: Array, place: Array) -> Array:
    return lax.dynamic_update_index_in_dim(rows, row, place, 0, allow_negative_indices=False)


@dataclass(frozen=True)
class LBFGS(Solver):
    """Limited-memory BFGS, which learns the curvature from its last 10 steps.

    It starts from the columns' means and spreads, so their units do not matter.
    """

    def init(self, problem: Problem, point: Point) -> _Memory:
        size = point.theta.size
        zeros = jnp.zeros((_MEMORY, size), point.theta.dtype if size <= _LARGE else np.float32)
        return _Memory(zeros, zeros, jnp.zeros((_MEMORY, _MEMORY), zeros.dtype), integer(0))

    def step(
        self, problem: Problem, point: Point, state: _Memory, preconditioner: Preconditioner
    ) -> Step:
        direction = -_inverse_times(state, point.gradient, self._first_guess(preconditioner))
        after, moved = line_search(problem, point, direction)
        memory = state.with_pair(after.theta - point.theta, after.gradient - point.gradient, moved)
        return Step(after, memory, moved)

    def _first_guess(self, preconditioner: Preconditioner) -> Operator:
        return preconditioner.by_columns


@dataclass(frozen=True)
class PreconditionedLBFGS(LBFGS):
    """L-BFGS from the driver's best preconditioner: the default on large problems."""

    def _first_guess(self, preconditioner: Preconditioner) -> Operator:
        return preconditioner.solve


def _inverse_times(memory: _Memory, gradient: Array, first_guess: Operator) -> Array:
    """The two-loop recursion, with each loop as one product (Byrd, Nocedal and Schnabel, 1994)."""
    steps, changes, inverse, place = memory
    change, diagonal = pick(changes, place), diagonal_of(inverse)
    shares = matmul(inverse, matmul(steps, gradient.ravel().astype(steps.dtype)))
    rest = gradient.ravel() - matmul(shares, changes)
    both = jax.vmap(first_guess)(jnp.stack([rest, change]).reshape(2, *gradient.shape))
    guess, newest = both.reshape(2, -1)
    # The first guess is scaled to the curvature that the newest step has met.
    stiffness = inner(change, newest) * pick(diagonal, place)
    guess = guess / jnp.where(stiffness > 0, stiffness, 1)
    seen = matmul(changes, guess.astype(steps.dtype))
    back = matmul(divide(shares, diagonal) - seen, inverse)
    return (guess + matmul(back, steps)).reshape(gradient.shape)
