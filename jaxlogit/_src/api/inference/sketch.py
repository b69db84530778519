"""What a table keeps of its data, so that nesting can be checked without the data.

Each row is multiplied by a fixed random number and added to one of a few buckets, both chosen by
its position. That is linear, so a combination of columns stays that combination. Where the rows of
two tables are in different orders, their columns are matched by moments instead.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.numerics.arrays import cross, divide, epsilon, matmul, norm
from jaxlogit._src.numerics.factorizations import solve_small, stack_triangular
from jaxlogit._src.numerics.matrices.design import Design
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.models.base import Model

_FEWEST_BUCKETS, _MOST_BUCKETS = 32, 512
"""Both are powers of two, so that a sketch can be folded into fewer buckets.

Each lane stores `_MOST_BUCKETS` numbers, so it cannot be large. With as many columns as buckets,
any vector is in their span and the test tells nothing.
"""
_TOLERANCE = 1e-4
"""The tolerance, as a share of a column's range.

It allows for digits lost in a text file, which barely move a deviance.
"""
_ROUNDINGS = 8
"""How many rounding errors are allowed for: those of X, of its shift and of the sums."""


class Sketch(NamedTuple):
    """A random projection of a table's data, in shapes that do not depend on the number of rows.

    The columns are scaled to a mean square of 1.
    """

    columns: Array
    """Each column's sketch, which is zero for an aliased column.

    There are at least twice as many buckets as columns, up to `_MOST_BUCKETS`.
    """
    mixture: Array
    """The sketch of a random combination of the columns plus the offset, in `_MOST_BUCKETS`."""
    offset: Array
    """The offset's sketch, in as many buckets as `columns`."""
    outcomes: Array
    """The sketch of each class's weighted labels, in `_FEWEST_BUCKETS`."""
    coarseness: Array
    """How many times larger each column was before its shift. Its rounding error grows alike."""
    digest: Array
    """A hash of the labels, weights and offsets that does not depend on the order of the rows."""
    moments: Array
    """Each column's mean, standard deviation and covariance with each class, in its own units."""


def sketch_of(model: Model, inputs: Inputs, design: Design) -> Sketch:
    design = lax.stop_gradient(design)
    y, weights, offset = lax.stop_gradient((inputs.y, inputs.weights, inputs.offset))
    weights, targets = jnp.ones(len(y)) if weights is None else weights, model._class_targets(y)
    offset = jnp.zeros(len(y)) if offset is None else offset
    if offset.ndim == 2:
        offset = _mixed(offset[:, 1:] - offset[:, :1])
    shares, bits = weights / weights.sum(), _scrambled(jnp.arange(1, len(y) + 1, dtype=jnp.uint32))
    per_row = jnp.column_stack([offset, targets])
    bucketed = _bucketed(per_row, shares, bits)
    columns, squares, by_class = _of_columns(design.matrix, shares, bits, targets)
    scale, shift = design.per_column(design.scale, 1.0), design.per_column(design.shift)
    unit, mean = divide(1.0, jnp.sqrt(squares)), by_class.sum(axis=1)
    columns = columns * unit[None]
    covariances = by_class - mean[:, None] * cross(shares, targets)[None]
    # A constant column's computed variance is only rounding, which the square root would magnify.
    deviation = jnp.sqrt(jnp.where(squares - mean**2 > _TOLERANCE * squares, squares - mean**2, 0))
    buckets = _buckets_for(design.width)
    return Sketch(
        _folded(columns, buckets),
        _mixed(columns) + bucketed[:, 0],
        _folded(bucketed[:, 0], buckets),
        _folded(bucketed[:, 1:], _FEWEST_BUCKETS),
        jnp.where(unit > 0, 1 + jnp.abs(shift * scale) * unit, 0),
        _digest(weights, per_row),
        jnp.column_stack([mean + shift * scale, deviation, covariances]) / scale[:, None],
    )


def _buckets_for(width: int) -> int:
    return min(max(1 << (2 * width - 1).bit_length(), _FEWEST_BUCKETS), _MOST_BUCKETS)


def unpadded(sketch: Sketch, width: int) -> Sketch:
    """The sketch of the first `width` columns, given that the others are padding of zeros."""
    sketch, buckets = jax.device_get(sketch), _buckets_for(width)
    return sketch._replace(
        columns=_folded(sketch.columns[:, :width], buckets),
        offset=_folded(sketch.offset, buckets),
        coarseness=sketch.coarseness[:width],
        moments=sketch.moments[:width],
    )


def _folded(buckets: Array, count: int) -> Array:
    return buckets.reshape(-1, count, *buckets.shape[1:]).sum(axis=0)


def _mixed(columns: Array) -> Array:
    factors = np.random.default_rng(0).uniform(0.5, 1.5, columns.shape[1])
    return matmul(columns, jnp.asarray(factors, columns.dtype))


