"""One basis for every class and every lane, in which each keeps a diagonal of its own.

The basis diagonalizes the unweighted Gram matrix and the penalty together. It is built once, and
under `vmap` it has no lane axis.
"""

from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import along_rows, divide
from jaxlogit._src.basics.factorizations import eigh
from jaxlogit._src.curvature.base import Builder, Preconditioner
from jaxlogit._src.curvature.diagonal import Diagonal
from jaxlogit._src.design.whitening import whiten
from jaxlogit._src.execution.control import range_over_lanes
from jaxlogit._src.execution.kernels import Found, cheap_kernel
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.running import place
from jaxlogit._src.problem.objective import Objective, Point

_TYPICAL_VARIANCE = 0.05
"""`p * (1 - p)` of a row that is fitted well. It only weighs the data against the penalty."""
_TRUST = 1e-4
"""Of the typical row's curvature, the share that the bound counts on in any direction."""


@cheap_kernel
def _length(basis: Array, r: Array, units: Array) -> Found:
    rotated = xp.cross(r, basis).T
    return Found(sums=xp.inner(rotated, units * rotated))


@cheap_kernel
def _rescale(basis: Array, r: Array, units: Array) -> Found:
    return Found(sums=xp.matmul(basis, units * xp.cross(r, basis).T))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SharedBasis(Preconditioner):
    basis: Array
    """If it is large, it is kept on the device, whose threads then multiply by it."""
    likely: Array
    """1 over the curvature along each of its vectors."""
    cautious: Array
    columns: Diagonal
    """The lane's own, which covers what the basis hides: wild cells and masked rows."""

    def solve(self, r: Array) -> Array:
        step = _rescale(self.basis, r, self.likely).sums
        return self.columns.centre(step) + self.columns.solve(r) / len(r)

    def bound(self, r: Array) -> Array:
        return xp.maximum(_length(self.basis, r, self.cautious).sums / 2, self.columns.bound(r))

    def by_columns(self, r: Array) -> Array:
        return self.columns.solve(r)


def shared(objective: Objective) -> Builder:
    design, l2 = objective.design, objective.penalty.l2
    usable = xp.isfinite(l2) & (l2 >= 0)
    least, most = range_over_lanes(xp.where(usable, l2, np.inf), xp.where(usable, l2, 0))
    least = xp.minimum(least, most)
    even = xp.real(_TYPICAL_VARIANCE / design.n_rows)
    whitened = whiten(partial(design.gram, even), least, design.gram(even)).vectors
    basis = xp.matmul(whitened, eigh(xp.cross(whitened, most[:, None] * whitened))[1])

    squared = basis**2
    ridge = xp.matmul(l2, squared)
    # What is not penalty is data. Rounding sets the floor, and aliased directions keep nothing.
    data = (
        xp.maximum((basis != 0).any(axis=0) - xp.matmul(least, squared), 1e-6) / _TYPICAL_VARIANCE
    )
    placed = place(basis)

    def build(point: Point) -> Preconditioner:
        moments = objective.moments_at(point)
        spread, held = along_rows(data, point.theta) * moments[0], along_rows(ridge, point.theta)
        likely, cautious = divide(1, spread + held), divide(1, _TRUST * spread + held)
        return SharedBasis(placed, likely, cautious, Diagonal.of(objective, moments, _TRUST))

    return build
