"""The derivative of the minimum of a user's function, by the implicit function theorem."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.execution.manual_axes import with_constants_shed
from jaxlogit._src.numerics.arrays import cross, divide, epsilon, matmul, norm
from jaxlogit._src.numerics.factorizations import eigh
from jaxlogit._src.numerics.linear_cg import Operator, conjugate_gradients, least_residual
from jaxlogit._src.solving.stages.user_function import (
    UserFunction,
    exact_hessian,
    has_second_derivative,
)

_PROBES, _ROUNDS = 8, 5
"""Eight probes find a row's length to a quarter. A round halves the digits between the units."""


@jax.custom_jvp
def minimum(fun: UserFunction, theta: Array, loss: Array, usable: Array) -> tuple[Array, Array]:
    """Return `theta` and `loss`, with their derivatives as the minimum of a `traced` function."""
    return theta, loss


@partial(minimum.defjvp, symbolic_zeros=True)
@in_standard_modes
def _minimum_jvp(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    # Calling `minimum` again is what makes this rule differentiable in its turn.
    (theta, loss), (fun, _, _, usable) = minimum(*primals), primals
    if not has_second_derivative(fun, theta):
        raise TypeError(
            "The derivative of an optimum needs the second derivative of `fun`, which JAX cannot "
            "take. Give `fun` one, or apply `jax.lax.stop_gradient` to what it depends on."
        )
    inputs, structure = jax.tree.flatten(fun)
    changes = dict(enumerate(jax.tree.leaves(tangents[0])))
    changes = {i: t for i, t in changes.items() if not isinstance(t, SymbolicZero)}

    def varied(moving: dict[int, Array]) -> UserFunction:
        # A failed lane must pass no NaN to what the lanes share.
        moving = {i: jnp.where(usable, a, lax.stop_gradient(a)) for i, a in moving.items()}
        return jax.tree.unflatten(structure, [moving.get(i, a) for i, a in enumerate(inputs)])

    moving = {i: inputs[i] for i in changes}
    rise, push = jax.jvp(lambda a: jax.value_and_grad(varied(a))(theta), (moving,), (changes,))[1]
    hessian = with_constants_shed(exact_hessian(varied(moving), theta), theta)
    move = lax.custom_linear_solve(hessian, -push, _solve, symmetric=True)
    return (theta, loss), (jnp.where(usable, move, 0), jnp.where(usable, rise.astype(float), 0))


def _solve(hessian: Operator, rhs: Array) -> Array:
    """`H^-1 @ rhs`, or NaN. It is found in units in which all parameters curve alike.

    A parameter with no curvature at all is one that the function ignores, so it does not move.
    """
    is_small = len(rhs) <= plan.FEW_PRODUCTS
    scale, inverse = (_by_eigenvectors if is_small else _by_iteration)(hessian, len(rhs))
    # Cotangents come in any size, and their squares must not underflow.
    size = jnp.abs(scale * rhs).max()
    rhs = scale * rhs / jnp.where(size > 0, size, 1)

    def refine(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        solution = state[0] + inverse(state[1])
        return (solution, rhs - scale * hessian(scale * solution)), None

    # A second turn takes out the rounding of the matrix, which an iteration never forms.
    turns = 2 if is_small else 1
    (solution, residual), _ = lax.scan(refine, (jnp.zeros_like(rhs), rhs), length=turns)
    # Rounding explains a residual of up to 1,000 epsilons of the solution, or the square root of
    # one where `tol` has left a flat direction slightly curved. Above 1%, no digit is safe.
    rounding = 1000 * epsilon() * norm(solution) + epsilon() ** 0.5 * norm(rhs)
    solved = norm(residual) <= jnp.minimum(rounding, 0.01 * norm(rhs))
    return jnp.where(solved, size * scale * solution, np.nan)


def _by_eigenvectors(hessian: Operator, size: int) -> tuple[Array, Operator]:
    """The scale that gives the Hessian a unit diagonal, and its pseudo-inverse in that scale."""
    matrix = lax.map(hessian, jnp.eye(size))
    scale = divide(1, jnp.sqrt(jnp.abs(jnp.diagonal(matrix))))
    values, vectors = eigh(scale[:, None] * matrix * scale)
    # A smaller eigenvalue is rounding.
    curved = jnp.abs(values) > 4 * epsilon() * jnp.abs(values).max()
    return scale, lambda r: matmul(vectors, jnp.where(curved, cross(vectors, r) / values, 0))


def _by_iteration(hessian: Operator, size: int) -> tuple[Array, Operator]:
    """The scale that gives the Hessian's rows about unit length, and its inverse in that scale."""

    def equilibrate(scale: Array, key: Array) -> tuple[Array, None]:
        images = jax.vmap(hessian)(scale * jax.random.normal(key, (_PROBES, size)))
        return divide(scale, jnp.sqrt(scale * jnp.abs(images).mean(axis=0))), None

    keys = jax.random.split(jax.random.key(0), _ROUNDS)
    scale = lax.scan(equilibrate, jnp.ones(size), keys)[0]
    # `size` steps suffice only in exact arithmetic. A condition number of 1e7 can take 10,000.
    most = max(10 * size, 10_000)

    def inverse(rhs: Array) -> Array:
        enough = least_residual() * jnp.sum(rhs**2)
        end = conjugate_gradients(
            lambda v: scale * hessian(scale * v),
            rhs,
            lambda r: r,
            lambda progress: jnp.sum(progress.residual**2) > enough,
            most,
        )
        return jnp.where(end.steps < most, end.solution, np.nan)

    return scale, inverse
