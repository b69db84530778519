"""The stopping rule of `fit`, with what it needs from single rows found in one pass."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics.linear_cg import Progress
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.optimum.solving import Controls, gap_certificate
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.stopping.certificate import GapCertificate, RowFindings, outruns_curvature
from jaxlogit._src.streaming.blocks import Totals, block_kernel
from jaxlogit._src.streaming.objective import StreamObjective, row_curvature
from jaxlogit._src.streaming.separation import separating_rows


@dataclass(frozen=True)
class StreamCertificate(GapCertificate):
    objective: StreamObjective
    sample: StreamObjective

    @classmethod
    def of(
        cls, objective: StreamObjective, sample: StreamObjective, tol: Array | None, n_rows: int
    ) -> "StreamCertificate":
        rule = gap_certificate(objective, Controls(tol=tol))
        goal = rule.tol
        if tol is None:
            # The objective holds a summary of the labels, so the rule has not seen the row count.
            goal = jnp.minimum(goal, gap_certificate(objective, Controls(tol=0.005 / n_rows)).tol)
        return cls(objective, goal, rule.relative, sample)

    def inspect_rows(
        self, point: Point, preconditioner: Preconditioner, newton: Progress, wanted: Array
    ) -> RowFindings:
        objective, separating = self.objective, jnp.zeros(len(point.theta), bool)
        variance = outrun = move = jnp.zeros(())
        if wanted:
            step = point.theta, newton.solution, newton.decrease
            variance, (outrun, move) = objective.over_rows(_inspect, *step)
            if objective.can_separate:
                separating = separating_rows(objective, self.sample, point, preconditioner)
        return RowFindings(outrun > 0, move, variance, separating.any(), separating)


@block_kernel
def _inspect(objective: Objective, theta: Array, step: Array, decrease: Array) -> Totals:
    curvature, dz = row_curvature(objective, theta), objective.design.times(step)
    outrun = outruns_curvature(objective, curvature, dz, decrease)
    return Totals(objective.variance(curvature).sum(axis=0), (outrun, jnp.abs(dz).max()))
