"""The scores, and the checks of their arguments' values, which run in the same program."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.sharding import NamedSharding

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.api.metrics.arguments import Probabilities, lane_axes
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.programs import SMALL, Static
from jaxlogit._src.execution.running import home_of, is_concrete, is_plain, platform_of, run
from jaxlogit._src.host.inputs.padding import is_cheap
from jaxlogit._src.numerics.arrays import along_rows, as_float, divide, lengthened, weight_by_class


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Check:
    passed: Array
    row: Array
    value: Array
    message: str = field(metadata={"static": True})
    """A template that is filled in with the `row` and `value` of the first entry that fails."""


Scored = tuple[Array, list[Check]]
_MISSING = "Give a row whose label is missing, as in `shard_rows`' padding, a sample_weight of 0."


def _require(holds: Array, values: Array, message: str) -> Check:
    first = jnp.argmin(holds.ravel())
    value = lax.stop_gradient(values).ravel()[first]
    return Check(holds.all(), first // (holds.size // len(holds)), value, message)


def _without_padding(values: Array, weights: Array) -> Array:
    """Replace NaN, or a label such as -100, in rows of no weight by the heaviest row's values."""
    usable = (jnp.isfinite(values) & (values >= 0)).reshape(len(values), -1).all(axis=1)
    return jnp.where(along_rows(usable | (weights != 0), values), values, values[weights.argmax()])


def _evaluate(how: Static, *arrays: PyTree) -> Scored:
    score_of, options, lanes = how.value
    arrays = jax.tree.map(lambda a: jnp.asarray(a, jax.dtypes.canonicalize_dtype(a.dtype)), arrays)
    true, predicted, weights, *rest = arrays

    def one_lane(predicted: Array | Probabilities) -> Scored:
        pair = true, predicted
        if weights is not None:
            pair = jax.tree.map(lambda a: _without_padding(a, weights), pair)
        score, checks = score_of(*pair, weights, *rest, **dict(options))
        passed = jnp.array([check.passed for check in checks]).all()
        if lanes:
            # An invalid fit predicts NaN, or the class -1. Only its own lane's score fails.
            values = jax.tree.leaves(predicted)[0]
            invalid = jnp.isnan(values).all() | ((values == -1).all() & (true != -1).all())
            passed &= ~invalid
            checks = [replace(check, passed=check.passed | invalid) for check in checks]
        failure = jnp.nan if jnp.issubdtype(score.dtype, jnp.floating) else -1
        return jnp.where(passed, score, failure), checks

    for _ in range(lanes):
        one_lane = jax.vmap(one_lane)
    return one_lane(predicted)


def _raise_first(checks: list[Check], remedy: str) -> None:
    for check in checks:
        if not isinstance(check.passed, Tracer) and not np.asarray(check.passed).all():
            lane = np.unravel_index(np.argmin(check.passed), check.passed.shape)
            row, value = (np.asarray(a)[lane].item() for a in (check.row, check.value))
            where = f"In lane {list(map(int, lane))}: " if lane else ""
            raise ValueError(where + check.message.format(row=row, value=value) + remedy)


