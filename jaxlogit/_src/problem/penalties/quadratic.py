"""A penalty by any positive semi-definite matrix."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
from jaxlogit._src.problem.penalties.base import Penalty

_ROUNDING = 1e-5
"""The rounding in a float32 matrix with a unit diagonal, as a share of its largest row sum."""
_EXACT_BITS = 19
"""A matrix whose cells all leave float32's last four bits unused has not been rounded."""
_APART = 6
"""A null space's eigenvalues lie this factor below the next. A spline's own are closer together."""
_CLEARLY_APART = 16
"""A spline's two least eigenvalues differ by less: by 8 for second differences, 13 for fourth."""
_LEAST_EPSILONS = 32
"""Float64's own rounding of a matrix and of its eigenvalues stays within this many epsilons."""
_BOUND_OVER_LIKELY = 10
"""A matrix's errors have mixed signs, so a tenth of their bound is ample."""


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
    resolution: ArrayLike = field(metadata={"static": False})
    """The epsilon of the dtype in which the matrix was given."""

    def value(self, coef: Array) -> Array:
        # The product cancels, so it is taken in float64. The other terms are zero, and only carry
        # the derivatives.
        matrix, fixed = as_float(self.matrix), lax.stop_gradient(coef)
        slope = call(_product, matrix, self.remainder, coef, like=coef, x64=True)
        move, change = coef - fixed, matrix - lax.stop_gradient(matrix)
        curved = inner(move, matmul(lax.stop_gradient(matrix), move))
        return inner(fixed / 2 + move, slope) + (curved + inner(coef, matmul(change, coef))) / 2

    def factored(self, platform: str) -> "FactoredQuadratic":
        matrix, has_float64 = as_float(self.matrix), plan.has_float64(platform)
        row = matrix[0, :]
        like = _Factors(matrix, matrix, matrix, row, row, row[0], row)
        found = call(_factors, matrix, self.remainder, self.resolution, like=like, x64=has_float64)
        change = matrix - lax.stop_gradient(matrix)
        return FactoredQuadratic(found, (change + change.T) / 2)


def _product(_: Lanes, matrix: Array, remainder: Array, coef: Array) -> Array:
    matrix = as_float(matrix) + as_float(remainder)
    return matmul(matrix + matrix.T, as_float(coef)) / 2


class _Factors(NamedTuple):
    root: Array
    remainder: Array
    """What rounding to the caller's dtype has taken from the root."""
    projection: Array
    """It takes out of `coef` the part whose derivative would be only rounding."""
    weakest: Array
    """For each coefficient, the least curvature outside the null space."""
    doubt: Array
    """For each coefficient, the curvature that rounding may have added to the smoothest curves."""
    tilt: Array
    """The angle by which rounding may have turned the null space."""
    unresolved: Array
    """For each coefficient, the curvature that may be real or rounding, if the rank is unclear."""


@dataclass(frozen=True, eq=False)
class FactoredQuadratic(Penalty):
    """A `Quadratic` as the sum of squares of `root @ coef`.

    Rounding gives a matrix's null space a curvature of either sign, which a large strength can
    make larger than the data's. A sum of squares has neither fault.
    """

    factors: _Factors
    change: Array
    """Zeros, which carry the matrix's derivative."""

    convex = quadratic = True

    def value(self, coef: Array) -> Array:
        root, remainder, projection, *_ = self.factors
        rows, penalized = matmul(root + remainder, coef), matmul(projection, coef)
        # This is `coef @ change @ coef / 2`, less the null space's product with itself.
        return inner(rows, rows) / 2 + inner(penalized, matmul(self.change, coef - penalized / 2))


def _factors(_: Lanes, matrix: Array, remainder: Array, resolution: Array) -> _Factors:
    """The root is NaN if the matrix curves down."""
    stored = jnp.finfo(matrix.dtype)
    matrix = as_float(matrix) + as_float(remainder)
    is_exact = (lax.reduce_precision(matrix, stored.nexp, _EXACT_BITS) == matrix).all()
    finest = max(_LEAST_EPSILONS * float(np.finfo(np.float64).eps), epsilon())
    # With a unit diagonal, blocks of very different strengths keep their digits.
    squares = diagonal_of(matrix)
    sizes = jnp.sqrt(jnp.where(squares > 0, squares, 1))
    unit = (matrix + matrix.T) / 2 / sizes / sizes[:, None]
    values, vectors = eigh(unit)
    noise = jnp.maximum(jnp.where(is_exact, 0, as_float(resolution)), finest) * values[-1]
    # A negative eigenvalue shows how large the rounding of the positive ones can be.
    noise = jnp.maximum(noise, -2 * values[0])
    # Where small eigenvalues run on into the rest, some are real, and all are kept as they are.
    following = jnp.append(values[1:], np.inf)
    stands_apart = following >= _APART * jnp.maximum(values, -values[0])
    is_last_small = (values <= noise) & (following > noise)
    runs_on = (is_last_small & ~stands_apart).any()
    last_null = jnp.where((values <= noise) & stands_apart, values, 0).max()
    kept = values > jnp.maximum(last_null, finest * values[-1])

    root = (vectors * jnp.sqrt(jnp.where(kept, values, 0))).T * (squares > 0) * sizes
    curves_down = values[0] < -2 * _ROUNDING * jnp.maximum(jnp.abs(unit).sum(axis=1).max(), 1)
    root = jnp.where(curves_down, np.nan, root)
    rounded = lax.reduce_precision(root, stored.nexp, stored.nmant)

    projection = jnp.eye(len(matrix))
    if stored.dtype == np.float32:
        null = vectors * ~kept * (squares > 0)[:, None]
        projection -= matmul(null / sizes[:, None], null.T * sizes)

    least = jnp.where(kept, values, 1).min()
    # A solver that works in the caller's dtype adds the root's own rounding.
    tilt = noise / least / _BOUND_OVER_LIKELY + stored.eps / jnp.sqrt(least)
    tilt = jnp.where((~kept).sum() > (squares == 0).sum(), tilt, 0)
    doubt = jnp.where(runs_on, noise / _BOUND_OVER_LIKELY, 0) * squares
    # A fit can spare a curvature that small, but an evidence depends on the exact rank.
    may_be_real = following < _CLEARLY_APART * (values - jnp.minimum(values[0], 0))
    unresolved = jnp.where((is_last_small & may_be_real).any(), noise, 0) * squares
    return _Factors(rounded, root - rounded, projection, least * squares, doubt, tilt, unresolved)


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
