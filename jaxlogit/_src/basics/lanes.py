"""What a fit may know about the `vmap` that it runs under. This only ever steers speed."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

T = TypeVar("T")


@custom_vmap
def range_over_lanes(low: Array, high: Array) -> tuple[Array, Array]:
    """The least `low` and the greatest `high` over all enclosing lanes, the same for each."""
    return low, high


@range_over_lanes.def_vmap
def _pool(size: int, batched: list[bool], low: Array, high: Array) -> tuple[Any, Any]:
    low = jnp.min(low, axis=0) if batched[0] else low
    high = jnp.max(high, axis=0) if batched[1] else high
    return range_over_lanes(low, high), (False, False)


def by_sharing(solve: Callable[[Any, Any, bool], T], X: Any, rest: Any) -> T:
    """`solve(X, rest, shared)`, where `shared` says whether lanes of a `vmap` share X."""

    @custom_vmap
    def alone(X: Any, rest: Any) -> T:
        return solve(X, rest, False)

    @alone.def_vmap
    def together(size: int, batched: list[Any], X: Any, rest: Any) -> tuple[T, Any]:
        shared = not any(jax.tree.leaves(batched[0]))
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        out = jax.vmap(lambda X, rest: solve(X, rest, shared), axes, axis_size=size)(X, rest)
        return out, jax.tree.map(lambda _: True, out)

    return alone(X, rest)
