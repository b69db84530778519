"""The one loop that runs every solver, and owns stopping, status and history.

The inner loop renews the preconditioner when that is due, and steps until every lane looks solved.
The outer loop checks those lanes, and sends on any that fail. Both run for as long as any lane
needs them, so their counters are the same in all lanes, and their branches stay branches.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution.control import (
    any_lane,
    in_lanes_of,
    only_if,
    own_lane,
    select,
    steps_per_launch,
    traced_once,
)
from jaxlogit._src.execution.launches import between_launches
from jaxlogit._src.numerics.arrays import FALSE, TRUE, divide, integer, real
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.results import Status
from jaxlogit._src.solving.curvature.base import Builder, Preconditioner
from jaxlogit._src.solving.solvers import history
from jaxlogit._src.solving.solvers.base import Problem, Solver, check_step, first_state
from jaxlogit._src.solving.solvers.history import Recorder
from jaxlogit._src.solving.stopping.criteria import Check, Criterion

P = TypeVar("P", bound=Problem)
Tick = Callable[[Array, Array], None] | None
"""A callback that gets the number of each iteration and its objective."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Search(Generic[P]):
    """What to minimize, by which solver, and when to stop."""

    problem: P
    criterion: Criterion[P]
    solver: Solver | None
    """None asks for the default. A stage must pick one before it calls `drive`."""
    max_iter: Array
    recorder: Recorder = field(default_factory=Recorder)
    tick: Tick = field(default=None, metadata={"static": True})
    first_round: int = field(default=2, metadata={"static": True})
    """The steps before the preconditioner is first renewed. Each later round doubles the total."""
    patience: int = field(default=30, metadata={"static": True})
    """Steps that improve neither the objective nor its estimated gap, before a descent stalls."""
    most_steps: int | None = field(default=None, metadata={"static": True})
    """The steps after which the search stalls, because another stage will do better."""
    leaves_saddles: bool = field(default=False, metadata={"static": True})
    resumed: PyTree = None
    """The solver's state at the end of an earlier search."""


class Outcome(NamedTuple):
    point: Point
    check: Check
    n_iter: Array
    status: Array
    history: PyTree
    preconditioner: Preconditioner | None = None
    state: PyTree = None


class _Walk(NamedTuple):
    """What a step changes."""

    point: Point
    state: PyTree
    n_iter: Array
    history: PyTree
    least_value: Array
    least_estimate: Array
    idle: Array
    diverged: Array


class _Run(NamedTuple):
    walk: _Walk
    preconditioner: Preconditioner
    estimate: Array
    stepping: Array
    trigger: Array
    """After a false alarm, how low the estimate must fall before the next check."""
    turns: Array
    renewal: Array
    """The turn at which the preconditioner is next built."""


