"""Limited-memory BFGS (Nocedal and Wright, Numerical Optimization, algorithm 7.4)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

from jaxlogit._src.basics.arrays import divide
from jaxlogit._src.basics.linear_cg import Operator
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.execution import queues
from jaxlogit._src.execution.control import both, surely
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solvers.base import Problem, Solver, Step
from jaxlogit._src.solvers.line_search import line_search

_MEMORY = 10
"""The usual choice: more pairs cost more at each step, and seldom save one."""


class _Pair(NamedTuple):
    """A step taken. An empty place in the memory has a weight of 0."""

    step: Array
    gradient_change: Array
    weight: Array


@dataclass(frozen=True)
class LBFGS(Solver):
    """Limited-memory BFGS, which learns the curvature from its last 10 steps.

    It starts from the columns' means and spreads, so their units do not matter.
    """

    def init(self, problem: Problem, point: Point) -> Any:
        zeros = xp.zeros(point.theta.shape)
        return queues.filled(_Pair(zeros, zeros, xp.real(0)), _MEMORY)

    def step(
        self, problem: Problem, point: Point, state: Any, preconditioner: Preconditioner
    ) -> Step:
        direction = _two_loops(state, -point.gradient, self._first_guess(preconditioner))
        after, moved = line_search(problem, point, direction)
        step, change = after.theta - point.theta, after.gradient - point.gradient
        pairs = queues.push(_Pair(step, change, divide(1, xp.inner(step, change))), state)
        return Step(after, queues.each(lambda p: p._replace(weight=p.weight * moved), pairs), moved)

    def _first_guess(self, preconditioner: Preconditioner) -> Operator:
        return preconditioner.by_columns


@dataclass(frozen=True)
class PreconditionedLBFGS(LBFGS):
    """L-BFGS from the driver's best stand-in for the Hessian: the default on large problems."""

    def _first_guess(self, preconditioner: Preconditioner) -> Operator:
        return preconditioner.solve


def _two_loops(pairs: Any, vector: Array, first_guess: Operator) -> Array:
    def peel(vector: Array, pair: _Pair) -> tuple[Array, Array]:
        if surely(pair.weight == 0):
            return vector, pair.weight
        share = pair.weight * xp.inner(pair.step, vector)
        return vector - share * pair.gradient_change, share

    def restore(vector: Array, pair: _Pair, share: Array) -> tuple[Array, None]:
        if surely(pair.weight == 0):
            return vector, None
        seen = pair.weight * xp.inner(pair.gradient_change, vector)
        return vector + (share - seen) * pair.step, None

    vector, shares = queues.scan(peel, vector, pairs)
    newest = queues.newest(pairs)
    vector, guessed = both(first_guess, vector, newest.gradient_change)
    stiffness = newest.weight * xp.inner(newest.gradient_change, guessed)
    vector = vector / xp.where(stiffness > 0, stiffness, 1)
    return queues.scan(restore, vector, pairs, shares, reverse=True)[0]
