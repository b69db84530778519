from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.special
import sklearn.calibration
import sklearn.metrics

from jaxlogit import metrics

ROWS = 60
rng = np.random.default_rng(0)
BINARY, CLASSES, GUESSES = (rng.integers(k, size=ROWS) for k in (2, 3, 3))
# Eighths are exact in float32, and make many ties, zeros and ones.
P = rng.integers(9, size=ROWS) / 8
PROBA = rng.multinomial(8, [0.3, 0.3, 0.4], size=ROWS) / 8
TAGS = rng.integers(2, size=(2, ROWS, 3))
WEIGHTS = rng.exponential(size=ROWS) * (rng.random(ROWS) < 0.8)

CASES = {
    "accuracy": ("accuracy_score", CLASSES, GUESSES, {}),
    "accuracy-multilabel": ("accuracy_score", *TAGS, {}),
    "log-loss": ("log_loss", BINARY, P, {}),
    "log-loss-multiclass": ("log_loss", CLASSES, PROBA, {}),
    "brier": ("brier_score_loss", BINARY, P, {}),
    "brier-two-columns": ("brier_score_loss", BINARY, np.column_stack([1 - P, P]), {}),
    "brier-one-hot": ("brier_score_loss", np.eye(3)[CLASSES], PROBA, {}),
    "auc": ("roc_auc_score", BINARY, P, {}),
    "auc-macro": ("roc_auc_score", CLASSES, PROBA, {"multi_class": "ovr"}),
    "auc-weighted": (
        "roc_auc_score",
        CLASSES,
        PROBA,
        {"multi_class": "ovr", "average": "weighted"},
    ),
    "auc-multilabel": ("roc_auc_score", TAGS[0], PROBA, {"average": None}),
    "confusion": ("confusion_matrix", 5 * CLASSES - 3, 5 * GUESSES - 3, {}),
    "confusion-labels": ("confusion_matrix", CLASSES, GUESSES, {"labels": [2, 7, 0]}),
}

IN_SCIKIT_LEARN = [name for name in metrics.__all__ if hasattr(sklearn.metrics, name)]


def assert_equals_scikit_learn(case, weights, dtype):
    name, true, predicted, options = CASES[case]
    predicted = predicted.astype(dtype)
    options = {**options, "sample_weight": weights}
    expected = getattr(sklearn.metrics, name)(true, predicted, **options)
    found = getattr(metrics, name)(true, predicted, **options)
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("case", CASES)
def test_equals_scikit_learn(case):
    assert_equals_scikit_learn(case, None, np.float32)


@pytest.mark.parametrize("case", CASES)
def test_weighted_equals_scikit_learn(case, dtype):
    assert_equals_scikit_learn(case, WEIGHTS, dtype)


@pytest.mark.parametrize("name", IN_SCIKIT_LEARN)
def test_under_jit_and_vmap_only_bad_lanes_are_nan(name):
    options = {"labels": range(2)} if name == "confusion_matrix" else {}
    predicted = np.round(P) if name in ("accuracy_score", "confusion_matrix") else P
    lanes = np.tile(np.float32([BINARY, predicted, WEIGHTS]), (5, 1, 1))
    lanes[1, 0, 3], lanes[2, 1, 3], lanes[3, 2, 3], lanes[4, 2] = 0.5, np.nan, -1, 0

    def score(lane, module=metrics):
        return getattr(module, name)(lane[0], lane[1], sample_weight=lane[2], **options)

    found = jax.jit(jax.vmap(score))(lanes)
    np.testing.assert_allclose(found[0], score(lanes[0], sklearn.metrics), rtol=5e-7)
    assert np.isnan(found[1:]).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", IN_SCIKIT_LEARN)
