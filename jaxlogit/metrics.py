"""Scores with scikit-learn's names, argument order and values, which compose with `jit` and `vmap`.

Wrong shapes always raise. Wrong values raise where they are concrete; under a transformation they
make the score NaN, lane by lane.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxlogit._src.api.labels import refuse_masked
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.boundary import guard_exports
from jaxlogit._src.execution.control import one_by_one
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.programs import SMALL, Static
from jaxlogit._src.execution.running import is_readable, run
from jaxlogit._src.host.conversion import numeric
from jaxlogit._src.host.frames import check_rows_aligned
from jaxlogit._src.host.naming import check_per_class

__all__ = ["accuracy_score", "brier_score_loss", "confusion_matrix", "log_loss", "roc_auc_score"]


def accuracy_score(
    y_true: ArrayLike, y_pred: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> Array:
    """The weighted share of rows predicted right.

    Both arguments are `(n,)` labels, or `(n, k)` multiple labels, where a row is right if all are.

    >>> float(accuracy_score([0, 1, 2, 2], [0, 1, 2, 0]))
    0.75
    """
    return _run(_accuracy, *_paired_labels(y_true, y_pred, sample_weight))


def log_loss(
    y_true: ArrayLike, y_proba: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> Array:
    """The weighted mean of `-log(probability of the true class)`.

    `y_proba` is `(n,)`, of class 1, or `(n, k)`. As in scikit-learn, it is clipped to
    `[eps, 1 - eps]`, so in float32 a row costs at most 15.9. `jaxlogit.nll` works from logits,
    needs no clipping, and takes soft labels.

    >>> round(float(log_loss([0, 1], [0.5, 0.5])), 4)
    0.6931
    """
    return _run(_log_loss, *_labels_and_scores(y_true, "y_proba", y_proba, sample_weight))


def brier_score_loss(
    y_true: ArrayLike, y_proba: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> Array:
    """The weighted mean squared error of the probabilities.

    `y_proba` is `(n,)`, of class 1, or `(n, k)`. As in scikit-learn, the score of two classes lies
    in [0, 1] in either form; that of more is summed over the classes, and lies in [0, 2].

    >>> float(brier_score_loss([0, 1], [0.5, 1.0]))
    0.125
    """
    return _run(_brier, *_labels_and_scores(y_true, "y_proba", y_proba, sample_weight))


def roc_auc_score(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    average: Literal["macro", "weighted"] | None = "macro",
    sample_weight: ArrayLike | None = None,
    multi_class: Literal["ovr"] = "ovr",
) -> Array:
    """The chance that a positive row outscores a negative one, a tie counting half.

    `y_score` holds probabilities or logits. If it is `(n, k)`, each class is scored against the
    rest, and `average` takes their plain mean, their mean by the classes' weights, or keeps all k.

    >>> float(roc_auc_score([0, 0, 1, 1], [0.1, 0.4, 0.4, 0.8]))
    0.875
    """
    if average not in ("macro", "weighted", None):
        raise ValueError(f'average must be "macro", "weighted" or None, not {average!r}.')
    if multi_class != "ovr":
        raise ValueError(f'multi_class must be "ovr" (one against the rest), not {multi_class!r}.')
    arrays = _labels_and_scores(y_true, "y_score", y_score, sample_weight)
    return _run(_roc_auc, *arrays, average=average)


def confusion_matrix(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    labels: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
) -> Array:
    """At `[i, j]`, the count or the weight of the rows of class `labels[i]` called `labels[j]`.

    `labels` defaults to the sorted values that occur, and rows with any other are left out. Its
    length sets the shape, so a transformation needs it: `labels=range(k)`. Counts are integers,
    which have no NaN, so there a wrong value fills them with -1.

    >>> confusion_matrix([0, 1, 1], [0, 0, 1]).tolist()
    [[1, 0], [1, 1]]
    """
    true, predicted, weights = _paired_labels(y_true, y_pred, sample_weight)
    if true.ndim != 1:
        raise ValueError(f"y_true must have shape (n,), not {true.shape}. Use .argmax(axis=1).")
    if labels is None:
        if not is_readable(true, predicted):
            raise TypeError(
                "Under jit or vmap, or over several processes, the number of classes cannot be "
                "read from the data. Pass labels=range(k)."
            )
        # Rounded, so that probabilities reach their error without first sizing a huge matrix.
        labels = np.unique(np.round(np.union1d(true, predicted) * 1))
    classes = _labels("labels", labels)
    if classes.ndim != 1 or len(classes) == 0:
        raise ValueError(f"labels must list the classes, as range(k) does, not {labels!r}.")
    return _run(_confusion, true, predicted, weights, classes)


# Conversion and shapes, on the host. Arrays that come from there stay NumPy's until a kernel takes
# them, so that they are concrete inside a user's `jit` too.

_Numbers = Array | np.ndarray
_ENCODE = "jaxlogit.encode_labels turns labels of any kind into class numbers."


def _numbers(name: str, values: ArrayLike) -> _Numbers:
    """As in `fit`, a column counts as a vector."""
    refuse_masked(**{name: values})
    array = numeric(values, name)
    if array.dtype.itemsize > 8:  # JAX has no long double
        array = array.astype(np.float64)
    return array[:, 0] if array.shape[1:] == (1,) else array


def _floats(name: str, values: ArrayLike) -> _Numbers:
    array = _numbers(name, values)
    if array.dtype.kind == "f" and array.dtype.itemsize >= 4:
        return array
    return array.astype(jnp.result_type(float))


def _labels(name: str, values: ArrayLike) -> _Numbers:
    try:
        array = _numbers(name, values)
    except TypeError:
        raise TypeError(f"{name} must hold whole numbers or booleans. {_ENCODE}") from None
    if isinstance(array, np.ndarray) and array.dtype.itemsize == 8:
        with np.errstate(over="ignore", invalid="ignore"):
            held = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
            altered = array[(held != array) & (array == np.round(array))]
        if altered.size:
            raise ValueError(f"{name} holds {altered[0]}, which {held.dtype} cannot. {_ENCODE}")
    return array


def _check_rows(name: str, array: _Numbers) -> None:
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(
            f"{name} must have shape (n,) or (n, k) and not be empty, but has shape {array.shape}. "
            "To score a batch of predictions, use jax.vmap."
        )


def _weights(sample_weight: ArrayLike | None, rows: int) -> _Numbers | None:
    if sample_weight is None:
        return None
    weights = _floats("sample_weight", sample_weight)
    if weights.shape != (rows,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}. Pass one weight a row: shape {(rows,)}."
        )
    return weights


def _paired_labels(
    y_true: ArrayLike, y_pred: ArrayLike, sample_weight: ArrayLike | None
) -> tuple[_Numbers, _Numbers, _Numbers | None]:
    check_rows_aligned(y_true=y_true, y_pred=y_pred, sample_weight=sample_weight)
    check_per_class(y_true=y_true, y_pred=y_pred)
    true, predicted = _labels("y_true", y_true), _labels("y_pred", y_pred)
    _check_rows("y_true", true)
    _check_rows("y_pred", predicted)
    if true.shape != predicted.shape:
        raise ValueError(
            f"y_true has shape {true.shape} but y_pred has {predicted.shape}. Pass the labels "
            "that jaxlogit.predict gives for the same rows; for a batch of them, use jax.vmap."
        )
    return true, predicted, _weights(sample_weight, len(true))


def _labels_and_scores(
    y_true: ArrayLike, name: str, y_score: ArrayLike, sample_weight: ArrayLike | None
) -> tuple[_Numbers, _Numbers, _Numbers | None]:
    check_rows_aligned(y_true=y_true, sample_weight=sample_weight, **{name: y_score})
    check_per_class(None, y_true=y_true, **{name: y_score})
    true, scores = _labels("y_true", y_true), _floats(name, y_score)
    _check_rows("y_true", true)
    _check_rows(name, scores)
    if true.shape not in (scores.shape, scores.shape[:1]):
        raise ValueError(
            f"y_true has shape {true.shape} but {name} has {scores.shape}. Pass one label for each "
            f"row of {name}; for a batch of predictions, use jax.vmap."
        )
    return true, scores, _weights(sample_weight, len(true))


# Values, checked with the score: by NumPy if the rows are few, and otherwise in one program.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Check:
    passed: Array
    row: Array
    value: Array
    message: str = field(metadata={"static": True})
    """A template for `row` and `value`, which are those of the first offender."""


_Scored = tuple[Array, list[_Check]]


def _require(holds: Array, values: Array, message: str) -> _Check:
    first = xp.argmin(holds.ravel())
    value = xp.stop_gradient(values).ravel()[first]
    return _Check(holds.all(), first // (holds.size // len(holds)), value, message)


def _evaluate(how: Static, *arrays: Any) -> _Scored:
    score_of, options = how.value
    arrays = jax.tree.map(lambda a: xp.asarray(a, jax.dtypes.canonicalize_dtype(a.dtype)), arrays)
    score, checks = score_of(*arrays, **dict(options))
    if xp.on_host:
        _raise_first(checks)
        return score, []
    passed = jnp.stack([check.passed for check in checks]).all() if checks else True
    failure = jnp.nan if jnp.issubdtype(score.dtype, jnp.floating) else -1
    return jnp.where(passed, score, failure), checks


def _raise_first(checks: list[_Check]) -> None:
    for check in checks:
        if not isinstance(check.passed, Tracer) and not check.passed:
            raise ValueError(check.message.format(row=int(check.row), value=check.value.item()))


def _run(score_of: Callable[..., _Scored], *arrays: _Numbers | None, **options: Any) -> Array:
    cheap = all(plan.is_cheap_in_numpy(a.shape) for a in arrays if a is not None)
    how = Static((score_of, tuple(options.items())))
    score, checks = run(_evaluate, how, *arrays, host=cheap, cache=SMALL)
    _raise_first(checks)
    return score


def _check_weights(weights: Array | None) -> list[_Check]:
    if weights is None:
        return []
    return [
        _require(
            xp.isfinite(weights) & (weights >= 0),
            weights,
            "sample_weight is {value:g} in row {row}. Weights must be finite and not negative.",
        ),
        _require(
            (weights > 0).any(keepdims=True),
            weights,
            "sample_weight is 0 in every row. Give at least one row a positive weight.",
        ),
    ]


def _check_whole(**labels: Array) -> list[_Check]:
    problem = (
        " is {value:g} in row {row}, which is not a label. Pass whole numbers, such as "
        "jaxlogit.predict gives, and drop rows whose label is missing."
    )
    return [
        _require(xp.isfinite(array) & (array == xp.round(array)), array, name + problem)
        for name, array in labels.items()
        if jnp.issubdtype(array.dtype, jnp.floating)
    ]


def _membership(true: Array, scores: Array) -> tuple[Array, _Check]:
    """Whether each row is in the class of each of its scores."""
    k = 2 if true.shape == scores.shape else scores.shape[1]
    # A narrow type would wrap the number of classes.
    true = true.astype(jnp.promote_types(true.dtype, jnp.int32))
    check = _require(
        (true >= 0) & (true <= k - 1) & (true == xp.round(true)),
        true,
        f"y_true is {{value:g}} in row {{row}}, but predictions of shape {scores.shape} need whole "
        f"numbers from 0 to {k - 1}. Pass the labels first, numbered by jaxlogit.encode_labels.",
    )
    return true == 1 if true.shape == scores.shape else true[:, None] == xp.arange(k), check


def _outcomes(true: Array, proba: Array) -> tuple[Array, list[_Check]]:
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
    # Wide enough for probabilities that were once held in bfloat16.
    return member, [known, in_range] + [
        _require(xp.abs(total - 1) <= 0.01, total, name + remedy)
        for name, total in [("y_true", member.sum(axis=1)), ("y_proba", proba.sum(axis=1))]
    ]


# The scores themselves.


def _relative(weights: Array) -> Array:
    """Weights whose sums neither overflow nor underflow."""
    return weights / xp.stop_gradient(weights.max())


def _total(values: Array) -> Array:
    """A sum in two stages. Fused with what makes `values`, one long sum drifts in float32."""
    width = math.isqrt(len(values))
    return xp.pad(values, (0, -len(values) % width)).reshape(-1, width).sum(axis=1).sum()


def _mean(values: Array, weights: Array | None) -> Array:
    if weights is None:
        return _total(values) / len(values)
    weights = _relative(weights)
    return _total(weights * values) / _total(weights)


def _accuracy(true: Array, predicted: Array, weights: Array | None) -> _Scored:
    right = (true == predicted).reshape(len(true), -1).all(axis=1)
    checks = _check_whole(y_true=true, y_pred=predicted) + _check_weights(weights)
    return _mean(right.astype(float), weights), checks


def _log_loss(true: Array, proba: Array, weights: Array | None) -> _Scored:
    member, checks = _outcomes(true, proba)
    if proba.ndim == 1:
        likelihood = xp.where(member, proba, 1 - proba)
    else:
        likelihood = xp.where(member, proba, 0).sum(axis=1)
    eps = jnp.finfo(proba.dtype).eps
    costs = -xp.log(xp.clip(likelihood, eps, 1 - eps))
    return _mean(costs, weights), checks + _check_weights(weights)


def _brier(true: Array, proba: Array, weights: Array | None) -> _Scored:
    member, checks = _outcomes(true, proba)
    errors = ((proba - member) ** 2).reshape(len(true), -1)
    costs = errors.sum(axis=1) if errors.shape[1] > 2 else errors.mean(axis=1)
    return _mean(costs, weights), checks + _check_weights(weights)


def _area(scores: Array, positive: Array, negative: Array) -> Array:
    """The area under one ROC curve, from each row's weight as a positive and as a negative."""
    scores, positive, negative = xp.sort_together(scores, positive, negative)
    passed = xp.cumsum(xp.pad(negative, (1, 0)))
    rises = xp.pad(scores[1:] != scores[:-1], 1, constant_values=True)
    # The negative weight before each run of tied scores, and up to its end.
    below = xp.running_max(xp.where(rises, passed, 0))[:-1]
    through = -xp.running_max(-xp.where(rises, passed, passed[-1])[::-1])[-2::-1]
    return _mean((below + through) / (2 * passed[-1]), positive)


