"""One pass: chunks of any length become blocks of one length, so a kernel compiles once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit._src.basics import models
from jaxlogit._src.basics.models import Model
from jaxlogit._src.design import Design
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.penalties import Penalty
from jaxlogit._src.streaming.source import Chunk

_BLOCK_CELLS = 2**21
_MAX_BLOCK_ROWS = 2**15
_SMALL_STREAM_ROWS = 2**10


class Totals(NamedTuple):
    """What a kernel finds in a block, as two pytrees: one to add up, and one to maximize."""

    sums: Any = None
    maxima: Any = None


def block_kernel(kernel: Callable[..., Totals]) -> Callable[..., Totals]:
    """Compiles `kernel(objective, *args)`, for a block's part of the objective, unpenalized."""

    def run(model: Model, design: Design, block: Any, *args: Any) -> Totals:
        design, penalty = replace(design, X=block.X), Penalty(jnp.zeros(design.width))
        targets = models.targets(model, block.y)
        return kernel(Objective(design, targets, block.weights, None, penalty, model), *args)

    run.__name__ = kernel.__name__
    return jax.jit(run, static_argnums=0)


def block_length(n_rows: int, cells_per_row: int) -> int:
    enough = max(_SMALL_STREAM_ROWS, 2 ** (n_rows - 1).bit_length())
    return min(_BLOCK_CELLS // cells_per_row + 1, _MAX_BLOCK_ROWS, enough)


@dataclass(frozen=True)
class Blocks:
    chunks: Iterable[Chunk]
    weight: float
    """Of all the rows."""
    length: int

    def reduce(self, kernel: Callable[[Chunk], Totals]) -> Totals:
        """One pass. Sums are kept in float64, so their error does not grow with the rows."""
        sums = maxima = None
        # The solver around this runs with jit off. Kernels and the user's reader need it on.
        with jax.disable_jit(False):
            for index, block in enumerate(self._blocks()):
                part = jax.tree.map(lambda leaf: np.asarray(leaf, float), kernel(block))
                sums = jax.tree.map(np.add, sums, part.sums) if index else part.sums
                maxima = jax.tree.map(np.maximum, maxima, part.maxima) if index else part.maxima
        return jax.tree.map(jnp.asarray, Totals(sums, maxima))

    def _blocks(self) -> Iterator[Chunk]:
        """Every block is the same buffer, and its weights are shares of the whole."""
        buffer, filled = None, 0
        for chunk in self.chunks:
            if buffer is None:
                buffer = Chunk(*(np.empty((self.length, *a.shape[1:]), a.dtype) for a in chunk))
            rest = chunk._replace(weights=chunk.weights.astype(float) / self.weight)
            while len(rest.y):
                count = min(len(rest.y), self.length - filled)
                for whole, part in zip(buffer, rest, strict=True):
                    whole[filled : filled + count] = part[:count]
                rest, filled = rest.take(slice(count, None)), (filled + count) % self.length
                if not filled:
                    yield buffer
        if buffer is not None and filled:
            # Copies of a real row change no maximum, and at zero weight no sum.
            buffer.X[filled:], buffer.y[filled:] = buffer.X[0], buffer.y[0]
            buffer.weights[filled:] = 0
            yield buffer
