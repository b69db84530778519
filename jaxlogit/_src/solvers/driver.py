"""The one loop that runs every solver, and owns stopping, status and history.

It works in rounds: renew the preconditioner, examine the point if it looks solved, then step
until it does or the round is over. Rare work sits in the outer loop because under `vmap` a
condition inside one loop would run it at every step.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import divide
from jaxlogit._src.basics.types import Status
from jaxlogit._src.curvature.base import Builder, Preconditioner
from jaxlogit._src.curvature.either import Either
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import (
    lane_count,
    only_if,
    select,
    surely,
    where_needed,
    while_loop,
)
from jaxlogit._src.execution.kernels import Found, kernel, row_map
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.programs import LARGE
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solvers import history
from jaxlogit._src.solvers.base import Problem, Solver, check_step
from jaxlogit._src.solvers.history import Recorder
from jaxlogit._src.stopping.verdict import Verdict

Tick = Callable[[Array, Array], None] | None
"""Told of each iteration and its objective."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Search:
    problem: Problem
    judge: Any
    """A `GapCertificate`, or anything with the same `tol` and methods."""
    solver: Solver
    max_iter: int = field(metadata={"static": True})
    recorder: Recorder = field(default_factory=Recorder)
    first_round: int = field(default=2, metadata={"static": True})
    """Its steps. Each later round doubles the total."""
    cautious: bool = field(default=False, metadata={"static": True})
    """Steps cost no more than examining does: go on until the cautious estimate passes too."""
    patience: int = field(default=30, metadata={"static": True})
    """Steps that improve neither the objective nor its estimated gap, before a descent stalls."""
    fallback_after: int = field(default=0, metadata={"static": True})
    """The steps before a `fallback` takes over."""
    most_steps: int | None = field(default=None, metadata={"static": True})
    """After which it stalls, because something else will do better."""
    leaves_saddles: bool = field(default=False, metadata={"static": True})


class Outcome(NamedTuple):
    theta: Array
    value: Array
    gap: Array
    n_iter: Any
    status: Any
    history: Any
    rose: Any
    """The objective ended above where it began."""
    separating: Array
    evidence: Any = None

    @classmethod
    def blank(cls, point: Point) -> "Outcome":
        """Of a search that has not begun."""
        verdict, status = Verdict.unexamined(point), np.int32(Status.MAX_ITER)
        return cls(
            *point[:2], verdict.gap, np.int32(0), status, None, np.False_, verdict.separating
        )


class _Walk(NamedTuple):
    point: Point
    state: Any
    n_iter: Any
    history: Any
    estimate: Array
    least_value: Array
    least_estimate: Array
    idle: Any
    diverged: Any


class _Run(NamedTuple):
    walk: _Walk
    verdict: Verdict
    trigger: Array
    """After a false alarm, how low the estimate must fall before the next examination."""
    running: Any
    fell_back: Any


class _Round(NamedTuple):
    search: Search
    preconditioner: Preconditioner
    trigger: Array
    first: Any
    last: Any

    def stepping(self, walk: _Walk) -> Array:
        goes_on = ~_looks_solved(self.search, walk, self.trigger) & ~_ended(self.search, walk)
        goes_on &= walk.idle < _setback(self.search)
        return ((walk.n_iter == self.first) | goes_on) & ~walk.diverged & (walk.n_iter < self.last)

    def advance(self, walk: _Walk) -> _Walk:
        search, n_iter = self.search, walk.n_iter + 1
        problem, solver = search.problem, search.solver
        step = solver.step(problem, walk.point, walk.state, self.preconditioner)
        if solver.calls_user_code:
            check_step(solver, step, walk.point, walk.state)
        # A user's function may close over what is being differentiated.
        point, state, moved = xp.stop_gradient(step)
        entry = search.recorder.entry(problem, point.theta, point.value)
        records = None if entry is None else history.write(walk.history, n_iter, entry)
        estimate = search.judge.estimate(problem, point, self.preconditioner, search.cautious)
        least = xp.minimum(point.value, walk.least_value), xp.minimum(estimate, walk.least_estimate)
        after = _Walk(point, state, n_iter, records, estimate, *least, walk.idle, walk.diverged)
        if solver.has_learning_rate:
            return select(point.finite, after, walk._replace(diverged=np.True_))
        # Rounding alone seldom lowers the estimate by a tenth.
        better = (point.value < walk.least_value) | (estimate < 0.9 * walk.least_estimate)
        idle = select(
            moved, select(better, np.int32(0), walk.idle + 1), walk.idle + _setback(search)
        )
        return after._replace(idle=idle)


