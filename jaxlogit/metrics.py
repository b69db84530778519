"""Scores with scikit-learn's names, argument order and values, which compose with `jit` and `vmap`.

Wrong shapes always raise. Wrong values raise where they are concrete; under a transformation they
make the score NaN, lane by lane. Predictions may have leading axes of lanes, which the score keeps.
"""

from collections.abc import Callable
from operator import length_hint
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlogit._src.aliases import AnyArray
from jaxlogit._src.api.fitting import fit
from jaxlogit._src.api.metrics import scores
from jaxlogit._src.api.metrics.arguments import (
    as_labels,
    as_probabilities,
    as_ranks,
    lane_axes,
    paired,
)
from jaxlogit._src.api.metrics.scores import checked
from jaxlogit._src.execution.boundary import guard_exports
from jaxlogit._src.execution.running import is_readable
from jaxlogit._src.host.inputs.options import count
from jaxlogit._src.limits import MAX_BINS, MAX_CONFUSION_CLASSES, check_size
from jaxlogit._src.numerics.arrays import library_of

__all__ = [
    "accuracy_score",
    "average_precision_score",
    "brier_score_loss",
    "calibration_intercept",
    "calibration_slope",
    "confusion_matrix",
    "expected_calibration_error",
    "log_loss",
    "roc_auc_score",
]


