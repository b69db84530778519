"""The coefficients and their information, at the optimum or at parameters that the user brings."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.api.inference import aliasing, information
from jaxlogit._src.api.inference.information import Information
from jaxlogit._src.api.inference.limit import Limit, find_limit, is_separated
from jaxlogit._src.api.inference.sandwich import Covariance
from jaxlogit._src.execution.control import select
from jaxlogit._src.numerics.arrays import FALSE, along_rows, as_float, integer, matmul
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.results import Params, Result, Status
from jaxlogit._src.solving.derivatives.implicit import with_derivatives
from jaxlogit._src.solving.stages.solving import Causes, Controls, solve
from jaxlogit._src.solving.stopping.optimality import is_optimum

_MAX_POLISHING_STEPS = 50
"""This is only a backstop: from a solved point Newton's method takes two steps.

On separated data it takes a few dozen.
"""


def without_columns(inputs: Inputs, aliased: Array) -> Inputs:
    """Zero the `aliased` columns, and give them a ridge so that the Hessian stays invertible."""
    design = inputs.X
    return inputs._replace(X=design.masked(~aliased), l2=as_float(aliased[design.first_feature :]))


def fixed_if_invalid(inputs: Inputs, result: Result) -> Inputs:
    """Stop the gradients of an invalid lane, whose NaN would reach the inputs that lanes share.

    X is left out, because selecting on it would copy it for each lane.
    """
    rest, valid = inputs._replace(X=None), result.status != Status.INVALID_INPUT.value
    return select(valid, rest, lax.stop_gradient(rest))._replace(X=inputs.X)


def at_optimum(
    settings: Settings, inputs: Inputs, controls: Controls
) -> tuple[Information, Result, Causes]:
    """Fit without the aliased columns, to the dtype's precision, and find the information there."""
    *_, basis = aliasing.compare_columns(settings.model, inputs)
    aliased = aliasing.unused(basis)
    inputs = without_columns(inputs, aliased)
    if (init := floats(controls.init)) is not None:
        coef = init.coef * along_rows(~aliased[int(settings.intercept) :], init.coef)
        controls = controls._replace(init=replace(init, coef=coef))
    minimized = lax.stop_gradient(inputs).objective(settings)
    result, causes = solve(settings, minimized, controls, precise=controls.solver is None)
    if controls.solver is not None:
        default = replace(settings, own_units=False, max_iter=integer(_MAX_POLISHING_STEPS))
        polished, more = solve(default, minimized, Controls(init=result.params), precise=True)
        near = (result.status != Status.MAX_ITER.value) & (polished.status == result.status)
        near |= (result.status == Status.STALLED.value) & (polished.status < Status.DIVERGED.value)
        result = select(near, replace(result, params=polished.params, loss=polished.loss), result)
        causes = causes._replace(theta=jnp.where(near, more.theta, causes.theta))
    theta, separated = causes.theta, result.status == Status.SEPARATED.value
    aliased = _extended(minimized, aliased)
    limit = find_limit(minimized, theta, aliased, separated)
    result = with_derivatives(settings, result, causes, inputs)

    # The value stays that of the working parameters, which have digits that the user's intercept
    # may lack. Only the derivative comes from the result.
    objective = fixed_if_invalid(inputs, result).objective(replace(settings, firth=False))
    tracked = objective.from_tree(result.params)
    theta = theta + (tracked - lax.stop_gradient(tracked))
    return _information(objective, theta, limit, aliased), result, causes


def at_params(settings: Settings, inputs: Inputs, params: Params) -> tuple[Information, Array]:
    """The information at `params`, and whether they are the optimum.

    For separated data, they are tested against the limiting problem of `limit.py`.
    """
    visible, shares, basis = aliasing.compare_columns(settings.model, inputs)
    design, aliased = inputs.X, aliasing.unused(basis)
    minimized = inputs.objective(settings)
    theta = minimized.from_tree(params)
    own = aliasing.reassign(theta[: design.width], visible, shares, basis)
    objective = without_columns(inputs, aliased).objective(replace(settings, firth=False))
    theta, aliased = jnp.concatenate([own, theta[design.width :]]), _extended(objective, aliased)
    separated = FALSE if settings.firth else is_separated(objective, theta)
    limit = find_limit(objective, theta, aliased, separated)
    info = _information(objective, theta, limit, aliased)
    factor = jax.vmap(lambda column: information.unflatten(column, theta.shape).ravel(), 1, 1)
    return info, is_optimum(limit.objective(minimized), params, factor(info.factor))


def _extended(objective: Objective, aliased: Array) -> Array:
    """Extend `aliased` to any columns that the model adds, such as those of ordinal cuts.

    The model has zeroed those that it cannot use, and they count as aliased.
    """
    if len(aliased) == objective.design.width:
        return aliased
    sizes = objective.design.moments(objective.rows.weights)[2]
    return jnp.concatenate([aliased, sizes[len(aliased) :] == 0])


def _information(objective: Objective, theta: Array, limit: Limit, aliased: Array) -> Information:
    objective = limit.objective(objective)
    logits = objective.logits_at(theta)
    factor = information.refined_factor(objective, theta + limit.stretch, logits, limit.factor)
    return Information(objective, theta, logits, factor, aliased, limit.flat)


class Quantities(NamedTuple):
    """Functions of the parameters, and which of them the data does not identify."""

    values: Array
    jacobian: Array
    """It has a row for each of the `values`, raveled."""
    aliased: Array
    separated: Array

    @classmethod
    def of(cls, info: Information, values: Array, jacobian: Array, aliased: Array) -> "Quantities":
        """`aliased` has an entry for each row of `values`."""
        aliased = jnp.broadcast_to(along_rows(aliased, values), values.shape)
        separated = info.undetermined(jacobian).reshape(values.shape) & ~aliased
        return cls(values, jacobian, aliased, separated)

    def masked(self, covariance: Covariance) -> Covariance:
        missing = (self.aliased | self.separated).ravel()
        return covariance.unless(missing[:, None] | missing)


def to_user(objective: Objective) -> tuple[Array, int]:
    """The linear map from working parameters to the table's rows, and how many are intercepts."""
    coef, intercept = objective.source._to_user(
        *objective.design.to_user(jnp.eye(objective.design.width))
    )
    rows = jnp.vstack([intercept, coef]) if objective.design.intercept else coef
    return rows, len(rows) - len(coef)


def coefficients(info: Information) -> Quantities:
    """The coefficients in the user's units, against class 0 and with any intercepts first."""
    design, (rows, intercepts) = info.objective.design, to_user(info.objective)
    theta = info.theta if info.theta.ndim == 1 else info.theta[:, 1:] - info.theta[:, :1]
    jacobian = jnp.kron(rows, jnp.eye(len(info.factor) // design.width))
    first = design.first_feature
    aliased = jnp.concatenate([jnp.repeat(info.aliased[:first], intercepts), info.aliased[first:]])
    return Quantities.of(info, matmul(rows, theta), jacobian, aliased[: len(rows)])
