"""A solver that the user has chosen, under the same check as the default one."""

from dataclasses import dataclass, replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.curvature.diagonal import diagonal
from jaxlogit._src.curvature.exact import exact
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.numerics.arrays import TRUE, real
from jaxlogit._src.problem.objective import Objective, Point, widened
from jaxlogit._src.results import Params, Status
from jaxlogit._src.solvers.base import Solver
from jaxlogit._src.solvers.driver import Outcome, Search, drive
from jaxlogit._src.stages.default import with_hessian
from jaxlogit._src.stages.fixed_steps import take_steps
from jaxlogit._src.stages.methods import builder_for
from jaxlogit._src.stages.solution import Solution
from jaxlogit._src.stopping.convergence import DualityGap
from jaxlogit._src.stopping.criteria import Check


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _GapAsReturned(DualityGap):
    """The gap of the rounded parameters, found in float64 whatever dtype the solver steps in."""

    def check(
        self, objective: Objective, point: Point, preconditioner: Preconditioner | None,
        estimate: Array, wanted: Array,
    ) -> Check:  # fmt: skip
        arguments = objective, DualityGap(**vars(self)), point.theta, preconditioner, wanted
        return call(_check, *arguments, like=Check.blank(point.theta), x64=objective.wide)


def _check(
    lanes: Lanes, objective: Objective, criterion: DualityGap, theta: Array,
    preconditioner: Preconditioner | None, wanted: Array,
) -> Check:  # fmt: skip
    objective, criterion, theta, preconditioner = widened(
        (objective, criterion, theta, preconditioner)
    )
    point = objective.evaluate(
        objective.from_tree(objective.rounded_params(objective.centred_where_free(theta)))
    )
    has_lanes = lanes.sharing > 1
    if objective.can_factor_hessian(has_lanes) and plan.checks_with_hessian(
        objective.work, objective.size
    ):
        preconditioner = exact(objective, lanes.total > 1)(point)
    elif preconditioner is None:
        preconditioner = diagonal(objective)(point)
    criterion = replace(criterion, has_lanes=has_lanes)
    return criterion.check(objective, point, preconditioner, real(0), wanted)


def solve_by_chosen(search: Search[Objective], start: Solution, fixed_steps: bool) -> Solution:
    """A user's code and a learning rate get the caller's dtype. The others take float64."""
    objective, solver = search.problem, search.solver
    assert solver is not None
    if not (solver.has_learning_rate or solver._calls_user_code):
        stage = _descend if solver.hessian == "none" else with_hessian
        return call(stage, search, start, like=start, x64=objective.wide)
    if not fixed_steps:
        return _descend(Lanes(), search, start)
    walk = take_steps(
        objective, solver, start.theta, search.max_iter, search.recorder, search.resumed
    )
    # This is dead code unless the gap is read.
    check = _GapAsReturned(**vars(search.criterion)).check(
        objective, walk.point, None, real(0), TRUE
    )
    status = jnp.where(walk.n_iter < search.max_iter, Status.DIVERGED.value, Status.MAX_ITER.value)
    status = jnp.where(walk.valid, status, Status.INVALID_INPUT.value).astype(np.int32)
    check = check._replace(separating=start.separating)
    outcome = Outcome(walk.point, check, walk.n_iter, status, walk.history)
    return Solution.of(outcome, objective.params(walk.point.theta))._replace(state=walk.state)


def _descend(_: Lanes, search: Search[Objective], start: Solution) -> Solution:
    search = search if cast(Solver, search.solver)._calls_user_code else widened(search)
    objective, solver = search.problem, search.solver
    assert solver is not None
    search = replace(
        search,
        criterion=_GapAsReturned(**vars(search.criterion)),
        leaves_saddles=not (objective.convex or objective.has_prior or solver.has_learning_rate),
    )
    point, build = objective.evaluate(start.theta), builder_for(objective, solver)
    outcome = drive(search, build, point, objective.summary.valid, records=start.history)
    like = start.coef, start.intercept
    params = call(_rounded, objective, outcome.point.theta, like=like, x64=objective.wide)
    state = outcome.state if solver.has_learning_rate else None
    return Solution.of(outcome, Params(*params))._replace(state=state)


def _rounded(_: Lanes, objective: Objective, theta: Array) -> tuple[Array, Array]:
    objective, theta = widened((objective, theta))
    params = objective.rounded_params(objective.centred_where_free(theta))
    return params.coef, params.intercept
