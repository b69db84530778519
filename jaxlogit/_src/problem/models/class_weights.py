"""Weights by class, from whichever rows a fit is given."""

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.numerics.arrays import along_rows, divide
from jaxlogit._src.problem.models.base import Model


def weighted_by_class(
    model: Model, y: Array, weights: Array | None, factors: Array | None
) -> tuple[Array, Array]:
    """New labels and weights. Without `factors`, each class gets the same total.

    A soft label stands for rows of several classes, so it leans towards the heavier ones.
    """
    weights = jnp.ones(len(y), y.dtype) if weights is None else weights
    if model._per_class and factors is None:  # each label against the rest
        y = model._targets(y)
        parts, weights = jnp.stack([1 - y, y], axis=-1), along_rows(weights, y) + 0 * y
    else:
        parts = model._class_targets(y)
    if factors is None:
        totals = (along_rows(weights, parts) * parts).sum(axis=0)
        factors = divide(
            totals.sum(-1, keepdims=True) / (totals > 0).sum(-1, keepdims=True), totals
        )
    mass = parts * factors
    total = mass.sum(axis=-1)
    leaning = jnp.where(total[..., None] > 0, divide(mass, total[..., None]), parts)
    if parts.shape == y.shape:
        # Only its proportions change, so a row that is no distribution is still refused.
        y = leaning * jnp.where(total > 0, y.sum(axis=1), 1)[:, None]
    elif parts.ndim == 3 or model._has_threshold:
        y = jnp.where((y >= 0) & (y <= 1), leaning[..., 1], y)
    valid = along_rows(model.valid_labels(y), weights)
    return y, jnp.where(valid, weights * along_rows(total, weights), jnp.nan)
