"""The derivative of the steps that a solver really took, by taking them again in a `scan`."""

from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.types import Params, Result, Status
from jaxlogit._src.optimum.fixed_steps import take_steps
from jaxlogit._src.optimum.implicit import harmless
from jaxlogit._src.optimum.solving import (
    Causes,
    Controls,
    each_class,
    history_of_classes,
    recorder_of_class,
)
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.solvers.base import Solver
from jaxlogit._src.solvers.history import Recorder


def with_unrolled_derivatives(
    settings: Settings, result: Result, causes: Causes, inputs: Inputs, controls: Controls
) -> Result:
    """Memory grows with `max_iter` times the parameters, and not with the rows."""
    valid = result.status != Status.INVALID_INPUT.value
    usable = valid & (causes.status != Status.DIVERGED.value)
    objective, init = harmless(inputs, valid).objective(settings), floats(controls.init)
    init = jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), a, 0), init)
    by_class = objective.splits_by_class
    recorder = recorder_of_class(settings) if by_class else Recorder(settings.history)

    def replay(objective: Objective, init: Params | None, count: Array) -> tuple[Any, ...]:
        theta = jnp.zeros(objective.shape) if init is None else objective.from_tree(init)
        end = take_steps(
            objective, cast(Solver, controls.solver), theta, settings.max_iter, recorder, count
        )
        params = objective.params(end.point.theta)
        return params.coef, params.intercept, end.point.value, end.history

    steps = jnp.where(usable, causes.n_iter, 0)
    *again, records = (
        each_class(replay, objective, init, steps) if by_class else replay(objective, init, steps)
    )
    records = history_of_classes(settings, records, steps) if by_class else records

    def change(a: Array, counts: Array) -> Array:
        # The values stay the solver's own, to the last digit.
        return jnp.where(counts & jnp.isfinite(a), a - lax.stop_gradient(a), 0)

    coef, intercept, loss = (change(a, usable) for a in again)
    records = jax.tree.map(lambda own, a: own + change(a, usable.all()), result.history, records)
    found = result.params
    params = Params(found.coef + coef, found.intercept + intercept, settings.model.reported)
    return replace(result, params=params, loss=result.loss + loss.sum(), history=records)
