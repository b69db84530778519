"""The products with a dense X.

Solvers see the working matrix `A = [1, (X - shift) * scale]`. Unless it is small, each product
builds it one block of rows at a time, while that block is in cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.basics.arrays import (
    PRECISION,
    along_rows,
    cross,
    epsilon,
    matmul,
    zeros_like_result,
)
from jaxlogit._src.design.sums import sum_rows

PILOT_ROWS = 2048
_CPU_BLOCK_CELLS = 2**21
_ACCELERATOR_BLOCK_CELLS = 2**26
_CACHED_CELLS = 2**23
_MAX_BLOCK_ROWS = 2**16
"""A matrix product over more rows loses too many digits of its sums."""
_MIN_BLOCK_ROWS = 1024
_MIN_SWEEP_ROWS = 64


def pilot_rows(n: int) -> np.ndarray:
    """Rows spread over the whole table, at uneven steps so that no period hides a group."""
    if n <= PILOT_ROWS:
        return np.arange(n)
    stretch = np.arange(PILOT_ROWS)
    return ((stretch + stretch * 0.6180339887 % 1) * (n / PILOT_ROWS)).astype(np.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Design:
    X: Any
    shift: Array
    scale: Array
    intercept: bool = field(metadata={"static": True})

    has_blocks = True
    """Whether `scan` and `gram` exist."""
    can_take_rows = True

    @classmethod
    def raw(cls, X: Array, intercept: bool) -> "Design":
        """The user's own coordinates."""
        d = X.shape[1]
        return cls(X, jnp.zeros(d), jnp.ones(d), intercept)

    @classmethod
    def conditioned(cls, X: Array, intercept: bool, *, weighted: bool) -> "Design":
        """Coordinates in which float32 loses least, whatever the columns' units.

        The shift is the point nearest zero of a column's range in the pilot rows, so it makes
        none of them larger. It ignores weights, so that lanes can share it; rows of zero weight may
        hold anything, so weighted data is read whole. The scale is an exact power of two.
        """
        whole = weighted or len(X) <= PILOT_ROWS or not cls.can_take_rows
        rows = X if whole else X[pilot_rows(len(X))]
        low, high = rows.min(axis=0), rows.max(axis=0)
        shift = jnp.clip(0, low, high) if intercept else jnp.zeros_like(low)
        reach = jnp.maximum(high - shift, shift - low)
        return cls(X, shift, inverse_power_of_two(reach), intercept)

    @property
    def n_rows(self) -> int:
        return self.X.shape[0]

    @property
    def width(self) -> int:
        return len(self.scale) + self.intercept

    def take(self, rows: Array | np.ndarray) -> "Design":
        return replace(self, X=self.X.at[rows].get(mode="promise_in_bounds"))

    def pad(self, per_feature: Array, first: float = 0.0) -> Array:
        """One value a feature, with `first` put before them for the intercept."""
        widths = [(int(self.intercept), 0)] + [(0, 0)] * (per_feature.ndim - 1)
        return jnp.pad(per_feature, widths, constant_values=first)

    def to_working(self, coef: Array, intercept: Array) -> Array:
        scaled = coef / along_rows(self.scale, coef)
        if not self.intercept:
            return scaled
        return jnp.concatenate([(intercept + matmul(self.shift, coef))[None], scaled])

    def to_user(self, theta: Array) -> tuple[Array, Array]:
        coef = theta[int(self.intercept) :] * along_rows(self.scale, theta)
        if not self.intercept:
            return coef, jnp.zeros(theta.shape[1:], theta.dtype)
        return coef, theta[0] - matmul(self.shift, coef)

    def sweep(
        self, theta: Array, respond: Callable[..., tuple[Array, Any]], weights: Array, *rows: Any
    ) -> tuple[Array, Array, Any]:
        """`z = A @ theta`, `A.T @ r` and the summed totals, from one read of X.

        `respond(z, weights, *rows)` gives a block's `(r, totals)`, both linear in its weights.
        """
        # As one block, X is centred once for all passes. That pays while it stays in cache.
        whole = theta.ndim == 1 and self.X.size <= _CACHED_CELLS
        least_rows = self.n_rows if whole else _MIN_SWEEP_ROWS

        def over_rows(kernel: Callable[..., Any]) -> Any:
            return self.scan_rows(
                lambda x, *others: kernel(x - self.shift, *others), least_rows, weights, *rows
            )

        return self._sweep_with(over_rows, theta, respond)

    def _sweep_with(
        self, over_rows: Callable[..., Any], theta: Array, respond: Callable[..., tuple[Array, Any]]
    ) -> tuple[Array, Array, Any]:
        """`over_rows(kernel)` runs a kernel of `scan_rows` on the centred rows."""
        coef, level = self._split(theta, self.scale)

        def kernel(centred: Array, *rows: Any) -> tuple[Array, Any]:
            z = _product(centred, coef) + level
            response, totals = respond(z, *rows)
            return z, (response.sum(axis=0), sum_rows(response, centred), totals)

        z, (summed, pulled, totals) = over_rows(kernel)
        # Inside the kernel, XLA folds this transpose into the product and halves a fit's speed.
        return z, self._join(summed, pulled.T, self.scale), totals

    def squared_lengths(self, units: Array) -> Array:
        """Of the rows of `A * units`."""
        per_feature, level = self._split(units, self.scale)
        return jnp.square((self.X - self.shift) * per_feature).sum(axis=1) + level**2

    def times(self, theta: Array, cell: Callable[[Array], Array] = lambda a: a) -> Array:
        """`cell(A) @ theta`, for a `cell` that leaves 1 as it is."""
        coef, level = self._split(theta, jnp.ones_like(self.scale))

        def kernel(x: Array, _: Array) -> tuple[Array, None]:
            return _product(cell(self._features(x)), coef) + level, None

        return self.scan_rows(kernel, _MIN_SWEEP_ROWS, jnp.ones(self.n_rows))[0]

    def moments(self, weights: Array) -> tuple[Array, Array]:
        """`A.T @ weights` and `(A**2).T @ weights`."""

        def kernel(x: Array, w: Array) -> tuple[None, tuple[Array, Array, Array]]:
            a = self._features(x)
            return None, (w.sum(axis=0), cross(w, a), cross(w, _square(a)))

        summed, first, second = self.scan_rows(kernel, _MIN_SWEEP_ROWS, weights)[1]
        ones = jnp.ones_like(self.scale)
        return self._join(summed, first.T, ones), self._join(summed, second.T, ones)

    def _split(self, theta: Array, scale: Array) -> tuple[Array, Any]:
        """The intercept is handled apart, because padding a block costs more than a pass."""
        coef = theta[int(self.intercept) :] * along_rows(scale, theta)
        return coef, theta[0] if self.intercept else 0

    def _join(self, first: Array, others: Array, scale: Array) -> Array:
        others = others * along_rows(scale, others)
        return jnp.concatenate([first[None], others]) if self.intercept else others

    def column_variance(self, weights: Array) -> Array:
        """Of the columns of X, under weights that sum to 1; exactly 0 for a constant column."""
        mean = self.moments(weights)[0]
        first, second = self.total(
            lambda a, w: (cross(w, a - mean), cross(w, _square(a - mean))), weights
        )
        variance = second - first**2
        variance = jnp.where(variance > (4 * epsilon(mean) * mean) ** 2, variance, 0)
        return variance[int(self.intercept) :] / self.scale**2

    def gram(self, weights: Array, basis: Array | None = None) -> Array:
        """`B.T @ diag(weights) @ B`, for `B = A @ basis`."""

        def kernel(block: Array, weights: Array) -> Array:
            block = block if basis is None else matmul(block, basis)
            return cross(block * weights[:, None], block)

        return self.total(kernel, weights)

    def total(self, kernel: Callable[..., Any], weights: Array, *rows: Any) -> Any:
        """The sum over blocks of `kernel(block, weights, *rows)`."""
        return self.scan(lambda *args: (None, kernel(*args)), weights, *rows)[1]

    def scan(
        self,
        kernel: Callable[..., tuple[Any, Any]],
        weights: Array,
        *rows: Any,
        merge: Callable[[Array, Array], Array] = jnp.add,
    ) -> tuple[Any, Any]:
        """Run `kernel(block, weights, *rows) -> (per_row, totals)` over the blocks of A.

        The last block overlaps the one before it, and the repeated rows get zero weight. So
        `totals` must ignore rows of zero weight, and `per_row` must not depend on the weights.
        """

        def on_rows(x: Array, *others: Any) -> tuple[Any, Any]:
            widths = ((0, 0), (int(self.intercept), 0))
            return kernel(jnp.pad(self._features(x), widths, constant_values=1), *others)

        return self.scan_rows(on_rows, _MIN_BLOCK_ROWS, weights, *rows, merge=merge)

    def scan_rows(
        self,
        kernel: Callable[..., tuple[Any, Any]],
        least_rows: int,
        weights: Array,
        *rows: Any,
        merge: Callable[[Array, Array], Array] = jnp.add,
    ) -> tuple[Any, Any]:
        """As `scan`, over blocks of X itself."""
        n = self.n_rows
        on_cpu = jax.default_backend() == "cpu"
        cells = _CPU_BLOCK_CELLS if on_cpu else _ACCELERATOR_BLOCK_CELLS
        count = -(-n // min(max(cells // self.width, least_rows), _MAX_BLOCK_ROWS))
        if count == 1:
            return kernel(self.X, weights, *rows)
        size = -(-n // count)

        def visit(index: Array) -> tuple[Array, Any, Any]:
            start = jnp.minimum(index * size, n - size)
            x, w, *others = jax.tree.map(
                lambda a: lax.dynamic_slice_in_dim(a, start, size, allow_negative_indices=False),
                (self.X, weights, *rows),
            )
            is_new = along_rows(start + jnp.arange(size) >= index * size, w)
            return start, *kernel(x, jnp.where(is_new, w, 0), *others)

        def accumulate(index: Array, carried: tuple[Any, Any]) -> tuple[Any, Any]:
            start, per_row, totals = visit(index)
            return (
                jax.tree.map(
                    lambda whole, part: lax.dynamic_update_slice_in_dim(
                        whole, part, start, 0, allow_negative_indices=False
                    ),
                    carried[0],
                    per_row,
                ),
                jax.tree.map(merge, carried[1], totals),
            )

        _, per_row, totals = zeros_like_result(visit, 0)
        per_row = jax.tree.map(lambda a: jnp.zeros((n, *a.shape[1:]), a.dtype), per_row)
        return lax.fori_loop(0, count, accumulate, (per_row, totals))

    def _features(self, x: Array) -> Array:
        return (x - self.shift) * self.scale


def _product(block: Array, coef: Array) -> Array:
    """`block @ coef`. With a vector on the left, a `vmap`'s lanes come out untransposed."""
    if coef.ndim == 2:
        return matmul(block, coef)
    return lax.dot_general(coef, block, (((0,), (1,)), ((), ())), precision=PRECISION)


def _square(a: Array) -> Array:
    """Kept finite, so that a no-data value in a row of zero weight counts for nothing."""
    return jnp.minimum(a * a, jnp.finfo(a.dtype).max / 2**10)


def inverse_power_of_two(reach: Array) -> Array:
    """About `1 / reach`, within limits that keep its square finite; 1 for an empty range."""
    clipped = jnp.where(reach > 0, jnp.clip(reach, 2.0**-40, 2.0**40), 1).astype(jnp.float32)
    exponent_only = lax.bitcast_convert_type(clipped, jnp.int32) & 0x7F800000
    return 1 / lax.bitcast_convert_type(exponent_only, jnp.float32).astype(reach.dtype)
