"""Sparse X gives the answers of its dense twin."""

import jax
import numpy as np
import pytest
import reference
import scipy.sparse as sp
from jax.experimental.sparse import BCOO, BCSR
from problems import MODELS, name, simulate

import jaxlogit as jl
from jaxlogit._src.host.inputs import conversion

pytestmark = pytest.mark.usefixtures("kept_sparse")


def thinned(model=MODELS[0]):
    X, y = simulate(model, d=30)
    X[np.random.default_rng(0).random(X.shape) < 0.7] = 0
    X[5], X[:, 7], X[9] = 0, 0, 1
    X[:, 0] = 20200 + 10 * np.round(3 * np.cos(np.arange(len(X))))  # years, once scaled
    return X * np.logspace(-1, 2, 30), y


def shuffled_halves(X):
    """COO entries in random order, each stored as two halves."""
    rows, columns = np.tile(np.nonzero(X), 2)
    order = np.random.default_rng(1).permutation(len(rows))
    return sp.coo_array((X[rows, columns][order] / 2, (rows[order], columns[order])), X.shape)


def unsorted_csr(X):
    coo = shuffled_halves(X)
    order = np.argsort(coo.row, kind="stable")
    indptr = np.r_[0, np.bincount(coo.row, minlength=len(X)).cumsum()]
    return sp.csr_matrix((coo.data[order], coo.col[order], indptr), X.shape)


def unsorted_bcoo(X):
    coo = shuffled_halves(X)
    return BCOO((coo.data, np.c_[coo.row, coo.col]), shape=X.shape)


FORMATS = [
    sp.csr_matrix, sp.csc_array, sp.lil_matrix, shuffled_halves, unsorted_csr, unsorted_bcoo,
    BCSR.fromdense,
]  # fmt: skip


@pytest.mark.core
@pytest.mark.parametrize("make", FORMATS, ids=lambda make: make.__name__)
def test_every_format(make):
    X, y = thinned()
    sparse = make(X)
    stored = getattr(sparse, "nnz", None)
    result = jl.fit(sparse, y, l2=1e-2, standardize=True)
    l2 = 1e-2 * np.where(X.var(axis=0) > 0, X.var(axis=0), 1)
    assert result.converged and reference.true_gap(result.params, X, y, l2=l2) < 1e-6
    coef = np.cos(np.arange(30)) * np.logspace(1, -2, 30) * (np.arange(30) > 0)
    np.testing.assert_allclose(jl.logits(jl.Params(coef, 0.5), sparse), X @ coef + 0.5, atol=1e-5)
    assert getattr(sparse, "nnz", None) == stored


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS[1:3], ids=name)
def test_multiclass(dtype, model):
    X, y = thinned(model)
    result = jl.fit(sp.csr_array(X), y, model=model, l2=1e-2)
    assert reference.true_gap(result.params, X, y, l2=1e-2) < 3 * reference.allowed_gap(240, dtype)


def test_traced_bcoo_under_jit_and_grad():
    X, y = thinned()

    def loss(l2, X):
        return jl.nll(jl.fit(X, y, l2=l2).params, X, y)

    def expected(l2):
        return reference.objective(reference.optimum(X, y, l2=l2), X, y)

    value, slope = jax.jit(jax.value_and_grad(loss))(0.01, unsorted_bcoo(X))
    assert value == pytest.approx(expected(0.01), abs=1e-4)
    assert slope == pytest.approx((expected(0.0101) - expected(0.0099)) / 2e-4, rel=5e-3)


@pytest.mark.slow
def test_l1_path_and_cross_validation():
    X, y = thinned()
    sparse, folds = sp.csr_array(X), np.arange(len(y)) % 2
    grid = float(jl.l1_max(sparse, y)) * np.array([1, 0.02])
    fits, best = jl.path(sparse, y, l1=grid), reference.box_optimum(X, y, l1=grid[1])
    assert not fits.params.coef[0].any()
    np.testing.assert_array_equal(fits.params.coef[1] == 0, best.coef == 0)
    held_out = reference.objective(reference.optimum(X[1::2], y[1::2], l2=0.1), X[::2], y[::2])
    found = jl.cross_validate(sparse, y, l2=[0.1, 1], folds=folds)
    assert found.scores[0, 0] == pytest.approx(held_out, rel=2e-3)


