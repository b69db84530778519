"""The quick form of each sweep experiment shows what its picture claims."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import spearmanr
from test_experiments import run, scikit_learn

from experiments import (
    evidence,
    feature_penalties,
    forward_selection,
    gene_selection,
    influence,
    rate_grid,
)
from jaxlogit import Status

pytestmark = pytest.mark.slow


def test_large_rates_diverge_and_stopping_early_acts_as_a_penalty(tmp_path):
    figures = run(rate_grid, tmp_path)
    status, losses = figures["status"], figures["validation"]
    # Each step multiplies the coefficients by 1 - rate * l2, apart from a bounded term.
    shrinkage = np.outer(rate_grid.RATES, rate_grid.PENALTIES)
    assert (status[shrinkage > 3] == Status.DIVERGED).all()
    assert (status[shrinkage < 2] <= Status.MAX_ITER).all()

    best_solved = losses[status == Status.CONVERGED].min()
    rate = losses[:, 0].argmin()
    assert status[rate, 0] == Status.MAX_ITER
    assert losses[rate, 0] < best_solved < 0.6 < losses[rate + 6, 0]

    (X, y), (X_val, y_val) = rate_grid.split()
    X, X_val = (np.insert(rows, 0, 1, axis=1) for rows in (X, X_val))
    theta, l2 = np.zeros(X.shape[1]), rate_grid.PENALTIES[0] * (np.arange(X.shape[1]) > 0)
    for _ in range(rate_grid.MAX_ITER):
        theta -= rate_grid.RATES[rate] * (X.T @ (expit(X @ theta) - y) / len(y) + l2 * theta)
    z = X_val @ theta
    assert losses[rate, 0] == pytest.approx(np.mean(np.logaddexp(0, z) - y_val * z), abs=1e-5)


def test_a_penalty_for_each_feature_beats_one_l2_but_flatters_the_validation_loss(tmp_path):
    figures = run(feature_penalties, tmp_path)
    test_gain, validation_gain = (
        figures[rows][:, 0] - figures[rows][:, -1] for rows in ("test", "validation")
    )
    assert (test_gain > 0).all()
    assert (validation_gain > test_gain).all()
    assert figures["lasso"][:, 1].mean() < figures["test"][:, 0].mean()
    tuned, noise = figures["l2"][:, -1], feature_penalties.TRUE_COEF == 0
    assert np.median(tuned[:, noise]) > 10 * np.median(tuned[:, ~noise])


def test_the_posterior_tempers_a_mode_that_the_evidence_tuned(tmp_path):
    losses = {name: a.mean(axis=0) for name, a in run(evidence, tmp_path).items()}
    assert losses["posterior"][2] < losses["mode"][2]
    assert losses["posterior"][2] == pytest.approx(losses["mode"][0], abs=0.02)


def test_the_gradient_ranks_rows_as_refits_do_and_understates_the_largest(tmp_path):
    figures = run(influence, tmp_path)
    predicted, actual = figures["predicted"], figures["actual"]
    assert spearmanr(predicted, actual).statistic > 0.99
    top = np.abs(actual).argmax()
    assert np.abs(predicted).argmax() == top
    assert 0.5 < predicted[top] / actual[top] < 1

    X, y, X_test, _ = influence.split()
    with_it, without = (
        scikit_learn(influence.L2, len(rows)).fit(X[rows], y[rows]).decision_function(X_test)
        for rows in (np.arange(len(actual)), np.delete(np.arange(len(actual)), top))
    )
    assert figures["row"] == np.abs(with_it).argmin()
    assert actual[top] == pytest.approx((without - with_it)[figures["row"]], abs=1e-3)


def test_markers_enter_the_path_first_and_the_best_penalty_lets_in_noise(tmp_path):
    figures = run(gene_selection, tmp_path)
    best, best_1se = figures["choices"]
    markers, others = (
        np.count_nonzero(part, axis=1)
        for part in np.split(figures["coef"], [gene_selection.MARKERS], axis=1)
    )
    assert markers[0] == others[0] == 0
    assert markers[others == 0].max() >= 5
    assert markers[best_1se] >= 8
    assert others[best_1se] < others[best]
    assert figures["held out"][best] < figures["held out"][0] / 2


def test_gene_selection_takes_its_rows_from_the_data_folder(tmp_path):
    X, y = gene_selection.simulate(200)
    np.savez(tmp_path / "leukemia.npz", X=X[:, ::-1], y=y)
    coef = gene_selection.main(tmp_path, quick=True, data=tmp_path)["coef"]
    assert np.flatnonzero(coef[1]).min() >= 200 - gene_selection.MARKERS


def test_selection_wins_on_few_strong_features_and_shrinkage_on_many_weak_ones(tmp_path):
    few, many = run(forward_selection, tmp_path).values()
    (forward, kept), (lasso, lasso_kept), (ridge, _) = (few[m] for m in ("forward", "L1", "L2"))
    assert max(forward, lasso) < ridge
    assert 3 <= kept < lasso_kept
    assert many["L2"][0] < many["L1"][0] < many["forward"][0]


def test_forward_selection_finds_the_strong_features_and_fits_only_them():
    truth = forward_selection.TRUTHS["3 strong features"]
    (train,) = feature_penalties.simulate(0, truth, feature_penalties.SIZES[0])
    coef = forward_selection.select_forward(train).coef
    assert np.count_nonzero(coef, axis=1).tolist() == list(range(1, len(truth) + 1))
    alone = scikit_learn(1e-12, len(train.y)).fit(train.X[:, :3], train.y).coef_[0]
    np.testing.assert_allclose(coef[2], np.pad(alone, (0, len(truth) - 3)), atol=1e-2)