def _roc_auc(true: Array, scores: Array, weights: Array | None, average: str | None) -> _Scored:
    member, known = _membership(true, scores)
    numbers = _require(
        ~xp.isnan(scores), scores, "y_score is NaN in row {row}. Drop that row, or refit."
    )
    share = xp.ones((), scores.dtype) if weights is None else _relative(weights)
    # From here on, one row a class.
    member, columns = xp.atleast_2d(member.T), xp.atleast_2d(scores.T)
    positive, negative = xp.where(member, share, 0), xp.where(member, 0, share)
    totals = positive.sum(axis=1)
    both_sides = _require(
        (totals > 0) & (negative.sum(axis=1) > 0),
        xp.arange(len(member)) + (scores.ndim == 1),
        "ROC AUC is undefined, because class {value} has none or all of the weight in y_true. "
        "Score rows in which every class occurs; stratified folds ensure that.",
    )
    areas = one_by_one(lambda rows: _area(*rows), (columns, positive, negative))
    if average is not None or scores.ndim == 1:
        areas = _mean(areas, totals if average == "weighted" else None)
    return areas, [known, numbers, *_check_weights(weights), both_sides]


def _confusion(true: Array, predicted: Array, weights: Array | None, classes: Array) -> _Scored:
    k, order = len(classes), xp.argsort(classes)
    ascending = classes[order]

    def position(labels: Array) -> Array:
        """Where each label stands in `classes`; `k` if nowhere."""
        found = xp.minimum(xp.searchsorted(ascending, labels), k - 1)
        return xp.where(ascending[found] == labels, order[found], k)

    cells = position(true), position(predicted)
    distinct = _require(
        xp.pad(ascending[1:] != ascending[:-1], (0, 1), constant_values=True),
        ascending,
        "labels holds {value:g} twice. List each class once.",
    )
    checks = [*_check_whole(y_true=true, y_pred=predicted), distinct, *_check_weights(weights)]
    # Row and column `k` collect the labels that are left out.
    cell = (k + 1) * cells[0] + cells[1]
    if weights is None:
        sums = xp.segment_sum(xp.ones(len(cell), int), cell, (k + 1) ** 2).astype(int)
        return sums.reshape(k + 1, -1)[:k, :k], checks
    # A scatter adds one weight at a time, which in float32 loses 1% over a million rows. Short
    # runs, as many as 64 MB holds, do not.
    runs = max(1, min(len(true) // 64, 2**24 // (k + 1) ** 2))
    cell += xp.arange(len(true)) % runs * (k + 1) ** 2
    sums = xp.segment_sum(weights, cell, runs * (k + 1) ** 2).reshape(runs, k + 1, -1)
    return sums.sum(axis=0)[:k, :k].astype(weights.dtype), checks


guard_exports(globals(), work_in_a_fork=__all__)  # `run` refuses what NumPy cannot score
