"""A size past its limit is refused before anything of that size is allocated."""

import tracemalloc

import jax
import numpy as np
import pytest
import scipy.sparse
from problems import N, simulate

import jaxlogit as jl

X, y = simulate()
IDS, LONG = np.arange(10**5), np.broadcast_to(1.0, 10**10)
WIDE = jl.CategoricalMatrix(None, np.arange(N), [10**6])
GROUPS = np.arange(X.shape[1])
ZEROS = np.zeros(2**16, np.float32)
MANY = jl.Params(ZEROS[None], ZEROS, jl.Softmax(2**16))
LANES = jl.Params(ZEROS[:, None], ZEROS)
CUTS = jl.Params(ZEROS[:1], ZEROS[:8191], jl.Ordinal(8192))
ROWS = np.zeros((300_000, 1), np.float32)


def square(params):
    return params.coef[:, None] * params.coef


CASES = {
    "prediction": ("logits.*2,147,483,648", lambda: jl.predict_proba(MANY, ROWS, offset=0.5)),
    "its lanes": ("logits", lambda: jl.predict(LANES, ROWS)),
    "its cuts": ("logits", lambda: jl.logits(CUTS, ROWS)),
    "loss": ("logits", lambda: jl.nll(MANY, ROWS, ROWS[:, 0])),
    "history": ("steps in `history`", lambda: jl.fit(X, y, max_iter=10**9, history=True)),
    "of minimize": ("steps", lambda: jl.minimize(abs, 1.0, max_iter=10**12, history=True)),
    "of a function": ("numbers in `hist", lambda: jl.fit(X[:, [0] * 500], y, history=square)),
    "of classes": (
        "numbers in `history`",
        lambda: jl.fit(X, y, model=jl.OneVsAll(1000), max_iter=10**6, history=True),
    ),
    "of a path": ("numbers", lambda: jl.path(X, y, l1=LONG[:999], max_iter=10**6, history=True)),
    "of resamples": (
        "numbers in `history`",
        lambda: jl.bootstrap(jax.random.key(0), X, y, n_resamples=10**4, history=square),
    ),
    "unrolled": (
        "steps to differentiate",
        lambda: jl.fit(X, y, solver=jl.GradientDescent(1.0), derivative="unrolled", max_iter=10**9),
    ),
    "softmax": ("classes.*1,048,576.*encode_labels", lambda: jl.Softmax(10**9)),
    "one against all": ("classes.*1,048,576", lambda: jl.OneVsAll(2**20 + 1)),
    "ordinal": ("classes.*8,192", lambda: jl.Ordinal(8193)),
    "grid": ("values of `l2`.*1,000,000", lambda: jl.path(X, y, l2=LONG)),
    "range": ("values of `l1`", lambda: jl.cross_validate(X, y, l1=range(10**10))),
    "groups": ("values of `penalty`", lambda: jl.path(X, y, penalty=jl.GroupLasso(LONG, GROUPS))),
    "auto": ("values in `n_penalties`", lambda: jl.path(X, y, l1="auto", n_penalties=10**10)),
    "wide path": ("parameters in 5,000 fits", lambda: jl.path(WIDE, y, l2=LONG[:5000])),
    "wide auto": ("parameters in 5,000", lambda: jl.path(WIDE, y, l1="auto", n_penalties=5000)),
    "wide folds": ("parameters in 5,000", lambda: jl.cross_validate(WIDE, y, l2=LONG[:1000])),
    "folds": (
        "fits.*10,000,000.*50 folds",
        lambda: jl.cross_validate(X, y, l2=LONG[:300_000], folds=50),
    ),
    "fold numbers": (
        "fits.*50 folds",
        lambda: jl.cross_validate(X, y, l2=LONG[:300_000], folds=np.arange(N) % 50),
    ),
    "confusion": ("classes.*25,000.*IDs", lambda: jl.metrics.confusion_matrix(IDS, IDS)),
    "its labels": ("classes", lambda: jl.metrics.confusion_matrix(y, y, labels=range(10**10))),
    "toarray": ("cells", lambda: jl.CategoricalMatrix(None, IDS, [len(IDS)]).toarray()),
    "quadratic": ("cells", lambda: jl.Quadratic(scipy.sparse.eye_array(10**5))),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("wrap", [lambda call: call, jax.jit], ids=["plain", "jit"])
def test_too_large_a_size_is_refused_in_little_memory(case, wrap):
    message, call = CASES[case]
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"Too many {message}"):
            wrap(call)()
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_the_limits_themselves_are_allowed():
    assert jl.Softmax(2**20).k == jl.OneVsAll(2**20).k == 2**20 and jl.Ordinal(8192).k == 8192
    counts = jax.eval_shape(lambda y: jl.metrics.confusion_matrix(y, y, labels=range(25_000)), y)
    assert counts.shape == (25_000, 25_000)


@pytest.mark.parametrize(
    ("d", "k", "form"), [(2**20, 2, np.array), (3, 2**16, scipy.sparse.csr_array)]
)
def test_one_row_of_many_columns_or_classes_is_not_padded_to_many(d, k, form):
    coef = np.random.default_rng(0).normal(size=(d, k)).astype(np.float32)
    params, row = jl.Params(coef, coef[0], jl.Softmax(k)), np.eye(1, d, 2, dtype=np.float32)
    tracemalloc.start()
    try:
        # NumPy's memory can be traced, where XLA's cannot.
        with jl.compile_mode("never"):
            found = jl.logits(params, form(row))
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(found[0], coef[0] + coef[2], atol=1e-6)


def test_one_row_of_many_classes_is_scored_in_little_memory():
    tracemalloc.start()
    try:
        found = jl.metrics.log_loss([3], np.full((1, 2**16), 2.0**-16, np.float32))
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()
    assert found == pytest.approx(16 * np.log(2))
