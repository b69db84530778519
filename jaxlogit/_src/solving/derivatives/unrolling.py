"""The derivative of the steps that a solver really took, by taking them again in a `scan`."""

from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.results import Params, Result, Status
from jaxlogit._src.solving.derivatives.implicit import harmless
from jaxlogit._src.solving.solvers.base import Solver
from jaxlogit._src.solving.stages.fixed_steps import take_steps
from jaxlogit._src.solving.stages.solving import (
    Causes,
    Controls,
    each_class,
    history_in_users_units,
    history_of_classes,
    own_start,
    recorder_of,
    recorder_of_class,
    solver_state,
    splits_by_class,
)


def with_unrolled_derivatives(
    settings: Settings, result: Result, causes: Causes, inputs: Inputs, controls: Controls
) -> Result:
    """Memory grows with `max_iter` times the parameters, and not with the rows."""
    valid = result.status != Status.INVALID_INPUT.value
    usable = valid & (causes.status != Status.DIVERGED.value)
    objective, init = harmless(inputs, valid).objective(settings), floats(controls.init)
    init = jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), a, 0), init)
    by_class = splits_by_class(objective, controls.solver)
    recorder = recorder_of_class(settings) if by_class else recorder_of(settings)

    def replay(objective: Objective, init: Params | None, count: Array, state: PyTree) -> PyTree:
        theta = own_start(objective, init)
        solver = cast(Solver, controls.solver)
        end = take_steps(objective, solver, theta, settings.length, recorder, state, count)
        params = objective.params(end.point.theta)
        state = solver_state(objective, end.point.theta, end.state)
        records = history_in_users_units(objective, recorder, end.history)
        loss = objective.in_users_units(end.point.value)
        return params.coef, params.intercept, loss, records, state

    steps = jnp.where(usable, causes.n_iter, 0)
    arguments = objective, init, steps, controls.state
    *again, records, state = each_class(replay, *arguments) if by_class else replay(*arguments)
    records = history_of_classes(settings, records, steps) if by_class else records

    def change(a: Array, counts: Array) -> Array:
        # The values stay the solver's own, to the last digit.
        return jnp.where(counts & jnp.isfinite(a), a - lax.stop_gradient(a), 0)

    coef, intercept, loss = (change(a, usable) for a in again)

    def follow(own: Array, a: Array) -> Array:
        return own + change(a, usable.all()) if jnp.issubdtype(own.dtype, jnp.floating) else own

    records, state = jax.tree.map(follow, (result.history, result.solver_state), (records, state))
    found = result.params
    params = Params(found.coef + coef, found.intercept + intercept, settings.model._reported)
    loss = result.loss + loss.sum()
    return replace(result, params=params, loss=loss, history=records, solver_state=state)
