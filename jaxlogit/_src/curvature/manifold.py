"""Newton's system along the moves that meet no kink of a penalty, as its prox reveals them.

In the coordinates of `problem/proximal.py`, the move is `J @ u`, where
`(J @ H @ J + J - J @ J) @ u = -J @ (gradient + subgradient)`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from jax import Array

from jaxlogit._src.basics.arrays import along_rows, diagonal_matrix, divide
from jaxlogit._src.basics.linear_cg import Operator, Progress, conjugate_gradients
from jaxlogit._src.curvature.exact import WholeHessian
from jaxlogit._src.design.whitening import least_damped
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.objective import Centring, Objective
from jaxlogit._src.problem.proximal import Proximal


def proximal_of(objective: Objective, preconditioner: Any) -> Proximal:
    """`preconditioner` is a `WholeHessian` or a `Diagonal`."""
    assert objective.prox_term is not None
    curvature = preconditioner.diagonal(objective.shape)
    return Proximal.of(objective.prox_term, objective.penalty.l1, curvature)


class Manifold(NamedTuple):
    proximal: Proximal
    aimed: Array
    hessian: Operator
    centre: Centring
    damping: Any = 0.0
    """Added to the Hessian's diagonal."""

    @property
    def root(self) -> Array:
        """From steps to working units."""
        return xp.sqrt(self.proximal.lengths(self.aimed)) + xp.zeros(self.aimed.shape)

    def tangent(self, u: Array) -> Array:
        return self.centre(self.proximal.jacobian(self.aimed)(self.centre(u)))

    def operator(self, u: Array) -> Array:
        along, root = self.tangent(u), self.root
        response = self.hessian(root * along) + self.damping * root * along
        return self.tangent(root * response + u - along)

    def preconditioner(self, stand_in: Any) -> Operator:
        root = self.root
        if isinstance(stand_in, WholeHessian):
            jacobian, flat = self.proximal.jacobian_matrix(self.aimed), root.ravel()
            scaled = flat[:, None] * stand_in.matrix * flat
            scaled += diagonal_matrix((self.damping * root**2).ravel())
            inner = xp.matmul(scaled, jacobian) + xp.eye(len(flat)) - jacobian
            factor = least_damped(xp.matmul(jacobian, inner))[0]
            return lambda r: self.centre(
                xp.matmul(factor, xp.cross(factor, self.centre(r).ravel())).reshape(r.shape)
            )
        squares, bend = self.proximal.jacobian_diagonals(self.aimed)
        curvature = squares * (stand_in.diagonal(root.shape) + self.damping) + bend / root**2
        scaling = replace(stand_in, likely=divide(1, curvature), levels=())
        return lambda r: scaling.solve(r / root) / root

    def newton(
        self, stand_in: Any, residual: Array, unfinished: Callable[[Progress], Array], steps: Any
    ) -> tuple[Array, Progress]:
        """The move that cancels the `residual`: the gradient plus the subgradient."""
        rhs, precondition = -self.tangent(self.root * residual), self.preconditioner(stand_in)
        found = conjugate_gradients(self.operator, rhs, precondition, unfinished, steps)
        return self.root * self.tangent(found.solution), found

    def bend(self, share: Array) -> Array:
        """A matrix that the penalty's Hessian exceeds, in working units: each block's `share`."""
        jacobian, flat = self.proximal.jacobian_matrix(self.aimed), self.root.ravel()
        scale = xp.sqrt(along_rows(share, self.aimed) + xp.zeros(self.aimed.shape)).ravel() / flat
        return (jacobian - xp.matmul(jacobian, jacobian)) * scale * scale[:, None]
