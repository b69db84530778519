"""The one loop that runs every solver, and owns stopping, status and history.

It works in rounds: renew the preconditioner, examine the point if it looks solved, then step
until it does or the round is over. Rare work sits in the outer loop because under `vmap` a
condition inside one loop would run it at every step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import divide, only_if, select
from jaxlogit._src.basics.types import Status
from jaxlogit._src.curvature.base import Builder, Preconditioner
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solvers.base import Problem, Solver
from jaxlogit._src.stopping.certificate import Verdict

_PATIENCE = 30
"""Steps that improve neither the objective nor its estimated gap, before a descent has stalled."""


class Judge(Protocol):
    @property
    def tol(self) -> Array: ...

    def goal(self, point: Point) -> Array: ...

    def estimate(self, point: Point, preconditioner: Preconditioner, cautious: bool) -> Array: ...

    def examine(self, point: Point, preconditioner: Preconditioner, wanted: Array) -> Verdict: ...


@dataclass(frozen=True)
class Schedule:
    max_iter: int
    first_round: int = 2
    """Its steps. Each later round doubles the total."""
    eager: bool = False
    """Steps cost no more than examining does: go on until the cautious estimate passes too."""
    record: Callable[[Array, Array], Any] = lambda theta, value: None
    """The pytree of floats that the history keeps, from `theta` and the objective."""
    tick: Callable[[Array, Array], None] | None = None
    """Told of each iteration and its objective."""


class Outcome(NamedTuple):
    theta: Array
    value: Array
    gap: Array
    n_iter: Array
    status: Array
    history: Any
    rose: Array
    """The objective ended above where it began."""
    separating: Any

    @classmethod
    def blank(cls, point: Point) -> "Outcome":
        """Of a search that has not begun."""
        zero, verdict = jnp.int32(0), Verdict.unexamined(point)
        return cls(
            point.theta,
            point.value,
            verdict.gap,
            zero,
            zero,
            None,
            verdict.solved,
            verdict.separating,
        )


class _Walk(NamedTuple):
    point: Point
    state: Any
    n_iter: Array
    history: Any
    estimate: Array
    least_value: Array
    least_estimate: Array
    idle: Array
    diverged: Array


class _Run(NamedTuple):
    walk: _Walk
    verdict: Verdict
    trigger: Array
    """After a false alarm, how low the estimate must fall before the next examination."""
    running: Array


def drive(
    problem: Problem,
    judge: Judge,
    build: Builder,
    solver: Solver,
    start: Point,
    valid: Array,
    schedule: Schedule,
    n_iter: Array | int = 0,
) -> Outcome:
    """`n_iter` counts the iterations already spent on reaching `start`."""
    exact_count = judge.tol == 0

    def write(history: Any, n_iter: Array, theta: Array, value: Array) -> Any:
        entry = schedule.record(theta, value)
        return jax.tree.map(lambda whole, part: whole.at[n_iter].set(part), history, entry)

    def ended(walk: _Walk) -> Array:
        stalled = (walk.idle >= _PATIENCE) & ~exact_count
        return (walk.n_iter >= schedule.max_iter) | stalled | walk.diverged

    def looks_solved(walk: _Walk, trigger: Array) -> Array:
        return (walk.estimate <= jnp.minimum(trigger, judge.goal(walk.point))) & ~exact_count

    def advance(walk: _Walk, preconditioner: Preconditioner) -> _Walk:
        point, state, moved = solver.step(problem, walk.point, walk.state, preconditioner)
        estimate = judge.estimate(point, preconditioner, schedule.eager)
        better = (point.value < walk.least_value) | (estimate < 0.9 * walk.least_estimate)
        # A failed search gets one more try, from a cleared memory.
        idle = jnp.where(moved, jnp.where(better, 0, walk.idle + 1), walk.idle + _PATIENCE // 2)
        after = _Walk(
            point,
            state,
            walk.n_iter + 1,
            write(walk.history, walk.n_iter + 1, point.theta, point.value),
            estimate,
            jnp.minimum(point.value, walk.least_value),
            jnp.minimum(estimate, walk.least_estimate),
            walk.idle if solver.has_learning_rate else idle,
            walk.diverged,
        )
        if schedule.tick is not None:
            schedule.tick(after.n_iter, point.value)
        if not solver.has_learning_rate:
            return after
        return select(point.finite, after, walk._replace(diverged=jnp.ones((), bool)))

    def one_round(run: _Run) -> _Run:
        preconditioner = build(run.walk.point)
        estimate = judge.estimate(run.walk.point, preconditioner, schedule.eager)
        walk = run.walk._replace(estimate=estimate)
        examined = looks_solved(walk, run.trigger) | ended(walk)
        examine = partial(judge.examine, preconditioner=preconditioner, wanted=examined)
        verdict = only_if(examined, examine, walk.point, run.verdict)
        running = ~(ended(walk) | (examined & verdict.finished))
        shortfall = jnp.minimum(divide(judge.goal(walk.point), verdict.gap), 1)
        trigger = jnp.where(examined, estimate * jnp.clip(shortfall, 0.01, 1) / 2, run.trigger)

        first = walk.n_iter
        length = jnp.maximum(first, schedule.first_round) if solver.hessian == "none" else 1

        def stepping(walk: _Walk) -> Array:
            goes_on = ~looks_solved(walk, trigger) & ~ended(walk) & (walk.idle < _PATIENCE // 2)
            return (
                running
                & ((walk.n_iter == first) | goes_on)
                & ~walk.diverged
                & (walk.n_iter - first < length)
            )

        walk = lax.while_loop(stepping, lambda walk: advance(walk, preconditioner), walk)
        return _Run(walk, verdict, trigger, running)

    def first_entry(entry: Array) -> Array:
        blank = jnp.full((schedule.max_iter + 1, *entry.shape), jnp.nan, entry.dtype)
        return blank.at[0].set(jnp.where(valid, entry, jnp.nan))

    valid &= start.finite & solver.valid() & (judge.tol >= 0)
    history = jax.tree.map(first_entry, schedule.record(start.theta, start.value))
    zero, no = jnp.int32(0), jnp.zeros((), bool)
    infinity = jnp.full_like(start.value, jnp.inf)
    state = solver.init(problem, start)
    walk = _Walk(start, state, zero + n_iter, history, infinity, start.value, infinity, zero, no)
    run = _Run(walk, Verdict.unexamined(start), infinity, valid)
    run = lax.while_loop(lambda run: run.running, one_round, run)

    walk, verdict = run.walk, run.verdict
    theta, value, gap, n_iter = walk.point.theta, walk.point.value, verdict.gap, walk.n_iter
    history = walk.history
    if schedule.eager or solver.hessian != "none":
        # The examination has already paid for one more Newton step.
        takes = (verdict.gain > 0) & (n_iter < schedule.max_iter)
        gain = jnp.where(takes, verdict.gain, 0)
        theta, n_iter = theta + jnp.where(takes, verdict.last_step, 0), n_iter + takes
        value, gap = value - gain, jnp.maximum(gap - gain, 0)
        history = select(takes, write(history, n_iter, theta, value), history)

    status = jnp.where(n_iter >= schedule.max_iter, Status.MAX_ITER.value, Status.STALLED.value)
    for condition, verdict_status in [
        (verdict.solved & ~exact_count, Status.CONVERGED),
        (verdict.separated & ~exact_count, Status.SEPARATED),
        (walk.diverged, Status.DIVERGED),
        (~valid, Status.INVALID_INPUT),
    ]:
        status = jnp.where(condition, verdict_status.value, status)
    return Outcome(
        jnp.where(valid, theta, 0),
        jnp.where(valid, value, jnp.inf),
        jnp.where(jnp.isnan(gap), jnp.inf, gap),
        n_iter,
        status.astype(jnp.int32),
        history,
        value > start.value,
        verdict.separating,
    )
