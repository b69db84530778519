"""Speed is guarded by counting. Each budget is about a quarter above what the work takes."""

import jax
import numpy as np
import pytest
import scipy.sparse
from problems import simulate

import jaxlogit as jl
from experiments.bench.passes import count_passes
from jaxlogit._src.numerics.matrices.design import Design

TALL, SOFTMAX = simulate(n=20_000, d=80), simulate(jl.Softmax(6), n=4_000, d=40)
WIDE = simulate(n=200, d=600)
WORDS = scipy.sparse.random(4_000, 5_000, 0.004, "csr", random_state=0)
SPARSE = WORDS, WORDS @ np.sin(np.arange(5_000)) > np.random.default_rng(0).logistic(size=4_000)
GRID = np.logspace(-1, -4, 8)

# The data, the call, its passes over X, and the programs that its first call compiles.
BUDGETS = {
    "table": (simulate(n=462, d=7), lambda X, y, s: jl.fit(X, y, l2=1e-3 * s), 20, 12),
    "tall": (TALL, lambda X, y, s: jl.fit(X, y, l2=1e-4 * s), 14, 9),
    "softmax": (SOFTMAX, lambda X, y, s: jl.fit(X, y, model=jl.Softmax(6), l2=1e-4 * s), 23, 9),
    "sparse": (SPARSE, lambda X, y, s: jl.fit(X, y, l2=1e-4 * s), 32, 9),
    "lasso": (WIDE, lambda X, y, s: jl.fit(X, y, l1=0.04 * s), 86, 22),
    "folds": (TALL, lambda X, y, s: jl.cross_validate(X, y, l2=GRID * s).fits, 52, 21),
}


@pytest.mark.slow_except("tall")
@pytest.mark.parametrize("name", BUDGETS)
def test_passes_over_X(name):
    (X, y), call, most, _ = BUDGETS[name]
    assert 1 <= count_passes(lambda: call(X, y, 1), X.shape) <= most


@pytest.mark.slow_except("table")
@pytest.mark.parametrize("name", BUDGETS)
def test_compilations_of_a_first_and_a_second_call(name, compilations):
    (X, y), call, _, most = BUDGETS[name]
    jax.clear_caches()
    with compilations() as first:
        assert call(X, y, 1).converged.all()
    with compilations() as second:
        call(X, y, 1.01)
    assert 1 <= len(first) <= most and not second


@pytest.mark.slow
def test_a_lasso_on_repeated_columns_never_forms_the_whole_hessian(monkeypatch, empty_caches):
    (X, y), widths, gram = simulate(n=40, d=150), [], Design.gram
    monkeypatch.setattr(Design, "gram", lambda of, *a: widths.append(of.width) or gram(of, *a))
    result = jl.fit(np.tile(X, 10), y, l1=0.01)
    assert result.converged and np.count_nonzero(result.params.coef) > 2 * len(X)
    jl.fit(X[:, :2], y)  # which forms one, to show that this count sees it
    assert 0 < max(widths) <= 750