def test_float32_is_accurate_at_millions_of_rows(name):
    rng = np.random.default_rng(1)
    # Few distinct rows, many times over: their rounding errors add up instead of cancelling, and
    # scikit-learn can score them from their counts.
    rows = rng.integers(ROWS, size=2_000_000)
    predicted = np.round(P) if name in ("accuracy_score", "confusion_matrix") else 0.1 + 0.8 * P
    weights = np.full(len(rows), 0.1)
    found = getattr(metrics, name)(BINARY[rows], predicted[rows], sample_weight=weights)
    counts = np.bincount(rows, weights)
    expected = getattr(sklearn.metrics, name)(BINARY, predicted, sample_weight=counts)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def calibration_error(happened, confidence, n_bins):
    """From scikit-learn's calibration curve, whose bins also hold their upper edges."""
    frequency, mean = sklearn.calibration.calibration_curve(happened, confidence, n_bins=n_bins)
    counts = np.unique(np.ceil(confidence * n_bins).clip(1), return_counts=True)[1]
    return np.average(np.abs(frequency - mean), weights=counts)


@pytest.mark.parametrize("n_bins", [1, 4, 15])
def test_expected_calibration_error(n_bins, dtype):
    repeats = np.arange(ROWS) % 3
    rows, close = np.repeat(np.arange(ROWS), repeats), 20 * float(np.finfo(dtype).eps)
    found = metrics.expected_calibration_error(BINARY, P, n_bins=n_bins, sample_weight=repeats)
    assert found == pytest.approx(calibration_error(BINARY[rows], P[rows], n_bins), abs=close)
    found = metrics.expected_calibration_error(CLASSES, pd.DataFrame(PROBA), n_bins=n_bins)
    expected = calibration_error(PROBA.argmax(axis=1) == CLASSES, PROBA.max(axis=1), n_bins)
    assert found == pytest.approx(expected, abs=close)


def test_expected_calibration_error_under_transformations():
    lanes = np.stack([P, 1 - P, P + 1])
    found = jax.jit(metrics.expected_calibration_error)(BINARY, lanes)
    expected = [calibration_error(BINARY, P, 15), calibration_error(BINARY, 1 - P, 15), np.nan]
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    slopes = jax.grad(partial(metrics.expected_calibration_error, [0, 0, 1, 1]))
    np.testing.assert_allclose(slopes(jnp.array([0.1, 0.9, 0.9, 0.5])), [0.25, 0.25, 0.25, -0.25])
    with pytest.raises(ValueError, match=r"outside \[0, 1\]"):
        metrics.expected_calibration_error(BINARY, P + 1)
    with pytest.raises(ValueError, match="`n_bins` must be at least 1"):
        metrics.expected_calibration_error(BINARY, P, n_bins=0)


def test_expected_calibration_error_keeps_its_digits_at_millions_of_rows():
    rows = np.arange(2_000_040) % ROWS
    found = metrics.expected_calibration_error(
        BINARY[rows], np.float32(0.1 + 0.8 * P)[rows], n_bins=7
    )
    assert found == pytest.approx(calibration_error(BINARY, 0.1 + 0.8 * P, 7), rel=1e-5)


def test_auc_is_the_share_of_pairs_in_order():
    scores = np.float32((-1) ** np.arange(ROWS) * scipy.special.logit(P))
    positive, negative = scores[BINARY == 1, None], scores[BINARY == 0]
    assert np.isinf(scores).any() and np.signbit(scores[scores == 0]).any()
    pairs = np.mean((positive > negative) + 0.5 * (positive == negative))
    assert metrics.roc_auc_score(BINARY, scores) == pytest.approx(pairs, rel=2e-7)
    assert metrics.roc_auc_score(BINARY, np.zeros(ROWS)) == 0.5


@pytest.mark.parametrize("scale", [1e-30, 1e37])
def test_the_scale_of_the_weights_does_not_matter(scale):
    for name in ("roc_auc_score", "brier_score_loss"):
        found = getattr(metrics, name)(BINARY, P, sample_weight=scale * WEIGHTS)
        expected = getattr(sklearn.metrics, name)(BINARY, P, sample_weight=WEIGHTS)
        assert found == pytest.approx(expected, rel=5e-7)


NEARLY_ONE = scipy.special.expit(22 + 8 * P)
"""Distinct in float64, and all 1 in float32."""


