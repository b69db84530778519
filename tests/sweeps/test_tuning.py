"""Grids from the data, penalty factors, class weights, and what a tuned model reports."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
import reference
import sklearn.linear_model
import sklearn.metrics
import statsmodels.api as sm
from numpy.testing import assert_allclose
from problems import K, N, simulate
from scipy.special import expit, logit
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale
from sklearn.utils import compute_sample_weight

import jaxlogit as jl
from jaxlogit.sklearn import LogisticRegression, LogisticRegressionCV

X, y = simulate()
FACTORS = np.array([0, 2, 0.5, 0, 1])
RARE = y * (np.arange(N) % 3 == 0)


def test_arguments_that_would_do_nothing_are_refused():
    with pytest.raises(ValueError, match="does not reach a `Penalty`"):
        jl.path(X, y, penalty=jl.GroupLasso("auto", [0, 0, 1, 1, 2]), penalty_factor=FACTORS)
    with pytest.raises(TypeError, match="'auto' is a grid"):
        jl.fit(X, y, l1="auto")


@pytest.mark.slow
def test_l1_max_fits_the_unpenalized_columns_first():
    free = FACTORS == 0
    residual = y - sm.Logit(y, sm.add_constant(X[:, free])).fit(disp=0).predict()
    expected = (abs(X.T @ residual / N)[~free] / FACTORS[~free]).max()
    assert_allclose(jl.l1_max(X, y, penalty_factor=FACTORS), expected, rtol=1e-4)
    assert_allclose(
        jax.jit(lambda f: jl.l1_max(X, y, penalty_factor=f))(FACTORS), expected, rtol=1e-4
    )
    with pytest.raises(ValueError, match="no optimum"):
        jl.l1_max(np.c_[y, X], y, penalty_factor=[0, 1, 1, 1, 1, 1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l2": "auto", "l1_ratio": 0.2},
        {"penalty_factor": FACTORS, "standardize": True},
        {"l2": 0.1},
    ],
    ids=str,
)
def test_an_l1_grid_starts_where_the_first_coefficient_enters(options):
    fits, penalized = (
        jl.path(X, y, l1="auto", **options),
        options.get("penalty_factor", np.ones(5)) > 0,
    )
    coef = np.asarray(fits.params.coef)[:, penalized]
    assert abs(coef[0]).max() < 1e-4 < abs(coef[1]).max() and coef[-1].all()
    assert_allclose(fits.grid[-1] / fits.grid[0], 1e-4, rtol=1e-5)
    alone = jl.fit(X, y, l1=fits.l1[9], l2=fits.l2[9], standardize="standardize" in options)
    assert abs(alone.loss - fits[9].loss) < 2e-6
    if "l1_ratio" in options:
        assert_allclose([fits.l1, fits.l2], np.outer([0.2, 0.8], fits.grid), rtol=1e-6)


@pytest.mark.parametrize("prepare", [scale, np.asarray], ids=["scaled", "raw"])
def test_an_l2_grid_brackets_the_best_penalty(prepare):
    X, y = load_breast_cancer(return_X_y=True)
    cv = jl.cross_validate(prepare(X), y, l2="auto", n_penalties=16)
    losses = cv.scores.mean(axis=1)
    assert 0 < cv.best < 15 and losses[0] > 0.6 and losses.min() < 0.12


@pytest.mark.slow
def test_the_refit_at_one_standard_error_and_the_summary():
    cv = jl.cross_validate(X, y, l1="auto", n_penalties=20)
    assert cv.best_1se < cv.best
    assert abs(cv.result_1se.loss - jl.fit(X, y, l1=cv.grid[cv.best_1se]).loss) < 2e-6
    assert len(repr(cv)) < 400 and "100 of 100 fits converged" in repr(cv)
    assert len(repr(cv.fits)) < 200 and "CONVERGED" in repr(cv.result)
    traced = jax.jit(lambda X: jl.path(X, y, l1="auto", n_penalties=20))(X)
    assert_allclose(traced.grid, cv.grid, rtol=1e-5)
    assert "Result" in repr(jax.tree.map(np.shape, cv.result))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": "best"}, "numbers or 'auto'"),
        ({"l1": "auto", "l2": [0.1, 1]}, "one value"),
        ({"l1": "auto", "l1_ratio": 0.5}, "Pass both"),
        ({"l1": "auto", "penalty_factor": 0.0}, "gives no grid"),
        ({"l2": "auto", "class_weight": [1, 2, 3]}, "a factor for each"),
    ],
)
def test_a_grid_that_cannot_be_chosen_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jl.path(X, y, **options)


@pytest.mark.slow_except("Binary()-balanced")
@pytest.mark.parametrize("class_weight", ["balanced", {1: 4.0}])
@pytest.mark.parametrize("model", [jl.Binary(), jl.Softmax(K)], ids=str)
def test_each_fold_has_the_class_weights_of_its_training_rows(model, class_weight):
    X, y = simulate(model)
    y = y * (np.arange(N) % 3 == 0)
    folds = np.minimum(np.arange(N) // 60, 1)
    cv = jl.cross_validate(X, y, model=model, l2=0.01, folds=folds, class_weight=class_weight)
    for result, rows in [
        (cv.fits[0, 0], folds != 0),
        (cv.fits[0, 1], folds != 1),
        (cv.result, folds >= 0),
    ]:
        weights = compute_sample_weight(class_weight, y[rows])
        assert reference.true_gap(result.params, X[rows], y[rows], weights=weights, l2=0.01) < 1e-6


@pytest.mark.slow
def test_class_weights_treat_groups_and_labels_as_the_rows_they_stand_for():
    grouped = jl.fit([[0.0], [1.0]], [0.1, 0.25], weights=[10, 4], class_weight="balanced")
    rows = jl.fit(
        np.repeat([[0.0], [1.0]], [10, 4], 0), np.arange(14) % 10 == 0, class_weight="balanced"
    )
    assert_allclose(grouped.params.to_vector(), rows.params.to_vector(), atol=1e-4)
    each = jax.jit(
        lambda labels: jl.fit(X, labels, model=jl.OneVsAll(2, True), class_weight="balanced")
    )(np.c_[y, RARE])
    assert_allclose(
        each.params.coef[:, 1], jl.fit(X, RARE, class_weight="balanced").params.coef, atol=3e-3
    )


@pytest.mark.slow
def test_average_precision_agrees_with_scikit_learn():
    classes, tied, weights = simulate(jl.Softmax(K))[1], np.round(X[:, :K], 1), 1 + np.arange(N) % 3
    for true, score in [(RARE, tied[:, 0]), (classes, tied)]:
        expected = sklearn.metrics.average_precision_score(true, score, sample_weight=weights)
        assert_allclose(
            jl.metrics.average_precision_score(true, score, sample_weight=weights),
            expected,
            rtol=1e-6,
        )
    cv = jl.cross_validate(X, RARE, l2=[0.01], metric="average_precision")
    held = np.asarray(cv.folds) == 0
    assert_allclose(
        cv.scores[0, 0],
        sklearn.metrics.average_precision_score(RARE[held], cv.logits[held]),
        rtol=1e-5,
    )


@pytest.mark.slow
def test_calibration_agrees_with_statsmodels():
    p = expit(2 * X[:, 0] + 0.5)
    slope = sm.Logit(y, sm.add_constant(logit(p))).fit(disp=0).params[1]
    intercept = sm.GLM(y, np.ones(N), sm.families.Binomial(), offset=logit(p)).fit().params[0]
    for score, expected in [
        (jl.metrics.calibration_slope, slope),
        (jl.metrics.calibration_intercept, intercept),
    ]:
        assert_allclose(score(y, p), expected, atol=1e-5)
        assert_allclose(
            jax.vmap(score, (None, 0))(y, np.stack([p, 2 * p])), [expected, np.nan], atol=1e-4
        )
        with pytest.raises(ValueError, match="outside"):
            score(y, 2 * p)
    assert np.isnan(jl.metrics.calibration_slope(y, np.full(N, 0.3)))


def test_estimators_standardize_and_take_bounds():
    raw = X * [1, 100, 0.01, 5, 1] + 3
    peer = sklearn.linear_model.LogisticRegression(C=0.02, tol=1e-10).fit(scale(raw), y)
    model = LogisticRegression(C=0.02, standardize=True).fit(raw, y)
    assert_allclose(model.coef_ * raw.std(axis=0), peer.coef_, atol=1e-3)
    bounded = LogisticRegressionCV(Cs=[1.0], cv=2, bounds=(0, None)).fit(X, y)
    assert_allclose(
        bounded.coef_[0], reference.box_optimum(X, y, l2=1 / N, bounds=(0, np.inf)).coef, atol=2e-3
    )


@pytest.mark.slow
def test_a_converted_estimator_is_served_without_jax(tmp_path):
    X, y = simulate(jl.Softmax(K))
    models = [
        LogisticRegression(C=0.5).fit(X, np.array(list("abc"))[y]),
        LogisticRegressionCV(Cs=2, cv=2).fit(X, y == 1),
    ]
    assert models[0].to_sklearn().fit(X, y).coef_ == pytest.approx(models[0].coef_, abs=5e-3)
    (tmp_path / "models").write_bytes(
        pickle.dumps((X, [(model.to_sklearn(), model.predict_proba(X)) for model in models]))
    )
    serve = """if True:
        import pickle, sys
        X, pairs = pickle.load(open("models", "rb"))
        assert all(abs(model.predict_proba(X) - p).max() < 1e-12 for model, p in pairs)
        assert "jax" not in sys.modules"""
    subprocess.run([sys.executable, "-c", serve], cwd=tmp_path, check=True)
