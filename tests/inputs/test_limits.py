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

CASES = {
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
