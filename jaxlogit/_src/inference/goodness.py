"""Deviances and the likelihood."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.execution.kernels import Found, kernel
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.optimum.null_model import null_theta
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.objective import Objective, add_offset


def row_deviances(model: Any, y: Array, logits: Array) -> Array:
    """Twice each row's loss above that of the saturated model, which predicts `y` itself."""

    def divergence(y: Array, logits: Array) -> Array:
        # No term is negative, so a close fit to large groups does not cancel to rounding.
        log_p = model.log_probabilities(logits)
        log_ratio = log_p - jnp.log(jnp.where(y > 0, y, 1))
        terms = jnp.where(y > 0, y * (jnp.expm1(log_ratio) - log_ratio), jnp.exp(log_p))
        return terms.reshape(len(y), -1).sum(axis=1)

    total = divergence(model.targets(y), logits)
    return 2 * jnp.maximum(total if model.coupled else total + divergence(1 - y, -logits), 0)


@kernel
def _means(model: Any, weights: Array, y: Array, logits: Array) -> Found:
    rows = row_deviances(model, y, logits), model.loss(logits, model.targets(y))
    return Found(sums=[jnp.sum(weights * values) for values in rows])


def mean_deviance_and_loss(objective: Objective, logits: Array) -> tuple[Array, Array]:
    return _means(objective.model, objective.rows.weights, objective.rows.y, logits).sums


def of_null_model(settings: Settings, inputs: Inputs) -> tuple[Array, Array]:
    """The same, with only the intercept and the offset."""
    objective = inputs.objective(replace(settings, firth=False))
    level = xp.stop_gradient(null_theta(settings, inputs, objective)[0]) * settings.intercept
    logits = xp.full((len(inputs.y), *level.shape), level, inputs.y.dtype)
    return mean_deviance_and_loss(objective, add_offset(logits, inputs.offset))


def log_orderings(model: Any, inputs: Inputs) -> Array:
    """The binomial or multinomial coefficients of the rows that are groups of whole counts."""
    return _log_orderings(model, inputs.y, inputs.weights).sums


@kernel
def _log_orderings(model: Any, y: Array, weights: Array) -> Found:
    counts = weights[:, None] * model.class_targets(y)
    whole = jnp.all(jnp.abs(counts - jnp.round(counts)) <= 1e-3 + 1e-6 * weights[:, None], axis=1)
    grouped = whole & (counts.max(axis=1) < weights)
    orderings = lax.lgamma(weights + 1) - lax.lgamma(counts + 1).sum(axis=1)
    return Found(sums=jnp.sum(jnp.where(grouped, orderings, 0)))
