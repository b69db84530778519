"""The default solver: a few stages, each for the lanes that the last has left unsolved."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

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
    has_cheap_check,
    optimum_of_sample,
    quasi_newton,
)
from jaxlogit._src.solving.stages.solution import Solution, rounded
from jaxlogit._src.solving.stages.working_set import picks_columns, solve_on_working_sets

Stage = Callable[[Lanes, Search[Objective], Solution], Solution]


def solve_by_default(
    lanes: Lanes,
    search: Search[Objective],
    solution: Solution,
    is_cold: Array | None,
    precise: Static[bool],
) -> Solution:
    """`is_cold` is None if the start is known to be warm. A `precise` fit ends by Newton."""
    objective = search.problem
    can_factor, has_begun = objective.can_factor_hessian(lanes.sharing > 1), False
    stages: list[Stage] = []
    if takes_whole_hessian(objective, lanes):
        stages = [with_hessian]
        if objective.sample is not None and objective.smooth and is_cold is not None:
            from_sample = partial(optimum_of_sample, objective.sample, solution.theta)
            saves = is_cold & (objective.n_rows > objective.sample.design.n_rows)
            solution = solution._replace(theta=only_if(saves, from_sample, solution.theta))
    else:
        if objective.smooth:
            has_begun = has_cheap_check(objective) and not precise.value
            solution = quasi_newton(lanes, search, solution, is_cold, checks=has_begun)
        elif picks_columns(objective) and lanes.sharing == 1 and not search.recorder.history:
            stages = [_on_working_sets]
        # After a cheap check that has failed, nothing less than the Hessian is likely to pass.
        skips = can_factor and objective.smooth and objective.is_elastic_net
        stages += [_without_hessian] * (not skips) + [with_hessian] * can_factor
    # An exponential loss spreads the rows' curvatures over more digits than float32 has.
    may_mix = objective.convex and not objective.smooth and not objective.model._overflows
    for stage in stages:
        # Where float32's products are too coarse, the last stage still has float64's.
        mixes = may_mix and stage is not stages[-1]
        own = replace(search, problem=replace(objective, mixed_precision=mixes))
        go_on = partial(call, stage, own, solution, like=solution, x64=objective.wide)
        if has_begun:
            # With a `tol` of 0, all the steps belong to the first stage that takes any.
            has_steps = (search.criterion.tol != 0) | (solution.n_iter == 0)
            solution = only_if(has_steps & solution.unfinished, go_on, solution)
        else:
            solution, has_begun = go_on(), True
    return solution


def _planned(
    lanes: Lanes, search: Search[Objective], has_hessian: bool
) -> tuple[Search[Objective], Builder]:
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
        first_round=2 if has_hessian else 12,
        leaves_saddles=not (objective.convex or objective.has_prior),
    )  # fmt: skip
    return planned, build


def _descend(
    lanes: Lanes, search: Search[Objective], before: Solution, has_hessian: bool
) -> Solution:
    search = widened(search)
    objective = search.problem.with_typical_squares()
    search = replace(search, problem=in_blocks_if_needed(objective, lanes.sharing))
    search, build = _planned(lanes, search, has_hessian)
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
        planned, build = _planned(lanes, part, has_hessian=False)
        return drive(planned, build, part.problem.evaluate(theta), n_iter=n_iter)

    return solve_on_working_sets(search, before, solve_part)
