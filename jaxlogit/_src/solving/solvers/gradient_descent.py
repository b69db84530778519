"""Gradient descent, exactly as in the textbook."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.execution.manual_axes import call_user
from jaxlogit._src.numerics.arrays import as_float, divide
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solving.curvature.base import Preconditioner
from jaxlogit._src.solving.solvers.base import Problem, Solver, Step


@dataclass(frozen=True)
class GradientDescent(Solver):
    """`theta <- theta - learning_rate * grad J`, on your own parameters, from zeros.

    `learning_rate` is a number, which may be traced, or an optax schedule. With `normalize`,
    each step has the length `learning_rate`, along `grad J / |grad J|`.
    """

    learning_rate: Any
    normalize: bool = False

    has_learning_rate = True

    @property
    def default_max_iter(self) -> int:
        return 10_000

    def init(self, problem: Problem, point: Point) -> Array:
        return jnp.int32(0)

    def step(
        self, problem: Problem, point: Point, state: Array, preconditioner: Preconditioner
    ) -> Step:
        rate = call_user(self.learning_rate, state) if self._calls_user_code else self.learning_rate
        rate = jnp.asarray(rate, point.theta.dtype)
        if self.normalize:
            rate = divide(rate, jnp.linalg.norm(point.gradient))
        after = problem.evaluate(point.theta - rate * point.gradient)
        return Step(after, state + 1, jnp.ones((), bool))

    def valid(self) -> Any:
        if callable(self.learning_rate):
            return super().valid()
        rate = as_float(self.learning_rate)
        return (rate >= 0) & (rate < jnp.inf)

    @property
    def _calls_user_code(self) -> bool:
        return callable(self.learning_rate)
