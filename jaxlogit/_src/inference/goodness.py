"""Deviances and the likelihood."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.execution.kernels import Found, kernel
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.optimum.null_model import null_theta
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.rows import row_logits


def row_deviances(model: Any, y: Array, logits: Array) -> Array:
    """Twice each row's loss above that of the saturated model, which predicts `y` itself."""
    deviances = model.deviances(logits, model.targets(y))
    return jnp.maximum(deviances, 0) if model.convex else deviances


@kernel
def _means(model: Any, weights: Array, y: Array, logits: Array) -> Found:
    rows = row_deviances(model, y, logits), model.loss(logits, model.targets(y))
    return Found(sums=[jnp.sum(weights * values) for values in rows])


def mean_deviance_and_loss(
    objective: Objective, theta: Array, logits: Array
) -> tuple[Array, Array]:
    deviance, loss = _means(objective.model, objective.rows.weights, objective.rows.y, logits).sums
    # With no penalty, any further term is a part of the likelihood.
    rest = sum(term.value_and_gradient(theta)[0] for term in objective.terms)
    return deviance + 2 * rest, loss + rest


def of_null_model(settings: Settings, inputs: Inputs) -> tuple[Array, Array]:
    """The same, with only the intercept and the offset."""
    objective = inputs.objective(replace(settings, firth=False))
    theta = xp.stop_gradient(null_theta(settings, inputs, objective))
    if objective.restated is not None:
        return mean_deviance_and_loss(objective, theta, objective.logits_at(theta))
    level = theta[0] * settings.intercept
    product = xp.full((len(inputs.y), *level.shape), level, inputs.y.dtype)
    logits = row_logits(objective.model, product, objective.rows)
    return mean_deviance_and_loss(objective, theta, logits)


def log_orderings(model: Any, inputs: Inputs) -> Array:
    """The binomial or multinomial coefficients of the rows that are groups of whole counts."""
    return _log_orderings(model, inputs.y, inputs.weights).sums


@kernel
def _log_orderings(model: Any, y: Array, weights: Array) -> Found:
    counts = weights[:, None] * model.class_targets(y)
    # Room for a share that was typed to a few digits, or rounded to float32.
    whole = jnp.all(jnp.abs(counts - jnp.round(counts)) <= 1e-3 + 1e-6 * weights[:, None], axis=1)
    grouped = whole & (counts.max(axis=1) < weights)
    orderings = lax.lgamma(weights + 1) - lax.lgamma(counts + 1).sum(axis=1)
    return Found(sums=jnp.sum(jnp.where(grouped, orderings, 0)))