@pytest.mark.parametrize("name", ["roc_auc_score", "average_precision_score"])
@pytest.mark.parametrize(
    "scores",
    [NEARLY_ONE, 1e-60 * P, 1e60 * P, 10**18 + (8 * P).astype(int), np.int32(2**30 + 8 * P)],
    ids=["near 1", "tiny", "huge", "int64", "int32"],
)
def test_scores_that_float32_would_tie_keep_their_order(name, scores):
    expected = getattr(sklearn.metrics, name)(BINARY, P, sample_weight=WEIGHTS)
    found = getattr(metrics, name)(BINARY, scores, sample_weight=WEIGHTS)
    assert found == pytest.approx(expected, rel=5e-7)


@pytest.mark.parametrize("name", ["log_loss", "brier_score_loss", "roc_auc_score"])
def test_float64_probabilities_keep_their_digits(name):
    two_columns = np.column_stack([1 - NEARLY_ONE, NEARLY_ONE])
    cases = [(BINARY, NEARLY_ONE), (np.eye(2)[BINARY], two_columns)]
    if name != "roc_auc_score":
        cases += [(BINARY, np.where(BINARY, NEARLY_ONE, 1 - NEARLY_ONE)), (BINARY, P)]
    for true, proba in cases:
        expected = getattr(sklearn.metrics, name)(true, proba, sample_weight=WEIGHTS)

        def score(true, weights, proba=proba):
            return getattr(metrics, name)(true, proba, sample_weight=weights)

        traced = jax.vmap(jax.jit(score))(true[None], WEIGHTS[None])[0]
        np.testing.assert_allclose([score(true, WEIGHTS), traced], expected, rtol=1e-6)


def test_a_float64_array_of_jax_keeps_its_digits_without_x64():
    with jax.enable_x64(True):
        scores = jnp.asarray(NEARLY_ONE)
    expected = sklearn.metrics.roc_auc_score(BINARY, P)
    assert metrics.roc_auc_score(BINARY, scores) == pytest.approx(expected, rel=5e-7)


def test_padding_adds_no_class_to_a_confusion_matrix():
    found = metrics.confusion_matrix(
        [0, 1, np.nan, -100], [1, 1, 0, np.nan], sample_weight=[1, 2, 0, 0]
    )
    assert found.tolist() == [[0, 1], [0, 2]]


def test_log_loss_has_the_textbook_gradient():
    p = 0.1 + 0.8 * P
    found = jax.grad(partial(metrics.log_loss, BINARY))(p)
    np.testing.assert_allclose(found, (p - BINARY) / (p * (1 - p) * ROWS), rtol=1e-6)


def test_takes_booleans_series_and_narrow_types():
    truth = pd.Series([True, False, True], index=[7, 8, 9])
    assert metrics.confusion_matrix(truth, [True, True, True]).tolist() == [[0, 1], [0, 2]]
    assert metrics.brier_score_loss(truth, jnp.full(3, 0.5, jnp.bfloat16)) == 0.25
    uniform = np.full((1, 300), 1 / 300)
    assert metrics.log_loss(np.uint8([200]), uniform) == pytest.approx(np.log(300), rel=2e-7)


def test_counts_under_a_trace_need_labels_and_mark_failure_with_minus_one():
    with pytest.raises(TypeError, match=r"labels=range\(k\)"):
        jax.jit(metrics.confusion_matrix)(BINARY, BINARY)
    count = jax.vmap(partial(metrics.confusion_matrix, [0, 1], labels=range(2)))
    found = count(jnp.array([[1, 1], [1, jnp.nan]]))
    assert found.tolist() == [[[0, 1], [0, 1]], [[-1, -1], [-1, -1]]]


