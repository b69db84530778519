"""Preconditioned conjugate gradients, for systems in a Hessian that is never formed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import divide, inner, zeros_like_result


class Progress(NamedTuple):
    solution: Array
    image: Any
    """The operator's second output, for `solution`."""
    residual: Array
    direction: Array
    remaining: Array
    """The residual's squared length, as the preconditioner measures it."""
    decrease: Array
    """How far the quadratic has fallen: `solution @ rhs / 2`."""
    steps: Array
    exhausted: Array
    """The last direction had no positive curvature."""


def conjugate_gradients(
    operator: Callable[[Array], tuple[Array, Any]],
    rhs: Array,
    precondition: Callable[[Array], Array],
    unfinished: Callable[[Progress], Array],
    max_steps: Array | int,
) -> Progress:
    """Solve `operator(x)[0] = rhs`: one step, then more for as long as `unfinished` holds.

    A `max_steps` of 0 skips the work, which `lax.cond` cannot do under `vmap`.
    """

    def step(state: tuple[Progress, Array]) -> tuple[Progress, Array]:
        before = state[0]
        guess = precondition(before.residual)
        remaining = inner(guess, before.residual)
        direction = guess + divide(remaining, before.remaining) * before.direction
        product, image = operator(direction)
        curvature = inner(direction, product)
        length = divide(remaining, curvature)
        after = Progress(
            solution=before.solution + length * direction,
            image=jax.tree.map(lambda old, new: old + length * new, before.image, image),
            residual=before.residual - length * product,
            direction=direction,
            remaining=remaining,
            decrease=before.decrease + length * remaining / 2,
            steps=before.steps + 1,
            exhausted=~(curvature > 0),
        )
        return after, unfinished(after) & ~after.exhausted & (after.steps < max_steps)

    nothing, zero = jnp.zeros_like(rhs), jnp.zeros((), rhs.dtype)
    image = zeros_like_result(operator, rhs)[1]
    start = Progress(nothing, image, rhs, nothing, zero, zero, jnp.int32(0), jnp.zeros((), bool))
    return lax.while_loop(lambda state: state[1], step, (start, jnp.asarray(max_steps) > 0))[0]
