"""Plain Newton steps, for small, well-behaved binary fits on a CPU.

A fit of a few thousand rows spends most of its time on safeguards. This attempt has none. It
converges only at a well-conditioned optimum, and any other problem is fitted afresh.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxlogit._src.basics.arrays import epsilon
from jaxlogit._src.basics.types import Result
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.curvature.factored import Factor
from jaxlogit._src.design.matrix import Cell, Matrix, unchanged
from jaxlogit._src.design.sharded import shard_count
from jaxlogit._src.design.whitening import inverse_factor
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.inference.information import Information
from jaxlogit._src.optimum.solving import Controls
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solvers.base import Problem, Solver, Step
from jaxlogit._src.solvers.driver import Search, drive
from jaxlogit._src.stopping.certificate import Verdict

_MAX_STEPS = 12
_LAST_STEP_EPSILONS = 200
"""Under separation each step moves some logit by about 1, so steps never get this small."""
_MAX_VARIANCE_INFLATION = 100
"""Up to this, one Cholesky factor gives standard errors to five digits in float32."""
_MAX_SHIFT_IN_RANGES = 10
"""Past this, a column may be aliased to within the rounding of X."""


def applies(settings: Settings, inputs: Inputs, controls: Controls) -> bool:
    plain = not settings.model.logit_shape and not settings.firth and controls.solver is None
    n, d = inputs.X.shape
    small = plan.tries_plain_newton(n * (d + 1), settings.platform)
    return plain and small and shard_count(inputs.X) == 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _ByColumn(Matrix):
    """Stored column by column, a narrow table fills the vector registers."""

    columns: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.columns.shape[1], self.columns.shape[0]

    def times(self, theta: Array, cell: Cell = unchanged) -> Array:
        return xp.matmul(theta, cell(self.columns))

    def transpose_times(self, response: Array, cell: Cell = unchanged) -> Array:
        return xp.matmul(cell(self.columns), response)

    def gram(self, weights: Array, basis: None) -> Array:
        return xp.matmul(self.columns * weights, self.columns.T)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _WholeSteps(Solver):
    hessian = "cholesky"

    def step(
        self, problem: Problem, point: Point, state: Any, preconditioner: Preconditioner
    ) -> Step:
        after = problem.evaluate(point.theta - preconditioner.solve(point.gradient))
        return Step(after, state, np.True_)


class _SmallStep(NamedTuple):
    """The judge. No entry of A is above 2, so the size of a step bounds what it does to a logit."""

    tol: Array

    def goal(self, point: Point) -> Array:
        return self.tol

    def estimate(self, problem: Any, point: Point, newton: Preconditioner, cautious: bool) -> Array:
        return xp.abs(newton.solve(point.gradient)).sum()

    def examine(self, problem: Any, point: Point, newton: Preconditioner, wanted: Any) -> Verdict:
        step, gain = -newton.solve(point.gradient), newton.bound(point.gradient)
        small, design = xp.abs(step).sum() <= self.tol, problem.design
        solved = small & (newton.inflation < _MAX_VARIANCE_INFLATION)
        solved &= (xp.abs(design.shift * design.scale) < _MAX_SHIFT_IN_RANGES).all()
        return Verdict.unexamined(point)._replace(
            gap=gain, solved=solved, finished=small, last_step=step, gain=gain
        )


def attempt(settings: Settings, inputs: Inputs, controls: Controls) -> tuple[Information, Result]:
    """For inputs that are staged by their whole ranges."""
    objective = inputs.objective(settings)
    design, quick = objective.design, objective.summing_hessian()
    if not xp.on_host:
        matrix = _ByColumn(lax.optimization_barrier(design.matrix.X.T))
        quick = replace(objective, design=replace(design, matrix=matrix))

    def newton(point: Point) -> Factor:
        hessian = quick.gram_at(point)(None)
        factor = inverse_factor(hessian, 0)[0]
        inflation = xp.diagonal(hessian) * (factor**2).sum(axis=1)
        return Factor(quick.centre, factor, 1.0, xp.where(inflation > 0, inflation, np.inf).max())

    init, judge = floats(controls.init), _SmallStep(xp.real(_LAST_STEP_EPSILONS * epsilon()))
    start = quick.evaluate(quick.base_rate() if init is None else quick.from_tree(init))
    search = Search(quick, judge, _WholeSteps(), min(_MAX_STEPS, settings.max_iter))
    found = drive(search, newton, start, quick.tally.valid)

    end, nothing = quick.evaluate(found.theta), xp.zeros((1, design.width))
    info = Information(
        objective, end.theta, quick.logits(end), newton(end).factor, nothing[0] > 0, nothing
    )
    return info, Result(objective.params(found.theta), *found[1:5])
