"""A few columns of a design, copied out so that products with them are cheap."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import cross, matmul
from jaxlogit._src.design.dense import Design
from jaxlogit._src.design.two_pass import TwoPassDesign

BAND = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Columns(TwoPassDesign):
    """Working columns, stored as `X[band, column, row]`. Only the first `bands` are read.

    So one compiled program costs in proportion to the columns in use, however few they are.
    """

    bands: Array

    @classmethod
    def of(cls, design: Design, chosen: Array, count: Array) -> "Columns":
        """The first `count` of the `chosen` columns of A, of which any intercept is the first."""
        first, bands = int(design.intercept), -(-count // BAND)
        used, features = jnp.arange(len(chosen)) < count, jnp.maximum(chosen - first, 0)
        shift, scale = used * design.shift[features], design.scale[features]

        def copy_band(i: Array, stored: Array) -> Array:
            columns, is_intercept, its_shift, its_scale = (
                a.reshape(-1, BAND)[i] for a in (features, chosen < first, shift, used * scale)
            )
            x = design.X.at[:, columns].get(mode="promise_in_bounds")
            return stored.at[i].set(jnp.where(is_intercept, 1, (x - its_shift) * its_scale).T)

        empty = jnp.zeros((len(chosen) // BAND, BAND, design.n_rows), scale.dtype)
        stored = lax.fori_loop(0, bands, copy_band, empty)
        return cls(stored, shift[first:], scale[first:], design.intercept, bands)

    @property
    def n_rows(self) -> int:
        return self.X.shape[2]

    def times(self, theta: Array, cell: Callable[[Array], Array] = lambda a: a) -> Array:
        parts = theta.reshape(-1, BAND, *theta.shape[1:])
        zeros = jnp.zeros((self.n_rows, *theta.shape[1:]), theta.dtype)
        return lax.fori_loop(
            0, self.bands, lambda i, z: z + cross(cell(self.X[i]), parts[i]), zeros
        )

    def pull(self, response: Array, cell: Callable[[Array], Array] = lambda a: a) -> Array:
        def band(i: Array, pulled: Array) -> Array:
            return pulled.at[i].set(matmul(cell(self.X[i]), response), mode="promise_in_bounds")

        zeros = jnp.zeros((*self.X.shape[:2], *response.shape[1:]), response.dtype)
        return lax.fori_loop(0, self.bands, band, zeros).reshape(-1, *response.shape[1:])
