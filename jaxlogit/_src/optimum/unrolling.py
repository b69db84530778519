"""The derivative of the steps that a solver really took, by taking them again in a `scan`."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.types import Params, Result, Status
from jaxlogit._src.execution.control import range_over_lanes, select
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.optimum.implicit import harmless
from jaxlogit._src.optimum.solving import Causes, Controls, each_class
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.objective import Objective


def with_unrolled_derivatives(
    settings: Settings, result: Result, causes: Causes, inputs: Inputs, controls: Controls
) -> Result:
    """Memory grows with `max_iter` times the parameters, and not with the rows."""
    if xp.on_host:
        return result
    valid = result.status != Status.INVALID_INPUT.value
    usable = valid & (causes.status != Status.DIVERGED.value)
    objective, init = harmless(inputs, valid).objective(settings), floats(controls.init)
    init = jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), a, 0), init)
    steps, solver = jnp.where(usable, causes.n_iter, 0), controls.solver

    def replay(objective: Objective, init: Params | None, steps: Array) -> tuple[Array, ...]:
        return _replay(objective, solver, init, steps, settings.max_iter)

    if objective.splits_by_class:
        again = each_class(replay, objective, init, own=[steps])
    else:
        again = replay(objective, init, steps)
    # The values stay the solver's own, to the last digit.
    coef, intercept, loss = (jnp.where(usable, a - lax.stop_gradient(a), 0) for a in again)
    found = result.params
    params = Params(found.coef + coef, found.intercept + intercept, settings.model.reported)
    return replace(result, params=params, loss=result.loss + loss.sum())


def _replay(
    objective: Objective, solver: Any, init: Params | None, steps: Array, most: int
) -> tuple[Array, ...]:
    longest = range_over_lanes(steps, steps)[1]

    def advance(before: Any, index: Array) -> Any:
        point, state, _ = solver.step(objective, *before, None)
        return select(index < steps, (point._replace(product=None), state), before)

    @jax.checkpoint
    def visit(before: Any, index: Array) -> tuple[Any, None]:
        return lax.cond(index < longest, advance, lambda same, _: same, before, index), None

    theta = jnp.zeros(objective.shape) if init is None else objective.from_tree(init)
    start = objective.evaluate(theta)
    first = start._replace(product=None), solver.init(objective, start)
    end = lax.scan(visit, first, jnp.arange(most))[0][0]
    params = objective.params(end.theta)
    return params.coef, params.intercept, end.value
