"""The working matrix `A = [1, (X - shift) * scale]`. Its products are in the dtype in force."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution import plan
from jaxlogit._src.numerics.arrays import along_rows, epsilon, matmul

Cell = Callable[[Array], Array]
"""A function applied to each entry of A. It must fix 0 and 1, and be multiplicative."""
Respond = Callable[..., tuple[Array, PyTree]]
"""Maps `(z, weights, *rows)` to a value for each row and totals, both linear in the weights."""


def unchanged(a: Array) -> Array:
    return a


def square(a: Array) -> Array:
    """The square, capped so that a no-data value in a row of zero weight counts for nothing."""
    return jnp.minimum(a * a, jnp.finfo(a.dtype).max / 2**10)


def rounding_variance(mean: Array) -> Array:
    """The variance that a few roundings could give to a constant column of this `mean`."""
    return (4 * epsilon() * mean) ** 2


class Matrix:
    """A subclass gives its `shape` and two products."""

    has_blocks = False
    """Whether it is a `Dense`, with a Gram matrix."""
    can_take_rows = False
    levels: tuple[int, ...] = ()
    """Its last columns belong to factors with so many levels."""

    if TYPE_CHECKING:  # at run time, a subclass's field would take this property for its default

        @property
        def platform(self) -> str: ...

    @property
    def shape(self) -> tuple[int, int]:
        raise NotImplementedError

    @property
    def entries(self) -> int:
        """How many numbers a product reads."""
        raise NotImplementedError

    def times(self, theta: Array, cell: Cell = unchanged) -> Array:
        """`cell(A) @ theta`."""
        raise NotImplementedError

    def transpose_times(self, response: Array, cell: Cell = unchanged) -> Array:
        """`cell(A).T @ response`."""
        raise NotImplementedError

    def sweep(self, theta: Array, respond: Respond, *rows: PyTree) -> tuple[Array, PyTree]:
        """`A.T @ r` and the totals of `r, totals = respond(A @ theta, *rows)`: one pass."""
        response, totals = respond(self.times(theta), *rows)
        return self.transpose_times(response), totals

    def moments(self, weights: Array, cell: Cell = unchanged) -> tuple[Array, Array]:
        """`B.T @ weights` and `(B**2).T @ weights`, for `B = cell(A)`."""
        first = self.transpose_times(weights, cell)
        return first, self.transpose_times(weights, lambda a: square(cell(a)))

    def column_variance(self, weights: Array) -> Array:
        """The variance of each column of A, under weights that sum to 1; exactly 0 if constant."""
        raise NotImplementedError

    def masked(self, kept: Array) -> "Matrix":
        """The same matrix with zeros in the columns that are not `kept`."""
        return Masked(self, kept)

    def each_column(
        self, function: Callable[[Array], PyTree], basis: Array | None = None
    ) -> PyTree:
        """`function` of each column of `A @ basis`, a few at a time, along a new first axis."""
        rows, width = self.shape
        vectors = jnp.eye(width) if basis is None else basis.T
        at_once = plan.products_at_once(rows, len(vectors), False)
        return lax.map(lambda vector: function(self.times(vector)), vectors, batch_size=at_once)

    def gram(self, weights: Array, basis: Array | None = None) -> Array:
        """`B.T @ diag(weights) @ B`, for `B = A @ basis`."""
        images = self.each_column(lambda column: self.transpose_times(weights * column), basis)
        found = images if basis is None else matmul(images, basis)
        return (found + found.T) / 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Masked(Matrix):
    """Another matrix, used only through whole products, with zeros in the columns not `kept`."""

    inner: Matrix
    kept: Array | None = None

    @property
    def platform(self) -> str:
        return self.inner.platform

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape

    @property
    def entries(self) -> int:
        return self.inner.entries

    def _mask(self, a: Array) -> Array:
        return a if self.kept is None else along_rows(self.kept, a) * a

    def times(self, theta: Array, cell: Cell = unchanged) -> Array:
        return self.inner.times(self._mask(theta), cell)

    def transpose_times(self, response: Array, cell: Cell = unchanged) -> Array:
        return self._mask(self.inner.transpose_times(response, cell))


def split(theta: Array, scale: Array | None, intercept: bool) -> tuple[Array, Array | int]:
    """Split the intercept off `theta`, since padding a block costs more than a pass."""
    coef = theta[int(intercept) :]
    return coef if scale is None else coef * along_rows(scale, coef), theta[0] if intercept else 0


def join(first: Array, others: Array, scale: Array | None, intercept: bool) -> Array:
    """The transpose of `split`: scale the features' entries, and put the intercept's `first`."""
    others = others if scale is None else others * along_rows(scale, others)
    return jnp.concatenate([first[None], others]) if intercept else others
