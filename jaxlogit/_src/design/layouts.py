"""Two ways to hold a dense X that spare each pass the centring of its blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.basics.arrays import matmul
from jaxlogit._src.basics.lanes import range_over_lanes
from jaxlogit._src.design.dense import Design, finite_square

_MIN_IN_PLACE_CELLS = 2**20
_HARMLESS_SHIFT = 4
"""In units of a column's range. Leaving it in costs about two bits."""
_MIN_COPIED_COLUMNS = 128
_MAX_COPIED_ROWS = 2**16
_MAX_COPIED_CELLS = 2**24


def for_many_passes(design: Design, many_logits: bool) -> Design:
    """`many_logits`: each pass serves several classes or lanes."""
    if type(design) is not Design:
        return design
    n, d = design.X.shape
    if not many_logits:
        return InPlace.of(design) if n * d >= _MIN_IN_PLACE_CELLS else design
    fits = n <= _MAX_COPIED_ROWS and n * d <= _MAX_COPIED_CELLS
    pays = d >= _MIN_COPIED_COLUMNS and jax.default_backend() == "cpu"
    return Copied.of(design) if fits and pays else design


@dataclass(frozen=True)
class _Layout(Design):
    def take(self, rows: Array | np.ndarray) -> Design:
        return Design(self.X, self.shift, self.scale, self.intercept).take(rows)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InPlace(_Layout):
    """X is read where it lies, unless some column is far from zero for its range."""

    shifted: Array

    @classmethod
    def of(cls, design: Design) -> "InPlace":
        far = jnp.any(jnp.abs(design.shift * design.scale) > _HARMLESS_SHIFT)
        # With one answer for all lanes, a `vmap` runs one branch.
        far = range_over_lanes(far, far)[1]
        return cls(design.X, jnp.where(far, design.shift, 0), design.scale, design.intercept, far)

    def sweep(
        self, theta: Array, respond: Callable[..., tuple[Array, Any]], weights: Array, *rows: Any
    ) -> tuple[Array, Array, Any]:
        arguments: Any = theta, respond, weights, *rows
        return lax.cond(
            self.shifted,
            partial(super().sweep, *arguments),
            partial(self._sweep_centred, self.X, *arguments),
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Copied(_Layout):
    """X is centred once, and stored both ways: a CPU is slow to multiply by a transpose."""

    centred: Array
    transposed: Array

    @classmethod
    def of(cls, design: Design) -> "Copied":
        centred = design.X - design.shift
        copies = lax.optimization_barrier((centred, centred.T))
        return cls(design.X, design.shift, design.scale, design.intercept, *copies)

    def sweep(
        self, theta: Array, respond: Callable[..., tuple[Array, Any]], weights: Array, *rows: Any
    ) -> tuple[Array, Array, Any]:
        return self._sweep_centred(self.centred, theta, respond, weights, *rows)

    def _pull_centred(self, centred: Array, response: Array) -> Array:
        return matmul(self.transposed, response)

    def moments(self, weights: Array) -> tuple[Array, Array]:
        squares = finite_square(self.transposed * self.scale[:, None])
        total = weights.sum(axis=0)
        first = self._join(total, matmul(self.transposed, weights), self.scale)
        return first, self._join(total, matmul(squares, weights), jnp.ones_like(self.scale))
