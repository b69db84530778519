"""One whole fit, from staged inputs to a `Result`, in either way of running."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import along_rows
from jaxlogit._src.basics.types import Params, Result, Status
from jaxlogit._src.design.design import Design
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import (
    by_sharing,
    lane_by_lane,
    select,
    vmap,
    where_needed,
    while_loop,
)
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.optimum import exact_faces, finishing, shortcut
from jaxlogit._src.optimum.methods import choose_method
from jaxlogit._src.optimum.warm_start import approach, starting_sample, warm_start
from jaxlogit._src.optimum.working_set import solve_on_working_sets, working_set_size
from jaxlogit._src.problem.deferred import BlockedObjective
from jaxlogit._src.problem.inputs import Settings, floats
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solvers import history
from jaxlogit._src.solvers.base import Solver
from jaxlogit._src.solvers.driver import Outcome, Search, Tick, drive
from jaxlogit._src.solvers.history import Recorder
from jaxlogit._src.stopping.certificate import GapCertificate
from jaxlogit._src.stopping.prox_certificate import ProxCertificate

_ROUND_AFTER_A_SAMPLE = 8
"""From a start this near, one preconditioner serves to the end."""


class Controls(NamedTuple):
    """The traced arguments that steer the search, and have no say in the optimum."""

    solver: Solver | None = None
    init: Params | None = None
    tol: Any = None

    def allow_shortcuts(self, settings: Settings) -> bool:
        return self.solver is None and self.tol is None and not settings.history


class Causes(NamedTuple):
    """What a warning needs, to say why a fit failed."""

    rose: Any
    separating: Array
    """For each feature, whether the data separates along it."""
    in_float64: Any = np.False_
    """Float32 stalled, and the fit was finished in float64."""
    status: Any = None
    n_iter: Any = None
    """As the result's, but for each class if those are problems of their own."""
    at_limit: Any = None
    """The same. Some class has no rows, and all else has an optimum."""


def solve(
    settings: Settings, objective: Objective, controls: Controls, tick: Tick = None
) -> tuple[Result, Causes]:
    """The optimum, with no derivatives."""
    objective, controls = xp.stop_gradient(
        (objective, controls._replace(init=floats(controls.init)))
    )
    if objective.splits_by_class:
        return _solve_each_class(settings, objective, controls, tick)
    if controls.solver is not None or callable(settings.history):
        return _solve(settings, objective, controls, tick, False)

    def on(design: Design, rest: tuple[Objective, Controls], shared: bool) -> tuple[Result, Causes]:
        return _solve(settings, replace(rest[0], design=design), rest[1], tick, shared)

    return by_sharing(on, objective.design, (replace(objective, design=None), controls))


def _solve(
    settings: Settings, objective: Objective, controls: Controls, tick: Tick, lanes_share_X: bool
) -> tuple[Result, Causes]:
    if controls.init is None:
        theta = xp.zeros(objective.shape) if settings.own_units else objective.base_rate()
    else:
        theta = objective.from_tree(controls.init)
        theta = theta if settings.own_units else objective.centre(theta)
    objective = objective if settings.own_units else objective.in_the_limit()
    theta = objective.feasible(objective.settled(theta))
    plain = xp.on_host and controls.allow_shortcuts(settings) and not (tick or lanes_share_X)
    if plain and shortcut.applies(objective, settings.max_iter):
        outcome = shortcut.attempt(objective, theta, shortcut.allowed_move())
        if outcome.status == Status.CONVERGED:
            return as_result(settings, objective, outcome)

    kind = GapCertificate if objective.prox_term is None else ProxCertificate
    judge = kind.of(objective, controls.tol, controls.solver is not None, lanes_share_X)
    if plain and exact_faces.applies(objective):
        solved = exact_faces.attempt(objective, theta, judge, settings.max_iter)
        if solved is not None:
            return as_result(settings, objective, solved)
    finishes = finishing.is_possible(settings, objective)
    how = _Strategy(controls.solver, lanes_share_X, controls.init is None, hands_over=finishes)
    found = as_result(settings, objective, _search(settings, objective, judge, theta, how, tick))
    if not finishes:
        return found

    def finish(found: tuple[Result, Causes], problem: Any) -> tuple[Result, Causes]:
        objective, judge, solver = problem

        def search(objective: Objective, judge: GapCertificate, theta: Array) -> Outcome:
            silent, how = replace(settings, history=False), _Strategy(solver, hard=True)
            return _search(silent, objective, judge, theta, how, None)

        result, separating = finishing.finish(objective, judge, found[0], search)
        if settings.history:
            recorder = Recorder(settings.history)
            entry = recorder.entry(objective, objective.from_tree(result.params), result.loss)
            result = replace(result, history=history.write(result.history, result.n_iter, entry))
        return result, _causes(objective, result, found[1].rose, separating, np.True_)

    stalled = (found[0].status == Status.STALLED.value) & (judge.tol > 0)
    return lane_by_lane(stalled, finish, found, (objective, judge, controls.solver))


class _Strategy(NamedTuple):
    solver: Solver | None
    lanes_share_X: bool = False
    starts_cold: bool = False
    hard: bool = False
    hands_over: bool = False
    """Whether float64 will take over from a search that stalls."""


