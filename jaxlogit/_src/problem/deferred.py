"""Objectives that hold no row's logits, and find them anew for one block of rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.design.dense import Dense, cut_block
from jaxlogit._src.design.matrix import Matrix
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.kernels import Deferred, row_map
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.rows import Rows


class DeferredMatrix(Deferred):
    """What the steering knows of it. A kernel gets one block's `Matrix`, which has this `shape`."""

    has_blocks, can_take_rows, levels, fuses = False, False, (), Matrix.fuses
    shape: tuple[int, int]
    entries = 0
    """That are held in memory."""
    platform: str | None = None


def derived_matrix(make: Callable[..., Matrix], args: tuple[Any, ...], shape: Any) -> Any:
    """`make(*args)`, of which the first is a matrix. If that is deferred, so is this."""
    if not isinstance(args[0], Deferred):
        return make(*args)
    matrix = DeferredMatrix(args[0].blocks, make, *args)
    matrix.shape = shape
    return matrix


class DeferredObjective(Objective):
    def evaluate(self, theta: Array) -> Point:
        return super().evaluate(theta)._replace(product=None)

    def logits(self, point: Point) -> Array:
        return self.logits_at(point.theta)


@dataclass(frozen=True)
class _Blocks:
    """Each is its index, its matrix and its `Rows`."""

    matrix: Dense
    rows: Rows
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: Any) -> tuple[Any, Dense, Rows]:
        return index, *_block(self.matrix, self.rows, index, Static(self.count))

    def __iter__(self) -> Iterator[tuple[Any, Dense, Rows]]:
        return (self[index] for index in range(self.count))


@row_map
def _block(matrix: Dense, rows: Rows, index: Array, count: Static) -> tuple[Dense, Rows]:
    _, x, *rest = cut_block(index, plan.block_rows(len(matrix.X), count.value), matrix.X, *rows)
    return replace(matrix, X=x), Rows(*rest)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class BlockedObjective(DeferredObjective):
    """A dense problem whose logits, one for each row and class, would not fit beside X."""

    whole: Objective
    sizes: tuple[int, int, int]
    """The matrix's rows and columns, and the count of blocks."""

    @classmethod
    def if_needed(cls, objective: Objective) -> Objective:
        matrix, classes = objective.design.matrix, objective.size // objective.design.width
        if not (matrix.can_take_rows and objective.model.coupled):
            return objective
        (rows, width), samples = matrix.shape, objective.default_method(False).sample > 0
        if plan.holds_logits(rows * classes, samples):
            return objective
        count = plan.logit_block_count(rows, width, classes, matrix.platform)
        return cls.tree_unflatten((rows, width, count), [objective])

    def tree_flatten(self) -> tuple[list[Objective], tuple[int, int, int]]:
        return [self.whole], self.sizes

    @classmethod
    def tree_unflatten(cls, sizes: tuple[int, int, int], children: Any) -> "BlockedObjective":
        (whole,), (n, width, count) = children, sizes
        blocks = _Blocks(whole.design.matrix, whole.rows, count)
        block = Deferred(blocks)
        matrix = DeferredMatrix(blocks, lambda block: block[1], block)
        matrix.shape, matrix.entries = (plan.block_rows(n, count), width), n * width
        matrix.has_blocks, matrix.platform = True, whole.platform
        rows = Rows(block[2][0], block[2][1], None if whole.rows.offset is None else block[2][2])
        design = replace(whole.design, matrix=matrix)
        parts = design, rows, whole.tally, whole.penalty, whole.model
        return cls(*parts, whole, sizes, terms=whole.terms, movable=whole.movable)

    def default_method(self, lanes_share_X: bool) -> plan.Method:
        return plan.MATRIX_FREE

    def pack(self, flags: Any) -> Any:
        if xp.on_host:
            return flags

        def of_block(index: Array) -> Array:
            return jnp.packbits(flags.at(flags.blocks[index], {}), axis=1)

        return lax.map(of_block, jnp.arange(len(flags.blocks)))

    def unpack(self, packed: Any) -> Any:
        if xp.on_host:
            return packed

        def of_block(block: Any) -> Array:
            return jnp.unpackbits(packed[block[0]], axis=1, count=self.shape[1]).astype(bool)

        blocks = self.design.matrix.blocks
        return Deferred(blocks, of_block, Deferred(blocks))
