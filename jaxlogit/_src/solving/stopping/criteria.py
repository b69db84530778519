"""What the driver asks of a stopping criterion, and those that take an estimate on trust."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.numerics.arrays import norm
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solving.curvature.base import Preconditioner, likely_gap

P_contra = TypeVar("P_contra", contravariant=True)
"""The kind of problem to which a criterion applies."""


class Check(NamedTuple):
    """What a convergence check finds at a point."""

    bound: Array
    """An upper bound on the gap to the optimum. It may be infinite."""
    estimate: Array
    """An estimate of the gap, which may be too low."""
    solved: Array
    finished: Array
    """Whether more steps would gain nothing that is wanted."""
    separated: Array
    separating: Array
    """The rows of `theta` along which the data separates."""
    target: Array
    """Where a Newton step leads; from a `saddle`, a point down the slope."""
    saddle: Array

    @classmethod
    def blank(cls, theta: Array) -> "Check":
        no, unknown = jnp.zeros((), bool), jnp.full((), np.inf, theta.dtype)
        return cls(unknown, unknown, no, no, no, jnp.zeros(len(theta), bool), theta, no)

    @property
    def gap(self) -> Array:
        """The gap that a `Result` reports: the bound if solved, and otherwise the estimate."""
        gap = jnp.where(self.solved, self.bound, self.estimate)
        return jnp.where(jnp.isnan(gap), np.inf, gap)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Criterion(Generic[P_contra]):
    """When to stop. This base class estimates the gap as if the preconditioner were the Hessian."""

    tol: Array
    """With 0, a search runs until its iterations are spent."""

    def goal(self, point: Point) -> Array:
        """The value of the `estimate` below which the point is checked."""
        return self.tol

    def estimate(self, problem: P_contra, point: Point, preconditioner: Preconditioner) -> Array:
        return likely_gap(point.gradient, preconditioner)

    def check(
        self, problem: P_contra, point: Point, preconditioner: Preconditioner, estimate: Array,
        wanted: Array,
    ) -> Check:  # fmt: skip
        """Decide whether `point` is solved. Only lanes that are `wanted` need a true answer."""
        solved = estimate <= self.goal(point)
        blank = Check.blank(point.theta)
        return blank._replace(bound=estimate, estimate=estimate, solved=solved, finished=solved)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GradientNorm(Criterion[object]):
    def estimate(self, problem: object, point: Point, preconditioner: Preconditioner) -> Array:
        return norm(point.gradient)
