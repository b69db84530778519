"""The products of a matrix that is not stored as dense rows."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.design.dense import Design


class TwoPassDesign(Design):
    """A subclass supplies `times` and `pull`, and the rest follows. It has no Gram matrix."""

    has_blocks = False
    can_take_rows = False

    def pull(self, response: Array, cell: Callable[[Array], Array] = lambda a: a) -> Array:
        """`cell(A).T @ response`."""
        raise NotImplementedError

    def sweep(
        self, theta: Array, respond: Callable[..., tuple[Array, Any]], weights: Array, *rows: Any
    ) -> tuple[Array, Array, Any]:
        z = self.times(theta)
        response, totals = respond(z, weights, *rows)
        return z, self.pull(response), totals

    def moments(self, weights: Array) -> tuple[Array, Array]:
        return self.pull(weights), self.pull(weights, jnp.square)
