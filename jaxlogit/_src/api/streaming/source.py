"""Reading the user's chunks, checking them, and making sure that every pass has the same rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlogit._src.host.inputs import conversion, frames, naming
from jaxlogit._src.host.inputs.sparse_input import canonical, is_sparse, sparse_matrix
from jaxlogit._src.host.reports import diagnosis
from jaxlogit._src.numerics.arrays import float_dtype, is_half
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.results import Names

if TYPE_CHECKING:
    from tqdm.auto import tqdm

_AFRESH = (
    "`chunks` must be a function that reads the same rows afresh on each call, such as a "
    "generator function, or `lambda: list_of_chunks`."
)


class Chunk(NamedTuple):
    X: Any
    """A NumPy array, or SciPy's CSR."""
    y: Any
    weights: Any
    offset: Any

    def take(self, rows: slice | list[int] | np.ndarray) -> "Chunk":
        return Chunk(*(None if array is None else array[rows] for array in self))

    def rounded(self) -> "Chunk":
        with np.errstate(over="ignore"):
            return Chunk(*(a if a is None else a.astype(float_dtype(), copy=False) for a in self))


def stack(parts: Sequence[Any]) -> Any:
    """Concatenate one field of several chunks, which may be dense, sparse or None."""
    if is_sparse(parts[0]):
        import scipy.sparse

        return scipy.sparse.vstack(parts, format="csr")
    return None if parts[0] is None else np.concatenate(parts)


