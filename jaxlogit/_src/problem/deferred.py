"""Objectives that hold no row's logits, and find them anew for one block of rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
from jax import Array, lax

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.blocks import Deferred
from jaxlogit._src.numerics.arrays import float_dtype
from jaxlogit._src.numerics.matrices.dense import Dense, cut_block
from jaxlogit._src.numerics.matrices.factors import Factored
from jaxlogit._src.numerics.matrices.matrix import Matrix
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.rows import Rows

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class DeferredMatrix(Deferred):
    """A matrix that exists a block at a time. Each block is a `Matrix` of this `shape`."""

    shape: tuple[int, int] = field(kw_only=True, metadata={"static": True})
    entries: int = field(kw_only=True, metadata={"static": True})
    """How many numbers a whole pass reads."""
    platform: str = field(kw_only=True, metadata={"static": True})
    has_blocks: bool = field(default=False, kw_only=True, metadata={"static": True})

    levels: tuple[int, ...] = field(default=(), kw_only=True, metadata={"static": True})

    can_take_rows = False


def derived_matrix(
    make: Callable[..., Matrix], args: tuple[Any, ...], shape: tuple[int, int]
) -> Any:
    """`make(*args)`, of which the first is a matrix. If that is deferred, so is this."""
    if not isinstance(args[0], DeferredMatrix):
        return make(*args)
    return replace(args[0], compute=make, args=args, shape=shape, has_blocks=False, levels=())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _RowBlocks:
    """Blocks of rows in memory. Each is a tuple of a matrix and the fields of its `Rows`."""

    matrix: Dense | Factored
    rows: Rows
    count: int = field(metadata={"static": True})

    def _block(self, index: Array | int) -> tuple[Any, ...]:
        matrix, size = self.matrix, plan.block_rows(self.matrix.shape[0], self.count)
        dense, codes = (
            (matrix.dense, matrix.codes) if isinstance(matrix, Factored) else (matrix, None)
        )
        _, x, *rows, codes = cut_block(index, size, dense.X, *self.rows, codes)
        dense = replace(dense, X=x)
        return dense if codes is None else Factored(dense, codes, matrix.levels), *rows

    def example(self) -> tuple[Any, ...]:
        return self._block(0)

    def fold(self, add_block: Callable[[T, Any], T], start: T) -> T:
        return lax.fori_loop(0, self.count, lambda i, a: add_block(a, self._block(i)), start)


def in_blocks_if_needed(objective: Objective, lanes: int = 1) -> Objective:
    """Defer the rows if the logits, one for each row, class and lane, would take too much room."""
    matrix, logits = objective.design.matrix, lanes * objective.size // objective.design.width
    dense = matrix.dense if isinstance(matrix, Factored) else matrix
    # An active set's many products with the Hessian would each have to find the logits again.
    wide = float_dtype() != objective.dtype and objective.smooth
    has_many = objective.model._coupled or (lanes > 1 and objective.smooth)
    applies = dense.can_take_rows and (wide or has_many) and not objective.has_prior
    n, width = matrix.shape
    held = n * (max(logits, dense.shape[1] // 8) if wide else logits)
    if not applies or plan.holds_logits(held, wide, lanes, matrix.platform):
        return objective
    count = plan.logit_block_count(n, dense.shape[1], logits, matrix.platform, wide)
    block = Deferred(_RowBlocks(matrix, objective.rows, count))
    deferred = DeferredMatrix(
        block.blocks, block[0].compute, (block,), shape=(plan.block_rows(n, count), width),
        entries=matrix.entries, platform=matrix.platform, has_blocks=matrix.has_blocks,
        levels=matrix.levels,
    )  # fmt: skip
    rows = Rows(block[1], block[2], None if objective.rows.offset is None else block[3])  # type: ignore[arg-type]
    return replace(objective, design=replace(objective.design, matrix=deferred), rows=rows)
