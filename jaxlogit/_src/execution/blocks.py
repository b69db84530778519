"""Functions of the data's rows, where those may exist only one block at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from operator import add, itemgetter
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")


class Totals(NamedTuple):
    """Statistics of some rows, as two pytrees: blocks combine by adding or by taking maxima."""

    sums: Any = None
    maxima: Any = None


class Blocks(Protocol):
    """A pytree that gives the rows block by block. All blocks have one shape."""

    def example(self) -> object: ...

    def fold(self, add_block: Callable[[T, Any], T], start: T) -> T: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Deferred:
    """A value for each row, which exists only for the block that is being read.

    It is `compute(*args)`, of which some are deferred too; or without `compute`, the block itself.
    """

    blocks: Blocks
    compute: Callable[..., Any] | None = field(default=None, metadata={"static": True})
    args: tuple[object, ...] = ()

    def __getitem__(self, index: int) -> "Deferred":
        """One part of a tuple of values."""
        return Deferred(self.blocks, _PARTS[index], (self,))


_PARTS = [itemgetter(index) for index in range(4)]
"""The getters are shared, because two that are alike compare unequal and would compile twice."""


def _is_deferred(node: object) -> bool:
    return isinstance(node, Deferred)


def _at(tree: T, block: object, known: dict[Deferred, object]) -> T:
    def value(node: object) -> object:
        if not isinstance(node, Deferred):
            return node
        if node.compute is not None and node not in known:
            known[node] = node.compute(*_at(node.args, block, known))
        return known.get(node, block)

    return jax.tree.map(value, tree, is_leaf=_is_deferred)


def _blocks_in(args: tuple[object, ...]) -> Blocks | None:
    return next((a.blocks for a in jax.tree.leaves(args, _is_deferred) if _is_deferred(a)), None)


def row_map(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a function that returns a value for each row take deferred rows, and defer its result."""

    @wraps(function)
    def run(*args: object) -> Any:
        blocks = _blocks_in(args)
        return function(*args) if blocks is None else Deferred(blocks, function, args)

    return run


def row_totals(function: Callable[..., Totals]) -> Callable[..., Totals]:
    """Let a function that returns `Totals` take deferred rows. Each such call is then a pass."""

    @wraps(function)
    def run(*args: object) -> Totals:
        if (blocks := _blocks_in(args)) is None:
            return function(*args)

        def add_block(before: Totals, block: object) -> Totals:
            sums, maxima = function(*_at(args, block, {}))
            return Totals(
                jax.tree.map(add, before.sums, sums),
                jax.tree.map(jnp.maximum, before.maxima, maxima),
            )

        def least(like: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.full(like.shape, False if like.dtype == bool else -np.inf, like.dtype)

        sums, maxima = jax.eval_shape(lambda: function(*_at(args, blocks.example(), {})))
        start = Totals(jax.tree.map(jnp.zeros_like, sums), jax.tree.map(least, maxima))
        return blocks.fold(add_block, start)

    return run
