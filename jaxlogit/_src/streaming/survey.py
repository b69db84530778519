"""What the first pass learns: the columns' ranges, the labels' totals and a sample of the rows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxlogit._src.basics.models import Linear, Model, OneVsAll
from jaxlogit._src.host import diagnosis
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.streaming.source import Chunk

_MAX_SAMPLE_ROWS = 2**15
_MAX_SAMPLE_CELLS = 2**22


class Moments(NamedTuple):
    """A weighted mean and variance, in float64."""

    weight: float = 0.0
    mean: Any = 0.0
    variance: Any = 0.0

    def add(self, values: np.ndarray, weights: np.ndarray) -> "Moments":
        """Pools spreads about each part's own mean, so a large mean cancels no digits."""
        shares = weights / weights.sum()
        mean = shares @ values
        variance = shares @ (values - mean) ** 2
        weight = self.weight + weights.sum()
        old, new, apart = self.weight / weight, weights.sum() / weight, mean - self.mean
        pooled = old * self.variance + new * variance + old * new * apart**2
        return Moments(weight, self.mean + new * apart, pooled)


class Survey(NamedTuple):
    weight: float
    ranges: np.ndarray
    """Two rows: each column's least and greatest value."""
    variance: Any
    """Of the columns, if it was asked for."""
    labels: Inputs
    """A few weighted rows with the stream's class totals, or with its mean and variance of y."""
    class_shares: np.ndarray
    sample: Chunk
    """Drawn evenly from all rows, with X as it was given."""


def survey(chunks: Iterable[tuple[Chunk, np.ndarray]], model: Model, with_variance: bool) -> Survey:
    reservoir, columns, target = _Reservoir(), Moments(), Moments()
    weight = 0.0
    low: Any = np.inf
    high: Any = -np.inf
    totals: Any = 0.0
    complements: Any = 0.0
    for chunk, original in chunks:
        X, y, weights = chunk.X, chunk.y, chunk.weights.astype(float)
        reservoir.add(chunk._replace(X=original))
        weight += weights.sum()
        low, high = np.minimum(low, X.min(axis=0)), np.maximum(high, X.max(axis=0))
        if with_variance:
            columns = columns.add(X, weights)
        if isinstance(model, Linear):
            target = target.add(y, weights)
            continue
        its_totals = diagnosis.class_totals(model, Inputs(X, y, weights, None, 0.0))
        totals += its_totals
        complements += weights @ (1 - y) if y.ndim == 2 else its_totals.sum() - its_totals

    if isinstance(model, Linear):
        y, totals = target.mean + np.sqrt(target.variance) * np.array([-1, 1]), np.full(2, weight)
    else:
        y = np.arange(len(totals))
    labels = Inputs(None, y, totals / (totals.sum() or 1), None, 0.0)
    shares = (np.stack([complements, totals]) if isinstance(model, OneVsAll) else totals) / weight
    variance = np.where(low < high, columns.variance, 0)
    return Survey(weight, np.stack([low, high]), variance, labels, shares, reservoir.rows())


class _Reservoir:
    """Keeps the rows that draw the lowest random keys, so sorted chunks do not bias it."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._parts: list[tuple[np.ndarray, Chunk]] = []
        self._cutoff, self._held, self._size = 1.0, 0, 0

    def add(self, chunk: Chunk) -> None:
        cells = chunk.X[0].size + chunk.y[0].size
        self._size = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // cells + 1)
        keys, rows = self._lowest(self._random.random(len(chunk.y)), chunk)
        if len(keys):
            self._parts.append((keys, rows))
            self._held += len(keys)
        if self._held > 2 * self._size:
            self.rows()

    def rows(self) -> Chunk:
        keys, parts = zip(*self._parts, strict=True)
        pooled = Chunk(*map(np.concatenate, zip(*parts, strict=True)))
        self._parts = [self._lowest(np.concatenate(keys), pooled)]
        self._held = len(self._parts[0][0])
        return self._parts[0][1]

    def _lowest(self, keys: np.ndarray, chunk: Chunk) -> tuple[np.ndarray, Chunk]:
        if len(keys) > self._size:
            self._cutoff = min(self._cutoff, np.partition(keys, self._size)[self._size])
        kept = keys < self._cutoff
        return keys[kept], chunk.take(kept)
