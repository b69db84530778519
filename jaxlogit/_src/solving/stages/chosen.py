"""A solver that the user has chosen, under the same check as the default one."""

from dataclasses import dataclass, replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.numerics.arrays import TRUE, real
from jaxlogit._src.problem.deferred import in_blocks_if_needed
from jaxlogit._src.problem.objective import Objective, Point, widened
from jaxlogit._src.problem.results import Params, Status
from jaxlogit._src.solving.curvature.base import Preconditioner
from jaxlogit._src.solving.curvature.diagonal import diagonal
from jaxlogit._src.solving.curvature.exact import exact
from jaxlogit._src.solving.solvers.base import Solver
from jaxlogit._src.solving.solvers.driver import Search, drive
from jaxlogit._src.solving.stages.default import with_hessian
from jaxlogit._src.solving.stages.fixed_steps import Steps, take_steps
from jaxlogit._src.solving.stages.methods import builder_for
from jaxlogit._src.solving.stages.solution import Solution
from jaxlogit._src.solving.stopping.convergence import DualityGap
from jaxlogit._src.solving.stopping.criteria import Check


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _GapAsReturned(DualityGap):
    """The gap of the rounded parameters, found in float64 whatever dtype the solver steps in."""

    def check(
        self, objective: Objective, point: Point, preconditioner: Preconditioner | None,
        estimate: Array, wanted: Array,
    ) -> Check:  # fmt: skip
        return self.at(objective, point.theta, preconditioner, wanted)

    def at(
        self, objective: Objective, theta: Array, preconditioner: Preconditioner | None,
        wanted: Array,
    ) -> Check:  # fmt: skip
        arguments = objective, DualityGap(**vars(self)), theta, preconditioner, wanted
        return call(_check, *arguments, like=Check.blank(theta), x64=objective.wide)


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


def solve_by_chosen(search: Search[Objective], start: Solution, steps: int | None) -> Solution:
    """A user's code and a learning rate get the caller's dtype. The others take float64.

    Given a number of `steps`, it takes them in a scan, with no test between them.
    """
    objective, solver = search.problem, search.solver
    assert solver is not None
    if solver.has_learning_rate and steps is not None:
        walk = take_steps(objective, solver, start.theta, steps, search.recorder, search.resumed)
        return _with_gap(search, _after(walk, start, steps, objective.params(walk.point.theta)))
    if solver.has_learning_rate or solver._calls_user_code:
        return _descend(Lanes(), search, start)
    if steps is not None:
        found = call(_search_steps, search, start, Static(steps), like=start, x64=objective.wide)
        return _with_gap(search, found)
    stage = _descend if solver.hessian == "none" else with_hessian
    return call(stage, search, start, like=start, x64=objective.wide)


def _search_steps(
    lanes: Lanes, search: Search[Objective], start: Solution, steps: Static[int]
) -> Solution:
    search = widened(search)
    objective, solver = search.problem, search.solver
    assert solver is not None
    if solver.hessian != "none":
        objective = in_blocks_if_needed(objective.with_typical_squares(), lanes.sharing)
    build = builder_for(objective, solver)
    walk = take_steps(
        objective, solver, start.theta, steps.value, search.recorder, None, None, build
    )
    params = objective.rounded_params(objective.centred_where_free(walk.point.theta))
    return _after(walk, start, steps.value, params)._replace(state=None)


def _after(walk: Steps, start: Solution, steps: int, params: Params) -> Solution:
    status = jnp.where(walk.n_iter < steps, Status.DIVERGED.value, Status.MAX_ITER.value)
    return start._replace(
        theta=walk.point.theta,
        coef=params.coef,
        intercept=params.intercept,
        loss=walk.point.value,
        n_iter=jnp.where(walk.valid, walk.n_iter, 0),
        status=jnp.where(walk.valid, status, Status.INVALID_INPUT.value).astype(np.int32),
        history=walk.history,
        state=walk.state,
    )


def _with_gap(search: Search[Objective], found: Solution) -> Solution:
    """This is dead code unless the gap is read."""
    criterion = _GapAsReturned(**vars(search.criterion))
    return found._replace(gap=criterion.at(search.problem, found.theta, None, TRUE).gap)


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
