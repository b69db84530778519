"""A few columns of a design, copied out so that products with them are cheap."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import cross, matmul, zeros_like_result
from jaxlogit._src.design.dense import Design
from jaxlogit._src.design.two_pass import TwoPassDesign

BAND = 64


def _pieces(size: int) -> list[slice]:
    """Each is as long as all those before it."""
    ends = [0, *(BAND * 2**i for i in range(size.bit_length()) if BAND * 2**i < size), size]
    return [slice(start, stop) for start, stop in pairwise(ends)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Columns(TwoPassDesign):
    """Working columns, as a list of `(columns, rows)` pieces. Those past `count` are never read.

    So one compiled program costs in proportion to the columns in use, however few they are.
    """

    count: Array

    @classmethod
    def of(cls, design: Design, chosen: Array, count: Array) -> "Columns":
        """The first `count` of the `chosen` columns of A, of which any intercept is the first."""
        first = int(design.intercept)
        used, features = jnp.arange(len(chosen)) < count, jnp.maximum(chosen - first, 0)
        shift, scale = used * design.shift[features], design.scale[features]

        def copy(piece: slice) -> Array:
            x = design.X.at[:, features[piece]].get(mode="promise_in_bounds")
            working = (x - shift[piece]) * (used * scale)[piece]
            return jnp.where(chosen[piece] < first, 1, working).T

        stored = [_if_used(count, piece, partial(copy, piece)) for piece in _pieces(len(chosen))]
        return cls(stored, shift[first:], scale[first:], design.intercept, count)

    @property
    def n_rows(self) -> int:
        return self.X[0].shape[1]

    def _each(self, product: Callable[[Array, slice], Array]) -> list[Array]:
        pieces = zip(self.X, _pieces(self.width), strict=True)
        return [_if_used(self.count, piece, partial(product, x, piece)) for x, piece in pieces]

    def times(self, theta: Array, cell: Callable[[Array], Array] = lambda a: a) -> Array:
        return reduce(jnp.add, self._each(lambda x, piece: cross(theta[piece], cell(x)).T))

    def pull(self, response: Array, cell: Callable[[Array], Array] = lambda a: a) -> Array:
        return jnp.concatenate(self._each(lambda x, _: matmul(cell(x), response)))


def _if_used(count: Array, piece: slice, compute: Callable[[], Array]) -> Array:
    if piece.start == 0:
        return compute()
    return lax.cond(count > piece.start, compute, partial(zeros_like_result, compute))
