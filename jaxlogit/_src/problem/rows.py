"""What follows from each row's logits: its loss, slope and curvature. Nothing here reads X."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution.blocks import row_map
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.execution.user_code import traced_once_a_shape
from jaxlogit._src.numerics.arrays import along_rows
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.models.links import across_classes

CurvatureMethod = Callable[[Model, Array, Array], PyTree]
"""`Model._curvature`, or one that gives the same form."""


class Rows(NamedTuple):
    """What each row has beside its features."""

    weights: Array
    """Each row's share of the total weight. They sum to 1."""
    y: Array
    offset: Array | None


class RowSummary(NamedTuple):
    """All that a solver needs to know of the `Rows`."""

    valid: Array
    weight: Array
    """The total weight, before the weights were scaled to sum to 1."""
    labels: Array
    """The labels' summary, from `Model._summarize`."""
    mean_offset: Array | None


class Curvature(NamedTuple):
    """The rows' weighted Hessians in logit space."""

    variance: Array
    """The diagonal of each row's Hessian."""
    total: Array
    """The trace of each row's Hessian."""
    factors: tuple[Array, Array | None]
    """A weight for each row and, unless the model is `_elementwise`, its own `_curvature`."""


_add = row_map(jnp.add)


def add_offset(z: Array, offset: Array | None) -> Array:
    return z if offset is None else _add(z, offset)


def row_logits(model: Model, product: Array, rows: Rows) -> Array:
    """The logits with the offset added. A row of no weight gets 0 where its loss would overflow."""
    z = add_offset(product, rows.offset)
    return _tamed(model, z, rows.weights, rows.y) if model._overflows else z


@row_map
def _tamed(model: Model, z: Array, weights: Array | None, y: Array) -> Array:
    if weights is None:
        return z
    # Squares of the slope must be finite too.
    finite = jnp.abs(lax.stop_gradient(model).loss(*lax.stop_gradient((z, y)))) < 1e15
    return jnp.where(along_rows((weights > 0) | finite, z), z, 0)


@traced_once_a_shape
def slopes_and_loss(
    model: Model, z: Array, weights: Array, y: Array, offset: Array | None
) -> tuple[Array, Array]:
    def mean_loss(z: Array) -> Array:
        z = row_logits(model, z, Rows(weights, y, offset))
        return jnp.sum(model._weighted_losses(z, weights, y))

    value, slope = jax.value_and_grad(mean_loss)(z)
    return slope, value


def respond_to_move(model: Model, dz: Array, weights: Array, own: PyTree) -> tuple[Array, None]:
    """How the weighted slopes follow a move of the logits, from a `Curvature`'s `factors`."""
    return along_rows(weights, dz) * (dz if own is None else model._hessian_times(own, dz)), None


def curvature_of_rows(model: Model, z: Array, rows: Rows, method: CurvatureMethod) -> Curvature:
    """The rows' weighted Hessians at the logits `z`, by one of the model's methods."""
    found = _row_curvatures(model, z, rows.weights, rows.y, Static(method))
    variance = found[0]
    total = found[1] if model.logit_shape else variance
    factors = (variance, None) if model._elementwise else (rows.weights, found[2])
    return Curvature(variance, total, factors)


@row_map
@traced_once_a_shape
def _row_curvatures(
    model: Model, z: Array, weights: Array, y: Array, method: Static[CurvatureMethod]
) -> tuple[Array, Array | None, PyTree]:
    own = method.value(model, z, model._targets(y))
    variance = along_rows(weights, z) * model._variance(own)
    return variance, across_classes(jnp.add, variance)[:, 0] if z.ndim == 2 else None, own
