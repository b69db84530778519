"""The steering's view of X: working coordinates, and passes that take and give true sizes."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxlogit._src.basics.arrays import along_rows, divide
from jaxlogit._src.design.columns import Columns
from jaxlogit._src.design.dense import Dense
from jaxlogit._src.design.matrix import Cell, Matrix, unchanged
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import surely
from jaxlogit._src.execution.kernels import Found, kernel, row_map
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.execution.running import place, platform_of
from jaxlogit._src.execution.with_jax import float_dtype


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Design:
    """`theta` has a row for each column of `A = [1, (X - shift) * scale]`."""

    matrix: Any
    shift: Array
    scale: Array
    intercept: bool = field(metadata={"static": True})
    n_rows: int = field(metadata={"static": True})
    removed: Array | None = None
    """Of each feature, the typical size of any part that the model took out before staging."""

    @property
    def width(self) -> int:
        return len(self.scale) + self.intercept

    @property
    def shape(self) -> tuple[int, int]:
        """Of X."""
        return self.n_rows, len(self.scale)

    @cached_property
    def host_columns(self) -> np.ndarray:
        """Of a dense A, as rows of float64. One copy serves all the fits of a sweep."""
        matrix = jax.tree.map(np.asarray, self.matrix)
        columns = np.empty((self.width, self.n_rows))
        step = max(2**17 // self.width, 16)  # a block is transposed within the cache
        for start in range(0, self.n_rows, step):
            rows = slice(start, min(start + step, self.n_rows))
            columns[:, rows] = matrix.working(matrix.X[rows])[:, : self.width].T
        return columns

    def per_column(self, per_feature: Any, first: float = 0.0) -> Array:
        """One value a feature or one for all, with `first` put before them for the intercept."""
        classes = np.shape(per_feature)[1:]
        per_feature = per_feature + xp.zeros((len(self.scale), *classes))
        return xp.concatenate([xp.full((int(self.intercept), *classes), first), per_feature])

    def to_working(self, coef: Array, intercept: Array) -> Array:
        scaled = coef / along_rows(self.scale, coef)
        if not self.intercept:
            return scaled
        return xp.concatenate([(intercept + xp.matmul(self.shift, coef))[None], scaled])

    def to_user(self, theta: Array) -> tuple[Array, Array]:
        coef = theta[int(self.intercept) :] * along_rows(self.scale, theta)
        if not self.intercept:
            return coef, xp.zeros(theta.shape[1:])
        return coef, theta[0] - xp.matmul(self.shift, coef)

    def rounded_intercept(self, theta: Array, less: Any = 0.0) -> tuple[Array, Array]:
        """The user's intercept, `less` a constant, as the dtype holds it; and what that loses."""
        if not self.intercept:
            return (xp.zeros(theta.shape[1:]),) * 2
        factors = xp.concatenate([xp.ones(2), -self.shift * self.scale])
        return xp.rounded_product(factors, xp.concatenate([xp.zeros_like(theta[:1]) - less, theta]))

    def widen(self, a: Any, *axes: int) -> Any:
        """With zeros for the matrix's padding, along axes that go by its columns; by default 0."""
        extra = self.matrix.shape[1] - self.width
        for axis in (axes or [0]) if extra and a is not None else []:
            shape = (*a.shape[:axis], a.shape[axis] // self.width * extra, *a.shape[axis + 1 :])
            a = xp.concatenate([a, xp.zeros(shape, a.dtype)], axis)
        return a

    def trim(self, a: Array, *axes: int) -> Array:
        """The inverse of `widen`."""
        stored = self.matrix.shape[1]
        for axis in (axes or [0]) if stored > self.width else []:
            a = a[*[slice(None)] * axis, : a.shape[axis] // stored * self.width]
        return a

    def fill(self, rows: Any, value: Any = 0) -> Any:
        """A value for each row of X, and `value` for each row of the matrix's padding."""
        if rows is None or len(rows) == self.matrix.shape[0]:
            return rows
        shape = (self.matrix.shape[0] - len(rows), *rows.shape[1:])
        return xp.concatenate([rows, xp.full(shape, value, rows.dtype)])

    def real_rows(self, rows: Any) -> Any:
        """The inverse of `fill`."""
        return np.asarray(rows)[: self.n_rows] if len(rows) > self.n_rows else rows

    def times(self, theta: Array, cell: Cell = unchanged) -> Array:
        return _times(self.matrix, self.widen(theta), Static(cell))

    def sweep(self, theta: Array, respond: Partial, *rows: Any) -> tuple[Array, Array, Any]:
        """`Matrix.sweep`: one pass."""
        if not xp.on_host or self.matrix.fuses(theta.ndim == 1 and xp.active is None):
            z, (product, totals), _ = _sweep(self.matrix, self.widen(theta), respond, rows)
        else:
            z = self.times(theta)
            response, totals, _ = _respond(respond, z, rows)
            product = _transpose_times(self.matrix, response).sums
        return z, self.trim(product), totals

    def moments(self, weights: Array, cell: Cell = unchanged) -> tuple[Array, Array, Array]:
        """The weights' total, and `Matrix.moments`."""
        total, first, second = _moments(self.matrix, weights, Static(cell)).sums
        return total, self.trim(first), self.trim(second)

    def typical_sizes(self, weights: Array) -> tuple[Array, Array]:
        """Of each column's cells that are not zero, and roughly their weight.

        A low power finds that size even where most cells hold a code for "missing".
        """
        _, first, second = self.moments(weights, _inverse_eighth_root)
        root = divide(first, second)
        return root**8, first * root

    def gram(self, weights: Array, basis: Array | None = None) -> Array:
        """`weights` may be one number for all rows, if a few of them may count twice."""
        found = _gram(self.matrix, weights, self.widen(basis, 0, 1)).sums
        return self.trim(found, found.ndim - 2, found.ndim - 1)

    def squared_lengths(self, units: Array) -> Array:
        return _squared_lengths(self.matrix, self.widen(units))

    def column_variance(self, weights: Array) -> Array:
        """Of X, under each column of weights that sums to 1; exactly 0 for a constant column."""
        working = self.trim(_column_variance(self.matrix, weights).sums)
        return working[int(self.intercept) :] / along_rows(self.scale**2, working)

    def take(self, rows: Any) -> "Design":
        matrix = replace(self.matrix, X=take_rows(self.matrix.X, rows))
        return replace(self, matrix=matrix, n_rows=len(rows))

    def masked(self, kept: Array) -> "Design":
        """With zeros in the columns that are not `kept`."""
        if surely(kept.all()):
            return self
        matrix = _masked(self.matrix, self.widen(kept))
        return replace(self, matrix=matrix, shift=self.shift * kept[int(self.intercept) :])

    def intercept_only(self) -> "Design":
        ones = self.fill(xp.ones((self.n_rows, 1), float_dtype()))
        matrix = Dense(place(ones), self.matrix.platform)
        return Design(matrix, xp.zeros(0), xp.zeros(0), True, self.n_rows)

    def columns(self, chosen: Array, count: Array) -> "Design":
        """The first `count` of the `chosen` columns of A, of which any intercept is the first."""
        features = xp.maximum(chosen - self.intercept, 0)[int(self.intercept) :]
        used = xp.arange(int(self.intercept), len(chosen)) < count
        if xp.on_host:
            # The set has its true size, and repeats fill it up to one that has been compiled for.
            matrix = _stored_columns(
                self.matrix, np.resize(chosen, plan.round_up(len(chosen), 1)), count
            )
        else:
            matrix = Columns.of(self.matrix, chosen, count)
        return replace(
            self, matrix=matrix, shift=used * self.shift[features], scale=self.scale[features]
        )


def take_rows(a: Any, rows: Any) -> Any:
    """In a CPU's memory, NumPy can gather rows with nothing to compile."""
    if a is not None and xp.on_host and platform_of(a) == "cpu":
        return place(xp.pick(a, rows))
    return a if a is None else _pick(a, rows)


def _inverse_eighth_root(a: Array) -> Array:
    return xp.where(a == 0, 0, 1 / xp.sqrt(xp.sqrt(xp.sqrt(xp.abs(a)))))


_pick = row_map(lambda a, rows: xp.pick(a, rows))
_squared_lengths = row_map(Dense.squared_lengths)
_masked = row_map(lambda matrix, kept: matrix.masked(kept))


@row_map
def _stored_columns(matrix: Dense, chosen: Array, count: Array) -> Dense:
    return Dense((xp.arange(len(chosen)) < count) * matrix.columns(chosen).T, matrix.platform)


@row_map
def _times(matrix: Matrix, theta: Array, cell: Static) -> Array:
    return matrix.times(theta, cell.value)


@kernel
def _respond(respond: Partial, z: Array, rows: Any) -> Found:
    return Found(*respond(z, *rows))


@kernel
def _transpose_times(matrix: Matrix, response: Array) -> Found:
    return Found(sums=matrix.transpose_times(response))


@kernel
def _sweep(matrix: Matrix, theta: Array, respond: Partial, rows: Any) -> Found:
    z, *sums = matrix.sweep(theta, respond, *rows)
    return Found(z, sums)


@kernel
def _moments(matrix: Matrix, weights: Array, cell: Static) -> Found:
    return Found(sums=(weights.sum(axis=0), *matrix.moments(weights, cell.value)))


@kernel
def _gram(matrix: Matrix, weights: Array, basis: Array | None) -> Found:
    weights = weights if weights.ndim else xp.full(matrix.shape[0], weights)
    return Found(sums=matrix.gram(weights, basis))


@kernel
def _column_variance(matrix: Matrix, weights: Array) -> Found:
    if weights.ndim == 2:
        return Found(sums=lax.map(matrix.column_variance, weights.T).T)
    return Found(sums=matrix.column_variance(weights))