def _setback(search: Search[P]) -> int:
    """The patience that a failed step costs: it gets one more try, from a cleared memory."""
    return max(search.patience // 2, 1)


def _step(search: Search[P], solver: Solver, run: _Run) -> _Walk:
    walk, problem = run.walk, search.problem
    # Without a gradient, a lane that has stopped keeps no line search waiting.
    before = walk.point._replace(gradient=jnp.where(own_lane(run.stepping), walk.point.gradient, 0))
    step = solver.step(problem, before, walk.state, run.preconditioner)
    if solver._calls_user_code:
        check_step(solver, step, before, walk.state)
    # A user's function may close over what is being differentiated.
    (point, state, moved), n_iter = lax.stop_gradient(step), walk.n_iter + 1
    entry = lax.stop_gradient(search.recorder.entry(problem, point.theta, point.value))
    after = walk._replace(
        point=point, state=state, n_iter=n_iter, history=history.write(walk.history, n_iter, entry)
    )
    if solver.has_learning_rate:
        return select(solver._can_go_on(point), after, walk._replace(diverged=TRUE))
    # Rounding alone seldom lowers the estimate by a tenth.
    better = (point.value < walk.least_value) | (run.estimate < 0.9 * walk.least_estimate)
    idle = jnp.where(better, 0, walk.idle + 1)
    return after._replace(
        least_value=jnp.minimum(point.value, walk.least_value),
        least_estimate=jnp.minimum(run.estimate, walk.least_estimate),
        idle=jnp.where(moved, idle, walk.idle + _setback(search)),
    )


def _escape(problem: Objective, check: Check, walk: _Walk) -> _Walk:
    beyond = problem.evaluate(problem.feasible(check.target))
    lower = walk._replace(point=beyond, idle=integer(0), least_estimate=real(np.inf))
    return select(beyond.finite & (beyond.value < walk.point.value), lower, walk)


def drive(
    search: Search[P],
    build: Builder,
    start: Point,
    valid: ArrayLike = True,
    n_iter: ArrayLike = 0,
    records: PyTree = None,
) -> Outcome:
    """Run the search. `n_iter` counts the steps that led to `start`, and `records` has them."""
    problem, criterion, solver = search.problem, search.criterion, search.solver
    assert solver is not None
    (build, unbuilt), n_iter = traced_once(build, start), jnp.asarray(n_iter, np.int32)
    zero, infinity, stops = integer(0), real(np.inf), criterion.tol != 0

    def ended(walk: _Walk) -> Array:
        stalled = walk.idle >= search.patience
        if search.most_steps is not None:
            stalled |= walk.n_iter >= n_iter + search.most_steps
        return (walk.n_iter >= search.max_iter) | (stalled & stops) | walk.diverged

    def turn(run: _Run) -> _Run:
        walk, renewal = run.walk, run.renewal
        if solver.hessian == "none":
            failed = run.stepping & stops & (walk.idle == _setback(search))
            due = (run.turns >= renewal) | any_lane(failed)
            preconditioner = lax.cond(due, lambda: build(walk.point), lambda: run.preconditioner)
            renewal = jnp.where(due, jnp.maximum(2 * run.turns, search.first_round), renewal)
        else:
            preconditioner = build(walk.point)
        # Rounding can make it negative, which no halving of the trigger would get below.
        estimate = jnp.abs(criterion.estimate(problem, walk.point, preconditioner))
        goal = criterion.goal(walk.point)
        # This far from the goal again, the last false alarm says nothing.
        trigger = jnp.where(estimate > 10 * goal, infinity, run.trigger)
        # Strictly below the trigger, or a false alarm at an estimate of 0 would recur for ever.
        looks_solved = (estimate < trigger) & (estimate <= goal) & stops
        stepping = run.stepping & ~looks_solved & ~ended(walk)
        run = _Run(walk, preconditioner, estimate, stepping, trigger, run.turns + 1, renewal)
        walk = only_if(stepping, lambda: _step(search, solver, run), walk)
        if search.tick is not None:
            search.tick(walk.n_iter, walk.point.value)
        return run._replace(walk=walk)

    def one_round(state: tuple[_Run, Check, Array, Array]) -> tuple[_Run, Check, Array, Array]:
        run, check, running, _ = state
        last = run.turns + steps_per_launch(running, solver._work(problem))
        run = lax.while_loop(lambda run: any_lane(run.stepping) & (run.turns < last), turn, run)
        # A lane waits for the others, so that they share the passes of a check.
        walk, due = run.walk, running & ~any_lane(run.stepping)

        def checked() -> Check:
            return criterion.check(problem, walk.point, run.preconditioner, run.estimate, due)

        check = only_if(due, checked, check)
        running &= ~(due & (check.finished | ended(walk)))
        if search.leaves_saddles:
            objective, stuck = cast(Objective, problem), check.saddle & due & running
            walk = only_if(stuck, lambda: _escape(objective, check, walk), walk)
        # Lower the trigger by the factor that the bound missed by, within limits, so that a void
        # bound does not put off the next check.
        miss = jnp.clip(jnp.nan_to_num(divide(criterion.goal(walk.point), check.bound)), 0.01, 1)
        trigger = jnp.where(due, run.estimate * miss / 2, run.trigger)
        run = run._replace(
            walk=walk, trigger=trigger, stepping=jnp.where(due, running, run.stepping)
        )
        return run, check, running, any_lane(running)

    valid = valid & solver._can_go_on(start) & solver.valid() & (criterion.tol >= 0)
    entry = lax.stop_gradient(search.recorder.entry(problem, start.theta, start.value))
    records = search.recorder.blank(entry) if records is None else records
    records = history.write(
        records, n_iter, jax.tree.map(lambda a: jnp.where(valid, a, np.nan), entry)
    )
    state = lax.stop_gradient(first_state(solver, problem, start, search.resumed))
    walk = _Walk(start, state, n_iter, records, start.value, infinity, zero, FALSE)
    walk, unknown, check = in_lanes_of(valid, (walk, infinity, Check.blank(start.theta)))
    # Lanes can share a part of any preconditioner but the Hessian's own factor.
    unbuilt = unbuilt if solver.hessian == "none" else in_lanes_of(valid, unbuilt)
    first = _Run(walk, unbuilt, unknown, valid, unknown, zero, zero), check, valid, any_lane(valid)
    run, check, *_ = lax.while_loop(lambda state: between_launches(state[-1]), one_round, first)

    status = integer(Status.STALLED)
    for condition, its_status in [
        (run.walk.n_iter >= search.max_iter, Status.MAX_ITER),
        (check.solved & stops, Status.CONVERGED),
        (check.separated & stops, Status.SEPARATED),
        (run.walk.diverged, Status.DIVERGED),
        (~valid, Status.INVALID_INPUT),
    ]:
        status = jnp.where(condition, integer(its_status), status)
    walk = run.walk
    return Outcome(
        walk.point, check, walk.n_iter, status, walk.history, run.preconditioner, walk.state
    )