class Source:
    """The user's stream. Iterating over it makes one pass, over the rows of positive weight."""

    def __init__(
        self, chunks: Callable[[], Iterable[object]], model: Model, bar: "tqdm | None"
    ) -> None:
        if not callable(chunks):
            raise TypeError(f"{_AFRESH} It is a {type(chunks).__name__}.")
        self._chunks, self._model, self._bar = chunks, model, bar
        self._passes = self._digest = 0
        self._layout: dict[str, object] | None = None
        self._multipliers: np.ndarray = np.zeros(0, np.uint64)
        self.n_rows = 0
        self.labels = Names()

    @property
    def names(self) -> list[str] | None:
        return [str(label) for label in self.labels.features or ()] or None

    def __iter__(self) -> Iterator[Chunk]:
        return (chunk for chunk, _ in self.with_originals())

    def with_originals(self) -> Iterator[tuple[Chunk, Chunk]]:
        """One pass that yields each chunk twice: rounded to JAX's dtype, and as it was given."""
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
            if not len(self._multipliers):
                width = max(chunk.X.shape[1], *self._model.logit_shape, 1)
                self._multipliers = (
                    np.random.default_rng(0).integers(2**64, size=width, dtype="u8") | 1
                )
            n_rows, digest = (
                n_rows + len(chunk.y),
                (digest + _digest(chunk, self._multipliers)) % 2**64,
            )
            if not first and n_rows > self.n_rows:
                raise self._changed(f"more than its {self.n_rows:,} rows")
            if self._bar is not None:
                self._bar.update(len(chunk.y))
            counted = chunk.weights > 0
            if counted.any():
                yield read if counted.all() else (chunk.take(counted), original.take(counted))
        if first:
            self.n_rows, self._digest = n_rows, digest
        elif n_rows != self.n_rows:
            raise self._changed(f"{n_rows:,} rows in place of {self.n_rows:,}")
        elif digest != self._digest:
            raise self._changed("as many rows, but other values")

    def _changed(self, what: str) -> ValueError:
        return ValueError(f"Pass {self._passes} differs from the first: it has {what}. {_AFRESH}")

    def _convert(self, item: object) -> tuple[Chunk, Chunk] | None:
        if not isinstance(item, tuple | list) or len(item) not in (2, 3, 4):
            raise TypeError(
                "A chunk must be a tuple `(X, y)`, `(X, y, weights)` or `(X, y, weights, offset)`."
            )
        X, y, *others = item
        weights, offset = [*others, None, None][:2]
        if np.shape(X)[:1] == np.shape(y)[:1] == (0,):
            return None
        frames.check_rows_aligned(X=X, y=y, weights=weights, offset=offset)
        naming.check_per_class(y=y, offset=offset)
        labels = naming.of_data(X, y)
        may_miss = weights is not None
        X = conversion.exact_matrix(X, may_miss=may_miss)
        n, classes = X.shape[0], self._model.logit_shape
        y = conversion.exact_labels(y, n, classes, may_miss)
        labels_read: Any = np.asarray(y, np.float32 if is_half(y) else None)
        y = self._model._exact_labels(labels_read)
        weights = conversion.per_row(np.ones(n) if weights is None else weights, "weights", n, ())
        if offset is not None:
            offset = conversion.numeric(offset, "offset")
            offset = conversion.with_rows(offset, "offset", n, classes)
        rest = (a if a is None else np.asarray(a) for a in (y, weights, offset))
        original = Chunk(canonical(X) if is_sparse(X) else np.asarray(X), *rest)
        self._check_layout(original, labels)
        return original.rounded(), original

    def _check_layout(self, chunk: Chunk, labels: Names) -> None:
        layout = {
            "A row of `X` has shape {}, but {}": chunk.X.shape[1:],
            "A row of `y` has shape {}, but {}": chunk.y.shape[1:],
            "`X` is {}, but {}": "sparse" if is_sparse(chunk.X) else "dense",
            "The offset is {}, but {}": "absent" if chunk.offset is None else "given",
        }
        if self._layout is None:
            self._layout = layout
        for message, wanted in self._layout.items():
            if layout[message] != wanted:
                raise ValueError(
                    f"{message.format(layout[message], wanted)} in the chunks before. "
                    "Give every chunk the same columns, in the same form."
                )
        if labels.features and self.names and list(map(str, labels.features)) != self.names:
            raise ValueError(
                "The columns of `X` are not those of the chunks before, in their order. Select "
                "them by name in every chunk."
            )
        naming.check_order("y", labels.classes, "the first y", self.labels.classes)
        self.labels = Names(
            self.labels.features or labels.features, self.labels.classes or labels.classes
        )

    def _check_values(self, chunk: Chunk) -> None:
        X, y, weights, offset = chunk if chunk.weights.all() else chunk.take(chunk.weights != 0)
        cells = X.data if is_sparse(X) else X
        extremes = [cells.min(initial=0), cells.max(initial=0), weights.max(initial=0)]
        valid = np.isfinite(extremes).all() and weights.min(initial=0) >= 0
        valid = valid and (offset is None or np.isfinite(offset).all())
        if not (valid and self._model.valid_labels(y).all()):
            X = sparse_matrix(chunk.X) if is_sparse(X) else chunk.X
            diagnosis.check_values(self._model, Inputs(X, *chunk[1:], 0.0), self.names)


def _digest(chunk: Chunk, multipliers: np.ndarray) -> int:
    """The total of the rows' hashes. Integers keep it exact, however rows are ordered or cut.

    A row's 32-bit words are summed in 64 bits, each times a random multiplier for its column. Two
    rows that differ then have the same sum for at most one in 2**32 choices of the multipliers.
    """
    rows = np.zeros(len(chunk.y), np.uint64)
    for array in (array for array in chunk if array is not None):
        cells = array.data if is_sparse(array) else array.reshape(len(rows), -1)
        own = multipliers.take(array.indices) if is_sparse(array) else multipliers[: cells.shape[1]]
        bits = cells.view(f"u{cells.itemsize}")
        # A product modulo 2**64 keeps too little of a float64's upper half, so that half is also
        # hashed on its own.
        for words in [bits] if cells.itemsize == 4 else [bits, bits >> 32]:
            if is_sparse(array):
                rows += np.diff(np.pad((words * own).cumsum(), (1, 0))[array.indptr])
            else:
                rows += np.einsum("ij,j->i", words, own)
            rows = _mixed(rows)
    return int(rows.sum())


def _mixed(words: np.ndarray) -> np.ndarray:
    """The step of SplitMix64, in which every bit that goes in moves every bit that comes out."""
    words = words + 0x9E3779B97F4A7C15
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        words ^= words >> shift
        words *= factor
    return words ^ (words >> 31)