def accuracy_score(
    y_true: ArrayLike, y_pred: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> Array:
    """The weighted share of rows predicted right.

    Args:
        y_true, y_pred: `(n,)` labels; or `(n, k)` multiple labels, where a row is right if all are.
        sample_weight: A weight for each row.

    >>> float(accuracy_score([0, 1, 2, 2], [0, 1, 2, 0]))
    0.75
    """
    return checked(
        scores.accuracy, *paired(y_true, "y_pred", y_pred, sample_weight, are_labels=True)
    )


def log_loss(
    y_true: ArrayLike, y_proba: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> Array:
    """The weighted mean of `-log(probability of the true class)`.

    As in scikit-learn, that is clipped to `[eps, 1 - eps]` in the dtype of `y_proba`, so a row
    costs at most 15.9 in float32 and 36 in float64. `jaxlogit.nll` works from logits, needs no
    clipping, and takes soft labels.

    Args:
        y_true: Class numbers.
        y_proba: The probabilities of class 1, `(n,)`, or of each class, `(n, k)`.
        sample_weight: A weight for each row.

    >>> round(float(log_loss([0, 1], [0.5, 0.5])), 4)
    0.6931
    """
    true, given, weights = paired(y_true, "y_proba", y_proba, sample_weight)
    proba, eps = as_probabilities(given)
    return checked(scores.log_loss, true, proba, weights, eps=eps)


def brier_score_loss(
    y_true: ArrayLike, y_proba: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> Array:
    """The weighted mean of `(y_proba - outcome)**2`, where an outcome is 0 or 1.

    As in scikit-learn, the score of two classes lies in [0, 1], in either shape. That of more is
    summed over the classes, and lies in [0, 2].

    Args:
        y_true: Class numbers.
        y_proba: The probabilities of class 1, `(n,)`, or of each class, `(n, k)`.
        sample_weight: A weight for each row.

    >>> float(brier_score_loss([0, 1], [0.5, 1.0]))
    0.125
    """
    true, given, weights = paired(y_true, "y_proba", y_proba, sample_weight)
    return checked(scores.brier, true, as_probabilities(given)[0], weights)


def roc_auc_score(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    average: Literal["macro", "weighted"] | None = "macro",
    sample_weight: ArrayLike | None = None,
    multi_class: Literal["ovr"] = "ovr",
) -> Array:
    """The chance that a positive row outscores a negative one, a tie counting half.

    Args:
        y_true: Class numbers, or `(n, k)` multiple labels.
        y_score: Probabilities or logits. If it is `(n, k)`, each class is scored against the rest.
        average: Over the classes: their mean, their mean by weight, or None to keep all `k`.
        sample_weight: A weight for each row.
        multi_class: Only "ovr", one class against the rest, is supported.

    >>> float(roc_auc_score([0, 0, 1, 1], [0.1, 0.4, 0.4, 0.8]))
    0.875
    """
    if multi_class != "ovr":
        raise ValueError(f'multi_class must be "ovr" (one against the rest), not {multi_class!r}.')
    return _ranking(scores.roc_area, y_true, y_score, average, sample_weight)


def average_precision_score(
    y_true: ArrayLike,
    y_score: ArrayLike,
    *,
    average: Literal["macro", "weighted"] | None = "macro",
    sample_weight: ArrayLike | None = None,
) -> Array:
    """The precision at each positive row's score, averaged over those rows.

    Args:
        y_true, y_score, average, sample_weight: As in `roc_auc_score`.

    >>> round(float(average_precision_score([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])), 4)
    0.8333
    """
    return _ranking(scores.precision_area, y_true, y_score, average, sample_weight)


def _ranking(
    area: Callable[[Array, Array, Array], Array],
    y_true: ArrayLike,
    y_score: ArrayLike,
    average: str | None,
    sample_weight: ArrayLike | None,
) -> Array:
    if average not in ("macro", "weighted", None):
        raise ValueError(f'average must be "macro", "weighted" or None, not {average!r}.')
    true, given, weights = paired(y_true, "y_score", y_score, sample_weight)
    return checked(scores.ranking, true, as_ranks(given), weights, average=average, area=area)


def expected_calibration_error(
    y_true: ArrayLike,
    y_proba: ArrayLike,
    *,
    n_bins: int = 15,
    sample_weight: ArrayLike | None = None,
) -> Array:
    """The weighted mean, over bins of probability, of `|observed frequency - mean probability|`.

    The bins have equal widths, and each holds its upper edge (Guo et al., ICML 2017). Chance alone
    makes it positive, by up to about `0.4 * sqrt(n_bins / n)`.

    Args:
        y_true: Class numbers.
        y_proba: The probabilities of class 1, `(n,)`. Or those of each class, `(n, k)`, of which
            each row's largest is binned and held against whether that class is right.
        n_bins: How many bins divide [0, 1].
        sample_weight: A weight for each row.

    >>> round(float(expected_calibration_error([0, 1, 1, 1], [0.1, 0.1, 0.9, 0.9])), 4)
    0.25
    """
    n_bins = count(n_bins, "n_bins", 1)
    check_size(n_bins, MAX_BINS, "bins", "Lower `n_bins`.")
    true, given, weights = paired(y_true, "y_proba", y_proba, sample_weight)
    proba = as_probabilities(given)[0]
    return checked(scores.calibration_error, true, proba, weights, n_bins=n_bins)


def calibration_slope(
    y_true: ArrayLike, y_proba: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> Array:
    """The slope of a logistic regression of the labels on `logit(y_proba)`.

    It is 1 for calibrated probabilities, and below 1 for overconfident ones.

    Args:
        y_true: 0 or 1.
        y_proba: The probabilities of class 1, `(n,)`.
        sample_weight: A weight for each row.

    >>> round(float(calibration_slope([0, 0, 1, 0, 1, 1], [0.2] * 3 + [0.8] * 3)), 3)
    0.5
    """
    return _recalibrated(y_true, y_proba, sample_weight, slope=True)


def calibration_intercept(
    y_true: ArrayLike, y_proba: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> Array:
    """Calibration in the large: the intercept of that regression, with its slope held at 1.

    It is 0 for calibrated probabilities, and below 0 for ones that are too high.

    Args:
        y_true, y_proba, sample_weight: As in `calibration_slope`.

    >>> round(float(calibration_intercept([0, 0, 1], [0.5] * 3)), 3)
    -0.693
    """
    return _recalibrated(y_true, y_proba, sample_weight, slope=False)


def _recalibrated(
    y_true: ArrayLike, y_proba: ArrayLike, sample_weight: ArrayLike | None, slope: bool
) -> Array:
    true, given, weights = paired(y_true, "y_proba", y_proba, sample_weight)
    if given.shape[lane_axes(true.shape, given.shape) :] != true.shape[:1]:
        raise ValueError(f"y_proba must be (n,), not {given.shape}. Score a class at a time.")
    (proba, eps), library = as_probabilities(given), library_of(given)
    # The Brier score makes the same demands on its input, and is NaN where they are not met.
    sound = checked(scores.brier, true, proba, weights) >= 0
    clipped = library.clip(proba.value, eps, 1 - eps)  # as in `log_loss`

    def regress(z: Array) -> Array:
        if not slope:
            result = fit(np.zeros((len(z), 0)), true, offset=z, weights=weights)
            return jnp.where(result.converged, result.params.intercept, jnp.nan)
        result = fit(z[:, None], true, weights=weights)
        counts = True if weights is None else weights > 0
        varies = jnp.where(counts, z, -jnp.inf).max() > jnp.where(counts, z, jnp.inf).min()
        return jnp.where(result.converged & varies, result.params.coef[0], jnp.nan)

    for _ in range(given.ndim - 1):
        regress = jax.vmap(regress)
    return jnp.where(sound, regress(library.log(clipped) - library.log1p(-clipped)), jnp.nan)


def confusion_matrix(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    *,
    labels: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
) -> Array:
    """At `[i, j]`, the count or the weight of the rows of class `labels[i]` called `labels[j]`.

    Counts are integers, which have no NaN, so under a transformation a wrong value gives -1.

    Args:
        y_true, y_pred: `(n,)` labels.
        labels: By default the sorted values that occur. Rows with any other are left out. Its
            length sets the shape, so a transformation needs it: `labels=range(k)`. The limit is
            25,000 classes.
        sample_weight: A weight for each row.

    >>> confusion_matrix([0, 1, 1], [0, 0, 1]).tolist()
    [[1, 0], [1, 1]]
    """
    true, predicted, weights = paired(y_true, "y_pred", y_pred, sample_weight, are_labels=True)
    if true.ndim != 1:
        raise ValueError(f"y_true must have shape (n,), not {true.shape}. Use .argmax(axis=1).")
    if labels is None:
        if not is_readable(true, predicted):
            raise TypeError(
                "Under jit or vmap, or over several processes, the number of classes cannot be "
                "read from the data. Pass labels=range(k)."
            )
        lanes = np.asarray(predicted)
        if lanes.ndim > 1:  # The lane of an invalid fit predicts -1, which is no class.
            lanes = lanes[(lanes != -1).any(axis=-1)]
        labels = np.union1d(
            _occurring(true, weights),
            _occurring(lanes, weights) if lanes.size else np.zeros(0, int),
        )
    remedy = "Check that these are classes and not IDs, or list those that matter in `labels`."
    check_size(length_hint(labels), MAX_CONFUSION_CLASSES, "classes for a confusion matrix", remedy)
    classes = as_labels("labels", labels)
    if classes.ndim != 1 or len(classes) == 0:
        raise ValueError(f"labels must list the classes, as range(k) does, not {labels!r}.")
    return checked(scores.confusion, true, predicted, weights, classes)


def _occurring(labels: AnyArray, weights: AnyArray | None) -> np.ndarray:
    """The labels that occur, except padding: NaN, or one such as -100 in a row of no weight."""
    # Rounding lets probabilities, passed by mistake, raise their error before they size a matrix.
    whole = np.round(np.asarray(labels) * 1)  # the product turns booleans into integers
    counts = True if weights is None or not is_readable(weights) else np.asarray(weights) != 0
    kept = np.isfinite(whole) & (counts | (whole >= 0))
    # If no label is left, a placeholder lets the check of the values report the cause.
    return whole[kept] if kept.any() else np.zeros(1, whole.dtype)


guard_exports(globals(), work_in_a_fork=__all__)  # `checked` refuses what NumPy cannot score
