"""The user's chunks, checked, and held to the same rows on every pass."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogit._src.basics.models import Model, class_shape, valid_labels
from jaxlogit._src.host import conversion, diagnosis, frames
from jaxlogit._src.problem.inputs import Inputs

_LABELS_AT_ONCE = 4096
_AFRESH = (
    "`chunks` must be a function that reads the same rows afresh on each call, such as a "
    "generator function, or `lambda: list_of_chunks`."
)


class Chunk(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray

    def take(self, rows: Any) -> "Chunk":
        return Chunk(*(array[rows] for array in self))


class Source:
    """Each iteration is one pass, over the rows of positive weight."""

    def __init__(self, chunks: Callable[[], Iterable[Any]], model: Model, bar: Any) -> None:
        if not callable(chunks):
            raise TypeError(f"{_AFRESH} It is a {type(chunks).__name__}.")
        self._chunks, self._model, self._bar = chunks, model, bar
        self._passes = self._digest = 0
        self._row_shapes: tuple[tuple[int, ...], ...] | None = None
        self.n_rows = 0
        self.names: list[str] | None = None

    def __iter__(self) -> Iterator[Chunk]:
        return (chunk for chunk, _ in self.with_originals())

    def with_originals(self) -> Iterator[tuple[Chunk, np.ndarray]]:
        """Each chunk, and its X before it was rounded to JAX's dtype."""
        self._passes += 1
        first, n_rows, digest = self._passes == 1, 0, 0
        if self._bar is not None:
            self._bar.set_description(f"pass {self._passes}", refresh=False)
            self._bar.reset(None if first else self.n_rows)
        for index, item in enumerate(self._chunks()):
            try:
                read = self._convert(item)
                if read is not None and first:
                    self._check_values(read[0])
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"In chunk {index} (the first is 0): {error}") from None
            if read is None:
                continue
            chunk, original = read
            n_rows, digest = n_rows + len(chunk.y), (digest + _digest(chunk)) % 2**64
            if not first and n_rows > self.n_rows:
                raise self._changed(f"more than its {self.n_rows:,} rows")
            if self._bar is not None:
                self._bar.update(len(chunk.y))
            counted = chunk.weights > 0
            if counted.any():
                yield read if counted.all() else (chunk.take(counted), original[counted])
        if first:
            self.n_rows, self._digest = n_rows, digest
        elif n_rows != self.n_rows:
            raise self._changed(f"{n_rows:,} rows in place of {self.n_rows:,}")
        elif digest != self._digest:
            raise self._changed("as many rows, but other values")

    def _changed(self, what: str) -> ValueError:
        return ValueError(f"Pass {self._passes} differs from the first: it has {what}. {_AFRESH}")

    def _convert(self, item: Any) -> tuple[Chunk, np.ndarray] | None:
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise TypeError("A chunk must be a tuple `(X, y)` or `(X, y, weights)`.")
        X, y, weights = item[0], item[1], item[2] if len(item) == 3 else None
        conversion.require_dense(X, "`fit_stream`", "Yield `X.toarray()`, or use `fit`.")
        if np.shape(X)[:1] == np.shape(y)[:1] == (0,):
            return None
        frames.check_rows_aligned(X=X, y=y, weights=weights)
        original = np.asarray(conversion.numeric(X, "X"))
        # Naming the width leaves rounding to be judged over all chunks, not within each.
        rounded = conversion.matrix(
            original, features=original.shape[1] if original.ndim == 2 else None
        )
        n = len(rounded)
        y = conversion.per_row(y, "y", n, *dict.fromkeys([(), class_shape(self._model)]))
        weights = conversion.per_row(np.ones(n) if weights is None else weights, "weights", n, ())
        chunk = Chunk(*(np.asarray(array, rounded.dtype) for array in (rounded, y, weights)))
        self._check_layout(chunk, conversion.column_names(X))
        return chunk, original

    def _check_layout(self, chunk: Chunk, names: list[str] | None) -> None:
        shapes = chunk.X.shape[1:], chunk.y.shape[1:]
        if self._row_shapes is None:
            self._row_shapes, self.names = shapes, names
        for name, shape, wanted in zip("Xy", shapes, self._row_shapes, strict=True):
            if shape != wanted:
                raise ValueError(
                    f"A row of `{name}` has shape {shape}, but {wanted} in the chunks before. "
                    "Give every chunk the same columns."
                )
        if names and self.names and names != self.names:
            raise ValueError(
                "The columns of `X` are not those of the chunks before, in their order. Select "
                "them by name in every chunk."
            )

    def _check_values(self, chunk: Chunk) -> None:
        X, y, weights = chunk
        extremes = [X.min(initial=0), X.max(initial=0), weights.max()]
        valid = np.isfinite(extremes).all() and weights.min() >= 0
        # Pieces of one length, so that a chunk of a new length compiles nothing.
        pieces = (
            np.resize(y[start : start + _LABELS_AT_ONCE], (_LABELS_AT_ONCE, *y.shape[1:]))
            for start in range(0, len(y), _LABELS_AT_ONCE)
        )
        if not (valid and all(_all_valid(self._model, piece) for piece in pieces)):
            diagnosis.check_values(self._model, Inputs(X, y, weights, None, 0.0), self.names)


@partial(jax.jit, static_argnums=0)
def _all_valid(model: Model, y: jax.Array) -> jax.Array:
    return valid_labels(model, y).all()


def _digest(chunk: Chunk) -> int:
    """A total of the rows' bits. Integers keep it exact, however the rows are ordered or cut."""
    rows = np.ones(len(chunk.y), np.uint64)
    for array in chunk:
        bits = array.reshape(len(rows), -1).view(f"u{array.itemsize}")
        # Odd multipliers tell the columns apart, and the shift brings exponents to the low bits.
        total = np.einsum("ij,j->i", bits, np.arange(1, 2 * bits.shape[1], 2, dtype=bits.dtype))
        rows *= 2 * (total ^ (total >> 4 * array.itemsize)).astype(np.uint64) + 1
    return int(rows.sum())
