"""`intercept_l2`, against a penalized column of ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from problems import MODELS, D, K, name, simulate

import jaxlogit as jl


def by_a_column(X, y, l2, intercept_l2, **options):
    ones = jnp.column_stack([jnp.ones(len(X)), X])
    l2 = jnp.concatenate([jnp.array([intercept_l2]), jnp.full(X.shape[1], l2)])
    return jl.fit(ones, y, l2=l2, fit_intercept=False, **options)


@pytest.mark.slow_except("Binary")
@pytest.mark.parametrize("model", MODELS, ids=name)
def test_it_is_the_penalty_of_a_column_of_ones(model):
    X, y = simulate(model)
    X = X + 5  # so that the intercept is far from that of centred columns
    found = jl.fit(X, y, model=model, l2=0.01, intercept_l2=0.1)
    expected = by_a_column(X, y, 0.01, 0.1, model=model)
    assert found.converged
    np.testing.assert_allclose(found.params.to_vector(), expected.params.coef, atol=1e-4)
    np.testing.assert_allclose(found.loss, expected.loss, rtol=1e-5)
    value = jl.loss(found.params, X, y, l2=0.01, intercept_l2=0.1)
    np.testing.assert_allclose(value, expected.loss, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
def test_a_large_table(layout, kept_sparse):
    X, y = simulate(n=20_000, d=30)
    found = jl.fit(layout(X + 1), y, l2=1e-3, intercept_l2=0.1)
    assert found.converged and abs(found.loss - by_a_column(X + 1, y, 1e-3, 0.1).loss) < 1e-6


@pytest.mark.slow
def test_episodes_with_absent_classes_have_an_optimum_and_a_gradient(dtype):
    X, y = simulate(jl.Softmax(K))
    X, labels = X[:20], np.stack([y[:20] % 2, 0 * y[:20]])

    def own(strength, y):
        result = jl.fit(X, y, model=jl.Softmax(K), l2=0.1, intercept_l2=strength)
        return result.params.intercept[-1], result.converged

    def column(strength, y):
        result = by_a_column(X, y, 0.1, strength, model=jl.Softmax(K))
        return result.params.coef[0, -1], result.converged

    found, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(f, has_aux=True), (None, 0)))(0.05, labels)
        for f in (own, column)
    )
    assert found[0][1].all()
    np.testing.assert_allclose(found[0][0], expected[0][0], atol=1e-4)
    np.testing.assert_allclose(found[1], expected[1], rtol=1e-3)


@pytest.mark.slow
def test_a_lasso_path_starts_where_the_first_coefficient_enters():
    X, y = simulate()
    fits = jl.path(X + 2, y, l1="auto", n_penalties=20, intercept_l2=0.5)
    assert fits.converged.all() and not fits.params.coef[0].any() and fits.params.coef[1].any()
    np.testing.assert_allclose(jl.l1_max(X + 2, y, intercept_l2=0.5), fits.grid[0], rtol=1e-6)
    expected = by_a_column(X + 2, y, 0.0, 0.5, l1=np.r_[0, np.full(D, fits.grid[-1])])
    np.testing.assert_allclose(fits.loss[-1], expected.loss, atol=1e-6)


def test_bad_values_are_refused():
    X, y = simulate()
    with pytest.raises(ValueError, match="`intercept_l2` is -1"):
        jl.fit(X, y, intercept_l2=-1)
    with pytest.raises(ValueError, match="`intercept_l2` must be a scalar"):
        jl.fit(X, y, intercept_l2=[1.0, 2.0])
    with pytest.raises(ValueError, match="cuts"):
        jl.fit(X, y, model=jl.Ordinal(2), intercept_l2=1.0)
    assert jax.jit(lambda a: jl.fit(X, y, intercept_l2=a).status)(-1.0) == jl.Status.INVALID_INPUT
