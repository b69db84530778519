"""Preconditioned conjugate gradients, for systems in a Hessian that is never formed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.numerics.arrays import divide, epsilon, inner, integer, real

Operator = Callable[[Array], Array]

_TIGHTEST_FORCING = 1e-4
"""This share of the squared residual is two digits. A Newton step seldom repays more."""


class Progress(NamedTuple):
    solution: Array
    image: Any
    """If only some rows are solved for, the operator's product with `solution` in all of them."""
    residual: Array
    direction: Array
    remaining: Array
    """The residual's squared length, as the preconditioner measures it."""
    decrease: Array
    """How far the quadratic has fallen: `solution @ rhs / 2`."""
    steps: Array
    goes_on: Array
    curvature: Array
    """The operator's curvature along `direction`."""


def forcing(size: Array, loosest: float = 1e-2) -> Array:
    """The squared residual at which to stop a Newton step, if the first had this squared `size`.

    Its share of `size` shrinks with the residual, which keeps convergence superlinear.
    """
    return size * jnp.clip(jnp.sqrt(size), _TIGHTEST_FORCING, loosest)


def least_residual() -> float:
    """The least squared residual that the products' rounding allows, as a share of the first."""
    return (10 * epsilon()) ** 2


def conjugate_gradients(
    operator: Operator,
    rhs: Array,
    precondition: Operator,
    unfinished: Callable[[Progress], Array],
    max_steps: Array | int,
    free: Array | None = None,
) -> Progress:
    """Solve `operator(x) = rhs` in the `free` rows: one step, then more while `unfinished` holds.

    A `max_steps` of 0 skips the work, which `lax.cond` cannot do under `vmap`.
    """

    def step(before: Progress) -> Progress:
        guess = precondition(before.residual)
        remaining = inner(guess, before.residual)
        direction = guess + divide(remaining, before.remaining) * before.direction
        whole = operator(direction)
        product = whole if free is None else free * whole
        curvature = inner(direction, product)
        length = divide(remaining, curvature)
        after = Progress(
            solution=before.solution + length * direction,
            image=None if free is None else before.image + length * whole,
            residual=before.residual - length * product,
            direction=direction,
            remaining=remaining,
            decrease=before.decrease + length * remaining / 2,
            steps=before.steps + 1,
            goes_on=(curvature > 0) & (before.steps + 1 < max_steps),
            curvature=curvature,
        )
        return after._replace(goes_on=after.goes_on & unfinished(after))

    nothing, zero, steps = jnp.zeros_like(rhs), real(0), integer(0)
    image = None if free is None else nothing
    start = Progress(nothing, image, rhs, nothing, zero, zero, steps, max_steps > steps, zero)
    return lax.while_loop(lambda progress: progress.goes_on, step, start)
