"""The products with a dense X. Unless A is stored, each builds it a block of rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import placeholder
from jaxlogit._src.numerics.arrays import (
    PRECISION,
    along_rows,
    cross,
    float_dtype,
    is_half,
    matmul,
    transposed,
)
from jaxlogit._src.numerics.matrices.matrix import (
    Cell,
    Matrix,
    Respond,
    join,
    rounding_variance,
    split,
    square,
    unchanged,
)
from jaxlogit._src.numerics.matrices.sums import sum_rows

Kernel = Callable[..., tuple[PyTree, PyTree]]
"""Maps a block of rows to a value for each of them, and to totals over them."""
Merge = Callable[[Array, Array], Array]
"""Combines the totals of two blocks."""

_LEAST_BLOCK_ROWS, _LEAST_SWEEP_ROWS = 1024, 64
"""However wide X is, a block has rows enough to outweigh what is done once for each."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense(Matrix):
    """A dense working matrix. With no `scale`, X is A itself. A zero `shift` may be None."""

    X: Array
    platform: str = field(metadata={"static": True})
    shift: Array | None = None
    scale: Array | None = None
    intercept: bool = field(default=False, metadata={"static": True})
    precision: lax.Precision = field(default=PRECISION, metadata={"static": True})
    """The precision of the products in sweeps and Gram matrices."""
    limit: Array | None = None
    """A bound on each feature's size. Only masked rows have larger cells, which are read as 0."""
    has_blocks = can_take_rows = True

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.X), self.X.shape[1] + self.intercept

    @property
    def entries(self) -> int:
        return self.X.size

    @property
    def in_place(self) -> bool:
        """Whether a product can read X as it is."""
        return self.shift is None and self.limit is None and self.X.dtype == float_dtype()

    def _needs_blocks(self, one_logit: bool) -> bool:
        """Whole products are quickest, unless X must be converted, or its sums need blocks."""
        n, d = self.X.shape
        in_a_tree = one_logit and (d > plan.NARROW or self.platform != "cpu")
        return not self.in_place or (n > plan.MAX_BLOCK_ROWS and not in_a_tree)

    def stored(self) -> "Dense":
        # Without the barrier, XLA would make the copy anew in every pass.
        return Dense(lax.optimization_barrier(self.working(self.X)), self.platform)

    def masked(self, kept: Array) -> "Dense":
        if self.scale is None:
            return replace(self, X=self.X * kept)
        return replace(self, scale=self.scale * kept[int(self.intercept) :])

    def columns(self, chosen: Array) -> Array:
        """The `chosen` columns of A, transposed."""
        features = jnp.maximum(chosen - self.intercept, 0)
        x, shift, scale, limit = jax.tree.map(
            lambda a: a.at[..., features].get(mode="promise_in_bounds"),
            (self.X, self.shift, self.scale, self.limit),
        )
        working = replace(self, shift=shift, scale=scale, limit=limit)._features(x)
        return jnp.where(chosen < self.intercept, 1, working).T

    def times(self, theta: Array, cell: Cell = unchanged) -> Array:
        # A `cell` is given scaled values, whose squares cannot overflow. Without one, it is
        # cheaper to scale the coefficients.
        is_linear = cell is unchanged
        coef, level = split(theta, self.scale if is_linear else None, self.intercept)

        def kernel(x: Array, _: None) -> tuple[Array, None]:
            block = self._centred(x) if is_linear else cell(self._features(x))
            return self._product(block, coef) + level, None

        if self.in_place and is_linear:
            return kernel(self.X, None)[0]
        return self.scan_rows(kernel, _LEAST_SWEEP_ROWS, None)[0]

    def transpose_times(self, response: Array, cell: Cell = unchanged) -> Array:
        if cell is not unchanged:
            return self.moments(response, cell)[0]

        def kernel(x: Array, response: Array) -> tuple[None, tuple[Array, Array]]:
            return None, (response.sum(axis=0), self._sum_rows(response, self._centred(x)))

        if not self._needs_blocks(response.ndim == 1):
            return self._join(*kernel(self.X, response)[1])
        return self._join(*self.scan_rows(kernel, _LEAST_SWEEP_ROWS, response)[1])

    def _product(self, block: Array, coef: Array) -> Array:
        if coef.ndim == 2:
            return matmul(block, coef, precision=self.precision)
        is_known = not jax.export.is_symbolic_dim(block.shape[0])
        if self.platform == "cpu" and is_known and plan.puts_lanes_last(*block.shape):
            return lax.optimization_barrier(matmul(block, coef, precision=self.precision))
        # With a vector on the left, a `vmap`'s lanes come out untransposed.
        return lax.dot_general(coef, block, (((0,), (1,)), ((), ())), precision=self.precision)

    def _sum_rows(self, response: Array, x: Array) -> Array:
        exact = self.precision == PRECISION
        return sum_rows(response, x) if exact else cross(response, x, self.precision)

    def sweep(self, theta: Array, respond: Respond, *rows: PyTree) -> tuple[Array, PyTree]:
        coef, level = split(theta, self.scale, self.intercept)

        def kernel(x: Array, *rows: PyTree) -> tuple[None, PyTree]:
            centred = self._centred(x)
            z = self._product(centred, coef) + level
            response, totals = respond(z, *rows)
            return None, (response.sum(axis=0), self._sum_rows(response, centred), totals)

        least = len(self.X) if self.scale is None and self.in_place else _LEAST_SWEEP_ROWS
        summed, by_class, totals = self.scan_rows(kernel, least, *rows)[1]
        return self._join(summed, by_class), totals

    def _join(self, summed: Array, by_class: Array) -> Array:
        return join(summed, transposed(by_class), self.scale, self.intercept)

    def moments(self, weights: Array, cell: Cell = unchanged) -> tuple[Array, Array]:
        def kernel(x: Array, w: Array) -> tuple[None, tuple[Array, Array, Array]]:
            a = cell(self._features(x))
            return None, (w.sum(axis=0), cross(w, a), cross(w, square(a)))

        summed, first, second = self.scan_rows(kernel, _LEAST_SWEEP_ROWS, weights)[1]
        with_intercept = partial(join, summed, scale=None, intercept=self.intercept)
        return with_intercept(first.T), with_intercept(second.T)

    def squared_lengths(self, units: Array) -> Array:
        """The squared norm of each row of `A * units`."""
        per_feature, level = split(units, self.scale, self.intercept)

        def kernel(x: Array, _: None) -> tuple[Array, None]:
            # A CPU's product is quicker than its sum along rows.
            squares = jnp.square(self._centred(x) * per_feature)
            return self._product(squares, jnp.ones_like(per_feature)) + level**2, None

        return self.scan_rows(kernel, _LEAST_SWEEP_ROWS, None)[0]

    def column_variance(self, weights: Array) -> Array:
        mean = self.moments(weights)[0]
        first, second = self.total(
            lambda a, w: (cross(w, a - mean), cross(w, square(a - mean))), weights
        )
        variance = second - first**2
        return jnp.where(variance > rounding_variance(mean), variance, 0)

    def gram(self, weights: Array, basis: Array | None = None) -> Array:
        """`B.T @ diag(w) @ B`, for `B = A @ basis` and for each column `w` of `weights`."""
        product = partial(matmul, precision=self.precision)

        def kernel(block: Array, weights: Array) -> Array:
            block = block if basis is None else product(block, basis)
            if weights.ndim == 1:
                return cross(block * weights[:, None], block, self.precision)
            weighted = (weights.T[:, None, :] * block.T).reshape(-1, len(block))
            return product(weighted, block).reshape(weights.shape[1], -1, block.shape[1])

        return self.total(kernel, weights)

    def total(self, kernel: Callable[..., PyTree], weights: Array, *rows: PyTree) -> PyTree:
        """The sum over blocks of `kernel(block, weights, *rows)`."""
        return self.scan(lambda *args: (None, kernel(*args)), weights, *rows)[1]

    def scan(self, kernel: Kernel, *rows: PyTree, merge: Merge = jnp.add) -> tuple[PyTree, PyTree]:
        """Run `kernel(block, weights, *rows) -> (per_row, totals)` over the blocks of A.

        The last block overlaps the one before it, and the repeated rows get zero weight. So
        `totals` must ignore rows of zero weight, and `per_row` must not depend on the weights.
        """

        def on_rows(x: Array, *others: PyTree) -> tuple[PyTree, PyTree]:
            return kernel(self.working(x), *others)

        return self.scan_rows(on_rows, _LEAST_BLOCK_ROWS, *rows, merge=merge, in_runs=False)

    def scan_rows(
        self,
        kernel: Kernel,
        least_rows: int,
        weights: Array | None,
        *rows: PyTree,
        merge: Merge = jnp.add,
        in_runs: bool = True,
    ) -> tuple[PyTree, PyTree]:
        """Like `scan`, over blocks of X itself.

        With `in_runs` an accelerator takes several at once, which suits a kernel of little memory.
        """
        n = self.X.shape[0]
        # An export for any number of rows cannot count its blocks.
        if jax.export.is_symbolic_dim(n) or (count := self._block_count(least_rows)) == 1:
            return kernel(self.X, weights, *rows)
        runs = plan.runs_per_block(count, self.X.size, self.platform) if in_runs else 1
        if runs > 1:
            count, kernel = plan.ceil_div(count, runs), over_runs(kernel, runs, merge)

        def visit(index: Array) -> tuple[Array, PyTree, PyTree]:
            start, *block = cut_block(
                index, plan.block_rows(n, count, runs), self.X, weights, *rows
            )
            return start, *kernel(*block)

        def accumulate(index: Array, carried: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            start, per_row, totals = visit(index)
            write = partial(
                lax.dynamic_update_slice_in_dim,
                start_index=start,
                axis=0,
                allow_negative_indices=False,
            )
            return jax.tree.map(write, carried[0], per_row), jax.tree.map(merge, carried[1], totals)

        _, per_row, totals = placeholder(visit, 0)
        per_row = jax.tree.map(lambda a: jnp.zeros((n, *a.shape[1:]), a.dtype), per_row)
        if merge is jnp.maximum:
            totals = jax.tree.map(lambda a: a - jnp.inf, totals)
        return lax.fori_loop(0, count, accumulate, (per_row, totals))

    def _block_count(self, least_rows: int) -> int:
        return plan.block_count(*self.shape, self.platform, least_rows)

    def _centred(self, x: Array) -> Array:
        x = x.astype(float)
        centred = x if self.shift is None else x - self.shift
        return centred if self.limit is None else jnp.where(jnp.abs(x) <= self.limit, centred, 0)

    def _features(self, x: Array) -> Array:
        return self._centred(x) if self.scale is None else self._centred(x) * self.scale

    def working(self, x: Array) -> Array:
        """Turn rows of X into rows of A."""
        x = self._features(x)
        return jnp.pad(x, ((0, 0), (1, 0)), constant_values=1) if self.intercept else x


def over_runs(kernel: Kernel, runs: int, merge: Any = jnp.add) -> Kernel:
    """Map `kernel` over equal runs of the rows at once, and merge the runs' totals."""

    def on_all(x: Array, *rows: PyTree) -> tuple[PyTree, PyTree]:
        cut = jax.tree.map(lambda a: a.reshape(runs, len(a) // runs, *a.shape[1:]), (x, *rows))
        per_row, totals = jax.vmap(kernel)(*cut)
        return (
            jax.tree.map(lambda a: a.reshape(len(x), *a.shape[2:]), per_row),
            jax.tree.map(lambda a: merge.reduce(a, axis=0), totals),
        )

    return on_all


def cut_block(index: Array | int, size: int, X: Array, weights: Array | None, *rows: PyTree) -> Any:
    """Where a block of this `size` starts, and its rows. Those that it repeats have no weight."""
    start = jnp.minimum(index * size, len(X) - size)
    if is_half(X):
        # A CPU slices in float32, and XLA would move that widening of all of X out of the loop.
        start, X = lax.optimization_barrier((start, X))
    x, w, *others = jax.tree.map(
        lambda a: lax.dynamic_slice_in_dim(a, start, size, allow_negative_indices=False),
        (X, weights, *rows),
    )
    if w is not None:
        w = jnp.where(along_rows(start + jnp.arange(size) >= index * size, w), w, 0)
    return start, x, w, *others
