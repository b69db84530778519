"""A known number of steps: one `scan`, which JAX can differentiate if they have no search."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import any_lane, placeholder, select
from jaxlogit._src.execution.launches import between_launches
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solving.curvature.base import Builder, Preconditioner
from jaxlogit._src.solving.solvers.base import Solver, first_state
from jaxlogit._src.solving.solvers.history import Recorder


class Steps(NamedTuple):
    point: Point
    n_iter: Array
    """The steps taken: fewer than were asked for if the objective stopped being finite."""
    history: PyTree
    valid: Array
    state: PyTree


class _Walk(NamedTuple):
    point: Point
    state: PyTree
    n_iter: Array
    preconditioner: Preconditioner | None
    """It is carried only if it serves several steps."""


def take_steps(
    objective: Objective, solver: Solver, theta: Array, most: int, recorder: Recorder,
    resumed: PyTree, count: Array | None = None, build: Builder | None = None,
) -> Steps:  # fmt: skip
    """Take `count` steps, or else the `most`. A derivative's memory does not grow with the rows.

    A solver with a learning rate needs no `build`, since it has no preconditioner.
    """

    def recorded(point: Point, counts: Array) -> PyTree:
        entry = recorder.entry(objective, point.theta, point.value)
        return jax.tree.map(lambda a: jnp.where(counts, a, np.nan), entry)

    def preconditioner_at(before: _Walk, index: Array) -> Preconditioner | None:
        if build is None:
            return None
        if solver.hessian != "none":
            return build(before.point)
        # As in the driver, it is renewed whenever the number of steps has doubled.
        due = (index & (index - 1) == 0) & (index != 1)
        return lax.cond(due, lambda: build(before.point), lambda: before.preconditioner)

    @jax.checkpoint
    def visit(before: _Walk, index: Array) -> tuple[_Walk, PyTree]:
        def advance() -> _Walk:
            point, state, _ = solver.step(objective, before.point, before.state, preconditioner)  # type: ignore[arg-type]
            moved = before._replace(point=point, state=state, n_iter=before.n_iter + 1)
            if not solver.has_learning_rate:  # its line search keeps to usable points
                return moved
            return select(solver._can_go_on(point) & wanted, moved, before)

        preconditioner = preconditioner_at(before, index)
        if before.preconditioner is not None:
            before = before._replace(preconditioner=preconditioner)
        wanted = valid & (before.n_iter == index) & (count is None or index < count)
        after = advance() if count is None else lax.cond(any_lane(wanted), advance, lambda: before)
        return after, recorded(after.point, valid & (after.n_iter > index))

    def interruptible(before: _Walk, index: Array) -> tuple[_Walk, PyTree]:
        return visit(before, between_launches(index))

    start = objective.evaluate(theta)
    valid = objective.summary.valid & solver._can_go_on(start) & solver.valid()
    unbuilt = placeholder(build, start) if build and solver.hessian == "none" else None
    first = _Walk(start, first_state(solver, objective, start, resumed), jnp.int32(0), unbuilt)
    each = visit if most <= plan.steps_per_launch(solver._work(objective)) else interruptible
    (point, state, n_iter, _), records = lax.scan(each, first, jnp.arange(most, dtype=np.int32))
    records = jax.tree.map(
        lambda a, b: jnp.concatenate([a[None], b]), recorded(start, valid), records
    )
    return Steps(point, n_iter, records, valid, state)
