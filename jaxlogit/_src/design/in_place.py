"""A dense X that is read where it lies, which spares a fit the centred copy of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.basics.lanes import range_over_lanes
from jaxlogit._src.design.dense import Design

_CELLS = range(2**20, 2**24)
"""Below these sizes the copy is cheap. Above them, blocks save a second read from memory."""


def in_place_if_quicker(design: Design) -> Design:
    """For passes that give one logit a row."""
    if type(design) is not Design or design.X.size not in _CELLS:
        return design
    shifted = jnp.any(design.shift != 0)
    # With one answer for all lanes, a `vmap` runs one branch.
    shifted = range_over_lanes(shifted, shifted)[1]
    return InPlace(design.X, design.shift, design.scale, design.intercept, shifted)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InPlace(Design):
    shifted: Array
    """Whether some column has a shift, so that X is centred after all."""

    def take(self, rows: Array | np.ndarray) -> Design:
        return Design(self.X, self.shift, self.scale, self.intercept).take(rows)

    def sweep(
        self, theta: Array, respond: Callable[..., tuple[Array, Any]], weights: Array, *rows: Any
    ) -> tuple[Array, Array, Any]:
        def over_rows(kernel: Callable[..., Any]) -> Any:
            return kernel(self.X, weights, *rows)

        return lax.cond(
            self.shifted,
            partial(super().sweep, theta, respond, weights, *rows),
            partial(self._sweep_with, over_rows, theta, respond),
        )
