"""One basis for every class and every lane, in which each keeps a diagonal of its own.

The basis diagonalizes the unweighted Gram matrix and the penalty together. It is built once, and
under `vmap` it has no lane axis.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import along_rows, cross, divide, inner, matmul
from jaxlogit._src.basics.factorizations import few_at_a_time
from jaxlogit._src.basics.lanes import range_over_lanes
from jaxlogit._src.curvature.base import Builder, Preconditioner
from jaxlogit._src.curvature.diagonal import column_scaling
from jaxlogit._src.design.whitening import whiten
from jaxlogit._src.problem.objective import Objective, Point

_TYPICAL_VARIANCE = 0.05
_TRUST = 1e-4


def shared(objective: Objective) -> Builder:
    design, l2 = objective.design, objective.penalty.l2
    usable = jnp.isfinite(l2) & (l2 >= 0)
    least, most = range_over_lanes(jnp.where(usable, l2, jnp.inf), jnp.where(usable, l2, 0))
    least = jnp.minimum(least, most)
    even = jnp.full(design.n_rows, _TYPICAL_VARIANCE / design.n_rows, l2.dtype)
    whitened = whiten(design, even, least, design.gram(even))
    penalty = jnp.nan_to_num(cross(whitened, most[:, None] * whitened))
    basis = matmul(whitened, few_at_a_time(lax.linalg.eigh, penalty)[0])

    ridge = matmul(l2, basis**2)
    # What is not penalty is data. Rounding sets the floor, and aliased directions keep nothing.
    total = jnp.any(basis != 0, axis=0)
    data = jnp.maximum(total - matmul(least, basis**2), 1e-6) / _TYPICAL_VARIANCE

    def build(point: Point) -> Preconditioner:
        variance = objective.variance(objective.curvature_at(point))
        spread = along_rows(data, point.theta) * variance.sum(axis=0)
        held = along_rows(ridge, spread)
        # The lane's own diagonal covers what the basis hides: wild cells and masked rows.
        columns = column_scaling(objective, variance, _TRUST)

        def solve(r: Array) -> Array:
            step = matmul(basis, divide(cross(basis, r), spread + held))
            return objective.centre(step) + columns.solve(r) / design.width

        def bound(r: Array) -> Array:
            rotated = cross(basis, r)
            in_basis = inner(rotated, divide(rotated, _TRUST * spread + held)) / 2
            return jnp.maximum(in_basis, columns.bound(r))

        assert columns.squares is not None
        inflation = divide(cross(basis**2, columns.squares), spread + held).sum()
        return Preconditioner(solve, bound, columns.solve, inflation=inflation)

    return build
