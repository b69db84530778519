"""Separation against a linear program, and Firth's remedy for it."""

from functools import partial

import jax
import numpy as np
import pytest
import reference
from scipy.optimize import minimize

import jaxlogit as jl


def borderline(seed, n, k):
    """Strong signal, or a rare flag, so that about half of the data sets are separated."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 4))
    X[:, 3] = np.arange(n) < rng.integers(2, 5 * k)
    if seed % 3 == 0:
        X[:, :2] = np.round(X[:, :2])
    z = X @ rng.normal(size=(4, k)) * rng.choice([0.5, 2, 6]) / (k - 1)
    y = (z + rng.gumbel(size=(n, k))).argmax(axis=1)
    return (X * 2.0 ** rng.integers(-6, 7, 4)).astype(np.float32), y


@pytest.mark.slow_except("float32-2-40")
@pytest.mark.parametrize(("k", "n"), [(2, 40), (3, 60)])
def test_status_agrees_with_a_linear_program(dtype, k, n):
    sets = [borderline(seed, n, k) for seed in range(150)]
    expected = np.array([reference.is_separated(X.astype(float), y, k) for X, y in sets])
    model = jl.Binary() if k == 2 else jl.Softmax(k)
    fit = jax.jit(jax.vmap(lambda X, y: jl.fit(X, y, model=model)))
    results = fit(*map(np.stack, zip(*sets, strict=True)))
    assert 30 < expected.sum() < 120
    np.testing.assert_array_equal(results.status, np.where(expected, jl.Status.SEPARATED, 0))


@pytest.mark.slow
def test_separation_is_found_in_any_order_of_the_rows():
    """No unsaturated row has a say in one of this set's coefficients."""
    (X, y), rng = borderline(54, 60, 3), np.random.default_rng(0)
    orders = np.stack([rng.permutation(60) for _ in range(150)])
    fit = jax.jit(jax.vmap(lambda X, y: jl.fit(X, y, model=jl.Softmax(3))))
    assert reference.is_separated(X, y, 3)
    assert (fit(X[orders], y[orders]).status == jl.Status.SEPARATED).all()


@pytest.mark.slow
def test_a_long_move_that_changes_no_probability_is_no_separation():
    sets = [borderline(seed, 60, 3) for seed in [762, 1328] * 75]
    rng, fit = np.random.default_rng(0), partial(jl.fit, model=jl.Softmax(3))
    shuffled = [(X[order], y[order]) for X, y in sets for order in [rng.permutation(60)]]
    assert not any(reference.is_separated(X, y, 3) for X, y in sets[:2])
    assert jax.vmap(fit)(*map(np.stack, zip(*shuffled, strict=True))).converged.all()


def test_firth_minimizes_the_penalized_likelihood():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 2)) * [1, 50] + [0, 200]
    y, weights = X[:, 0] > 0, rng.integers(1, 4, 30)
    A = np.c_[np.ones(30), X]

    def objective(theta):
        z = A @ theta
        information = (A.T * weights / (2 + 2 * np.cosh(z))) @ A
        nll = weights @ (np.logaddexp(0, z) - y * z)
        return (nll - np.linalg.slogdet(information)[1] / 2) / weights.sum()

    fit = partial(jl.fit, weights=weights, firth=True)
    best = minimize(
        objective, np.zeros(3), method="Nelder-Mead", tol=1e-12, options={"maxiter": 9999}
    )
    for result in (fit(X, y), jax.jit(fit)(X, y)):
        theta = np.asarray(result.params.to_vector(), float)
        assert result.converged and abs(objective(theta) - best.fun) < 1e-6
        assert result.loss == pytest.approx(best.fun, abs=1e-5)
    assert fit(X, 0 * y).converged
