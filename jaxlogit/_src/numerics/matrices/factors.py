"""Dense columns beside factors, whose 0/1 columns are held as one index a row."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.execution import plan
from jaxlogit._src.numerics.arrays import matmul
from jaxlogit._src.numerics.matrices.dense import Dense
from jaxlogit._src.numerics.matrices.matrix import Cell, Matrix, unchanged

NO_LEVEL = -1
"""The code of a row that is 0 in all of a factor's columns."""


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["dense", "codes"],
    meta_fields=["levels"],
    drop_fields=["columns", "index"],
)
@dataclass(frozen=True, eq=False)
class FactorTable:
    """X: the `dense` columns, and then a column for each level of each factor."""

    dense: Array
    codes: Array
    """Each row's level in each factor, with the shape `(rows, factors)`."""
    levels: tuple[int, ...]
    """The number of levels of each factor."""
    columns: tuple[Hashable, ...] | None = None
    index: Any = None
    """This and `columns` are a frame's labels. They are no part of the pytree."""

    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return self.dense.shape[0], self.dense.shape[1] + sum(self.levels)

    @property
    def entries(self) -> int:
        return self.dense.size + self.codes.size

    def times(self, coef: Array) -> Array:
        width = self.dense.shape[1]
        effects = _effects(self.codes, self.levels, coef[width:])
        return matmul(jnp.asarray(self.dense, float), coef[:width]) + effects

    def filled_in(self) -> np.ndarray:
        dense, codes = np.asarray(self.dense), np.asarray(self.codes)
        filled = np.zeros(self.shape, np.result_type(dense.dtype, np.float32))
        filled[:, : dense.shape[1]] = dense
        rows, factors = np.nonzero(codes != NO_LEVEL)
        starts = np.cumsum([dense.shape[1], *self.levels])
        filled[rows, starts[factors] + codes[rows, factors]] = 1
        return filled


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factored(Matrix):
    """The levels' columns are neither shifted nor scaled, and no `Cell` changes a 0 or a 1."""

    dense: Dense
    """The dense columns, which include any intercept."""
    codes: Array
    levels: tuple[int, ...] = field(default=(), metadata={"static": True})

    @property
    def platform(self) -> str:
        return self.dense.platform

    @property
    def shape(self) -> tuple[int, int]:
        return self.dense.shape[0], self.dense.shape[1] + sum(self.levels)

    @property
    def entries(self) -> int:
        return self.dense.entries + self.codes.size

    def times(self, theta: Array, cell: Cell = unchanged) -> Array:
        width = self.dense.shape[1]
        effects = _effects(self.codes, self.levels, theta[width:])
        return self.dense.times(theta[:width], cell) + effects

    def transpose_times(self, response: Array, cell: Cell = unchanged) -> Array:
        by_column = self.dense.transpose_times(response, cell)
        return jnp.concatenate([by_column, self._by_level(response)])

    def moments(self, weights: Array, cell: Cell = unchanged) -> tuple[Array, Array]:
        (first, second), by_level = self.dense.moments(weights, cell), self._by_level(weights)
        return jnp.concatenate([first, by_level]), jnp.concatenate([second, by_level])

    def column_variance(self, weights: Array) -> Array:
        counted = lax.stop_gradient((weights > 0).astype(weights.dtype))
        # Counting rows is exact where a share of 1 is not.
        share, full = self._by_level(weights), self._by_level(counted) == counted.sum()
        variance = jnp.where(full, 0, jnp.maximum(share * (1 - share), 0))
        return jnp.concatenate([self.dense.column_variance(weights), variance])

    def _by_level(self, response: Array) -> Array:
        def of_block(_: Array, response: Array, codes: Array) -> tuple[None, Array]:
            totals = [_totals(response, codes[:, f], count) for f, count in enumerate(self.levels)]
            return None, jnp.concatenate(totals)

        return self.dense.scan_rows(of_block, plan.MAX_BLOCK_ROWS, response, self.codes)[1]


def level_columns(width: int, levels: tuple[int, ...]) -> list[slice]:
    """The columns of each factor, where the factors take the last of `width` columns."""
    return [slice(*ends) for ends in pairwise(accumulate(levels, initial=width - sum(levels)))]


def _effects(codes: Array, levels: tuple[int, ...], coef: Array) -> Array:
    """Each row's sum of its levels' `coef`. A code out of range gives NaN, as a missing cell."""
    total = jnp.zeros((), coef.dtype)
    for factor, columns in enumerate(level_columns(len(coef), levels)):
        own = jnp.concatenate([jnp.zeros_like(coef[:1]), coef[columns]])
        places = codes[:, factor].astype(jnp.int32) - NO_LEVEL
        total += own.at[places].get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)
    return total


def _totals(response: Array, codes: Array, count: int) -> Array:
    """Sum `response` by level.

    A scatter adds row after row and loses digits, so the rows take turns among copies of the
    totals.
    """
    copies, slots = plan.level_copies(len(codes), count), count + 1
    turn = jnp.arange(len(codes), dtype=jnp.int32) & (copies - 1)
    places = turn * slots + jnp.clip(codes.astype(jnp.int32) - NO_LEVEL, 0, count)
    totals = jnp.zeros((copies * slots, *response.shape[1:]), response.dtype)
    totals = totals.at[places].add(response, mode="promise_in_bounds", wrap_negative_indices=False)
    return totals.reshape(copies, slots, *response.shape[1:]).sum(axis=0)[1:]
