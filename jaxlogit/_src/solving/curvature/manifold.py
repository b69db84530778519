"""Newton's system along the moves that meet no kink of a penalty, as its prox reveals them.

In the coordinates of `problem/proximal.py`, the move is `J @ u`, where
`(J @ H @ J + J - J @ J) @ u = -J @ (gradient + subgradient)`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.numerics.arrays import cross, diagonal_matrix, divide, inner, matmul
from jaxlogit._src.numerics.linear_cg import Operator, Progress, conjugate_gradients
from jaxlogit._src.numerics.matrices.whitening import least_damped
from jaxlogit._src.problem.models.centring import Centring
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.proximal import Proximal, ProximalPoint
from jaxlogit._src.problem.terms import as_matrix, rough_diagonal
from jaxlogit._src.solving.curvature.base import Preconditioner
from jaxlogit._src.solving.curvature.diagonal import Diagonal
from jaxlogit._src.solving.curvature.exact import WholeHessian


def proximal_of(objective: Objective, preconditioner: Preconditioner) -> Proximal:
    """The objective's prox, with step sizes from a `WholeHessian` or a `Diagonal`."""
    assert objective.prox_term is not None
    curvature = preconditioner._diagonal(objective.shape)
    return Proximal.of(objective.prox_term, objective.penalty.l1, curvature)


@dataclass(frozen=True)
class Manifold:
    proximal: Proximal
    aimed: Array
    hessian: Operator
    centre: Centring | Operator
    damping: Array | float = 0.0
    """What is added to the Hessian's diagonal."""
    jacobian: Operator = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "jacobian", self.proximal.jacobian(self.aimed))

    @property
    def root(self) -> Array:
        """The roots of the step sizes, which turn the prox's coordinates into working units."""
        return jnp.sqrt(self.proximal.lengths(self.aimed)) + jnp.zeros(self.aimed.shape)

    def tangent(self, u: Array) -> Array:
        return self.centre(self.jacobian(self.centre(u)))

    def operator(self, u: Array) -> Array:
        along, root = self.tangent(u), self.root
        response = self.hessian(root * along) + self.damping * root * along
        return self.tangent(root * response + u - along)

    def preconditioner(self, preconditioner: Preconditioner) -> Operator:
        root = self.root
        if isinstance(preconditioner, WholeHessian):
            jacobian, flat = as_matrix(self.jacobian, root.shape), root.ravel()
            scaled = flat[:, None] * preconditioner.matrix * flat
            scaled += diagonal_matrix((self.damping * root**2).ravel())
            inner = matmul(scaled, jacobian) + jnp.eye(len(flat)) - jacobian
            factor = least_damped(matmul(jacobian, inner))[0]
            return lambda r: self.centre(
                matmul(factor, cross(factor, self.centre(r).ravel())).reshape(r.shape)
            )
        assert isinstance(preconditioner, Diagonal)

        def squared_and_bend(u: Array) -> tuple[Array, Array]:
            twice = self.jacobian(once := self.jacobian(u))
            return twice, once - twice

        squares, bend = rough_diagonal(squared_and_bend, root.shape)
        curvature = squares * (preconditioner._diagonal(root.shape) + self.damping) + bend / root**2
        scaling = replace(preconditioner, inverse=divide(1, curvature), levels=())
        return lambda r: scaling.solve(r / root) / root

    def newton(
        self,
        precondition: Operator,
        residual: Array,
        unfinished: Callable[[Progress], Array],
        steps: Array | int,
    ) -> tuple[Array, Progress]:
        """The move that cancels the `residual`: the gradient plus the subgradient."""
        rhs = -self.tangent(self.root * residual)
        found = conjugate_gradients(self.operator, rhs, precondition, unfinished, steps)
        return self.root * self.tangent(found.solution), found


def remaining_gap(
    objective: Objective, gradient: Array, prox_point: ProximalPoint, preconditioner: Preconditioner
) -> Array:
    """What a Newton step would gain, if the Hessian were its diagonal."""
    residual = objective.centre(gradient + prox_point.subgradient)
    return inner(residual, divide(residual, preconditioner._diagonal(objective.shape))) / 2