def test_a_matrix_far_too_large_to_make_dense():
    n = d = 300_000
    rng = np.random.default_rng(0)
    X = sp.csr_array((np.ones(n), (np.arange(n), rng.integers(d, size=n))), (n, d))
    y = rng.random(n) < 0.3
    params = jl.fit(X, y, l2=1e-5).params
    coef = np.asarray(params.coef, float)
    gradient = X.T @ (1 / (1 + np.exp(-X @ coef - float(params.intercept))) - y) / n + 1e-5 * coef
    assert gradient @ gradient / 2e-5 < reference.allowed_gap(n)


def test_refusals():
    X, y = thinned()
    with pytest.raises(TypeError, match=r"Newton needs a dense `X`.*LBFGS"):
        jl.fit(sp.csr_array(X), y, solver=jl.Newton())
    X[11, 4] = np.nan
    with pytest.raises(ValueError, match="NaN at row 11, column 4"):
        jl.fit(sp.csr_array(X), y, l2=1e-2, standardize=True)


@pytest.mark.slow
def test_a_stored_zero_has_the_dense_gradient():
    X, y = simulate(MODELS[0], d=3)
    X = (X - X.mean(axis=0)) / X.std(axis=0) + 1
    X[:4], X[9, 1] = 0, 0
    indices = np.argwhere(np.ones(X.shape))[::-1]
    params, l2 = jl.Params(np.array([0.5, -1.0, 2.0]), 0.1), 0.1

    def stored(data):
        return BCOO((data, indices), shape=X.shape)

    def of_given(data):
        return jl.logits(params, stored(data)).sum() + len(y) * jl.nll(params, stored(data), y)

    def of_fit(data):
        return jl.fit(stored(data), y, l2=l2, standardize=True).params.coef.sum()

    def moved(cell, step):
        other = X.copy()
        other[cell] += step
        return reference.optimum(other, y, l2=l2 * other.var(axis=0)).coef.sum()

    data = X.ravel()[::-1].astype(np.float32)
    residual = 1 / (1 + np.exp(-X @ params.coef - 0.1)) - y
    found = jax.jit(jax.grad(of_given))(data)[::-1].reshape(X.shape)
    np.testing.assert_allclose(found, np.outer(1 + residual, params.coef), atol=1e-5)
    found = np.asarray(jax.grad(of_fit)(data))[::-1].reshape(X.shape)
    for cell in [(0, 0), (3, 2), (9, 1), (10, 1)]:
        slope = (moved(cell, 1e-3) - moved(cell, -1e-3)) / 2e-3
        assert found[cell] == pytest.approx(slope, rel=5e-3)


@pytest.mark.parametrize("traced", [False, True], ids=["scipy", "traced"])
def test_padding_does_not_queue_up_at_one_address(traced):
    """On a GPU, additions to one address wait for each other. Here most slots are padding."""
    rng, (n, d) = np.random.default_rng(0), (3000, 2000)
    X = sp.csr_array((np.ones(2 * n), rng.permutation(2 * n) % d, 2 * np.arange(n + 1)), (n, d))
    convert = conversion.matrix
    held = jax.jit(convert)(BCOO.from_scipy_sparse(X)) if traced else convert(X)
    assert np.count_nonzero(held.values) < held.values.size / 3
    # No place gets more than its own entries and twice an even share of 1,000 places.
    assert np.bincount(np.ravel(held.columns)).max() <= 3 + 2 * held.columns.size / 1000
    assert np.bincount(held.rows).max() <= 2 + 2 * len(held.rows) / 1000
