"""Limited-memory BFGS (Nocedal and Wright, Numerical Optimization, algorithm 7.4)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import divide, inner
from jaxlogit._src.curvature.base import Operator, Preconditioner
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solvers.base import Problem, Solver, Step
from jaxlogit._src.solvers.line_search import line_search

_MEMORY = 10


class _Pairs(NamedTuple):
    """The latest steps, newest first. An empty place has a weight of 0."""

    steps: Array
    gradient_changes: Array
    weights: Array


@jax.tree_util.register_static
@dataclass(frozen=True)
class LBFGS(Solver):
    """Limited-memory BFGS, which learns the curvature from its last 10 steps.

    It starts from the columns' means and spreads, so their units do not matter.
    """

    def init(self, problem: Problem, point: Point) -> _Pairs:
        empty = jnp.zeros((_MEMORY, *point.theta.shape), point.theta.dtype)
        return _Pairs(empty, empty, jnp.zeros(_MEMORY, empty.dtype))

    def step(
        self, problem: Problem, point: Point, state: _Pairs, preconditioner: Preconditioner
    ) -> Step:
        direction = _two_loops(state, -point.gradient, self._first_guess(preconditioner))
        after, moved = line_search(problem, point, direction)
        step, change = after.theta - point.theta, after.gradient - point.gradient
        newest = _Pairs(step, change, divide(1, inner(step, change)))
        pairs = jax.tree.map(lambda new, old: jnp.concatenate([new[None], old[:-1]]), newest, state)
        return Step(after, pairs._replace(weights=jnp.where(moved, pairs.weights, 0)), moved)

    def _first_guess(self, preconditioner: Preconditioner) -> Operator:
        return preconditioner.by_columns


@jax.tree_util.register_static
@dataclass(frozen=True)
class PreconditionedLBFGS(LBFGS):
    """L-BFGS from the driver's best stand-in for the Hessian: the default on large problems."""

    def _first_guess(self, preconditioner: Preconditioner) -> Operator:
        return preconditioner.solve


def _two_loops(pairs: _Pairs, vector: Array, first_guess: Operator) -> Array:
    def peel(vector: Array, pair: _Pairs) -> tuple[Array, Array]:
        share = pair.weights * inner(pair.steps, vector)
        return vector - share * pair.gradient_changes, share

    def restore(vector: Array, item: tuple[_Pairs, Array]) -> tuple[Array, None]:
        pair, share = item
        seen = pair.weights * inner(pair.gradient_changes, vector)
        return vector + (share - seen) * pair.steps, None

    vector, shares = lax.scan(peel, vector, pairs)
    change = pairs.gradient_changes[0]
    vector, guessed = jax.vmap(first_guess)(jnp.stack([vector, change]))
    stiffness = pairs.weights[0] * inner(change, guessed)
    vector = vector / jnp.where(stiffness > 0, stiffness, 1)
    return lax.scan(restore, vector, (pairs, shares), reverse=True)[0]
