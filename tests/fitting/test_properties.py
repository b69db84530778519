"""Invariances that hold for any data set."""

import jax
import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import D, N, simulate

import jaxlogit as jl

seeded = settings(max_examples=30, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**31)
exponents = st.lists(st.floats(-6, 6), min_size=D, max_size=D)
ONES = np.ones(N)


def probabilities(X, y, weights=ONES):
    return np.asarray(jl.predict_proba(jl.fit(X, y, weights=weights).params, X))


@seeded
@given(seeds)
def test_weights_equal_repeats(seed):
    X, y = simulate(seed=seed)
    rows = np.random.default_rng(seed).integers(N, size=N)
    weighted = probabilities(X, y, np.bincount(rows, minlength=N))
    np.testing.assert_allclose(weighted[rows], probabilities(X[rows], y[rows]), atol=1e-4)


@seeded
@given(seeds, exponents)
def test_row_order_and_units_change_nothing(seed, exponents):
    X, y = simulate(seed=seed)
    order = np.random.default_rng(seed).permutation(N)
    changed = probabilities((X[order] + 3) * 10.0 ** np.array(exponents), y[order])
    np.testing.assert_allclose(changed, probabilities(X, y)[order], atol=1e-4)


@seeded
@given(seeds)
def test_flipping_labels_flips_signs(seed):
    X, y = simulate(seed=seed)
    one, other = (jl.fit(X, labels, weights=ONES).params.to_vector() for labels in (y, 1 - y))
    np.testing.assert_allclose(one, -other, atol=1e-4)


quiet_fit = jax.jit(lambda X, y, l2, weights: jl.fit(X, y, l2=l2, weights=weights))


@pytest.mark.optimized
@settings(seeded, max_examples=150)
@given(
    seeds,
    exponents,
    st.floats(0, 6),
    st.floats(0, 5.5),
    st.floats(0, 8),
    st.sampled_from([0, 1e-8, 1e-2]),
)
def test_converged_means_solved(seed, exponents, mean, closeness, outlier, l2):
    X, y = simulate(seed=seed)
    X[:, 0] += 10**mean
    X[:, 1] = X[:, 2] + X[:, 1] * 10**-closeness
    X[0, 3] *= 10**outlier
    X = (X * 10.0 ** np.array(exponents)).astype(np.float32)
    weights = np.random.default_rng(seed).exponential(size=N) ** 2
    result = quiet_fit(X, y, float(l2), weights)
    assert result.status <= jl.Status.STALLED
    if result.converged:
        assert reference.true_gap(result.params, X, y, l2=l2, weights=weights) <= 1e-6
