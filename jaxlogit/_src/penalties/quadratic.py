"""A penalty by any positive semi-definite matrix."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.execution.running import is_readable
from jaxlogit._src.limits import MAX_ENTRIES, check_size
from jaxlogit._src.numerics.arrays import as_float, diagonal_of, epsilon, inner, matmul
from jaxlogit._src.numerics.factorizations import eigh
from jaxlogit._src.penalties.base import Penalty

_ROUNDING = 1e-5
"""The rounding in a float32 matrix with a unit diagonal, as a share of its largest row sum."""
_EXACT_BITS = 19
"""A matrix whose cells all leave float32's last four bits unused has not been rounded."""
_LEAST_EPSILONS = 32
"""Float64's own rounding of a matrix and of its eigenvalues stays within this many epsilons."""


@dataclass(frozen=True, eq=False)
class Quadratic(Penalty):
    """`coef @ matrix @ coef / 2`, for a positive semi-definite `(d, d)` matrix.

    With several classes, it is the sum over them. It smooths splines, ties neighbours in a graph,
    or is a Gaussian prior.

    >>> alike = Quadratic(1e3 * np.array([[1.0, -1.0], [-1.0, 1.0]]))
    >>> result = fit([[0.0, 1.0], [1.0, 0.0], [2.0, 1.0], [0.0, 2.0]], [0, 1, 1, 0], penalty=alike)
    >>> bool(abs(result.params.coef[0] - result.params.coef[1]) < 1e-3)
    True
    """

    matrix: Any = field(metadata={"static": False})

    convex = quadratic = True

    def __post_init__(self) -> None:
        if hasattr(self.matrix, "toarray"):
            remedy = "Write a `Penalty` whose `value` uses the sparse matrix."
            cells = math.prod(self.matrix.shape)
            check_size(cells, MAX_ENTRIES, "cells for `Quadratic`, which holds them all", remedy)
            object.__setattr__(self, "matrix", self.matrix.toarray())
        elif isinstance(self.matrix, list | tuple):
            library = np if is_readable(self.matrix) else jnp
            object.__setattr__(self, "matrix", library.asarray(self.matrix, float))

    def value(self, coef: Array) -> Array:
        return jnp.sum(coef * matmul(self.matrix, coef)) / 2

    def valid(self) -> Any:
        return (jnp.diagonal(self.matrix) >= 0).all()

    def check(self, features: int) -> None:
        if np.shape(self.matrix) != (features, features):
            raise ValueError(
                f"`Quadratic` needs a matrix of shape {(features, features)}, with a row for each "
                f"column of `X` and none for the intercept, not {np.shape(self.matrix)}."
            )
        if features and is_readable(self.matrix) and not _is_semi_definite(self.matrix):
            raise ValueError(
                "`Quadratic` needs a finite matrix with no negative eigenvalue, or the objective "
                "may have no minimum. For differences `D @ coef`, pass `D.T @ D`."
            )


@dataclass(frozen=True, eq=False)
class SplitQuadratic(Quadratic):
    """A `Quadratic` in the caller's dtype, beside what rounding has taken from its matrix."""

    remainder: ArrayLike = field(metadata={"static": False})

    def factored(self, platform: str) -> "FactoredQuadratic":
        matrix = as_float(self.matrix)
        like = matrix, matrix, matrix[0, :], matrix[0, 0]
        found = call(_root, matrix, self.remainder, like=like, x64=plan.has_float64(platform))
        return FactoredQuadratic(*found, matrix - lax.stop_gradient(matrix))


@dataclass(frozen=True, eq=False)
class FactoredQuadratic(Penalty):
    """A `Quadratic` as the sum of squares of `root @ coef`.

    Rounding gives a matrix's null space a curvature of either sign, which a large strength can
    make larger than the data's. A sum of squares has neither fault.
    """

    root: Array
    remainder: Array
    """What rounding to the caller's dtype has taken from the root."""
    weakest: Array
    """For each coefficient, the least curvature outside the null space."""
    tilt: Array
    """The angle by which rounding may have turned the null space."""
    change: Array
    """Zeros, which carry the matrix's derivative."""

    convex = quadratic = True

    def value(self, coef: Array) -> Array:
        rows = matmul(self.root + self.remainder, coef)
        return (inner(rows, rows) + inner(coef, matmul(self.change, coef))) / 2


def _root(_: Lanes, matrix: Array, remainder: Array) -> tuple[Array, Array, Array, Array]:
    """The fields of a `FactoredQuadratic`. The root is NaN if the matrix curves down."""
    stored = jnp.finfo(matrix.dtype)
    matrix = as_float(matrix) + as_float(remainder)

    def fits_in(bits: int) -> Array:
        return (lax.reduce_precision(matrix, jnp.finfo(matrix.dtype).nexp, bits) == matrix).all()

    single = np.finfo(np.float32)
    was_single = fits_in(single.nmant) & ~fits_in(_EXACT_BITS)
    resolution = jnp.where(was_single, single.eps, _LEAST_EPSILONS * np.finfo(np.float64).eps)
    # With a unit diagonal, blocks of very different strengths keep their digits.
    squares = diagonal_of(matrix)
    sizes = jnp.sqrt(jnp.where(squares > 0, squares, 1))
    unit = (matrix + matrix.T) / 2 / sizes / sizes[:, None]
    values, vectors = eigh(unit)
    # A negative eigenvalue shows how large the rounding of the positive ones can be.
    noise = jnp.maximum(jnp.maximum(resolution, epsilon()) * values[-1], -2 * values[0])
    kept = values > noise
    root = (vectors * jnp.sqrt(jnp.where(kept, values, 0))).T * (squares > 0) * sizes
    curves_down = values[0] < -2 * _ROUNDING * jnp.maximum(jnp.abs(unit).sum(axis=1).max(), 1)
    root = jnp.where(curves_down, np.nan, root)
    rounded = lax.reduce_precision(root, stored.nexp, stored.nmant)

    least = jnp.where(kept, values, 1).min()
    # The matrix's errors have mixed signs, so a tenth of their bound is ample. A solver that works
    # in the caller's dtype adds the root's own rounding.
    tilt = noise / least / 10 + stored.eps / jnp.sqrt(least)
    has_null_space = (~kept).sum() > (squares == 0).sum()
    return rounded, root - rounded, least * squares, jnp.where(has_null_space, tilt, 0)


def _is_semi_definite(matrix: ArrayLike) -> bool:
    matrix = np.asarray(matrix, float)
    if not np.isfinite(matrix).all():
        return False
    size = np.sqrt(np.abs(np.diagonal(matrix)))
    size = np.where(size > 0, size, 1e-100)
    unit = (matrix + matrix.T) / 2 / size / size[:, None]
    slack = _ROUNDING * np.clip(np.abs(unit).sum(axis=1).max(), 1, len(unit))
    try:
        np.linalg.cholesky(unit + slack * np.eye(len(unit)))
    except np.linalg.LinAlgError:
        return False
    return True
