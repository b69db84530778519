"""Tables of nearly one size take exactly one shape, and so share a compiled fit."""

from typing import Any

import numpy as np
from scipy import sparse

from jaxlogit._src.host import conversion

_SMALL_ROWS, _SMALL_COLUMNS = 512, 32
_LEAST_ROW_STEP = 32
_SAMPLED_ROWS = 1024


def is_small(n: int, d: int) -> bool:
    return n <= _SMALL_ROWS and d <= _SMALL_COLUMNS


def padded_shape(n: int, d: int) -> tuple[int, int]:
    """One shape for all small tables. For the rest, eight row counts between powers of two."""
    if is_small(n, d):
        return _SMALL_ROWS, _SMALL_COLUMNS
    step = max(2 ** n.bit_length() // 16, _LEAST_ROW_STEP)
    return -(-n // step) * step, d


def pad_matrix(X: Any, counted: np.ndarray, intercept: bool) -> tuple[Any, np.ndarray]:
    """`X - shift` in its padded shape, and `shift`. `counted` lists the rows of positive weight.

    New columns are zero. New rows of a dense X repeat a real one, which keeps each column's range.
    """
    (n, d), shape = X.shape, padded_shape(*X.shape)
    shift = np.zeros(d)
    if sparse.issparse(X):
        if not is_small(n, d):
            starts = np.pad(X.indptr, (0, shape[0] - n), mode="edge")
            return sparse.csr_array((X.data, X.indices, starts), shape), shift
        X = X.toarray()
    if intercept:
        # Taken off before rounding to float32, a large mean costs a column none of its digits.
        sample = X[counted[:: len(counted) // _SAMPLED_ROWS + 1]]
        shift = np.clip(0, sample.min(axis=0), sample.max(axis=0))
    else:
        X = conversion.matrix(X)
    padded = np.zeros(shape, conversion.float_dtype())
    with np.errstate(over="ignore"):
        np.subtract(X, shift, out=padded[:n, :d], dtype=np.result_type(X, padded))
    padded[n:] = padded[counted[0]]
    return padded, shift.astype(float)
