"""The derivative of the optimum, by the implicit function theorem.

At the optimum the gradient is zero, so a change in the inputs moves the parameters by
`-H^-1 @ (the change in the gradient)`. The solver's iterations are never differentiated, and
none of this is traced unless a derivative is asked for.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxlogit._src.basics.arrays import along_rows, epsilon, select
from jaxlogit._src.basics.lanes import by_sharing
from jaxlogit._src.basics.linear_cg import Progress, conjugate_gradients
from jaxlogit._src.basics.models import Binary, OneVsAll, targets
from jaxlogit._src.basics.types import Params, Result, Status
from jaxlogit._src.optimum.plan import plan
from jaxlogit._src.optimum.solving import Settings
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.objective import Objective, Point

_MAX_STEPS = 2000


def with_derivatives(settings: Settings, result: Result, inputs: Inputs) -> Result:
    usable = result.status <= Status.STALLED.value
    settings = replace(settings, history=False)
    params, loss = _optimum(settings, result.params, result.loss, usable, inputs)
    return replace(result, params=params, loss=loss)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _optimum(
    settings: Settings, params: Params, loss: Array, usable: Array, inputs: Inputs
) -> tuple[Params, Array]:
    return params, loss


@partial(_optimum.defjvp, symbolic_zeros=True)
def _optimum_jvp(settings: Settings, primals: Any, tangents: Any) -> tuple[Any, Any]:
    # Calling `_optimum` again is what makes this rule differentiable in its turn.
    params, loss = _optimum(settings, *primals)
    usable, inputs = primals[2:]

    def penalized(inputs: Inputs) -> Inputs:
        inputs = _harmless(inputs, usable)
        return inputs.standardized() if settings.standardize else inputs

    leaves, structure = jax.tree.flatten(inputs)
    changes = jax.tree.leaves(tangents[3])
    moving = {i: leaves[i] for i, t in enumerate(changes) if not isinstance(t, SymbolicZero)}

    def vary(moving: dict[int, Array]) -> Inputs:
        return penalized(
            jax.tree.unflatten(structure, [moving.get(i, a) for i, a in enumerate(leaves)])
        )

    along = (moving,), ({i: changes[i] for i in moving},)
    at = jax.tree.map(lambda leaf: jnp.where(usable, leaf, 0), params)
    if isinstance(settings.model, OneVsAll):

        def one_class(at: Params, c: Array) -> tuple[Params, Array]:
            def column(moving: dict[int, Array]) -> Inputs:
                inputs = vary(moving)
                y, offset = jax.tree.map(
                    lambda a: a[:, c], (targets(settings.model, inputs.y), inputs.offset)
                )
                return inputs._replace(y=y, offset=offset)

            return _tangents(settings, at, column, along)

        classes = jnp.arange(settings.model.k)
        moves, rises = jax.vmap(one_class, (-1, 0), -1)(replace(at, model=Binary()), classes)
        change = replace(moves, model=settings.model), rises.sum()
    else:
        change = _tangents(settings, at, vary, along)
    return (params, loss), jax.tree.map(lambda leaf: jnp.where(usable, leaf, 0), change)


def _harmless(inputs: Inputs, usable: Array) -> Inputs:
    """Finite stand-ins for a failed lane, since a derivative of zero times NaN is still NaN."""
    rest = inputs._replace(X=None)
    ones = jax.tree.map(jnp.ones_like, rest)
    # X is cleaned cell by cell, which makes no copy for each lane.
    X = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), inputs.X)
    return select(usable, rest, ones)._replace(X=X)


def _tangents(
    settings: Settings, params: Params, vary: Callable[[Any], Inputs], along: Any
) -> tuple[Params, Array]:
    """How the parameters and the loss change, as `vary`'s argument moves `along` a direction."""
    inputs = vary(*along[0])
    design = inputs.design(settings.intercept)
    objective = inputs.objective(params.model, design, settings.firth)
    theta = objective.from_tree(params)
    point = objective.evaluate(theta)
    fixed = lax.stop_gradient(theta)
    lower, upper = lax.stop_gradient(objective.penalty.box(theta))
    on_lower, on_upper = fixed <= lower, fixed >= upper
    free = objective.penalty.interior(fixed)
    # Where the bounds meet, the one that the gradient presses on is the one that holds.
    on_lower &= ~on_upper | (point.gradient > 0)

    def conditions(moving: Any) -> tuple[Array, Array, Array]:
        varied = vary(moving)
        moved = varied.objective(params.model, replace(design, X=varied.X), settings.firth)
        held = jnp.zeros_like(theta)
        if varied.lower is not None:
            low, high = jax.tree.map(
                jnp.subtract, moved.penalty.box(theta), objective.penalty.box(theta)
            )
            held = jnp.where(on_lower, low, jnp.where(on_upper, high, 0))
        there = moved.evaluate(theta + held)
        gradient = there.gradient
        if varied.l1 is not None:
            gradient += along_rows(moved.penalty.l1, theta) * jnp.sign(fixed)
        return gradient, there.value, held

    pull, rise, pushed = jax.jvp(conditions, *along)[1]
    move = _solve_hessian(objective, point, free, -pull)
    return objective.params(move + pushed), rise


def _solve_hessian(objective: Objective, point: Point, free: Array, rhs: Array) -> Array:
    """`H^-1 @ rhs` over the `free` parameters, differentiable in everything."""
    hessian = objective.hessian(point)

    def restrict(v: Array) -> Array:
        return objective.centre(jnp.where(free, v, 0))

    def times(v: Array) -> Array:
        return restrict(hessian(restrict(v))[0])

    def solve(_: Any, rhs: Array) -> Array:
        problem, rest = lax.stop_gradient((objective, (point, free)))
        return by_sharing(_iterate, problem.design.X, (_with_X(problem, None), *rest, rhs))

    return lax.custom_linear_solve(times, restrict(rhs), solve, symmetric=True)


def _with_X(objective: Objective, X: Any) -> Objective:
    return replace(objective, design=replace(objective.design, X=X))


def _iterate(X: Any, rest: Any, lanes_share_X: bool) -> Array:
    objective, point, free, rhs = rest
    objective = _with_X(objective, X)
    preconditioner = plan(objective, None, lanes_share_X).build(point).within(free)
    hessian = objective.hessian(point)
    # Cotangents come in any size, and their squares must not underflow.
    size = jnp.maximum(jnp.abs(rhs).max(), jnp.finfo(rhs.dtype).tiny)

    def restrict(v: Array) -> Array:
        return objective.centre(jnp.where(free, v, 0))

    def unfinished(progress: Progress) -> Array:
        return progress.remaining > (10 * epsilon(rhs)) ** 2 * progress.decrease

    solution = conjugate_gradients(
        lambda v: (restrict(hessian(v)[0]), None),
        restrict(rhs / size),
        lambda r: restrict(preconditioner.solve(r)),
        unfinished,
        _MAX_STEPS,
    ).solution
    return jnp.where(jnp.isfinite(solution), size * solution, 0)
