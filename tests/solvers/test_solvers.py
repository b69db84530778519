"""Every solver with every model, in both dtypes, against scikit-learn and statsmodels."""

import itertools

import jax
import numpy as np
import optax
import pytest
import reference
import statsmodels.api as sm
from problems import MODELS, D, N, name, simulate
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier

import jaxlogit as jl
from jaxlogit._src.numerics.matrices.whitening import inverse_factor

SOLVERS = [
    None,
    jl.Newton(),
    jl.IRLS(),
    jl.NewtonCG(),
    jl.LBFGS(),
    jl.BFGS(),
    jl.ConjugateGradient(),
    jl.GradientDescent(0.8),
    optax.sgd(0.5, momentum=0.8),
]


def from_sklearn(model, X, y, l2):
    logistic = LogisticRegression(C=1 / (l2 * N), solver="newton-cholesky", tol=1e-12)
    if isinstance(model, jl.OneVsAll):
        fits = OneVsRestClassifier(logistic).fit(X, y).estimators_
        theta = np.array([np.r_[f.intercept_, f.coef_[0]] for f in fits]).T
    else:
        fitted = (Ridge(l2 * N) if isinstance(model, jl.Linear) else logistic).fit(X, y)
        theta = np.c_[np.ravel(fitted.intercept_), np.atleast_2d(fitted.coef_)].T.squeeze()
    return jl.Params(theta[1:], theta[0], model)


def from_statsmodels(model, X, y):
    A = sm.add_constant(X)
    if isinstance(model, jl.OneVsAll):
        theta = np.array([sm.Logit(y == c, A).fit(disp=0).params for c in range(model.k)]).T
    elif isinstance(model, jl.Softmax):
        theta = np.c_[np.zeros(D + 1), sm.MNLogit(y, A).fit(disp=0).params]
    else:
        theta = (sm.OLS(y, A).fit() if model == jl.Linear() else sm.Logit(y, A).fit(disp=0)).params
    return jl.Params(theta[1:], theta[0], model)


@pytest.mark.slow_except("*-NoneType-*", "*-Binary")
@pytest.mark.parametrize("model", MODELS, ids=name)
@pytest.mark.parametrize("solver", SOLVERS, ids=name)
def test_solver_reaches_the_optimum(dtype, solver, model):
    X, y = simulate(model)
    classes = (model.k,) if hasattr(model, "k") else ()
    rng = np.random.default_rng(1)
    plain = {"weights": np.ones(N), "offset": np.zeros((N, *classes))}
    everything = {
        "l2": np.linspace(0, 0.1, D),
        "weights": rng.integers(0, 4, N),
        "offset": rng.normal(size=(N, *classes)),
    }
    allowed = reference.allowed_gap(N, dtype)
    allowed *= {jl.Linear: 1.2 * y.var(), jl.OneVsAll: 3}.get(type(model), 1)
    for options, best in [
        ({"l2": np.full(D, 0.02), **plain}, from_sklearn(model, X, y, 0.02)),
        ({"l2": np.zeros(D), **plain}, from_statsmodels(model, X, y)),
        (everything, reference.optimum(X, y, model=model, **everything)),
    ]:
        result = jl.fit(X, y, model=model, solver=solver, **options)
        value = reference.objective(result.params, X, y, **options)
        assert result.converged and result.params.coef.dtype == dtype
        assert -1e-12 < value - reference.objective(best, X, y, **options) <= allowed
        np.testing.assert_allclose(result.loss, value, rtol=20 * np.finfo(dtype).eps)
        if isinstance(model, jl.Softmax):
            np.testing.assert_allclose(result.params.intercept.sum(), 0, atol=1e-6)


@pytest.mark.parametrize("size", [5, 33, 128])
def test_an_inverse_factor_has_the_derivative_of_the_inverse(size):
    """Exact zeros, as an aliased column leaves, must not become NaN."""
    half = np.random.default_rng(0).normal(size=(4 * size, size))
    matrix = half.T @ half / len(half)
    matrix[0, 1:] = matrix[1:, 0] = 0
    gradient = jax.jit(jax.grad(lambda m: (inverse_factor(m, 0)[0] ** 2).sum()))(matrix)
    expected = -np.linalg.matrix_power(matrix, -2)
    np.testing.assert_allclose((gradient + gradient.T) / 2, expected, atol=1e-3)


def test_no_two_solvers_can_share_a_compiled_program():
    structures = [jax.tree.structure(solver) for solver in SOLVERS]
    assert all(one != other for one, other in itertools.combinations(structures, 2))
