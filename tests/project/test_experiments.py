"""The quick form of each experiment shows what its picture claims."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import sklearn.metrics
from matplotlib.image import imread
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

from experiments import (
    boundaries,
    common,
    digits,
    odds_and_sigmoids,
    run_all,
    solver_race,
    why_not_linear,
)

pytestmark = pytest.mark.slow


def run(experiment, out, *other_pictures):
    figures = experiment.main(out=out, quick=True)
    name = experiment.__name__.removeprefix("experiments.")
    assert name in run_all.EXPERIMENTS
    for picture in (name, *other_pictures):
        assert imread(out / f"{picture}.png")[..., :3].std() > 0.05
    return figures


def scikit_learn(l2, rows):
    return LogisticRegression(C=1 / (l2 * rows), solver="newton-cholesky", tol=1e-10)


def test_an_outlier_moves_only_least_squares_and_only_log_loss_is_convex(tmp_path):
    figures = run(why_not_linear, tmp_path)
    assert figures["threshold shift, linear"] > 2
    assert abs(figures["threshold shift, logistic"]) < 1e-3
    assert figures["least curvature, squared error"] < -0.05
    # p (1 - p), at the grid's end.
    assert figures["least curvature, log loss"] == pytest.approx(0.25 / np.cosh(3) ** 2, rel=1e-5)


def test_a_sharp_curve_has_less_risk(tmp_path):
    risks = run(odds_and_sigmoids, tmp_path)
    assert risks["sharp"]["simulated"] < risks["shallow"]["simulated"] / 4
    for name, slope in odds_and_sigmoids.SLOPES.items():
        end = slope * odds_and_sigmoids.REACH
        exact = (np.log(2) - np.log1p(np.exp(-end))) / end
        assert risks[name]["expected"] == pytest.approx(exact, abs=1e-6)
        standard_error = np.sqrt(exact * (1 - exact) / 20_000)
        assert risks[name]["simulated"] == pytest.approx(exact, abs=3 * standard_error)


def test_features_bend_the_boundary_and_penalties_straighten_it(tmp_path):
    figures = run(boundaries, tmp_path, "regularization", "two_coefficients")
    assert figures["heart: accuracy"] > 0.95
    assert figures["underfit: accuracy"] < figures["fit: accuracy"] < figures["overfit: accuracy"]
    under, fit, over = (figures[f"{name}: held-out log loss"] for name in boundaries.LAMBDAS)
    assert fit < min(under, over)
    for power in ("x^3", "x^4"):
        assert abs(figures[f"heavy penalty: {power}"]) < 1e-3 * abs(figures[f"no penalty: {power}"])
    assert min(abs(figures[f"heavy penalty: {power}"]) for power in ("x^1", "x^2")) > 0.3


def test_racers_reach_one_minimum_and_curvature_saves_steps(tmp_path):
    finishes = run(solver_race, tmp_path)
    X, y = solver_race.simulate(300, 8)
    model = scikit_learn(solver_race.L2, len(y)).fit(X, y)
    penalty = solver_race.L2 * (model.coef_**2).sum() / 2
    minimum = sklearn.metrics.log_loss(y, model.predict_proba(X)) + penalty
    for finish in finishes.values():
        assert finish.loss == pytest.approx(minimum, abs=1e-10)
    newton, lbfgs, descent = (finishes[k].n_iter for k in ("Newton", "LBFGS", "GradientDescent"))
    assert newton < lbfgs < descent / 5


def test_both_models_read_digits_and_softmax_has_the_better_probabilities(tmp_path):
    figures = run(digits, tmp_path)
    X, y, X_test, y_test = digits.split()
    softmax = scikit_learn(digits.SHOWN_L2, len(y))
    for name, model in [("softmax", softmax), ("one-vs-all", OneVsRestClassifier(softmax))]:
        expected = sklearn.metrics.log_loss(y_test, model.fit(X, y).predict_proba(X_test))
        assert figures[name]["log loss"] == pytest.approx(expected, abs=1e-3)
        assert figures[name]["error"] < 0.05
    assert figures["softmax"]["log loss"] < figures["one-vs-all"]["log loss"]
    assert figures["one-vs-all"]["least sum"] < 0.5 < 1.5 < figures["one-vs-all"]["greatest sum"]


def test_run_all_passes_the_course_only_where_it_applies(tmp_path, monkeypatch, capsys):
    calls = []
    scripts = {
        "plain": lambda out, quick: calls.append((out, quick)),
        "taught": lambda out, quick, course: calls.append((out, quick, course)),
    }
    for name, main in scripts.items():
        monkeypatch.setitem(sys.modules, f"experiments.{name}", SimpleNamespace(main=main))
    monkeypatch.setattr(run_all, "EXPERIMENTS", list(scripts))
    folder = str(tmp_path)
    monkeypatch.setattr(sys, "argv", ["run_all", "--quick", "--out", folder, "--course", folder])
    with pytest.raises(SystemExit):
        common.command_line(run_all.main)
    assert "holds no ex2data1.txt" in capsys.readouterr().err

    for name in ("ex2data1.txt", "ex2data2.txt"):
        (tmp_path / name).touch()
    common.command_line(run_all.main)
    assert calls == [(tmp_path, True), (tmp_path, True, tmp_path)]
