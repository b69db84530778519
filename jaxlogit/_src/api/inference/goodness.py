"""Deviances and the likelihood."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.api.inference.information import Information
from jaxlogit._src.api.inference.sandwich import Errors
from jaxlogit._src.api.inference.tables import Parts
from jaxlogit._src.execution.control import only_if
from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.numerics.arrays import divide, float_dtype, real
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.objective import Objective, widened
from jaxlogit._src.solving.null_model import null_theta


def row_deviances(model: Model, y: Array, logits: Array) -> Array:
    """Twice each row's loss above that of the saturated model, which predicts `y` itself."""
    deviances = model._deviances(logits, model._targets(y))
    return jnp.maximum(deviances, 0) if model.convex else deviances


def measures(
    settings: Settings, inputs: Inputs, errors: Errors, info: Information
) -> dict[str, Parts]:
    """The measures of fit, computed in float64.

    With many rows, the deviances of two models may differ only beyond float32's digits.
    """
    settings = replace(settings, firth=False)
    null = lax.stop_gradient(null_theta(settings, inputs, inputs.objective(settings)))
    arguments = inputs, settings, errors, info.theta, info.rows.offset, null, info.n_params
    narrow = _measures(*arguments)
    like = {name: (value, value) for name, value in narrow.items()}
    wide = call(_in_parts, arguments, Static(float_dtype()), like=like, x64=settings.wide)
    # The float64 call has no derivative, so the values in the caller's dtype supply it.
    return {
        name: (value + (narrow[name] - lax.stop_gradient(narrow[name])), remainder)
        for name, (value, remainder) in wide.items()
    }


def _in_parts(_: Lanes, arguments: tuple[Any, ...], dtype: Static) -> dict[str, Parts]:
    limits = jnp.finfo(dtype.value)

    def split(value: Array) -> Parts:
        rounded = lax.reduce_precision(value, limits.nexp, limits.nmant)
        return rounded, value - rounded

    return {name: split(value) for name, value in _measures(*widened(arguments)).items()}


def _measures(
    inputs: Inputs, settings: Settings, errors: Errors, theta: Array, offset: Array | None,
    null: Array, n_params: Array,
) -> dict[str, Array]:  # fmt: skip
    """The measures in the current dtype. For separated data, `offset` is the limiting problem's."""
    # The objective is built again in this dtype, since any rounding in the rows' normalized weights
    # would be multiplied by the number of rows.
    objective, count = inputs.objective(settings), errors.copies(inputs).sum()
    limit = replace(objective, rows=objective.rows._replace(offset=offset))
    deviance, loss = _mean_deviance_and_loss(limit, theta)
    null_deviance, null_loss = _mean_deviance_and_loss(objective, null)
    orderings = 0 if inputs.weights is None else _log_orderings(settings.model, inputs)
    # With sampling weights, the objective is not a likelihood.
    log_likelihood = jnp.full_like(loss, np.nan) if errors.sampling else orderings - count * loss
    return {
        "deviance": count * deviance,
        "null_deviance": count * null_deviance,
        "log_likelihood": log_likelihood,
        "aic": 2 * n_params - 2 * log_likelihood,
        "bic": jnp.log(count) * n_params - 2 * log_likelihood,
        "mcfadden_r2": divide(null_loss - loss, null_loss),
    }


def _mean_deviance_and_loss(objective: Objective, theta: Array) -> tuple[Array, Array]:
    model, (weights, y, _), logits = objective.model, objective.rows, objective.logits_at(theta)
    deviance = jnp.sum(weights * row_deviances(model, y, logits))
    loss = jnp.sum(weights * model.loss(logits, model._targets(y)))
    # There is no penalty here, so any further term is a part of the likelihood.
    rest = sum(term.value_and_gradient(theta)[0] for term in objective.terms)
    return deviance + 2 * rest, loss + rest


def _log_orderings(model: Model, inputs: Inputs) -> Array:
    """The sum of the log binomial or multinomial coefficients of rows that are groups of trials."""
    y, weights = inputs.y, inputs.weights
    counts = weights[:, None] * model._row_shares(y)
    # The tolerance allows for a share that was typed to a few digits, or rounded to float32.
    whole = jnp.all(jnp.abs(counts - jnp.round(counts)) <= 1e-3 + 1e-6 * weights[:, None], axis=1)
    grouped = whole & (counts.max(axis=1) < weights)

    def total() -> Array:
        orderings = lax.lgamma(weights + 1) - lax.lgamma(counts + 1).sum(axis=1)
        return jnp.sum(jnp.where(grouped, orderings, 0))

    return only_if(grouped.any(), total, real(0))
