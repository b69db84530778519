"""SciPy's sparse matrices and JAX's BCOO and BCSR, in the layout that the products use."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit._src.design.sparse import SEGMENT, SparseMatrix, from_csr, segment_capacity

MAX_ENTRIES = 2**31 - 1


def is_sparse(X: Any) -> bool:
    # Whoever holds a sparse matrix has imported its library, so a fit need not.
    scipy_sparse, jax_sparse = map(sys.modules.get, ["scipy.sparse", "jax.experimental.sparse"])
    if scipy_sparse and scipy_sparse.issparse(X):
        return True
    return isinstance(X, (SparseMatrix, jax_sparse.JAXSparse) if jax_sparse else SparseMatrix)


def sparse_matrix(X: Any) -> SparseMatrix:
    """Repeated entries add up, as they do in SciPy. `X` itself is never changed."""
    import scipy.sparse

    if isinstance(X, SparseMatrix):
        return X
    if X.dtype.kind == "c":
        raise TypeError(f"`X` must hold real numbers, but its dtype is {X.dtype}. Convert it.")
    if not scipy.sparse.issparse(X):
        X = X.to_bcoo() if hasattr(X, "to_bcoo") else X
        if X.n_batch or X.n_dense:
            X = X.update_layout(n_batch=0, n_dense=0, on_inefficient=None)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in (X.data, X.indices)):
            return _from_traced(X)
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
    capacity = segment_capacity(int((-(-np.diff(X.indptr) // SEGMENT)).sum()))
    if capacity * SEGMENT > MAX_ENTRIES:
        raise ValueError(
            f"`X` needs {capacity * SEGMENT:,} stored entries, and the limit is {MAX_ENTRIES:,}. "
            "Fit a sample of its rows, or drop rare columns."
        )
    data = np.zeros(capacity * SEGMENT, jnp.result_type(float))
    indices = np.zeros(len(data), np.int32)
    with np.errstate(over="ignore"):
        data[: X.nnz], indices[: X.nnz] = X.data[: X.nnz], X.indices[: X.nnz]
    return from_csr(data, indices, X.indptr.astype(np.int32), X.shape, capacity)


def _from_traced(X: Any) -> SparseMatrix:
    if not (X.unique_indices and X.indices_sorted):
        X = X.astype(float).sum_duplicates(nse=X.nse)
    (n, d), (rows, columns) = X.shape, X.indices.T.astype(jnp.int32)
    indptr = jnp.searchsorted(rows, jnp.arange(n + 1)).astype(jnp.int32)
    capacity = segment_capacity(X.nse // SEGMENT + min(n, X.nse))
    data = jnp.where(columns < d, X.data, 0)
    return from_csr(data, jnp.minimum(columns, d - 1), indptr, X.shape, capacity)
