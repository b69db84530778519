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

from jaxlogit._src.basics.arrays import along_rows, epsilon
from jaxlogit._src.basics.linear_cg import Operator, Progress, conjugate_gradients
from jaxlogit._src.basics.types import Params, Result, Status
from jaxlogit._src.design.design import Design
from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.execution.control import by_sharing, select
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.optimum.methods import choose_method
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.objective import Objective, Point

_MAX_STEPS = 2000


def with_derivatives(settings: Settings, result: Result, inputs: Inputs) -> Result:
    if xp.on_host:
        return result
    usable = result.status <= Status.STALLED.value
    settings = replace(settings, history=False, own_units=False)
    params, loss = _optimum(settings, result.params, result.loss, usable, inputs.staged(settings))
    return replace(result, params=params, loss=loss)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _optimum(
    settings: Settings, params: Params, loss: Array, usable: Array, inputs: Inputs
) -> tuple[Params, Array]:
    return params, loss


@partial(_optimum.defjvp, symbolic_zeros=True)
@in_standard_modes
def _optimum_jvp(settings: Settings, primals: Any, tangents: Any) -> tuple[Any, Any]:
    # Calling `_optimum` again is what makes this rule differentiable in its turn.
    params, loss = _optimum(settings, *primals)
    usable, inputs = primals[2:]
    leaves, structure = jax.tree.flatten(inputs)
    changes = jax.tree.leaves(tangents[3])
    moving = {i: leaves[i] for i, t in enumerate(changes) if not isinstance(t, SymbolicZero)}
    along = (moving,), ({i: changes[i] for i in moving},)

    def vary(moving: dict[int, Array]) -> Objective:
        varied = jax.tree.unflatten(structure, [moving.get(i, a) for i, a in enumerate(leaves)])
        return _harmless(varied, usable).objective(settings)

    at = jax.tree.map(lambda leaf: jnp.where(usable, leaf, 0), params)

    if settings.model.per_class:

        def one_class(at: Params, c: Array) -> tuple[Params, Array]:
            return _tangents(at, lambda moving: vary(moving).of_class(c), along)

        classes = jnp.arange(settings.model.n_classes)
        at = replace(at, model=settings.model.per_class)
        moves, rises = jax.vmap(one_class, (-1, 0), -1)(at, classes)
        change = replace(moves, model=settings.model), rises.sum()
    else:
        change = _tangents(at, vary, along)
    return (params, loss), jax.tree.map(lambda leaf: jnp.where(usable, leaf, 0), change)


def _harmless(inputs: Inputs, usable: Array) -> Inputs:
    """Finite stand-ins for a failed lane, since a derivative of zero times NaN is still NaN."""
    rest = inputs._replace(X=None)
    ones = jax.tree.map(jnp.ones_like, rest)
    # X is cleaned cell by cell, which makes no copy for each lane.
    X = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), inputs.X)
    return select(usable, rest, ones)._replace(X=X)


def _tangents(params: Params, vary: Callable[[Any], Objective], along: Any) -> tuple[Params, Array]:
    """How the parameters and the loss change, as `vary`'s argument moves `along` a direction."""
    objective = vary(*along[0])
    theta, penalty = objective.from_tree(params), objective.penalty
    point, fixed = objective.evaluate(theta), lax.stop_gradient(theta)
    lower, upper = lax.stop_gradient(penalty.box(theta))
    on_lower, on_upper = fixed <= lower, fixed >= upper
    # Where the bounds meet, the one that the gradient presses on is the one that holds.
    on_lower &= ~on_upper | (point.gradient > 0)

    def conditions(moving: Any) -> tuple[Array, Array, Array]:
        moved, held = vary(moving), jnp.zeros_like(theta)
        if penalty.lower is not None:
            low, high = jax.tree.map(jnp.subtract, moved.penalty.box(theta), penalty.box(theta))
            held = jnp.where(on_lower, low, jnp.where(on_upper, high, 0))
        there = moved.evaluate(theta + held)
        gradient = there.gradient
        if penalty.l1 is not None:
            gradient += along_rows(moved.penalty.l1, theta) * jnp.sign(fixed)
        return gradient, there.value, held

    gradient_change, rise, pushed = jax.jvp(conditions, *along)[1]
    free = None if penalty.smooth else penalty.interior(fixed)
    return objective.params(_solve_hessian(objective, point, free, -gradient_change) + pushed), rise


def _restricted(objective: Objective, free: Array | None, operator: Operator) -> Operator:
    def restrict(v: Array) -> Array:
        return objective.centre(v if free is None else jnp.where(free, v, 0))

    return lambda v: restrict(operator(restrict(v)))


def _solve_hessian(objective: Objective, point: Point, free: Array | None, rhs: Array) -> Array:
    """`H^-1 @ rhs` over the `free` parameters, differentiable in everything."""

    def solve(_: Any, rhs: Array) -> Array:
        problem, rest = lax.stop_gradient((objective, (point, free)))
        return by_sharing(_iterate, problem.design, (replace(problem, design=None), *rest, rhs))

    hessian = _restricted(objective, free, objective.hessian(point))
    rhs = _restricted(objective, free, lambda v: v)(rhs)
    return lax.custom_linear_solve(hessian, rhs, solve, symmetric=True)


def _iterate(design: Design, rest: Any, lanes_share_X: bool) -> Array:
    objective, point, free, rhs = rest
    objective = replace(objective, design=design)
    preconditioner = choose_method(objective, None, lanes_share_X).build(point).within(free)
    # Cotangents come in any size, and their squares must not underflow.
    size = jnp.maximum(jnp.abs(rhs).max(), jnp.finfo(rhs.dtype).tiny)

    def unfinished(progress: Progress) -> Array:
        return progress.remaining > (10 * epsilon()) ** 2 * progress.decrease

    restricted = partial(_restricted, objective, free)
    solution = conjugate_gradients(
        restricted(objective.hessian(point)),
        restricted(lambda v: v)(rhs / size),
        restricted(preconditioner.solve),
        unfinished,
        _MAX_STEPS,
    ).solution
    return jnp.where(jnp.isfinite(solution), size * solution, 0)
