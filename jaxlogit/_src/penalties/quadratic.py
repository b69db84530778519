"""A penalty by any positive semi-definite matrix."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlogit._src.execution.running import is_readable
from jaxlogit._src.limits import MAX_ENTRIES, check_size
from jaxlogit._src.numerics.arrays import matmul
from jaxlogit._src.penalties.base import Penalty

_ROUNDING = 1e-5
"""The rounding in a float32 matrix with a unit diagonal, as a share of its largest row sum."""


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
