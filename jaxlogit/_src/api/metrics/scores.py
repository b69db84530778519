"""The scores themselves, each with the checks that its values must pass."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.api.metrics.arguments import Probabilities
from jaxlogit._src.api.metrics.checks import (
    Scored,
    check_weights,
    check_whole,
    membership,
    outcomes,
    require,
)
from jaxlogit._src.numerics.arrays import as_float, divide, weight_by_class


def _relative(weights: Array) -> Array:
    """The weights divided by the largest, so that their sums neither overflow nor underflow."""
    return as_float(weights) / lax.stop_gradient(weights.max())


def _total(values: Array) -> Array:
    """A sum in two stages. One long sum, if XLA fuses it with its input, drifts in float32."""
    width = math.isqrt(len(values))
    return jnp.pad(values, (0, -len(values) % width)).reshape(-1, width).sum(axis=1).sum()


def _mean(values: Array, weights: Array | None) -> Array:
    if weights is None:
        return _total(values) / len(values)
    weights = _relative(weights)
    return _total(weights * values) / _total(weights)


def accuracy(true: Array, predicted: Array, weights: Array | None) -> Scored:
    right = (true == predicted).reshape(len(true), -1).all(axis=1)
    checks = check_whole(y_true=true, y_pred=predicted) + check_weights(weights)
    return _mean(right.astype(float), weights), checks


def _right_and_wrong(member: Array, proba: Probabilities) -> tuple[Array, Array]:
    """The probabilities of the observed outcome and of its opposite, each accurate near 0."""
    yes, no = proba.value, 1 - proba.value if proba.complement is None else proba.complement
    return jnp.where(member, yes, no), jnp.where(member, no, yes)


def log_loss(true: Array, proba: Probabilities, weights: Array | None, eps: float) -> Scored:
    member, checks = outcomes(true, jnp.asarray(proba.value))
    right, wrong = _right_and_wrong(member, proba)
    if member.ndim == 2:
        right, wrong = (jnp.where(member, a, 0).sum(axis=1) for a in (right, wrong))
    likely = right > 0.5
    least = jnp.maximum(jnp.where(likely, wrong, right), eps)
    costs = -jnp.where(likely, jnp.log1p(-least), jnp.log(least))
    return _mean(costs, weights), checks + check_weights(weights)


def brier(true: Array, proba: Probabilities, weights: Array | None) -> Scored:
    member, checks = outcomes(true, jnp.asarray(proba.value))
    errors = (_right_and_wrong(member, proba)[1] ** 2).reshape(len(true), -1)
    costs = errors.sum(axis=1) if errors.shape[1] > 2 else errors.mean(axis=1)
    return _mean(costs, weights), checks + check_weights(weights)


def calibration_error(
    true: Array, proba: Probabilities, weights: Array | None, n_bins: int
) -> Scored:
    confidence = jnp.asarray(proba.value)
    happened, checks = outcomes(true, confidence)
    if confidence.ndim == 2:
        top = confidence.argmax(axis=1, keepdims=True)
        happened, confidence = (
            jnp.take_along_axis(a, top, 1)[:, 0] for a in (happened, confidence)
        )
    inner_edges = (np.arange(1, n_bins) / n_bins).astype(confidence.dtype)
    bins = as_float(jnp.searchsorted(inner_edges, lax.stop_gradient(confidence)))
    shares = jnp.ones(len(bins)) if weights is None else _relative(weights)
    excess = weight_by_class(bins, shares * (happened - confidence), n_bins)
    return jnp.abs(excess).sum() / _total(shares), checks + check_weights(weights)


def _at_end_of_run(passed: Array, is_end: Array) -> Array:
    """A running total, as it stands where each run of tied scores ends."""
    return -lax.cummax(-jnp.where(is_end, passed, passed[-1])[::-1])[::-1]


def roc_area(scores: Array, positive: Array, negative: Array) -> Array:
    """The area under one ROC curve, from each row's weight as a positive and as a negative."""
    scores, positive, negative = lax.sort((scores, positive, negative), is_stable=False)
    passed = jnp.cumsum(jnp.pad(negative, (1, 0)))
    rises = jnp.pad(scores[1:] != scores[:-1], 1, constant_values=True)
    # The negative weight before each run of tied scores, and up to its end.
    below = lax.cummax(jnp.where(rises, passed, 0))[:-1]
    through = _at_end_of_run(passed, rises)[1:]
    return _mean((below + through) / (2 * passed[-1]), positive)


