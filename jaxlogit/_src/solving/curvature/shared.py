"""One basis for every class and every lane, in which each keeps a diagonal of its own.

The basis diagonalizes the unweighted Gram matrix and the penalty together. It is built once, and
under `vmap` it has no lane axis.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import largest_over_lanes, only_if
from jaxlogit._src.numerics.arrays import (
    along_rows,
    by_row,
    cross,
    diagonal_matrix,
    divide,
    matmul,
    real,
    transposed,
)
from jaxlogit._src.numerics.factorizations import eigh
from jaxlogit._src.numerics.matrices.whitening import damped_factor
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solving.curvature.base import Builder, Preconditioner
from jaxlogit._src.solving.curvature.diagonal import Diagonal

_TYPICAL_VARIANCE = 0.05
"""`p * (1 - p)` of a row that is fitted well. It only weighs the data against the penalty."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SharedBasis(Preconditioner):
    basis: Array
    inverse: Array
    """1 over the curvature along each of its vectors."""
    columns: Diagonal
    """The lane's own diagonal, which covers what the basis hides: outliers and masked rows."""
    present: Array
    """The columns that the lane has rows of. The basis would move the others along with them."""

    def solve(self, r: Array) -> Array:
        along = transposed(cross(self.present * r, self.basis))
        step = self.present * matmul(self.basis, self.inverse * along)
        return self.columns.centre(step) + self.columns.solve(r) / jnp.where(
            self.present, len(r), 1
        )

    def by_columns(self, r: Array) -> Array:
        return self.columns.solve(r)


def shared(objective: Objective, lanes: int) -> Builder:
    design, l2 = objective.design, objective.penalty.l2
    usable = jnp.isfinite(l2) & (l2 >= 0)
    most = largest_over_lanes(jnp.where(usable, l2, 0))
    least = jnp.minimum(-largest_over_lanes(jnp.where(usable, -l2, -np.inf)), most)
    even = real(_TYPICAL_VARIANCE / design.n_rows)
    whitened = damped_factor(design.gram(even) + diagonal_matrix(least))

    def diagonalized() -> Array:
        return matmul(whitened, eigh(cross(whitened, most[:, None] * whitened))[1])

    if plan.affords_eigenvectors(lanes * objective.work, design.width):
        basis = diagonalized()
    else:  # Where all have one penalty, whitening alone comes near.
        basis = only_if((least < most).any(), diagonalized, whitened)

    squared = basis**2
    ridge = matmul(l2, squared)
    # What is not penalty is data. Rounding bounds it below. Aliased directions get none.
    data = jnp.maximum((basis != 0).any(axis=0) - matmul(least, squared), 1e-6) / _TYPICAL_VARIANCE

    def build(point: Point) -> Preconditioner:
        moments = objective.moments_at(point)
        spread, held = along_rows(data, point.theta) * moments[0], along_rows(ridge, point.theta)
        present = along_rows(by_row(moments[2]) > 0, point.theta)
        return SharedBasis(
            basis, divide(1, spread + held), Diagonal.of(objective, moments), present
        )

    return build
