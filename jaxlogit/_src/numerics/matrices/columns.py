"""A few columns of the working matrix, copied out so that products with them are cheap."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.execution.control import placeholder
from jaxlogit._src.execution.plan import BAND
from jaxlogit._src.numerics.arrays import as_float, cross, matmul, transposed
from jaxlogit._src.numerics.matrices.dense import Dense
from jaxlogit._src.numerics.matrices.matrix import Cell, Matrix, unchanged


def _bands(size: int) -> list[slice]:
    """Cut `size` columns into bands that grow, so that they are few and waste little room."""
    ends = [0, BAND]
    while ends[-1] < size:
        ends.append(ends[-1] + max(ends[-1] // 2, min(ends[-1], 4 * BAND)))
    return [slice(start, min(stop, size)) for start, stop in pairwise(ends)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Columns(Matrix):
    """The columns are held in `(columns, rows)` bands, of which those past `count` are never read.

    So one compiled program costs in proportion to the columns in use, however few they are.
    """

    bands: list[Array]
    count: Array
    platform: str = field(metadata={"static": True})

    @classmethod
    def of(cls, matrix: Dense, chosen: Array, count: Array) -> "Columns":
        """The first `count` of the `chosen` columns."""
        used = jnp.arange(len(chosen)) < count

        def copy(band: slice) -> Array:
            return used[band, None] * matrix.columns(chosen[band])

        bands = [_if_used(count, at, partial(copy, at)) for at in _bands(len(chosen))]
        return cls(bands, count, matrix.platform)

    @property
    def shape(self) -> tuple[int, int]:
        return self.bands[0].shape[1], sum(map(len, self.bands))

    @property
    def entries(self) -> int:
        return sum(band.size for band in self.bands)

    def _each(self, product: Callable[[Array, slice], Array]) -> list[Array]:
        bands = zip(self.bands, _bands(self.shape[1]), strict=True)
        return [_if_used(self.count, band, partial(product, x, band)) for x, band in bands]

    def times(self, theta: Array, cell: Cell = unchanged) -> Array:
        by_band = self._each(lambda x, band: cross(theta[band], cell(as_float(x))))
        return transposed(reduce(jnp.add, by_band))

    def transpose_times(self, response: Array, cell: Cell = unchanged) -> Array:
        return jnp.concatenate(self._each(lambda x, _: matmul(cell(as_float(x)), response)))


def _if_used(count: Array, band: slice, compute: Callable[[], Array]) -> Array:
    if band.start == 0:
        return compute()
    return lax.cond(count > band.start, compute, partial(placeholder, compute))