def precision_area(scores: Array, positive: Array, negative: Array) -> Array:
    ascending = lax.sort((scores, positive, negative), is_stable=False)
    scores, positive, negative = (a[::-1] for a in ascending)
    last = jnp.pad(scores[1:] != scores[:-1], (0, 1), constant_values=True)
    found, called = (_at_end_of_run(jnp.cumsum(a), last) for a in (positive, positive + negative))
    return _mean(divide(found, called), positive)


def ranking(
    true: Array,
    scores: Array,
    weights: Array | None,
    average: str | None,
    area: Callable[[Array, Array, Array], Array],
) -> Scored:
    member, known = membership(true, scores)
    numbers = require(
        ~jnp.isnan(scores), scores, "y_score is NaN in row {row}. Drop that row, or refit."
    )
    share = jnp.ones((), jnp.result_type(scores, 1.0)) if weights is None else _relative(weights)
    # From here on, the arrays have one row for each class.
    member, columns = jnp.atleast_2d(member.T), jnp.atleast_2d(scores.T)
    positive, negative = jnp.where(member, share, 0), jnp.where(member, 0, share)
    totals = positive.sum(axis=1)
    both_sides = require(
        (totals > 0) & ((negative.sum(axis=1) > 0) | (area is not roc_area)),
        jnp.arange(len(member)) + (1 if scores.ndim == 1 else 0),  # a vector scores class 1
        ("ROC AUC" if area is roc_area else "Average precision")
        + " is undefined, because class {value} has none or all of the weight in y_true. "
        "Score rows in which every class occurs; stratified folds ensure that.",
    )
    areas = lax.map(lambda rows: area(*rows), (columns, positive, negative))
    if average is not None or scores.ndim == 1:
        areas = _mean(areas, totals if average == "weighted" else None)
    return areas, [known, numbers, *check_weights(weights), both_sides]


def confusion(true: Array, predicted: Array, weights: Array | None, classes: Array) -> Scored:
    k, order = len(classes), jnp.argsort(classes)
    ascending = classes[order]

    def position(labels: Array) -> Array:
        """Where each label stands in `classes`; `k` if nowhere."""
        found = jnp.minimum(jnp.searchsorted(ascending, labels), k - 1)
        return jnp.where(ascending[found] == labels, order[found], k)

    cells = position(true), position(predicted)
    distinct = require(
        jnp.pad(ascending[1:] != ascending[:-1], (0, 1), constant_values=True),
        ascending,
        "labels holds {value:g} twice. List each class once.",
    )
    checks = [*check_whole(y_true=true, y_pred=predicted), distinct, *check_weights(weights)]
    # Row and column `k` collect the labels that are left out.
    cell = (k + 1) * cells[0] + cells[1]
    if weights is None or weights.dtype == np.int32:
        counts = jnp.ones(len(cell), int) if weights is None else weights.astype(int)
        sums = jax.ops.segment_sum(counts, cell, (k + 1) ** 2)
        return sums.reshape(k + 1, -1)[:k, :k], checks
    # A scatter adds one weight at a time, which in float32 loses 1% over a million rows. So the
    # rows are summed in short runs, as many as 64 MB holds, and the runs are then added.
    runs = max(1, min(len(true) // 64, 2**24 // (k + 1) ** 2))
    cell += jnp.arange(len(true)) % runs * (k + 1) ** 2
    sums = jax.ops.segment_sum(weights, cell, runs * (k + 1) ** 2).reshape(runs, k + 1, -1)
    return sums.sum(axis=0)[:k, :k].astype(weights.dtype), checks
