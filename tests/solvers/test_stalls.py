"""A fit that float32 cannot finish names the cause."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from problems import cancelling, table

import jaxlogit as jl


def stalling(kind):
    """A table whose optimum float32 cannot hold, and what a warning has to say of it."""
    X, y = table()
    if kind == "mean":
        X[:, 2] += 3e6
        return X, y, r"column 'c' lies at 3e\+06 .* Subtract its mean"
    if kind == "code":
        X[7:9, 1:3], y[7:9] = 999_999_999, [0, 1]
        return X, y, r"1e\+09 at (row 7, )?column '[bc]'.* missing value"
    X, y = cancelling(3e-6)
    return X, y, "column 'a' and column 'b' are nearly collinear. Drop one"


@pytest.mark.slow_except("fit-*")
@pytest.mark.parametrize("kind", ["mean", "code", "collinear"])
@pytest.mark.parametrize(
    "fit",
    [
        jl.fit,
        lambda X, y, **options: jl.path(X, y, l2=[0.0, 0.0], **options)[0],
        lambda X, y, **options: jl.fit_stream(lambda: [(X, y)], **options),
    ],
    ids=["fit", "path", "stream"],
)
def test_a_stall_names_its_cause_and_the_remedy(kind, fit):
    X, y, expected = stalling(kind)
    with pytest.warns(jl.ConvergenceWarning, match=expected):
        assert fit(pd.DataFrame(X, columns=list("abcdef")), y, tol=1e-9).status == jl.Status.STALLED


@pytest.mark.slow
def test_a_stall_in_a_sparse_matrix_names_a_cell_that_has_weight(kept_sparse):
    X, y, _ = stalling("code")
    X[0, 0], weights = 1e12, np.arange(len(y)) > 0
    with pytest.warns(jl.ConvergenceWarning, match=r"1e\+09 at row 7, column [12]"):
        jl.fit(scipy.sparse.csr_array(X), y, weights=weights, tol=1e-9)


def test_a_stall_blames_no_column_of_a_clean_table():
    with pytest.warns(jl.ConvergenceWarning, match=r"about \S+\. Raise `tol` or enable x64"):
        jl.fit(*table(), tol=1e-20)


@pytest.mark.filterwarnings("ignore")
def test_only_a_converged_fit_has_a_gap_within_tol():
    x = np.linspace(-1, 1, 40)[:, None]
    separated = jl.fit(x, x[:, 0] > 0)
    assert separated.status == jl.Status.SEPARATED and separated.gap > 1e-6