def _search(
    settings: Settings, objective: Objective, judge: GapCertificate, theta: Array, how: _Strategy,
    tick: Tick,
) -> Outcome:  # fmt: skip
    sample, n_iter = None, 0
    if how.solver is None:
        if not (settings.history or how.hard) and (rough := objective.on_tensor_cores()):
            theta, n_iter = approach(rough, theta, settings.max_iter // 2, how.lanes_share_X, tick)
            how = how._replace(starts_cold=False)
        objective = BlockedObjective.if_needed(objective)
    if how.solver is None and objective.takes_newton_steps(how.lanes_share_X):
        objective = objective.summing_hessian()
    if how.solver is None and how.starts_cold:
        sample = starting_sample(objective, how.lanes_share_X)
    start = objective.evaluate(theta) if sample is None else warm_start(objective, sample, theta)
    recorder = Recorder(settings.history)

    def search(objective: Objective, start: Point, n_iter: Any, wanted: Any = np.True_) -> Outcome:
        method = choose_method(objective, how.solver, how.lanes_share_X, how.hard)
        first_round = method.first_round if sample is None else _ROUND_AFTER_A_SAMPLE
        cautious = how.solver is None and method.solver.hessian == "none"
        cheap_steps, most = (
            0 if method.is_newton else plan.steps_before_newton(objective.size),
            None,
        )
        if how.hands_over and (method.is_newton or method.fallback or objective.prox_term):
            # Rounds double, so the last with the cheap preconditioner can end that much later.
            most = 2 * cheap_steps + plan.NEWTON_STEPS_IN_FLOAT32
        elif how.hard and objective.terms:
            most = plan.NEWTON_STEPS_IN_FLOAT64
        search = Search(
            objective, judge, method.solver, settings.max_iter, recorder, first_round, cautious,
            fallback_after=cheap_steps, most_steps=most,
            leaves_saddles=not (objective.convex or objective.has_prior or settings.own_units),
        )  # fmt: skip
        valid = objective.tally.valid & wanted
        return drive(search, method.build, start, valid, n_iter, tick, method.fallback)

    sparse_answer = objective.penalty.l1 is not None and working_set_size(objective.design)
    if not sparse_answer or objective.terms or how.lanes_share_X or settings.history:
        return search(objective, start, n_iter)
    narrow = solve_on_working_sets(objective, start, search)
    rest = partial(search, objective, narrow.point, narrow.outcome.n_iter, ~narrow.settled)
    return where_needed(~narrow.settled, rest, narrow.outcome)


def as_result(settings: Settings, objective: Objective, outcome: Outcome) -> tuple[Result, Causes]:
    params = _zero_if_invalid(objective.rounded_params(outcome.theta)[0], outcome.status)
    result = Result(params, *outcome[1:6])
    return result, _causes(objective, result, outcome.rose, outcome.separating, np.False_)


def _causes(
    objective: Objective, result: Result, rose: Any, separating: Array, in_float64: Any
) -> Causes:
    separating = separating[int(objective.design.intercept) :][: len(result.params.coef)]
    at_limit = (result.status == Status.SEPARATED.value) & ~separating.any()
    at_limit &= objective.has_empty_class()
    return Causes(rose, separating, in_float64, result.status, result.n_iter, at_limit)


def _zero_if_invalid(params: Params, status: Array) -> Params:
    found = params.coef, params.intercept
    zeros = tuple(xp.zeros(a.shape) for a in found)
    coef, intercept = select(status == Status.INVALID_INPUT.value, zeros, found)
    return replace(params, coef=coef, intercept=intercept)


def each_class(
    function: Any, objective: Objective, params: Params | None, *shared: Any, own: Any = ()
) -> Any:
    """`function(objective, params, *own, *shared)` for each problem of a `per_class` model.

    Each of `own` has a value for each class. What it returns gains a last axis.
    """

    def one(item: tuple[Any, ...], objective: Objective, *shared: Any) -> Any:
        return function(objective.of_class(item[0]), *item[1:], *shared)

    if params is not None:
        params = Params(params.coef.T, params.intercept, objective.model.per_class)
    found = vmap(one, (xp.arange(objective.model.n_classes), params, *own), objective, *shared)
    return jax.tree.map(lambda a: xp.moveaxis(a, 0, -1), found)


def _solve_each_class(
    settings: Settings, objective: Objective, controls: Controls, tick: Tick
) -> tuple[Result, Causes]:
    # A user's function takes all classes at once, so it is applied afterwards.
    one = replace(settings, history=history.PARAMS) if callable(settings.history) else settings

    def solve_one(objective: Objective, init: Params | None, controls: Controls) -> Any:
        return _solve(one, objective, controls._replace(init=init), tick, lanes_share_X=True)

    each, causes = each_class(solve_one, objective, controls.init, controls._replace(init=None))
    status, n_iter = each.status.max(), each.n_iter.max()
    params = _zero_if_invalid(replace(each.params, model=objective.model), status)

    def hold_last(records: Array) -> Array:
        """A class that finishes early keeps its last entry while the others go on."""
        step = along_rows(xp.arange(len(records)), records)
        held = xp.take_along_axis(records, xp.minimum(step, each.n_iter), 0)
        return xp.where(step <= n_iter, held, np.nan)

    records = jax.tree.map(hold_last, each.history)
    if callable(settings.history):
        recorder = Recorder(settings.history)
        records = _apply_to_first(recorder, replace(records, model=objective.model), n_iter + 1)
    elif settings.history:
        records = records.sum(axis=-1)
    result = Result(params, each.loss.sum(), each.gap.max(), n_iter, status, records)
    return result, causes._replace(
        rose=causes.rose.any(),
        separating=causes.separating.any(axis=-1),
        in_float64=causes.in_float64.any(),
    )


def _apply_to_first(recorder: Recorder, steps: Params, count: Array) -> Any:
    def entry(index: Any) -> Any:
        return recorder.apply(jax.tree.map(lambda leaf: xp.pick(leaf, index), steps))

    def write(state: tuple[Any, Any]) -> tuple[Any, Any]:
        index, records = state
        return index + 1, history.write(records, index, entry(index))

    start = np.int32(1), history.begin(entry(0), len(steps.coef))
    return while_loop(lambda state: state[0] < count, write, start)[1]
