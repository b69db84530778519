"""One pass: chunks of any length become blocks of one length, so a kernel compiles once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxlogit._src.execution.running import aligned_zeros, place
from jaxlogit._src.host.sparse_input import from_csr, is_sparse
from jaxlogit._src.streaming.source import Chunk, stack


@dataclass(frozen=True)
class Blocks:
    """Their weights are shares of the whole, and the last is filled with rows that have none."""

    chunks: Iterable[Chunk]
    weight: float
    length: int

    def __iter__(self) -> Iterator[Chunk]:
        parts: list[Chunk] = []
        missing = self.length
        for chunk in self.chunks:
            chunk = chunk._replace(weights=chunk.weights.astype(float) / self.weight)
            start = 0
            while len(chunk.y) - start >= missing:
                yield self._block([*parts, chunk.take(slice(start, start + missing))])
                parts, start, missing = [], start + missing, self.length
            # A copy, since the user's reader may fill the same memory with its next chunk.
            parts.append(chunk.take(np.arange(start, len(chunk.y))))
            missing -= len(chunk.y) - start
        if missing < self.length:
            yield self._block(parts)

    def _block(self, parts: list[Chunk]) -> Chunk:
        X, y, weights, offset = map(self._joined, zip(*parts, strict=True))
        y[weights == 0] = y[0]
        return place(Chunk(X, y, weights, offset))

    def _joined(self, parts: tuple[Any, ...]) -> Any:
        if parts[0] is None:
            return None
        if is_sparse(parts[0]):
            return replace(from_csr(stack(parts), steps=1), shape=(self.length, parts[0].shape[1]))
        whole = aligned_zeros((self.length, *parts[0].shape[1:]))
        np.concatenate(parts, out=whole[: sum(map(len, parts))])
        return whole