@pytest.mark.parametrize("name", IN_SCIKIT_LEARN)
def test_shapes_never_broadcast(name):
    score = getattr(metrics, name)
    truth, guess, counts = BINARY, np.float32(GUESSES % 2), 1 + CLASSES
    expected = getattr(sklearn.metrics, name)(truth, guess, sample_weight=counts)
    np.testing.assert_allclose(
        [
            score(truth[:, None], guess, sample_weight=counts),
            score(truth, guess[:, None], sample_weight=counts[:, None]),
        ],
        [expected, expected],
        rtol=5e-7,
    )
    for true, predicted, weights, message in [
        (BINARY, BINARY[:1], None, r"y_true has shape \(60,\) but"),
        (BINARY, np.stack([BINARY[1:]] * 3), None, "vmap"),
        (BINARY, BINARY, counts[:1], "one weight a row"),
        (BINARY[:0], BINARY[:0], None, "empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            jax.jit(score)(true, predicted, sample_weight=weights)


def altered(array, row, value):
    array = array.copy()
    array[row] = value
    return array


@pytest.mark.parametrize(
    ("name", "true", "predicted", "options", "message"),
    [
        ("accuracy_score", CLASSES, altered(GUESSES * 1.0, 4, 0.7), {}, "y_pred is 0.7 in row 4"),
        ("accuracy_score", [2**32], [0], {}, "4294967296.*encode_labels"),
        ("accuracy_score", [2.0**24 + 1], [2.0**24], {}, "16777217.*encode_labels"),
        ("accuracy_score", [1], [1 - 1e-10], {}, "0.9999999999.*encode_labels"),
        ("log_loss", altered(BINARY, 5, -1), P, {}, "y_true is -1 in row 5.*encode_labels"),
        ("log_loss", altered(CLASSES, 2, 3), PROBA, {}, "y_true is 3 in row 2.*0 to 2"),
        ("log_loss", BINARY, altered(P, 9, 1.5), {}, "1.5 in row 9.*predict_proba"),
        ("log_loss", CLASSES, altered(PROBA, (7, 2), np.nan), {}, "y_proba is nan in row 7"),
        ("log_loss", CLASSES, altered(PROBA, 7, 0.5), {}, "y_proba sums to 1.5 in row 7"),
        ("log_loss", BINARY, P, {"sample_weight": altered(P, 1, -2)}, "weight is -2 in row 1"),
        ("log_loss", BINARY, P, {"sample_weight": 0 * P}, "0 in every row"),
        ("brier_score_loss", altered(np.eye(3)[CLASSES], 1, 1), PROBA, {}, "y_true sums to 3"),
        ("roc_auc_score", P, BINARY, {}, "labels first"),
        ("roc_auc_score", BINARY, altered(P, 8, np.nan), {}, "NaN in row 8"),
        ("roc_auc_score", 0 * BINARY, P, {}, "class 1 has none or all"),
        ("roc_auc_score", BINARY, P, {"sample_weight": BINARY}, "class 1 has none or all"),
        ("roc_auc_score", BINARY, PROBA, {}, "class 2 has none or all"),
        ("roc_auc_score", BINARY, P, {"average": "micro"}, "average must be"),
        ("roc_auc_score", CLASSES, PROBA, {"multi_class": "ovo"}, "ovr"),
        ("confusion_matrix", BINARY, P, {}, "y_pred is .* not a label"),
        ("confusion_matrix", CLASSES, GUESSES, {"labels": [1, 0, 1]}, "1 twice"),
        ("confusion_matrix", CLASSES, GUESSES, {"labels": 3}, r"range\(k\)"),
        ("confusion_matrix", *TAGS, {}, "argmax"),
    ],
)
def test_bad_values_name_the_cause(name, true, predicted, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(metrics, name)(true, predicted, **options)


@pytest.mark.parametrize("wrap", [lambda score: score, lambda score: jax.jit(score)])
def test_big_endian_arrays(wrap):
    true, p, weights = np.array([0, 1], ">i4"), np.array([0.2, 0.6], ">f4"), np.array([1, 3], ">f8")
    found = wrap(lambda: metrics.log_loss(true, p, sample_weight=weights))()
    assert found == pytest.approx(-np.log([0.8, 0.6]) @ [0.25, 0.75])
    assert wrap(lambda: metrics.confusion_matrix(true, true, labels=true))().trace() == 2


@pytest.mark.parametrize("name", ["y_true", "y_pred", "labels", "sample_weight"])
def test_masked_cells_are_refused_even_under_jit(name):
    arguments = {"y_true": [0, 1], "y_pred": [0, 1], name: np.ma.masked_equal([0, 1], 1)}
    with pytest.raises(ValueError, match=f"`{name}` is missing at row 1, which is masked"):
        jax.jit(lambda: metrics.confusion_matrix(**arguments))()


def test_text_labels_are_sent_to_encode_labels():
    with pytest.raises(TypeError, match="encode_labels"):
        metrics.accuracy_score(["a", "b"], ["a", "a"])
