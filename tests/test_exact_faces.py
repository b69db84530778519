"""The attempt that a plain binary lasso makes first: what it must solve, and must not claim."""

import jax.numpy as jnp
import numpy as np
import pytest
import reference
from problems import D, N, simulate
from scipy.special import expit
from sklearn.datasets import load_breast_cancer

import jaxlogit as jl
from jaxlogit._src.optimum import exact_faces, solving


@pytest.fixture
def no_second_try(monkeypatch):
    monkeypatch.setattr(solving, "_search", lambda *_: pytest.fail("the attempt gave up"))


def gap(result, X, y, **options):
    best = reference.box_optimum(X, y, **options)
    return np.subtract(*(reference.objective(p, X, y, **options) for p in (result.params, best)))


def dummies():
    rng = np.random.default_rng(0)
    X = np.hstack([np.eye(k)[rng.integers(k, size=400)] for k in (2, 2, 3, 5, 12, 30)])
    return X, (X - X.mean(axis=0)) @ rng.normal(size=54) > rng.logistic(size=400)


def repeated():
    X, y = simulate(n=40, d=100)
    return np.tile(X, 4), y


def few_factors():
    X, y = simulate()
    rng = np.random.default_rng(0)
    return X @ rng.normal(size=(D, 80)) + 0.01 * rng.normal(size=(N, 80)), y


TABLES = {
    "wide": lambda: simulate(n=60, d=600),
    "raw units": lambda: load_breast_cancer(return_X_y=True),
    "whole sets of dummies": dummies,
    "repeated columns": repeated,
    "few factors": few_factors,
}


@pytest.mark.usefixtures("no_second_try")
@pytest.mark.parametrize("table", [pytest.param("wide", marks=pytest.mark.core), *list(TABLES)[1:]])
def test_cold_and_warm_starts_reach_the_optimum(dtype, table):
    X, y = TABLES[table]()
    X, grid = X.astype(dtype), np.logspace(-1, -2.5, 6)
    for l2 in (0, 0.05):
        fits = [jl.fit(X, y, l1=grid[-1], l2=l2), jl.path(X, y, l1=grid, l2=l2)[-1]]
        for fit in fits:
            assert fit.converged and fit.params.coef.dtype == dtype
            assert gap(fit, X, y, l1=grid[-1], l2=l2) <= reference.allowed_gap(len(y), dtype)


@pytest.mark.usefixtures("no_second_try")
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("holder", [np.asarray, jnp.asarray])
def test_every_option_meets_the_optimality_conditions(dtype, fit_intercept, holder):
    rng = np.random.default_rng(0)
    X, y = simulate(n=1100, d=1000)  # large enough for a JAX array to be read where it is
    X, y = (X + 3 * fit_intercept).astype(dtype), 0.9 * y + 0.05
    weights, offset = rng.integers(3, size=1100), rng.normal(size=1100) / 2
    l1, l2 = rng.choice([0, 0.03, 0.1], 1000, p=[0.01, 0.5, 0.49]), rng.choice([0, 0.1], 1000)
    junk = np.where(weights[:, None] > 0, X, np.nan)
    options = {"l1": l1, "l2": l2, "weights": weights, "offset": offset}
    fit = jl.fit(holder(junk), y, fit_intercept=fit_intercept, **options)
    coef, intercept = np.asarray(fit.params.coef, float), float(fit.params.intercept)
    slope = weights * (expit(X @ coef + intercept + offset) - y) / weights.sum()
    gradient, held = X.T @ slope + l2 * coef, coef == 0
    assert 10 < (~held).sum() < 500 and (np.abs(gradient[held]) <= l1[held]).all()
    np.testing.assert_allclose((gradient + l1 * np.sign(coef))[~held], 0, atol=1e-5)
    assert abs(slope.sum() if fit_intercept else intercept) < 1e-5
    assert fit.loss == pytest.approx(reference.objective(fit.params, X, y, **options), 1e-6)


@pytest.mark.usefixtures("no_second_try")
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_the_largest_penalty_leaves_exact_zeros(dtype, fit_intercept):
    for seed in range(10):
        X, y = simulate(seed=seed)
        l1 = jl.l1_max(X, y, fit_intercept=fit_intercept)
        for share, count in [(2, 0), (1, 0), (0.999, 1)]:
            fit = jl.fit(X, y, l1=share * l1, fit_intercept=fit_intercept)
            assert np.count_nonzero(fit.params.coef) == count


@pytest.mark.parametrize("l2", [0, 0.1])
def test_the_gap_bounds_the_distance_of_a_point_that_is_not_solved(x64, monkeypatch, l2):
    gaps, duality_gap, rng = [], exact_faces._duality_gap, np.random.default_rng(0)

    def off_the_optimum(part, theta, *dual):
        for size in (1e-4, 1e-3, 1e-2):
            for moved in (theta != 0, np.ones(len(theta))):
                near = theta + size * moved * rng.normal(size=len(theta))
                gaps.append(duality_gap(part, near, *dual))
        return gaps[0]

    monkeypatch.setattr(exact_faces, "_duality_gap", off_the_optimum)
    X, y = simulate(d=20)
    fit = jl.fit(X, y, l1=0.03, l2=l2)
    least = reference.objective(reference.box_optimum(X, y, l1=0.03, l2=l2), X, y, l1=0.03, l2=l2)
    assert len(gaps) == 6 and fit.gap <= 1e-10 < gaps[0][1]
    for value, bound in gaps:
        assert 0 < value - least <= bound <= 2.5 * (value - least)


@pytest.mark.parametrize("start", [0, 30, 1000])
@pytest.mark.parametrize("hidden", [False, True], ids=["one column", "a difference of two"])
def test_unpenalized_columns_that_separate_are_reported(dtype, start, hidden):
    X, y = simulate()
    X[:, 0] = (y == 1) * (np.arange(N) < 20) + hidden * X[:, 1]
    coef = start * np.array([1.0, -1.0 * hidden, 0, 0, 0])
    X[:, :2] = np.round(X[:, :2] * 8) / 8  # so that the difference is exact in float32
    with pytest.warns(jl.SeparationWarning):
        fit = jl.fit(X, y, l1=np.r_[0, 0, 0.01, 0.01, 0.01], init=jl.Params(coef, np.zeros(())))
    assert fit.status == jl.Status.SEPARATED


def test_what_cannot_be_solved_is_reported_as_ever():
    X, y = simulate()
    with pytest.warns(jl.ConvergenceWarning):
        assert jl.fit(X, y, l1=0.01, max_iter=1).status == jl.Status.MAX_ITER
    with pytest.raises(ValueError, match="one class only"):
        jl.fit(X, 0 * y, l1=0.01)
    X[3, 4] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        jl.fit(X, y, l1=1.0)


@pytest.mark.usefixtures("no_second_try")
def test_the_folds_of_a_wide_table_take_it():
    X, y = simulate(n=100, d=60)
    cv = jl.cross_validate(X, y, l1=[0.1, 0.02], folds=3)
    for fold in range(3):
        weights = 1.0 * (np.asarray(cv.folds) != fold)
        assert gap(cv.fits[1, fold], X, y, l1=0.02, weights=weights) <= reference.allowed_gap(100)
