"""Converting SciPy's sparse matrices and JAX's BCOO and BCSR to a `SparseMatrix`."""

import sys
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.execution.alignment import aligned_zeros
from jaxlogit._src.execution.plan import ceil_div, segment_capacity
from jaxlogit._src.execution.programs import SMALL, Static
from jaxlogit._src.host.inputs import rounding
from jaxlogit._src.limits import MAX_ENTRIES, check_size
from jaxlogit._src.numerics.matrices.sparse import SEGMENT, SparseMatrix

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO
    from scipy.sparse import csr_array

_PADDING_PLACES = 1023
"""Padding adds zeros to this many rows or columns in turn. On a GPU, additions to one address
queue up, and on a CPU, many more would leave the cache."""


def is_sparse(X: object) -> bool:
    # A caller who holds a sparse matrix has imported its library, so it is not imported here.
    scipy_sparse, jax_sparse = map(sys.modules.get, ["scipy.sparse", "jax.experimental.sparse"])
    if scipy_sparse and scipy_sparse.issparse(X):
        return True
    return isinstance(X, (SparseMatrix, jax_sparse.JAXSparse) if jax_sparse else SparseMatrix)


def dense(a: Any) -> np.ndarray:
    """A NumPy array as it is, or a SciPy matrix filled in."""
    return a.toarray() if is_sparse(a) else a


def sparse_matrix(X: "csr_array | BCOO", to_be_fitted: bool = False) -> SparseMatrix:
    """Convert a `canonical` X."""
    if not hasattr(X, "indptr"):
        return _from_traced(X)
    if to_be_fitted:
        rounding.check_sparse(X)
    return from_csr(X)


def canonical(X: Any) -> Any:
    """Convert to SciPy's CSR, or to BCOO if traced. Repeated entries add up; `X` is not changed."""
    import scipy.sparse

    if X.dtype.kind == "c":
        raise TypeError(f"`X` must hold real numbers, but its dtype is {X.dtype}. Convert it.")
    if not scipy.sparse.issparse(X):
        X = X.to_bcoo() if hasattr(X, "to_bcoo") else X
        if X.n_batch or X.n_dense:
            X = X.update_layout(n_batch=0, n_dense=0, on_inefficient=None)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in (X.data, X.indices)):
            return X
        # BCOO pads with indices that are out of range.
        indices = np.asarray(X.indices)
        real = (indices < X.shape).all(axis=1)
        X = scipy.sparse.coo_array((np.asarray(X.data, float)[real], indices[real].T), X.shape)
    if X.format == "coo" and X.dtype.kind != "b":
        X = X.astype(float, copy=False)
    X = X.tocsr()
    if not X.has_canonical_format:
        X = X.astype(bool if X.dtype == bool else float)
        X.sum_duplicates()
    return X


def from_csr(X: "csr_array", capacity: int | None = None) -> SparseMatrix:
    """Convert a CSR matrix, padding it to `capacity` segments.

    The default capacity is rounded up, so that matrices of similar size share a compiled program.
    """
    lengths = np.diff(X.indptr)
    counts = ceil_div(lengths, SEGMENT)
    ends = np.cumsum(counts)
    used, capacity = counts.sum(), capacity or segment_capacity(int(counts.sum()), 8)
    remedy = "Fit a sample of its rows, or drop rare columns."
    check_size(capacity * SEGMENT, MAX_ENTRIES - 1, "stored entries in `X`", remedy)
    # Only the last segment of a row can be partly empty.
    real, partial = np.ones((used, SEGMENT), bool), np.flatnonzero(lengths % SEGMENT)
    real[ends[partial] - 1] = np.arange(SEGMENT) < lengths[partial, None] % SEGMENT
    values = aligned_zeros((capacity, SEGMENT))
    columns = aligned_zeros((capacity, SEGMENT), np.int32)
    _fill_in_turn(columns.ravel(), X.shape[1])
    rows = np.empty(capacity, np.int32)
    _fill_in_turn(rows[used:], X.shape[0])
    with np.errstate(over="ignore"):
        values[:used][real], columns[:used][real] = X.data[: X.nnz], X.indices[: X.nnz]
    rows[:used] = np.repeat(np.arange(len(counts)), counts)
    return SparseMatrix(values, columns, rows, X.shape)  # type: ignore[arg-type]


def _fill_in_turn(places: np.ndarray, size: int) -> None:
    """Give the padding its places along an axis of this `size`."""
    turn = np.arange(_spread(size), dtype=places.dtype)
    whole = len(places) - len(places) % len(turn)
    places[:whole].reshape(-1, len(turn))[:], places[whole:] = turn, turn[: len(places) - whole]


def _spread(size: int) -> int:
    # With an even count, the segments' last slots, which are most often padding, would share a few.
    count = max(min(size, _PADDING_PLACES), 1)
    return count if count % 2 else count - 1


def _from_traced(X: "BCOO") -> SparseMatrix:
    if not (X.unique_indices and X.indices_sorted):
        # A stored zero has a derivative like any other entry.
        X = X.astype(float).sum_duplicates(nse=X.nse, remove_zeros=False)
    return SMALL.call(_from_sorted_entries, X.data, X.indices, Static(X.shape))


def _from_sorted_entries(data: Array, indices: Array, shape: Static) -> SparseMatrix:
    (n, d), (entry_rows, columns) = shape.value, indices.T.astype(jnp.int32)
    starts = jnp.searchsorted(entry_rows, jnp.arange(n + 1)).astype(jnp.int32)
    capacity = segment_capacity(len(data) // SEGMENT + min(n, len(data)), 8)
    counts = ceil_div(jnp.diff(starts), SEGMENT)
    rows = jnp.repeat(jnp.arange(n, dtype=jnp.int32), counts, total_repeat_length=capacity)
    within = jnp.arange(capacity, dtype=jnp.int32) - (jnp.cumsum(counts) - counts)[rows]
    entries = (starts[rows] + SEGMENT * within)[:, None] + jnp.arange(SEGMENT, dtype=jnp.int32)
    values, columns = (a.at[entries].get(mode="clip") for a in (data, columns))
    real = (entries < starts[rows + 1][:, None]) & (columns < d)
    slots = jnp.arange(real.size, dtype=jnp.int32).reshape(real.shape)
    columns = jnp.where(real, columns, slots % _spread(d))
    rows = jnp.where(real.any(axis=1), rows, slots[:, 0] % _spread(n))
    return SparseMatrix(jnp.where(real, values, 0).astype(float), columns, rows, (n, d))
