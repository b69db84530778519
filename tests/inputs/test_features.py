import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from sklearn.preprocessing import PolynomialFeatures

import jaxlogit as jl


@pytest.mark.parametrize(("features", "degree"), [(1, 5), (2, 6), (3, 1), (5, 3)])
def test_equals_scikit_learn(features, degree, dtype):
    X = np.random.default_rng(0).normal(size=(7, features)).astype(dtype)
    expected = PolynomialFeatures(degree, include_bias=False).fit_transform(X.astype(float))
    found = jl.polynomial_features(X, degree)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, rtol=degree * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "X",
    [
        np.array([[255]], np.uint8),
        np.array([[100_000]], np.int32),
        np.array([[2**40]]),
        np.array([[300]], np.float16),
        [[True]],
    ],
)
def test_narrow_and_integer_input_does_not_overflow(X):
    value = float(X[0][0])
    found = jl.polynomial_features(X, 3)
    np.testing.assert_allclose(found, [[value, value**2, value**3]], rtol=2e-7)


def test_composes_with_jit_and_vmap_on_integers():
    batch = jnp.array([[[2, 3]], [[2**16, 1]]])
    found = jax.jit(jax.vmap(lambda X: jl.polynomial_features(X, 2)))(batch)
    assert found.tolist() == [[[2, 3, 4, 6, 9]], [[2**16, 1, 2**32, 2**16, 1]]]


def test_derivatives_are_right_at_zero():
    jacobian = jax.jacrev(lambda row: jl.polynomial_features(row[None], 2)[0])
    assert jacobian(jnp.array([0.0, 3.0])).tolist() == [[1, 0], [0, 1], [0, 0], [3, 0], [0, 6]]


@pytest.mark.parametrize(
    ("shape", "degree", "count"),
    [
        ((10, 100), 6, "1,705,904,745"),
        ((10**6, 100), 2, "5,150"),
        ((1, 10**4), 100, r"about 10\^242"),
    ],
)
def test_refuses_an_output_beyond_the_limits_with_its_column_count(shape, degree, count):
    with pytest.raises(ValueError, match=f"makes {count} columns.*Lower the degree"):
        jl.polynomial_features(np.broadcast_to(1, shape), degree)


@pytest.mark.parametrize(
    ("X", "degree", "error", "message"),
    [
        ([[1.0]], 0, ValueError, "at least 1"),
        (np.broadcast_to(1, (1, 10**7)), 10**7, ValueError, "at most 100"),
        ([[1.0]], 2.0, TypeError, "Python integer"),
        ([1.0, 2.0], 2, ValueError, "reshape"),
        ([["a"]], 2, TypeError, "real numbers"),
        ([[1j]], 2, TypeError, "real numbers"),
        (scipy.sparse.eye_array(2), 2, TypeError, "todense"),
    ],
)
def test_bad_input_names_the_remedy(X, degree, error, message):
    with pytest.raises(error, match=message):
        jl.polynomial_features(X, degree)


def test_a_traced_degree_is_told_to_be_static():
    with pytest.raises(TypeError, match="static"):
        jax.jit(jl.polynomial_features)(jnp.ones((1, 2)), 2)
