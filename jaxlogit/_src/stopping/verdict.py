"""What a judge says of a point, and the simplest judge."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.execution.control import select
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.objective import Point


class Verdict(NamedTuple):
    gap: Array
    solved: Any
    finished: Any
    """More steps would gain nothing that is wanted."""
    separated: Any
    last_step: Array
    """A Newton step that is safe to take unchecked, if it has a `gain`."""
    gain: Array
    """About what `last_step` takes off the objective."""
    separating: Array
    """The rows of `theta` along which the data separates."""
    outrun: Any = np.False_
    """The Newton step goes further than the curvature of some row lasts."""
    evidence: Any = None
    """What else the judge has to hand on."""
    saddle: Any = np.False_
    """The objective curves down along `last_step`."""

    @classmethod
    def unexamined(cls, point: Point) -> "Verdict":
        no, shape = np.False_, point.theta.shape
        return cls(
            xp.real(np.inf), no, no, no, xp.zeros(shape), xp.real(0), xp.zeros(shape[0], bool)
        )

    def unless_saddle(self, saddle: Any, way_down: Array) -> "Verdict":
        no = np.False_
        refused = self._replace(solved=no, finished=no, last_step=way_down, gain=xp.real(0))
        return select(saddle, refused, self)._replace(saddle=saddle)


class TakenOnTrust(NamedTuple):
    """A judge that believes the preconditioner's `bound`."""

    tol: Array
    share: Any = 0.0
    """Of the objective, which is allowed beside `tol`."""

    def blank(self, point: Point) -> Verdict:
        return Verdict.unexamined(point)

    def goal(self, point: Point) -> Array:
        return self.tol + self.share * xp.abs(point.value)

    def estimate(
        self, problem: Any, point: Point, scaling: Preconditioner, cautious: bool
    ) -> Array:
        return scaling.bound(point.gradient)

    def examine(self, problem: Any, point: Point, scaling: Preconditioner, wanted: Any) -> Verdict:
        gap = self.estimate(problem, point, scaling, True)
        solved = gap <= self.goal(point)
        return Verdict.unexamined(point)._replace(gap=gap, solved=solved, finished=solved)


class Hopeful(TakenOnTrust):
    """A judge that takes the preconditioner for the Hessian itself."""

    def estimate(
        self, problem: Any, point: Point, scaling: Preconditioner, cautious: bool
    ) -> Array:
        return likely_gap(point.gradient, scaling)


def likely_gap(gradient: Array, preconditioner: Preconditioner) -> Array:
    """What a Newton step would gain, if the preconditioner were the Hessian."""
    return xp.inner(gradient, preconditioner.solve(gradient)) / 2
