"""X with its rows spread over a mesh. Each device works on its own, and only totals travel."""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.numerics.matrices.dense import Dense, Kernel, Merge, over_runs


def shard_count(X: Array | np.ndarray) -> int:
    """Into how many equal runs of rows X can be cut without moving any between devices.

    Under Auto axes a trace knows only the mesh, so this holds for any way of using it.
    """
    if isinstance(X, np.ndarray) or jax.export.is_symbolic_dim(X.shape[0]):
        return 1
    mesh = jax.typeof(X).sharding.mesh
    sizes = [size for name, size in mesh.shape.items() if name not in mesh.manual_axes]
    return math.gcd(math.prod(sizes), X.shape[0])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sharded(Dense):
    can_take_rows = False

    def _needs_blocks(self, one_logit: bool) -> bool:
        return True

    def scan_rows(
        self,
        kernel: Kernel,
        least_rows: int,
        weights: Array | None,
        *rows: PyTree,
        merge: Merge = jnp.add,
        in_runs: bool = True,
    ) -> tuple[PyTree, PyTree]:
        def one_shard(X: Array, *local: PyTree) -> tuple[PyTree, PyTree]:
            shard = replace(self, X=X)
            return Dense.scan_rows(shard, kernel, least_rows, *local, merge=merge, in_runs=in_runs)

        return over_runs(one_shard, shard_count(self.X), merge)(self.X, weights, *rows)
