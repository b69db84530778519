"""A known number of steps with a learning rate: a plain `scan`, which JAX can differentiate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution.control import any_lane, select
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solvers.base import Solver, first_state
from jaxlogit._src.solvers.history import Recorder


class Steps(NamedTuple):
    point: Point
    n_iter: Array
    """The steps taken: fewer than were asked for if the objective stopped being finite."""
    history: PyTree
    valid: Array
    state: PyTree


def take_steps(
    objective: Objective, solver: Solver, theta: Array, most: int, recorder: Recorder,
    resumed: PyTree, count: Array | None = None,
) -> Steps:  # fmt: skip
    """Take `count` steps, or else the `most`. A derivative's memory does not grow with the rows."""

    def recorded(point: Point, counts: Array) -> PyTree:
        entry = recorder.entry(objective, point.theta, point.value)
        return jax.tree.map(lambda a: jnp.where(counts, a, np.nan), entry)

    @jax.checkpoint
    def visit(
        before: tuple[Point, PyTree, Array], index: Array
    ) -> tuple[tuple[Point, PyTree, Array], PyTree]:
        def advance() -> tuple[Point, PyTree, Array]:
            point, state, _ = solver.step(objective, *before[:2], None)  # type: ignore[arg-type]
            return select(solver._can_go_on(point) & wanted, (point, state, before[2] + 1), before)

        wanted = valid & (before[2] == index) & (count is None or index < count)
        after = advance() if count is None else lax.cond(any_lane(wanted), advance, lambda: before)
        return after, recorded(after[0], after[2] > index)

    start = objective.evaluate(theta)
    valid = objective.summary.valid & solver._can_go_on(start) & solver.valid()
    first = start, first_state(solver, objective, start, resumed), jnp.int32(0)
    (point, state, n_iter), records = lax.scan(visit, first, jnp.arange(most, dtype=np.int32))
    records = jax.tree.map(
        lambda a, b: jnp.concatenate([a[None], b]), recorded(start, valid), records
    )
    return Steps(point, n_iter, records, valid, state)
