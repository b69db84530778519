"""Sweeps as frames, and their scores lane by lane."""

import jax
import numpy as np
import pytest
import sklearn.metrics
from problems import D, K, simulate

import jaxlogit as jl

X, Y = simulate()
GRID = np.array([1.0, 0.1, 0.01])


def test_a_path_is_a_frame_with_its_penalties():
    fits = jl.path(X, Y, l2=GRID)
    frame = fits.to_frame()
    assert isinstance(fits, jl.Path)
    assert list(frame) == ["l1", "l2", "grid", "loss", "gap", "n_iter", "status"]
    np.testing.assert_allclose(
        frame[["l1", "l2", "loss"]].T, [0 * GRID, GRID, fits.loss], rtol=1e-6
    )
    assert (frame.status == "CONVERGED").all()
    assert fits[1].to_frame().loss.tolist() == [fits.loss[1]]
    by_feature = jl.path(X, Y, l2=GRID[:, None] * np.arange(1, D + 1))
    np.testing.assert_allclose(by_feature.to_frame().l2[1], 0.1 * np.arange(1, D + 1), rtol=1e-6)
    assert "3 CONVERGED" in repr(by_feature)


def test_lanes_along_two_axes_have_an_index_of_two_levels():
    status = np.array([[0, 1, 5], [0, 0, 4]])
    result = jl.Result(None, 1.0 * status, 0.0 * status, status, status)
    assert result.to_frame().loc[(0, 2), "status"] == "INVALID_INPUT"
    with pytest.raises(TypeError, match="outside any transformation"):
        jax.jit(lambda result: result.to_frame())(result)


@pytest.mark.parametrize("name", ["log_loss", "brier_score_loss", "roc_auc_score"])
@pytest.mark.parametrize("classes", [(), (K,)], ids=["binary", "classes"])
def test_metrics_keep_the_lanes_of_probabilities(name, classes):
    rng = np.random.default_rng(0)
    y = np.arange(40) % (K if classes else 2)
    p = rng.dirichlet(np.ones(K), (2, 4, 40))
    p, options = (p, {"multi_class": "ovr"}) if classes else (p[..., 0], {})
    options, weights = options if name == "roc_auc_score" else {}, rng.random(40)
    peer = getattr(sklearn.metrics, name)
    expected = [[peer(y, lane, sample_weight=weights, **options) for lane in row] for row in p]
    for call in (getattr(jl.metrics, name), jax.jit(getattr(jl.metrics, name))):
        np.testing.assert_allclose(call(y, p, sample_weight=weights), expected, rtol=1e-5)


@pytest.mark.slow
def test_an_invalid_lane_scores_nan_and_spoils_no_other():
    params = jax.vmap(lambda l2: jl.fit(X, Y, l2=l2).params)(np.array([0.1, -1.0]))
    p, called = jl.predict_proba(params, X), jl.predict(params, X)
    for score, given in [
        (jl.metrics.accuracy_score, called),
        (jl.metrics.average_precision_score, p),
        (jl.metrics.calibration_slope, p),
    ]:
        np.testing.assert_allclose(score(Y, given), [score(Y, given[0]), np.nan], rtol=1e-4)
    counts = jl.metrics.confusion_matrix(Y, called)
    np.testing.assert_array_equal(counts[0], sklearn.metrics.confusion_matrix(Y, called[0]))


def test_a_curve_takes_one_lane():
    with pytest.raises(ValueError, match="one at a time"):
        jl.plot.roc_curve(Y, np.full((3, len(Y)), 0.5))


def test_shapes_with_two_meanings_and_bad_lanes_are_named():
    y = np.array([0, 1, 1, 0])
    for score, given in [
        (jl.metrics.log_loss, np.full((4, 4), 0.5)),
        (jl.metrics.log_loss, np.full((2, 4, 4), 0.25)),
        (jl.metrics.accuracy_score, np.zeros((4, 4))),
    ]:
        with pytest.raises(ValueError, match=r"jax\.vmap"):
            score(y, given)
    with pytest.raises(ValueError, match=r"In lane \[1\]: y_proba is 2 in row 3"):
        jl.metrics.log_loss(y, [[0.5] * 4, [0.5, 0.5, 0.5, 2]])
