"""The scores that cross-validation can choose by, each from labels, logits and weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit import metrics
from jaxlogit._src.execution.manual_axes import call_user
from jaxlogit._src.numerics.arrays import divide, library_of
from jaxlogit._src.problem.models.base import Model

Score: TypeAlias = Callable[[Array, Array, Array], Array]
"""A function of the labels, the logits and the weights."""


class Metric(NamedTuple):
    score: Score
    sign: int
    """1 if lower is better, and -1 if higher is."""


def _mean(rows: Array, weights: Array) -> Array:
    return jnp.sum(weights * rows) / weights.sum()


def _nll(model: Model, y: Array, z: Array, weights: Array) -> Array:
    total = model._weighted_losses(z, divide(weights, weights.sum(axis=0)), y).sum()
    return jnp.where(weights.any(), total, jnp.nan)


def _targets(model: Model, y: Array) -> Array:
    return model._class_targets(y) if model.intercept_shape else y


def _accuracy(model: Any, y: Array, z: Array, weights: Array) -> Array:
    y = _targets(model, y)
    if model._has_threshold or z.ndim == 1:
        yes = z >= 0 if model._logistic else model.mean(z) >= 0.5
        return _mean(jnp.where(yes, y, 1 - y).reshape(len(y), -1).prod(axis=1), weights)
    likeliest = model.predict(z, 0.5)[:, None]
    return _mean(jnp.take_along_axis(y, likeliest, axis=1)[:, 0], weights)


def _brier(model: Model, y: Array, z: Array, weights: Array) -> Array:
    p, y = jnp.exp(model.log_probabilities(z)), _targets(model, y)
    # The second term gives a fractional label the score of the 0 and 1 rows that it stands for.
    return _mean(((p - y) ** 2 + y * (1 - y)).reshape(len(y), -1).sum(axis=1), weights)


def _ranking(
    score_of: Callable[..., Array], model: Model, y: Array, z: Array, weights: Array
) -> Array:
    """A ranking metric, averaged over the classes, each against the rest.

    Each row enters once as a 0 and once as a 1, with its weight split between the two, so that
    labels may be fractions.
    """

    def one_class(y: Array, score: Array) -> Array:
        labels = jnp.repeat(jnp.arange(2), len(y))
        split = jnp.concatenate([weights * (1 - y), weights * y])
        return score_of(labels, jnp.tile(score, 2), sample_weight=split)

    if z.ndim == 1:
        return one_class(y, z)
    scores = model.log_probabilities(z)
    return jax.vmap(one_class, 1)(_targets(model, y), scores).mean()


_roc_auc = partial(_ranking, metrics.roc_auc_score)
_average_precision = partial(_ranking, metrics.average_precision_score)

_NAMED: dict[str, tuple[Callable[..., Array], int]] = {
    "average_precision": (_average_precision, -1),
    "average_precision_score": (_average_precision, -1),
    "log_loss": (_nll, 1),
    "nll": (_nll, 1),
    "accuracy": (_accuracy, -1),
    "accuracy_score": (_accuracy, -1),
    "brier_score": (_brier, 1),
    "brier_score_loss": (_brier, 1),
    "roc_auc": (_roc_auc, -1),
    "roc_auc_score": (_roc_auc, -1),
}


def as_metric(metric: str | Score, model: Model, by_class: bool = False) -> Metric:
    """Look up a metric's name, or wrap a function. `by_class` says that weights differ by class."""
    module = str(getattr(metric, "__module__", ""))
    if callable(metric) and module.startswith(("jaxlogit.metrics", "sklearn.metrics")):
        name = getattr(metric, "__name__", metric)
        raise TypeError(
            f"A `metric` function takes (y, logits, weights), which `{name}` does not. "
            f"Pass its name instead: one of {list(_NAMED)}."
        )
    if callable(metric):
        return Metric(partial(call_user, metric), 1)
    if metric not in _NAMED:
        raise ValueError(
            f"`metric` must be one of {list(_NAMED)} or a function `fn(y, logits, weights)` for "
            f"which lower is better, not {metric!r}."
        )
    function, sign = _NAMED[metric]
    if (by_class or not model._can_be_scored_by_class) and function is not _nll:
        what = "weights by class" if by_class else model
        raise ValueError(
            f"`metric={metric!r}` is for classes. For {what}, leave it at 'nll', or "
            "pass a function."
        )
    return Metric(partial(function, model), sign)


def over_folds(scores: Array | np.ndarray, weights: Array | np.ndarray) -> tuple[Array, Array]:
    """For `(grid, folds)` scores, the weighted mean and its standard error, as in cv.glmnet.

    A fold of no weight is left out, whatever its score. One fold alone has an error of zero.
    """
    xp = library_of(scores, weights)
    counted, shares = (
        (weights > 0)[None],
        (weights / xp.where(weights.any(), weights.sum(), 1))[None],
    )
    mean = xp.where(counted, shares * scores, 0).sum(axis=1)
    variance = xp.where(counted, shares * (scores - mean[:, None]) ** 2, 0).sum(axis=1)
    mean = xp.where(counted.any(), mean, jnp.nan)
    return mean, xp.sqrt(variance / xp.maximum(counted.sum(dtype=variance.dtype) - 1, 1))
