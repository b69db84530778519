"""Matrix factorizations that are safe under a large `vmap`.

On a CPU, JAX 0.10 spreads a large batch of matrices over its thread pool, and blocks one of the
pool's threads until they are done. As many such calls at once as there are cores hang for ever.
So batches here stay too small to be spread, and derivatives use products alone.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.sharding import NamedSharding, PartitionSpec

from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.numerics.arrays import cross, matmul

T = TypeVar("T")

_WORK_AT_ONCE = 2**13
"""The size of a batch, in rows x columns x columns. JAX spreads one from 200,000 operations."""
_INVERTED_BY_PRODUCTS = range(32, 129)
"""At these sizes a BLAS wakes its threads, which can take far longer than the solve."""


def few_at_a_time(factorize: Callable[[Array], T], matrix: Array) -> T:
    """`factorize(matrix)`. On a CPU, a `vmap` of it becomes a loop. It has no reverse mode."""

    @custom_vmap
    @in_standard_modes
    def mapped(matrices: Array) -> T:
        *lanes, rows, columns = matrices.shape
        whole = factorize
        for _ in lanes:
            whole = jax.vmap(whole)
        if not lanes or 0 in matrices.shape:
            return whole(matrices)

        def looped(matrices: Array) -> T:
            at_once = max(1, _WORK_AT_ONCE // (rows * columns**2))
            loop = partial(lax.map, factorize, batch_size=at_once)
            found = _shared_among_devices(loop, matrices.reshape(-1, rows, columns))
            return jax.tree.map(lambda part: part.reshape(*lanes, *part.shape[1:]), found)

        return lax.platform_dependent(matrices, cpu=looped, default=whole)

    @mapped.def_vmap
    def over_lanes(size: int, batched: list[bool], matrices: Array) -> tuple[T, object]:
        found = mapped(matrices)
        return found, jax.tree.map(lambda _: batched[0], found)

    return mapped(matrix)


def _shared_among_devices(loop: Callable[[Array], T], matrices: Array) -> T:
    """On a mesh each device loops over its own lanes, since one loop over all would gather them."""
    mesh = jax.typeof(matrices).sharding.mesh
    axes = mesh.auto_axes  # `traceable` leaves no Explicit ones, and Manual ones are already cut
    if not axes:
        return loop(matrices)
    count, devices = len(matrices), math.prod(mesh.shape[name] for name in axes)
    padded = jnp.pad(matrices, ((0, -count % devices), (0, 0), (0, 0)))
    shares = padded.reshape(devices, -1, *matrices.shape[1:])
    found = jax.vmap(loop)(
        lax.with_sharding_constraint(shares, NamedSharding(mesh, PartitionSpec(axes)))
    )
    return jax.tree.map(lambda part: part.reshape(len(padded), *part.shape[2:])[:count], found)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors."""
    return few_at_a_time(partial(jnp.linalg.eigh, symmetrize_input=False), jnp.nan_to_num(matrix))


def svd(matrix: Array) -> Any:
    return few_at_a_time(jnp.linalg.svd, jnp.nan_to_num(matrix))


def thin_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """The reduced SVD, which has no more left vectors than the matrix has columns."""
    return few_at_a_time(partial(jnp.linalg.svd, full_matrices=False), jnp.nan_to_num(matrix))


def stack_triangular(upper: Array, rows: Array) -> Array:
    """The triangular factor of `upper` with `rows` below it."""
    return few_at_a_time(lambda a: jnp.linalg.qr(a, mode="r"), jnp.concatenate([upper, rows]))


@jax.custom_jvp
def inverse_cholesky(matrix: Array) -> Array:
    """The upper triangular `T` with `T @ T.T = inverse(matrix)`, or NaN if there is none."""
    return few_at_a_time(
        lambda one: _transposed_inverse(lax.linalg.cholesky(one, symmetrize_input=False)), matrix
    )


@inverse_cholesky.defjvp
def _inverse_cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = inverse_cholesky(*primals)
    change = cross(factor, matmul(tangents[0], factor))
    return factor, -matmul(factor, (jnp.triu(change) + jnp.triu(change, 1)) / 2)


def _transposed_inverse(lower: Array) -> Array:
    if len(lower) not in _INVERTED_BY_PRODUCTS:
        return _by_substitution(lower)
    return lax.platform_dependent(lower, cpu=_by_products, default=_by_substitution)


def _by_substitution(lower: Array) -> Array:
    identity = jnp.eye(len(lower), dtype=lower.dtype)
    return lax.linalg.triangular_solve(
        lower, identity, left_side=True, lower=True, transpose_a=True
    )


def _by_products(lower: Array) -> Array:
    """Invert diagonal blocks of size 1, 2, 4 and so on, each from its two halves."""
    size = len(lower)
    # Two indices first fall into one diagonal block at the level of their highest differing bit.
    apart = jnp.arange(size)[:, None] ^ jnp.arange(size)

    def double_blocks(level: Array, inverse: Array) -> Array:
        joining = jnp.where(apart >> level == 1, lower.T, 0)
        return inverse - matmul(matmul(inverse, joining), inverse)

    start = jnp.diag(1 / jnp.diagonal(lower))
    return lax.fori_loop(0, (size - 1).bit_length(), double_blocks, start)


def solve_small(matrix: Array, vector: Array) -> Array:
    """`jnp.linalg.solve`, for the few classes of one row."""
    if len(vector) == 1:
        return vector / matrix[0]
    inverse = few_at_a_time(jnp.linalg.inv, lax.stop_gradient(matrix))
    return lax.custom_linear_solve(
        partial(matmul, matrix),
        vector,
        solve=lambda _, b: matmul(inverse, b),
        transpose_solve=lambda _, b: cross(inverse, b),
    )
