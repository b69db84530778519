"""One pass over a stream: chunks of any length are cut and joined into blocks of one shape."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.api.streaming.source import Chunk, stack
from jaxlogit._src.execution.alignment import aligned_zeros
from jaxlogit._src.execution.launches import from_python
from jaxlogit._src.execution.plan import ceil_div
from jaxlogit._src.host.inputs.sparse_input import from_csr, is_sparse
from jaxlogit._src.numerics.arrays import FALSE, TRUE, float_dtype, integer
from jaxlogit._src.numerics.matrices.sparse import SEGMENT, SparseMatrix

T = TypeVar("T")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Blocks:
    """The shapes of a stream's blocks.

    A compiled program knows nothing else of a stream, so streams with equal shapes share it.
    """

    length: int
    columns: int
    segments: int | None
    """If X is sparse, how many segments of `SEGMENT` stored entries a block can hold."""
    y: tuple[int, ...]
    offset: tuple[int, ...] | None
    """`y` and `offset` are the shapes of one row's label and offset."""
    dtype: type[np.floating[Any]]

    def example(self) -> Chunk:
        def rows(shape: tuple[int, ...] | None) -> Array | None:
            return None if shape is None else jnp.zeros((self.length, *shape), self.dtype)

        X: Array | SparseMatrix | None
        if self.segments is None:
            X = rows((self.columns,))
        else:
            values = jnp.zeros((self.segments, SEGMENT), self.dtype)
            columns = values.astype(np.int32)
            X = SparseMatrix(values, columns, columns[:, 0], (self.length, self.columns))
        return Chunk(X, rows(self.y), rows(()), rows(self.offset))

    def fold(self, add_block: Callable[[T, Any], T], start: T) -> T:
        """Reduce one pass with `add_block`, in a loop that asks Python for each block in turn."""

        def has_more(state: tuple[Array, T]) -> Array:
            return from_python(_advance, state[0], TRUE)

        def read(state: tuple[Array, T]) -> tuple[Array, T]:
            block = from_python(_current, state[0], jax.eval_shape(self.example))
            return state[0] + 1, add_block(state[1], block)

        return lax.while_loop(has_more, read, (integer(0), start))[1]

    def of(self, chunks: Iterable[Chunk], weight: float) -> Iterator[Chunk]:
        """Cut `chunks` into blocks, and divide their weights by the stream's total `weight`."""
        parts: list[Chunk] = []
        rows, room = self.length, self.segments
        for chunk in chunks:
            chunk, start = chunk._replace(weights=chunk.weights.astype(float) / weight), 0
            if room is not None:
                ends = np.pad(np.cumsum(ceil_div(np.diff(chunk.X.indptr), SEGMENT)), (1, 0))
            while True:
                stop = min(start + rows, len(chunk.y))
                if room is not None:
                    stop = min(stop, int(np.searchsorted(ends, ends[start] + room, "right")) - 1)
                    room -= ends[stop] - ends[start]
                if stop == len(chunk.y):
                    break
                yield self.joined([*parts, chunk.take(slice(start, stop))])
                parts, start, rows, room = [], stop, self.length, self.segments
            # These rows are copied, since the user's reader may reuse the memory for its next
            # chunk.
            parts.append(chunk.take(np.arange(start, stop)))
            rows -= stop - start
        yield self.joined(parts)

    def joined(self, parts: list[Chunk]) -> Chunk:
        """One block from `parts`, padded with rows that have no weight and a valid label."""
        X, y, weights, offset = map(self._stacked, zip(*parts, strict=True))
        y[weights == 0] = y[0]
        return Chunk(X, y, weights, offset)

    def _stacked(self, parts: tuple[Any, ...]) -> Any:
        if parts[0] is None:
            return None
        if is_sparse(parts[0]):
            return replace(from_csr(stack(parts), self.segments), shape=(self.length, self.columns))
        whole = aligned_zeros((self.length, *parts[0].shape[1:]))
        np.concatenate(parts, out=whole[: sum(map(len, parts))])
        return whole


@dataclass
class _Reader:
    new_pass: Callable[[], Iterator[Chunk]]
    x64: bool
    blocks: Iterator[Chunk] | None = None
    block: Chunk | None = None


_reader: ContextVar[_Reader] = ContextVar("reader")


@contextmanager
def reading(new_pass: Callable[[], Iterator[Chunk]]) -> Iterator[None]:
    """A context in which a program's `Blocks` are read from `new_pass()`, called once a pass."""
    token = _reader.set(_Reader(new_pass, float_dtype() == np.float64))
    try:
        yield
    finally:
        _reader.reset(token)


def _advance(index: int) -> Array:
    reader = _reader.get()
    # The solver may be in float64, but the user's reader must run as it did in the first pass.
    with jax.enable_x64(reader.x64):
        if index == 0 or reader.blocks is None:
            reader.blocks = reader.new_pass()
        reader.block = next(reader.blocks, None)
    return FALSE if reader.block is None else TRUE


def _current(index: int) -> Chunk | None:
    return _reader.get().block