def _setback(search: Search) -> int:
    """The patience that a failed step costs: it gets one more try, from a cleared memory."""
    return max(search.patience // 2, 1)


def _ended(search: Search, walk: _Walk) -> Array:
    stalled = (walk.idle >= search.patience) & (search.judge.tol != 0)
    return (walk.n_iter >= search.max_iter) | stalled | walk.diverged


def _looks_solved(search: Search, walk: _Walk, trigger: Array) -> Array:
    # Strictly below the trigger, or a false alarm at an estimate of 0 would recur at every step.
    within = (walk.estimate < trigger) & (walk.estimate <= search.judge.goal(walk.point))
    return within & (search.judge.tol != 0)


@partial(kernel, cache=LARGE)
def _compiled_steps(round: _Round, walk: _Walk) -> Found:
    walk = while_loop(round.stepping, round.advance, walk)
    rest = walk._replace(state=None, point=walk.point._replace(product=None))
    return Found((walk.state, walk.point.product), rest)


def _stride(round: _Round, walk: _Walk) -> _Walk:
    """On the host, as many compiled steps as Ctrl-C can wait for."""
    last = walk.n_iter + plan.steps_per_launch(lane_count() * round.search.problem.work)
    (state, product), walk, _ = _compiled_steps(
        round._replace(last=xp.minimum(round.last, last)), walk
    )
    return walk._replace(state=state, point=walk.point._replace(product=product))


def _compiles_steps(search: Search, size: int) -> bool:
    solver, platform = search.solver, search.problem.platform
    many = platform is not None and plan.compiles_steps(size * lane_count(), platform)
    return solver.has_learning_rate or solver.calls_user_code or (many and solver.hessian == "none")


@row_map
def _compiled_init(search: Search, point: Point) -> Any:
    return search.solver.init(search.problem, point)


def _escape(problem: Problem, verdict: Verdict, walk: _Walk) -> _Walk:
    beyond = problem.evaluate(problem.feasible(walk.point.theta + verdict.last_step))  # type: ignore[attr-defined]
    lower = walk._replace(point=beyond, idle=np.int32(0), least_estimate=xp.real(np.inf))
    return select(beyond.finite & (beyond.value < walk.point.value), lower, walk)


def drive(
    search: Search, build: Builder, start: Point, valid: Any = np.True_, n_iter: Any = 0,
    tick: Tick = None, fallback: Builder | None = None,
) -> Outcome:  # fmt: skip
    """`n_iter` counts the iterations already spent on reaching `start`.

    `fallback` gives the Hessian itself. It takes over from a `build` that is slow or stuck, and
    is renewed at every step.
    """
    problem, judge, solver = search.problem, search.judge, search.solver
    compiles_steps = xp.on_host and fallback is None and _compiles_steps(search, start.theta.size)

    def one_round(run: _Run) -> _Run:
        walk, trigger, fell_back = run.walk, run.trigger, run.fell_back
        point, steps = walk.point, walk.n_iter - n_iter
        if fallback is None:
            preconditioner = build(point)
        else:
            slow = (steps >= search.fallback_after) | (walk.idle >= _setback(search))
            fresh = walk._replace(idle=zero, least_estimate=infinity), infinity
            walk, trigger = select(slow & ~fell_back, fresh, (walk, trigger))
            fell_back = fell_back | slow
            preconditioner = Either.of(build, fallback, point, fell_back)
            if solver.hessian == "none" and not surely(~fell_back):
                state = select(fell_back, solver.init(problem, point), walk.state)
                walk = walk._replace(state=state)
        estimate = judge.estimate(problem, point, preconditioner, search.cautious)
        walk = walk._replace(estimate=estimate)
        ended = _ended(search, walk)
        if search.most_steps is not None:
            ended |= (steps >= search.most_steps) & (judge.tol != 0)
        examined = _looks_solved(search, walk, trigger) | ended
        # On the host a lane waits for the others, so that they share an examination's passes.
        waits = examined & (xp.on_host and not surely(examined))
        examined = examined & ~waits
        verdict = judge.examine(problem, point, preconditioner, examined)
        running = ~(examined & (ended | verdict.finished))

        if search.leaves_saddles:
            walk = only_if(verdict.saddle & running, partial(_escape, problem, verdict), walk, walk)

        def lowered() -> Array:
            # By the factor that the bound missed by; but a void bound must not put off the next.
            return estimate * xp.clip(divide(judge.goal(point), verdict.gap), 0.01, 1) / 2

        trigger = where_needed(examined & running, lowered, trigger)
        # Rows that are still saturating hide the gap, so the estimates so far were void.
        fresh = walk._replace(idle=zero, least_estimate=infinity), estimate / 10
        walk, trigger = select(verdict.outrun & running, fresh, (walk, trigger))
        # This far from the goal again, the last false alarm says nothing.
        trigger = select(estimate > 10 * judge.goal(point), infinity, trigger)
        length = xp.maximum(walk.n_iter, search.first_round) if solver.hessian == "none" else 1
        length = select(fell_back, np.int32(1), zero + length)
        last = walk.n_iter + (running & ~waits) * length
        round = _Round(search, preconditioner, trigger, walk.n_iter, last)

        def advance(walk: _Walk) -> _Walk:
            walk = _stride(round, walk) if compiles_steps else round.advance(walk)
            if tick is not None:
                tick(walk.n_iter, walk.point.value)
            return walk

        return _Run(while_loop(round.stepping, advance, walk), verdict, trigger, running, fell_back)

    valid = valid & start.finite & solver.valid() & (judge.tol >= 0)
    entry = search.recorder.entry(problem, start.theta, start.value)
    records = history.begin(
        jax.tree.map(lambda a: xp.where(valid, a, np.nan), entry), search.max_iter + 1
    )
    state = _compiled_init(search, start) if compiles_steps else solver.init(problem, start)
    state = xp.stop_gradient(state)
    zero, infinity = np.int32(0), xp.real(np.inf)
    walk = _Walk(
        start, state, zero + n_iter, records, infinity, start.value, infinity, zero, np.False_
    )
    run = _Run(walk, judge.blank(start), infinity, valid, np.False_)
    walk, verdict = while_loop(lambda run: run.running, one_round, run)[:2]

    def after_last_step() -> tuple[Any, ...]:
        theta, value = (
            xp.rounded(walk.point.theta + verdict.last_step),
            walk.point.value - verdict.gain,
        )
        entry, n_iter = search.recorder.entry(problem, theta, value), walk.n_iter + 1
        return theta, value, verdict.gap, n_iter, history.write(walk.history, n_iter, entry)

    reached = *walk.point[:2], verdict.gap, walk.n_iter, walk.history
    if search.cautious or solver.hessian != "none":
        # The examination has already paid for one more Newton step.
        takes = (verdict.gain > 0) & (walk.n_iter < search.max_iter)
        reached = where_needed(takes, after_last_step, reached)
    theta, value, gap, n_iter, records = reached

    status = np.int32(Status.STALLED)
    for condition, its_status in [
        (n_iter >= search.max_iter, Status.MAX_ITER),
        (verdict.solved & (judge.tol != 0), Status.CONVERGED),
        (verdict.separated & (judge.tol != 0), Status.SEPARATED),
        (walk.diverged, Status.DIVERGED),
        (~valid, Status.INVALID_INPUT),
    ]:
        status = select(condition, np.int32(its_status), status)
    theta, value = select(valid, (theta, value), (xp.zeros(theta.shape), infinity))
    gap = select(xp.isnan(gap), infinity, gap)
    return Outcome(
        theta,
        value,
        gap,
        n_iter,
        status,
        records,
        value > start.value,
        verdict.separating,
        verdict.evidence,
    )
