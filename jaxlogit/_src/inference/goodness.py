"""Deviances and the likelihood."""

import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics import models
from jaxlogit._src.basics.arrays import inner
from jaxlogit._src.basics.links import log_softmax
from jaxlogit._src.optimum.solving import Controls, Settings, solve
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.objective import Objective

_NULL_MAX_ITER = 200


def by_class(objective: Objective, logits: Array) -> list[tuple[Array, Array]]:
    """Targets and log-probabilities: one pair of matrices, or a pair of vectors for each class."""
    y, model = objective.targets, objective.model
    if logits.ndim == 2:
        return [(y, log_softmax(logits))]
    ones = jnp.ones_like(y)
    return [(1 - y, -models.row_loss(model, logits, 0 * ones)),
            (y, -models.row_loss(model, logits, ones))]  # fmt: skip


def row_deviances(objective: Objective, logits: Array) -> Array:
    """Twice each row's loss above that of the saturated model, which predicts `y` itself."""

    def divergence(y: Array, log_p: Array) -> Array:
        # No term is negative, so a close fit to large groups does not cancel to rounding.
        log_ratio = log_p - jnp.log(jnp.where(y > 0, y, 1))
        terms = jnp.where(y > 0, y * (jnp.expm1(log_ratio) - log_ratio), jnp.exp(log_p))
        return terms.reshape(len(y), -1).sum(axis=1)

    return 2 * jnp.maximum(sum(divergence(*pair) for pair in by_class(objective, logits)), 0)


def mean_deviance(objective: Objective, logits: Array) -> Array:
    return inner(objective.weights, row_deviances(objective, logits))


def null_model(settings: Settings, inputs: Inputs) -> tuple[Array, Array, Array]:
    """With only the intercept and the offset: mean deviance, mean loss, likelihood's constant."""
    inputs = inputs._replace(X=jnp.zeros((len(inputs.y), 1)))
    objective = inputs.objective(settings.model, inputs.design(settings.intercept))
    theta = objective.base_rate()
    if settings.intercept and inputs.offset is not None:
        plain = Settings(settings.model, True, _NULL_MAX_ITER)
        theta = objective.from_tree(solve(plain, inputs, Controls())[0].params)
    point = objective.evaluate(lax.stop_gradient(theta))
    return (
        mean_deviance(objective, point.logits),
        point.value,
        _log_orderings(objective, inputs.weights),
    )


def _log_orderings(objective: Objective, weights: Array | None) -> Array:
    """The binomial or multinomial coefficients of the rows that are groups of whole counts."""
    if weights is None:
        return jnp.zeros(())
    counts = weights[:, None] * objective.class_targets()
    whole = jnp.all(jnp.abs(counts - jnp.round(counts)) <= 1e-3 + 1e-6 * weights[:, None], axis=1)
    grouped = whole & (counts.max(axis=1) < weights)
    return jnp.sum(
        jnp.where(grouped, lax.lgamma(weights + 1) - lax.lgamma(counts + 1).sum(axis=1), 0)
    )
