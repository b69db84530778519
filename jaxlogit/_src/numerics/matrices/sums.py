"""`response.T @ x`, summed so that float32 keeps its digits over many rows.

A CPU's matrix-vector product adds row after row. On a table sorted by label its running total grows
large before it cancels, and a million rows leave a gradient wrong by 1e-4. A reduction adds in a
tree instead. Few or narrow rows, and lanes that share `x`, get a product, which adds in short runs.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxlogit._src.execution import plan
from jaxlogit._src.numerics.arrays import PRECISION, cross, define_jvp


def sum_rows(response: Array, x: Array) -> Array:
    return _differentiable(response, x) if response.ndim == 1 else cross(response, x)


@custom_vmap
def _in_short_runs(response: Array, x: Array) -> Array:
    *batch, n, d = x.shape
    if not batch and plan.sums_rows_in_turn(n):
        return cross(response, x)
    if batch or not plan.folds_rows(n, d):
        return jnp.sum(response[..., None] * x, axis=-2)
    # Side by side, a few narrow rows fill a vector register. Only the diagonal blocks are of use.
    folded = cross(response.reshape(-1, plan.FOLD), x.reshape(-1, plan.FOLD * d))
    return jnp.trace(folded.reshape(plan.FOLD, plan.FOLD, d))


@_in_short_runs.def_vmap
def _over_lanes(size: int, batched: list[bool], response: Array, x: Array) -> tuple[Array, bool]:
    if not batched[1]:
        are_few = response.ndim == x.ndim == 2 and 1 < size <= plan.FEW_LANES
        if are_few and plan.puts_lanes_last(*x.shape):
            return cross(lax.optimization_barrier(response.T), x), True
        return jnp.einsum("l...n,...nd->l...d", response, x, precision=PRECISION), True
    return _in_short_runs(jnp.broadcast_to(response, x.shape[:-1]), x), True


@jax.custom_jvp
def _differentiable(response: Array, x: Array) -> Array:
    """`custom_vmap` has no reverse mode, so tangents go through an ordinary product."""
    return _in_short_runs(response, x)


define_jvp(
    _differentiable,
    lambda response, x, d_response: cross(d_response, x),
    lambda response, x, d_x: cross(response, d_x),
)
