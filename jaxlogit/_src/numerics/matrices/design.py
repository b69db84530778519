"""A solver's view of X: its working coordinates, and the passes over it."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution.blocks import Totals, row_map, row_totals
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.numerics.arrays import along_rows, divide, matmul, pick
from jaxlogit._src.numerics.matrices.columns import Columns
from jaxlogit._src.numerics.matrices.dense import Dense
from jaxlogit._src.numerics.matrices.matrix import Cell, Matrix, unchanged

MIDDLING, _FEWEST_MIDDLING = (0.02, 0.1), 5
"""A column's largest cell is about 1. If that is a code or an outlier, few lie in this range."""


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
    """For each feature, the typical size of any part that the model subtracted before staging."""

    @property
    def first_feature(self) -> int:
        """The column of A at which those of X begin."""
        return 1 if self.intercept else 0

    @property
    def width(self) -> int:
        return self.first_feature + len(self.scale)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of X, which has no column for the intercept."""
        return self.n_rows, len(self.scale)

    def per_column(self, per_feature: ArrayLike, first: ArrayLike = 0.0) -> Array:
        """One value a feature or one for all, with `first` put before them for the intercept."""
        classes = np.shape(per_feature)[1:]
        per_feature = per_feature + jnp.zeros((len(self.scale), *classes))
        return jnp.concatenate([jnp.full((self.first_feature, *classes), first), per_feature])

    def to_working(self, coef: Array, intercept: Array) -> Array:
        scaled = coef / along_rows(self.scale, coef)
        if not self.intercept:
            return scaled
        return jnp.concatenate([(intercept + matmul(self.shift, coef))[None], scaled])

    def to_user(self, theta: Array) -> tuple[Array, Array]:
        coef = theta[self.first_feature :] * along_rows(self.scale, theta)
        if not self.intercept:
            return coef, jnp.zeros(theta.shape[1:])
        return coef, theta[0] - matmul(self.shift, coef)

    def times(self, theta: Array, cell: Cell = unchanged) -> Array:
        return _times(self.matrix, theta, Static(cell))

    def transpose_times(self, response: Array) -> Array:
        return _transpose_times(self.matrix, response).sums

    def sweep(self, theta: Array, respond: Partial, *rows: PyTree) -> tuple[Array, PyTree]:
        """`Matrix.sweep`: one pass."""
        return _sweep(self.matrix, theta, respond, rows).sums

    def moments(self, weights: Array, cell: Cell = unchanged) -> tuple[Array, Array, Array]:
        """The weights' total, and `Matrix.moments`."""
        return _moments(self.matrix, weights, Static(cell)).sums

    def typical_sizes(self, weights: Array) -> tuple[Array, Array]:
        """The typical size of each column's nonzero cells, and roughly their total weight.

        A low power finds that size even where most cells hold a code for "missing".
        """
        _, first, second = self.moments(weights, _inverse_eighth_root)
        root = divide(first, second)
        return root**8, first * root

    def graded_squares(self, weights: Array) -> Array:
        """Roughly the mean square of a column that has cells of many sizes, and otherwise 0."""
        total, share, _ = self.moments(weights, _is_middling)
        return jnp.where(share * self.n_rows >= _FEWEST_MIDDLING * total, MIDDLING[1] * share, 0)

    def gram(self, weights: Array, basis: Array | None = None) -> Array:
        """The Gram matrix. A scalar weight serves all rows, but a few may then count twice."""
        return _gram(self.matrix, weights, basis).sums

    def column_variance(self, weights: Array) -> Array:
        """The variances of X under each column of weights summing to 1; exactly 0 if constant."""
        variance = self.matrix.column_variance
        working = lax.map(variance, weights.T).T if weights.ndim == 2 else variance(weights)
        return working[self.first_feature :] / along_rows(self.scale**2, working)

    def take(self, rows: ArrayLike) -> "Design":
        matrix = replace(self.matrix, X=pick(self.matrix.X, rows))
        return replace(self, matrix=matrix, n_rows=np.size(rows))

    def masked(self, kept: Array) -> "Design":
        """The same design with zeros in the columns that are not `kept`."""
        shift = self.shift * kept[self.first_feature :]
        return replace(self, matrix=self.matrix.masked(kept), shift=shift)

    def intercept_only(self) -> "Design":
        matrix = Dense(jnp.ones((self.n_rows, 1)), self.matrix.platform)
        return Design(matrix, jnp.zeros(0), jnp.zeros(0), True, self.n_rows)

    def columns(self, chosen: Array, count: Array) -> "Design":
        """The first `count` of the `chosen` columns of A, of which any intercept is the first."""
        features = jnp.maximum(chosen - self.first_feature, 0)[self.first_feature :]
        used = jnp.arange(self.first_feature, len(chosen)) < count
        matrix = Columns.of(self.matrix, chosen, count)
        return replace(
            self, matrix=matrix, shift=used * self.shift[features], scale=self.scale[features]
        )


def _inverse_eighth_root(a: Array) -> Array:
    return jnp.where(a == 0, 0, lax.rsqrt(jnp.sqrt(jnp.sqrt(jnp.abs(a)))))


def _is_middling(a: Array) -> Array:
    return ((jnp.abs(a) > MIDDLING[0]) & (jnp.abs(a) < MIDDLING[1])).astype(a.dtype)


@row_map
def _times(matrix: Matrix, theta: Array, cell: Static) -> Array:
    return matrix.times(theta, cell.value)


@row_totals
def _transpose_times(matrix: Matrix, response: Array) -> Totals:
    return Totals(matrix.transpose_times(response))


@row_totals
def _sweep(matrix: Matrix, theta: Array, respond: Partial, rows: PyTree) -> Totals:
    return Totals(matrix.sweep(theta, respond, *rows))


@row_totals
def _moments(matrix: Matrix, weights: Array, cell: Static) -> Totals:
    return Totals((weights.sum(axis=0), *matrix.moments(weights, cell.value)))


@row_totals
def _gram(matrix: Matrix, weights: Array, basis: Array | None) -> Totals:
    weights = weights if weights.ndim else jnp.full(matrix.shape[0], weights)
    return Totals(matrix.gram(weights, basis))
