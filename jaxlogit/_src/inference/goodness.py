"""Deviances and the likelihood."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.optimum.null_model import null_theta
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.objective import Objective, widened
from jaxlogit._src.problem.rows import row_logits


def row_deviances(model: Any, y: Array, logits: Array) -> Array:
    """Twice each row's loss above that of the saturated model, which predicts `y` itself."""
    deviances = model.deviances(logits, model.targets(y))
    return jnp.maximum(deviances, 0) if model.convex else deviances


def _means(model: Any, weights: Array, y: Array, logits: Array) -> list[Array]:
    rows = row_deviances(model, y, logits), model.loss(logits, model.targets(y))
    return [jnp.sum(weights * values) for values in rows]


def mean_deviance_and_loss(
    objective: Objective, theta: Array, logits: Array
) -> tuple[Array, Array]:
    deviance, loss = _means(objective.model, objective.rows.weights, objective.rows.y, logits)
    # With no penalty, any further term is a part of the likelihood.
    rest = sum(term.value_and_gradient(theta)[0] for term in objective.terms)
    return deviance + 2 * rest, loss + rest


def at_optimum(objective: Objective, theta: Array, logits: Array) -> tuple[Array, ...]:
    """The mean deviance and loss in float64. Logits that cancel lose what a test needs."""
    narrow = mean_deviance_and_loss(objective, theta, logits)
    wide = call(_in_float64, objective, theta, like=narrow, x64=objective.wide)
    return tuple(a + (b - lax.stop_gradient(b)) for a, b in zip(wide, narrow, strict=True))


def _in_float64(_: Lanes, objective: Objective, theta: Array) -> tuple[Array, Array]:
    objective, theta = widened((objective, theta))
    return mean_deviance_and_loss(objective, theta, objective.logits_at(theta))


def of_null_model(settings: Settings, inputs: Inputs) -> tuple[Array, Array]:
    """The mean deviance and loss with only the intercept and the offset."""
    objective = inputs.objective(replace(settings, firth=False))
    theta = lax.stop_gradient(null_theta(settings, inputs, objective))
    if objective.restated is not None:
        return mean_deviance_and_loss(objective, theta, objective.logits_at(theta))
    level = theta[0] * settings.intercept
    product = jnp.full((len(inputs.y), *level.shape), level, inputs.y.dtype)
    logits = row_logits(objective.model, product, objective.rows)
    return mean_deviance_and_loss(objective, theta, logits)


def log_orderings(model: Any, inputs: Inputs) -> Array:
    """The binomial or multinomial coefficients of the rows that are groups of whole counts."""
    y, weights = inputs.y, inputs.weights
    counts = weights[:, None] * model.class_targets(y)
    # Room for a share that was typed to a few digits, or rounded to float32.
    whole = jnp.all(jnp.abs(counts - jnp.round(counts)) <= 1e-3 + 1e-6 * weights[:, None], axis=1)
    grouped = whole & (counts.max(axis=1) < weights)
    orderings = lax.lgamma(weights + 1) - lax.lgamma(counts + 1).sum(axis=1)
    return jnp.sum(jnp.where(grouped, orderings, 0))
