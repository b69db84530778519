"""A few columns of the working matrix, copied out so that products with them are cheap."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import cross, matmul
from jaxlogit._src.design.dense import Dense
from jaxlogit._src.design.matrix import Cell, Matrix, unchanged
from jaxlogit._src.execution.control import placeholder
from jaxlogit._src.execution.plan import BAND


def _pieces(size: int) -> list[slice]:
    """Each is as long as all those before it."""
    ends = [0, *(BAND * 2**i for i in range(size.bit_length()) if BAND * 2**i < size), size]
    return [slice(start, stop) for start, stop in pairwise(ends)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Columns(Matrix):
    """As a list of `(columns, rows)` pieces, of which those past `count` are never read.

    So one compiled program costs in proportion to the columns in use, however few they are.
    """

    pieces: list[Array]
    count: Array
    platform: str = field(metadata={"static": True})

    @classmethod
    def of(cls, matrix: Dense, chosen: Array, count: Array) -> "Columns":
        """The first `count` of the `chosen` columns."""
        used = jnp.arange(len(chosen)) < count

        def copy(piece: slice) -> Array:
            return used[piece, None] * matrix.columns(chosen[piece])

        pieces = [_if_used(count, at, partial(copy, at)) for at in _pieces(len(chosen))]
        return cls(pieces, count, matrix.platform)

    @property
    def shape(self) -> tuple[int, int]:
        return self.pieces[0].shape[1], sum(map(len, self.pieces))

    @property
    def entries(self) -> int:
        return sum(piece.size for piece in self.pieces)

    def _each(self, product: Callable[[Array, slice], Array]) -> list[Array]:
        pieces = zip(self.pieces, _pieces(self.shape[1]), strict=True)
        return [_if_used(self.count, piece, partial(product, x, piece)) for x, piece in pieces]

    def times(self, theta: Array, cell: Cell = unchanged) -> Array:
        return reduce(jnp.add, self._each(lambda x, piece: cross(theta[piece], cell(x)).T))

    def transpose_times(self, response: Array, cell: Cell = unchanged) -> Array:
        return jnp.concatenate(self._each(lambda x, _: matmul(cell(x), response)))


def _if_used(count: Array, piece: slice, compute: Callable[[], Array]) -> Array:
    if piece.start == 0:
        return compute()
    return lax.cond(count > piece.start, compute, partial(placeholder, compute))
