"""The default solver: a few stages, each for the lanes that the last has left unsolved."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from jax import Array

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import only_if, select
from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.problem.deferred import in_blocks_if_needed
from jaxlogit._src.problem.objective import Objective, widened
from jaxlogit._src.problem.results import Status
from jaxlogit._src.solving.curvature.base import Builder
from jaxlogit._src.solving.curvature.exact import exact
from jaxlogit._src.solving.solvers.driver import Outcome, Search, drive
from jaxlogit._src.solving.stages.methods import (
    builder_for,
    default_solver,
    matrix_free,
    summing_hessian,
    takes_whole_hessian,
)
from jaxlogit._src.solving.stages.quasi_newton import (
    FIRST_ROUND,
    from_sample,
    has_cheap_check,
    lbfgs_alone,
    lbfgs_and_check,
)
from jaxlogit._src.solving.stages.solution import Solution, rounded
from jaxlogit._src.solving.stages.working_set import picks_columns, solve_on_working_sets

Stage = Callable[[Lanes, Search[Objective], Solution], Solution]


class Plan(NamedTuple):
    stages: list[Stage]
    """Each can prove a lane solved, and gets only the lanes that the last has not."""
    warm_up: Stage | None = None
    """It comes first, and only brings the start nearer."""


def plan_for(search: Search[Objective], lanes: Lanes, is_cold: Array | None, precise: bool) -> Plan:
    """Which stages a problem gets: the table of the default solver in docs/architecture.md."""
    objective = search.problem
    can_factor = objective.can_factor_hessian(lanes.sharing > 1)
    factored, unfactored = _in_float64(with_hessian), _in_float64(_without_hessian)

    # A small problem is cheapest with the Hessian from the first step.
    if takes_whole_hessian(objective, lanes):
        return Plan([factored], warm_up=partial(from_sample, is_cold))

    # A large smooth one takes most of its steps in the caller's dtype.
    if objective.smooth:
        if not can_factor:
            if_need_be = [unfactored]
        elif objective.is_elastic_net:
            # After a cheap check that has failed, nothing less than the Hessian is likely to pass.
            if_need_be = [factored]
        else:
            if_need_be = [unfactored, factored]
        if has_cheap_check(objective) and not precise:
            return Plan([partial(lbfgs_and_check, is_cold), *if_need_be])
        return Plan(if_need_be, warm_up=partial(lbfgs_alone, is_cold))

    # Under `l1`, bounds or a prox, all stages but the last may take curvatures in the caller's
    # dtype. An exponential loss spreads those over more digits than float32 has.
    mixed = objective.convex and not objective.model._overflows
    stages = [_in_float64(_without_hessian, mixed), factored] if can_factor else [unfactored]
    if picks_columns(objective) and lanes.sharing == 1 and not search.recorder.history:
        return Plan([_in_float64(_on_working_sets, mixed), *stages])
    return Plan(stages)


def solve_by_default(
    lanes: Lanes,
    search: Search[Objective],
    solution: Solution,
    is_cold: Array | None,
    precise: Static[bool],
) -> Solution:
    """`is_cold` is None if the start is known to be warm. A `precise` fit ends by Newton."""
    (first, *later), warm_up = plan_for(search, lanes, is_cold, precise.value)
    if warm_up is not None:
        solution = warm_up(lanes, search, solution)
    solution = first(lanes, search, solution)
    for stage in later:
        # With a `tol` of 0, all the steps belong to the first stage that takes any.
        has_steps = (search.criterion.tol != 0) | (solution.n_iter == 0)
        go_on = partial(stage, lanes, search, solution)
        solution = only_if(has_steps & solution.unfinished, go_on, solution)
    return solution


def _in_float64(stage: Stage, mixed_precision: bool = False) -> Stage:
    def run(_: Lanes, search: Search[Objective], before: Solution) -> Solution:
        objective = replace(search.problem, mixed_precision=mixed_precision)
        own = replace(search, problem=objective)
        return call(stage, own, before, like=before, x64=objective.wide)

    return run


def _with_solver(
    lanes: Lanes, search: Search[Objective], has_hessian: bool
) -> tuple[Search[Objective], Builder]:
    """A stage's search, with its solver and its limit on steps; and its preconditioner."""
    objective, has_lanes = search.problem, lanes.sharing > 1
    most = plan.PROXIMAL_STEPS if objective.prox_term else None
    if has_hessian:
        cheap = plan.hessian_beats_products(lanes.sharing * objective.design.n_rows, objective.size)
        objective = summing_hessian(objective) if cheap else objective
    elif objective.can_factor_hessian(has_lanes):
        most = plan.MATRIX_FREE_STEPS
    solver = search.solver or default_solver(objective, has_hessian)
    if search.solver is not None:
        build = builder_for(objective, solver)
    elif has_hessian:
        build = exact(objective, lanes.total > 1)
    else:
        build = matrix_free(objective, lanes.sharing)
    planned = replace(
        search, problem=objective, solver=solver, most_steps=most,
        criterion=replace(search.criterion, has_lanes=has_lanes),  # type: ignore[call-arg]
        first_round=2 if has_hessian else FIRST_ROUND,
        leaves_saddles=not (objective.convex or objective.has_prior),
    )  # fmt: skip
    return planned, build


def _descend(
    lanes: Lanes, search: Search[Objective], before: Solution, has_hessian: bool
) -> Solution:
    search = widened(search)
    objective = search.problem.with_typical_squares()
    search = replace(search, problem=in_blocks_if_needed(objective, lanes.sharing))
    search, build = _with_solver(lanes, search, has_hessian)
    start = search.problem.evaluate(before.theta)
    valid = search.problem.summary.valid & before.unfinished
    found = drive(search, build, start, valid, before.n_iter, before.history)
    return rounded(search, found)._replace(state=before.state)


def with_hessian(lanes: Lanes, search: Search[Objective], before: Solution) -> Solution:
    return _descend(lanes, search, before, has_hessian=True)


def _without_hessian(lanes: Lanes, search: Search[Objective], before: Solution) -> Solution:
    found = _descend(lanes, search, before, has_hessian=False)
    if not search.problem.can_factor_hessian(lanes.sharing > 1):
        return found
    # Steps that could not pass the check may have gone far along the rounding of aliased columns.
    stalled = (found.status == Status.STALLED.value) & search.problem.has_free_feature()
    return found._replace(theta=select(stalled, widened(before.theta), found.theta))


def _on_working_sets(lanes: Lanes, search: Search[Objective], before: Solution) -> Solution:
    def solve_part(part: Search[Objective], theta: Array, n_iter: Array) -> Outcome:
        planned, build = _with_solver(lanes, part, has_hessian=False)
        return drive(planned, build, part.problem.evaluate(theta), n_iter=n_iter)

    return solve_on_working_sets(search, before, solve_part)