def _scrambled(bits: Array) -> Array:
    """An integer hash of shifts and odd multipliers, after which each bit depends on all others."""
    for multiplier in (0x9E3779B1, 0x85EBCA6B):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    return bits ^ (bits >> 15)


def _digest(weights: Array, values: Array) -> Array:
    """Hash the rows and sum the hashes as integers, which is exact in any order.

    A whole weight counts as that many repeats of its row.
    """
    whole = (weights == jnp.round(weights)) & (weights < 2.0**31)
    values = jnp.column_stack([values, jnp.where(whole, 0, weights)]).astype(jnp.float32)
    bits = jnp.where(values == 0, 0, lax.bitcast_convert_type(values, jnp.uint32))
    places = _scrambled(jnp.arange(1, values.shape[1] + 1, dtype=jnp.uint32))
    total = partial(jnp.sum, dtype=jnp.uint32)
    rows = _scrambled(total(_scrambled(bits + places[None]), axis=1))
    return total(rows * jnp.where(whole, weights, 1).astype(jnp.uint32))


def _bucketed(values: Array, shares: Array, bits: Array) -> Array:
    """A row's low `bits` pick its bucket, and the high ones a factor of mean 0 and variance 1."""
    factors = ((bits >> 16).astype(shares.dtype) / 2**16 - 0.5) * 12**0.5
    scaled = values * (jnp.sqrt(shares) * factors)[:, None]
    return jax.ops.segment_sum(scaled, (bits % _MOST_BUCKETS).astype(jnp.int32), _MOST_BUCKETS)


def _of_columns(
    matrix: Any, shares: Array, bits: Array, targets: Array
) -> tuple[Array, Array, Array]:
    """Each column's sketch, its mean square, and its weighted total within each class."""

    def of_block(block: Array, shares: Array, bits: Array, targets: Array) -> tuple[Array, ...]:
        by_class = cross(block, shares[:, None] * targets)
        return _bucketed(block, shares, bits), cross(shares, block * block), by_class

    rows = shares, bits, targets
    if matrix.has_blocks:
        return matrix.total(of_block, *rows)
    buckets, squares, by_class = matrix.each_column(lambda a: of_block(a[:, None], *rows))
    return buckets[..., 0].T, squares[:, 0], by_class[:, 0]


def compare(reduced: Sketch, full: Sketch) -> tuple[Array, Array]:
    """Whether the outcomes are the same and whether the models are nested, over any lanes."""

    def one_pair(*leaves: Array) -> tuple[Array, Array]:
        reduced, full = Sketch(*leaves[: len(leaves) // 2]), Sketch(*leaves[len(leaves) // 2 :])
        in_step = norm(reduced.outcomes - full.outcomes) < _TOLERANCE * norm(full.outcomes)
        nested = lax.cond(
            in_step, partial(_spans, full, reduced), partial(_has_twins, full, reduced)
        )
        return in_step | (reduced.digest == full.digest), nested

    axes = "(b{0},p{0}),(most),(b{0}),(fewest,k),(p{0}),(),(p{0},m)"
    signature = f"{axes.format(0)},{axes.format(1)}->(),()"
    return jnp.vectorize(one_pair, signature=signature)(*reduced, *full)


def _spans(full: Sketch, reduced: Sketch) -> Array:
    """Whether the columns of `full` span those of `reduced`, and the difference of the offsets."""
    buckets, width = full.columns.shape
    if width >= buckets:
        return jnp.asarray(True)
    target = _folded(reduced.mixture, buckets) - full.offset
    # This is least squares by QR. A ridge of one rounding error keeps an aliased column's
    # coefficient at zero.
    ridge = epsilon() * jnp.eye(width, width + 1)
    upper = stack_triangular(ridge, jnp.column_stack([full.columns, target]))
    shares = solve_small(upper[:-1, :-1], upper[:-1, -1])
    offsets = norm(reduced.offset) + norm(full.offset)
    sizes = norm(reduced.coarseness) + norm(shares * full.coarseness) + offsets
    return jnp.abs(upper[-1, -1]) <= _TOLERANCE * (1 + offsets) + _ROUNDINGS * epsilon() * sizes


def _has_twins(full: Sketch, reduced: Sketch) -> Array:
    """Whether `full` has a column with the moments of each column of `reduced`."""
    mean, deviation = jnp.abs(reduced.moments[:, 0]), reduced.moments[:, 1]
    reach = jnp.hypot(mean, deviation) / jnp.maximum(reduced.coarseness, 1)
    allowed = _TOLERANCE * reach + _ROUNDINGS * epsilon() * mean
    distance = jnp.abs(reduced.moments[:, None] - full.moments[None]).max(axis=2)
    return (distance.min(axis=1) <= allowed).all()