def checked(score_of: Callable[..., Scored], *arrays: PyTree, **options: Hashable) -> Array:
    (true, predicted, weights, *rest), home = arrays, home_of(arrays)
    first = jax.tree.leaves(predicted)[0]
    lanes = lane_axes(true.shape, first.shape) or 0
    is_square = first.shape == true.shape * 2
    rows = plan.round_up(len(true), 2, 1024)
    holder = None if isinstance(first, np.ndarray) else platform_of(first)
    if (
        is_plain(arrays)
        and not isinstance(home, NamedSharding)
        and plan.is_padded(first.size, holder)
        and is_cheap(first.size, first.size // max(len(true), 1) * rows)
    ):
        # Padding with rows of no weight leaves few shapes to compile. The default weights are
        # integers, so that counts stay integers.
        weights = lengthened(np.ones(len(true), np.int32) if weights is None else weights, rows, 0)
        true = lengthened(true, rows)
        predicted = jax.tree.map(lambda a: lengthened(a, rows, axis=lanes), predicted)
    how = Static((score_of, tuple(options.items()), lanes))
    score, checks = run(_evaluate, how, true, predicted, weights, *rest, cache=SMALL)
    score = score if home is None or not is_concrete(score) else jax.device_put(score, home)
    _raise_first(checks, " For as many lanes as rows, use jax.vmap." if is_square else "")
    return score


def _check_weights(weights: Array | None) -> list[Check]:
    if weights is None:
        return []
    return [
        _require(
            jnp.isfinite(weights) & (weights >= 0),
            weights,
            "sample_weight is {value:g} in row {row}. Weights must be finite and not negative.",
        ),
        _require(
            (weights > 0).any(keepdims=True),
            weights,
            "sample_weight is 0 in every row. Give at least one row a positive weight.",
        ),
    ]


def _check_whole(**labels: Array) -> list[Check]:
    problem = (
        " is {value:g} in row {row}, which is not a label. Pass whole numbers, such as "
        f"jaxlogit.predict gives. {_MISSING}"
    )
    return [
        _require(jnp.isfinite(array) & (array == jnp.round(array)), array, name + problem)
        for name, array in labels.items()
        if jnp.issubdtype(array.dtype, jnp.floating)
    ]


def _membership(true: Array, scores: Array) -> tuple[Array, Check]:
    """Whether each row is in the class of each of its scores."""
    k = 2 if true.shape == scores.shape else scores.shape[1]
    # A narrow type would wrap the number of classes.
    true = true.astype(jnp.promote_types(true.dtype, jnp.int32))
    check = _require(
        (true >= 0) & (true <= k - 1) & (true == jnp.round(true)),
        true,
        f"y_true is {{value:g}} in row {{row}}, but predictions of shape {scores.shape} need whole "
        f"numbers from 0 to {k - 1}. Pass the labels first, numbered by jaxlogit.encode_labels. "
        + _MISSING,
    )
    return true == 1 if true.shape == scores.shape else true[:, None] == jnp.arange(k), check


def _outcomes(true: Array, proba: Array) -> tuple[Array, list[Check]]:
    """`_membership`, for scores that must be probabilities of exclusive classes."""
    member, known = _membership(true, proba)
    in_range = _require(
        (proba >= 0) & (proba <= 1),
        proba,
        "y_proba is {value:g} in row {row}, outside [0, 1]. Pass probabilities, such as "
        "jaxlogit.predict_proba gives.",
    )
    if proba.ndim == 1:
        return member, [known, in_range]
    remedy = " sums to {value:g} in row {row}, not to 1. Score multiple labels a column at a time."
    # The tolerance of 0.01 is wide enough for probabilities that were once held in bfloat16.
    return member, [known, in_range] + [
        _require(jnp.abs(total - 1) <= 0.01, total, name + remedy)
        for name, total in [("y_true", member.sum(axis=1)), ("y_proba", proba.sum(axis=1))]
    ]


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
    checks = _check_whole(y_true=true, y_pred=predicted) + _check_weights(weights)
    return _mean(right.astype(float), weights), checks


def _right_and_wrong(member: Array, proba: Probabilities) -> tuple[Array, Array]:
    """The probabilities of the observed outcome and of its opposite, each accurate near 0."""
    yes, no = proba.value, 1 - proba.value if proba.complement is None else proba.complement
    return jnp.where(member, yes, no), jnp.where(member, no, yes)


def log_loss(true: Array, proba: Probabilities, weights: Array | None, eps: float) -> Scored:
    member, checks = _outcomes(true, jnp.asarray(proba.value))
    right, wrong = _right_and_wrong(member, proba)
    if member.ndim == 2:
        right, wrong = (jnp.where(member, a, 0).sum(axis=1) for a in (right, wrong))
    likely = right > 0.5
    least = jnp.maximum(jnp.where(likely, wrong, right), eps)
    costs = -jnp.where(likely, jnp.log1p(-least), jnp.log(least))
    return _mean(costs, weights), checks + _check_weights(weights)


def brier(true: Array, proba: Probabilities, weights: Array | None) -> Scored:
    member, checks = _outcomes(true, jnp.asarray(proba.value))
    errors = (_right_and_wrong(member, proba)[1] ** 2).reshape(len(true), -1)
    costs = errors.sum(axis=1) if errors.shape[1] > 2 else errors.mean(axis=1)
    return _mean(costs, weights), checks + _check_weights(weights)


def calibration_error(
    true: Array, proba: Probabilities, weights: Array | None, n_bins: int
) -> Scored:
    confidence = jnp.asarray(proba.value)
    happened, checks = _outcomes(true, confidence)
    if confidence.ndim == 2:
        top = confidence.argmax(axis=1, keepdims=True)
        happened, confidence = (
            jnp.take_along_axis(a, top, 1)[:, 0] for a in (happened, confidence)
        )
    inner_edges = (np.arange(1, n_bins) / n_bins).astype(confidence.dtype)
    bins = as_float(jnp.searchsorted(inner_edges, lax.stop_gradient(confidence)))
    shares = jnp.ones(len(bins)) if weights is None else _relative(weights)
    excess = weight_by_class(bins, shares * (happened - confidence), n_bins)
    return jnp.abs(excess).sum() / _total(shares), checks + _check_weights(weights)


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
    member, known = _membership(true, scores)
    numbers = _require(
        ~jnp.isnan(scores), scores, "y_score is NaN in row {row}. Drop that row, or refit."
    )
    share = jnp.ones((), jnp.result_type(scores, 1.0)) if weights is None else _relative(weights)
    # From here on, the arrays have one row for each class.
    member, columns = jnp.atleast_2d(member.T), jnp.atleast_2d(scores.T)
    positive, negative = jnp.where(member, share, 0), jnp.where(member, 0, share)
    totals = positive.sum(axis=1)
    both_sides = _require(
        (totals > 0) & ((negative.sum(axis=1) > 0) | (area is not roc_area)),
        jnp.arange(len(member)) + (1 if scores.ndim == 1 else 0),  # a vector scores class 1
        ("ROC AUC" if area is roc_area else "Average precision")
        + " is undefined, because class {value} has none or all of the weight in y_true. "
        "Score rows in which every class occurs; stratified folds ensure that.",
    )
    areas = lax.map(lambda rows: area(*rows), (columns, positive, negative))
    if average is not None or scores.ndim == 1:
        areas = _mean(areas, totals if average == "weighted" else None)
    return areas, [known, numbers, *_check_weights(weights), both_sides]


def confusion(true: Array, predicted: Array, weights: Array | None, classes: Array) -> Scored:
    k, order = len(classes), jnp.argsort(classes)
    ascending = classes[order]

    def position(labels: Array) -> Array:
        """Where each label stands in `classes`; `k` if nowhere."""
        found = jnp.minimum(jnp.searchsorted(ascending, labels), k - 1)
        return jnp.where(ascending[found] == labels, order[found], k)

    cells = position(true), position(predicted)
    distinct = _require(
        jnp.pad(ascending[1:] != ascending[:-1], (0, 1), constant_values=True),
        ascending,
        "labels holds {value:g} twice. List each class once.",
    )
    checks = [*_check_whole(y_true=true, y_pred=predicted), distinct, *_check_weights(weights)]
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
