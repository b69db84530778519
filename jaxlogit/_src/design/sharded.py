"""X with its rows spread over a mesh. Each device works on its own, and only totals travel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, auto_axes

from jaxlogit._src.design.dense import Design

T = TypeVar("T")


def shard_count(X: Array) -> int:
    """Into how many equal runs of rows X can be cut without moving any between devices.

    Under Auto axes a trace knows only the mesh, so this holds for any way of using it.
    """
    mesh = jax.typeof(X).sharding.mesh
    sizes = [size for name, size in mesh.shape.items() if name not in mesh.manual_axes]
    return math.gcd(math.prod(sizes), X.shape[0])


def program(function: Callable[..., T]) -> Any:
    """`jax.jit` with a static first argument, and any Explicit axes left to the compiler."""

    def partitioned(static: Any, *args: Any) -> T:
        run = partial(function, static)
        for leaf in jax.tree.leaves(args):
            mesh = jax.typeof(leaf).sharding.mesh
            if mesh.explicit_axes:
                replicated = NamedSharding(mesh, PartitionSpec())
                with jax.sharding.use_abstract_mesh(mesh):
                    return auto_axes(run, axes=mesh.explicit_axes, out_sharding=replicated)(*args)
        return run(*args)

    partitioned.__name__ = function.__name__
    return jax.jit(partitioned, static_argnums=0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ShardedDesign(Design):
    can_take_rows = False

    def scan_rows(
        self,
        kernel: Callable[..., tuple[Any, Any]],
        least_rows: int,
        weights: Array,
        *rows: Any,
        **options: Any,
    ) -> tuple[Any, Any]:
        shards = shard_count(self.X)

        def one_shard(X: Array, *local: Any) -> tuple[Any, Any]:
            return Design(X, self.shift, self.scale, self.intercept).scan_rows(
                kernel, least_rows, *local, **options
            )

        runs = jax.tree.map(
            lambda a: a.reshape(shards, len(a) // shards, *a.shape[1:]), (self.X, weights, *rows)
        )
        per_row, totals = jax.vmap(one_shard)(*runs)
        return (
            jax.tree.map(lambda a: a.reshape(self.n_rows, *a.shape[2:]), per_row),
            jax.tree.map(lambda a: a.sum(axis=0), totals),
        )
