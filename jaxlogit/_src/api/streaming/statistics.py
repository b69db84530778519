"""What the first pass learns: the columns' ranges, the labels' totals and a sample of the rows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxlogit._src.api.streaming.source import Chunk, stack
from jaxlogit._src.host.inputs.sparse_input import dense, is_sparse
from jaxlogit._src.problem.inputs import summarize_rows
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.models.logistic import Linear
from jaxlogit._src.problem.rows import RowSummary

_MAX_SAMPLE_ROWS = 2**15
_MAX_SAMPLE_CELLS = 2**22
"""These limits leave ample rows for a preconditioner, in 16 MB whatever the stream's length."""


class Statistics(NamedTuple):
    summary: RowSummary
    ranges: np.ndarray
    """Two rows: each column's least and greatest value."""
    variance: Any
    """Each column's variance, or None if it was not asked for."""
    sample: Chunk
    """A uniform sample of the rows, not yet rounded to JAX's dtype."""
    longest: int
    """The most entries that a sparse row has."""


def gather_statistics(
    chunks: Iterable[tuple[Chunk, Chunk]], model: Model, with_variance: bool
) -> Statistics:
    reservoir = _Reservoir()
    summary: Any = None
    longest = 0
    for chunk, original in chunks:
        X, weights = chunk.X, chunk.weights.astype(float)
        reservoir.add(original)
        longest = max(longest, np.diff(X.indptr).max() if is_sparse(X) else 0)
        shares, its_summary = summarize_rows(model, weights, chunk.y.astype(float), chunk.offset)
        its_low, its_high = (dense(a).ravel() for a in (X.min(axis=0), X.max(axis=0)))
        its_columns = _mean_and_variance(X, shares) if with_variance else np.zeros(2)
        if summary is None:
            summary, low, high, columns = its_summary, its_low, its_high, its_columns
            continue
        low, high = np.minimum(low, its_low), np.maximum(high, its_high)
        share = its_summary.weight / (summary.weight + its_summary.weight)
        columns = Linear()._pool(columns, its_columns, share)
        summary = RowSummary(
            summary.valid,
            summary.weight + its_summary.weight,
            model._pool(summary.labels, its_summary.labels, share),
            None
            if chunk.offset is None
            else (1 - share) * summary.mean_offset + share * its_summary.mean_offset,
        )
    variance = np.where(low < high, columns[1], 0) if with_variance else None
    return Statistics(
        summary, np.stack([low, high]).astype(float), variance, reservoir.rows(), int(longest)
    )


def _mean_and_variance(X: Any, shares: Array) -> np.ndarray:
    """The columns' weighted moments in one chunk.

    A dense chunk is centred on its own mean first, so that a large mean cancels no digits.
    """
    mean = X.T @ shares
    if is_sparse(X):
        return np.stack([mean, np.maximum(X.astype(float).power(2).T @ shares - mean**2, 0)])
    return np.stack([mean, shares @ (X - mean) ** 2])


class _Reservoir:
    """A reservoir sample: the rows with the lowest random keys, so their order cannot bias it."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._parts: list[tuple[np.ndarray, Chunk]] = []
        self._cutoff, self._held, self._size = 1.0, 0, 0

    def add(self, chunk: Chunk) -> None:
        cells = chunk.X.size // len(chunk.y) + chunk.y[0].size
        self._size = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // cells + 1)
        keys, rows = self._lowest(self._random.random(len(chunk.y)), chunk)
        if len(keys):
            self._parts.append((keys, rows))
            self._held += len(keys)
        if self._held > 2 * self._size:
            self.rows()

    def rows(self) -> Chunk:
        keys, parts = zip(*self._parts, strict=True)
        pooled = Chunk(*map(stack, zip(*parts, strict=True)))
        self._parts = [self._lowest(np.concatenate(keys), pooled)]
        self._held = len(self._parts[0][0])
        return self._parts[0][1]

    def _lowest(self, keys: np.ndarray, chunk: Chunk) -> tuple[np.ndarray, Chunk]:
        if len(keys) > self._size:
            self._cutoff = min(self._cutoff, np.partition(keys, self._size)[self._size])
        kept = keys < self._cutoff
        return keys[kept], chunk.take(kept)
