"""The derivative of the optimum, by the implicit function theorem.

At the optimum the gradient is zero, so a change in the inputs moves the parameters by
`-H^-1 @ (the change in the gradient)`. The solver's iterations are never differentiated, and
none of this is traced unless a derivative is asked for.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.execution.control import select
from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.numerics.arrays import along_rows, inner
from jaxlogit._src.numerics.linear_cg import Operator, conjugate_gradients
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.objective import Objective, Point, widened
from jaxlogit._src.problem.proximal import Proximal
from jaxlogit._src.problem.results import Params, Result, Status
from jaxlogit._src.solving.curvature.base import Preconditioner
from jaxlogit._src.solving.curvature.cholesky import by_class
from jaxlogit._src.solving.curvature.diagonal import diagonal
from jaxlogit._src.solving.curvature.exact import exact
from jaxlogit._src.solving.curvature.manifold import Manifold, proximal_of
from jaxlogit._src.solving.stages.methods import (
    factors_each_class,
    matrix_free,
    takes_whole_hessian,
)
from jaxlogit._src.solving.stages.solving import Causes

_Moving = dict[int, Array]
"""The leaves of the problem that are being differentiated, by their index."""
_Vary = Callable[[_Moving], Objective]
"""Builds the objective at other values of those leaves."""
_Along = tuple[tuple[_Moving], tuple[_Moving]]
"""Their values and their tangents, as `jax.jvp` takes them."""

_MAX_STEPS = 2000
"""A step is a pass, so a derivative can cost as much as the longest default fit, and no more."""


def with_derivatives(settings: Settings, result: Result, causes: Causes, inputs: Inputs) -> Result:
    usable = (causes.status <= Status.STALLED.value) | causes.at_limit
    usable &= result.status != Status.INVALID_INPUT.value
    settings = replace(settings, history=False, own_units=False)
    found = result.params.coef, result.params.intercept, result.loss
    coef, intercept, loss = _optimum(found, usable, (settings, inputs.staged(settings)))
    return replace(result, params=Params(coef, intercept, settings.model._reported), loss=loss)


@jax.custom_jvp
def _optimum(
    found: tuple[Array, ...], usable: Array, problem: tuple[Settings, Inputs]
) -> tuple[Array, ...]:
    return found


@partial(_optimum.defjvp, symbolic_zeros=True)
@in_standard_modes
def _optimum_jvp(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    # Calling `_optimum` again is what makes this rule differentiable in its turn.
    found, (_, usable, problem) = _optimum(*primals), primals
    leaves, structure = jax.tree.flatten(problem)
    changes = jax.tree.leaves(tangents[2])
    moving = {i: leaves[i] for i, t in enumerate(changes) if not isinstance(t, SymbolicZero)}
    along, model = ((moving,), ({i: changes[i] for i in moving},)), problem[0].model

    def vary(moving: _Moving) -> Objective:
        varied = jax.tree.unflatten(structure, [moving.get(i, a) for i, a in enumerate(leaves)])
        return harmless(varied[1], usable.any()).objective(varied[0])

    def one(coef: Array, intercept: Array, usable: Array, vary: _Vary) -> tuple[Array, ...]:
        # A failed fit gets harmless parameters, which for ordered cuts are not zeros.
        objective = vary(moving)
        theta = objective.from_tree(
            Params(jnp.where(usable, coef, 0), jnp.where(usable, intercept, 0))
        )
        theta = jnp.where(usable, theta, lax.stop_gradient(objective.base_rate()))
        return jax.tree.map(lambda a: jnp.where(usable, a, 0), _tangents(theta, vary, along))

    def one_class(coef: Array, intercept: Array, usable: Array, c: Array) -> tuple[Array, ...]:
        return one(coef, intercept, usable, lambda moving: vary(moving).of_class(c))

    if not usable.ndim:
        return found, one(found[0], found[1], usable, vary)
    coef, intercept, rises = jax.vmap(one_class, -1, -1)(
        found[0], found[1], usable, jnp.arange(model.n_classes)
    )
    return found, (coef, intercept, rises.sum())


def harmless(inputs: Inputs, usable: Array) -> Inputs:
    """Finite placeholders for a failed lane, since a derivative of zero times NaN is still NaN."""
    rest = inputs._replace(X=None)
    ones = jax.tree.map(jnp.ones_like, rest)
    # X is cleaned cell by cell, which makes no copy for each lane.
    X = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), inputs.X)
    return select(usable, rest, ones)._replace(X=X)


def _tangents(theta: Array, vary: _Vary, along: _Along) -> tuple[Array, ...]:
    """How the coefficients, the intercept and the loss change, as `vary`'s argument moves."""
    objective = vary(*along[0]).in_the_limit()
    find = _move_of_fixed_point if objective.prox_term else _move_of_root
    move, rise = find(objective, objective.evaluate(theta), vary, along)
    change = objective.params(move)
    return change.coef, change.intercept, rise


def _move_of_fixed_point(
    objective: Objective, point: Point, vary: _Vary, along: _Along
) -> tuple[Array, Array]:
    """Differentiate the optimum as the fixed point of a proximal gradient step."""
    fixed, at = lax.stop_gradient((objective, point))
    step, theta = proximal_of(fixed, diagonal(fixed)(at)).step, point.theta

    def proximal(objective: Objective) -> Proximal:
        assert objective.prox_term is not None
        return Proximal(objective.prox_term, objective.penalty.l1, step)

    def stepped(moving: _Moving) -> tuple[Array, Array]:
        there, own = (moved := vary(moving)).evaluate(theta), proximal(moved)
        after = own.apply(theta - own.lengths(theta) * there.gradient)
        return after, moved.in_users_units(there.value)

    aimed = theta - proximal(objective).lengths(theta) * point.gradient

    def solve(_: Operator, rhs: Array) -> Array:
        return call(
            _solve_along_kinks, objective, point, step, aimed, rhs, like=rhs, x64=objective.wide
        )

    (pushed, rise), system = jax.jvp(stepped, *along)[1], _manifold(objective, point, step, aimed)
    # Unlike the Hessian's own product, this one has a reverse mode.
    response = jax.jvp(lambda theta: objective.evaluate(theta).gradient, (theta,), (pushed,))[1]
    rhs = system.tangent(pushed / system.root - system.root * response)
    u = lax.custom_linear_solve(system.operator, rhs, solve, symmetric=True)
    return pushed + system.root * system.tangent(u), rise


def _manifold(objective: Objective, point: Point, step: Array, aimed: Array) -> Manifold:
    assert objective.prox_term is not None
    proximal = Proximal(objective.prox_term, objective.penalty.l1, step)
    hessian = objective.hessian(point, objective.curvature_of(objective.logits_at(point.theta)))
    return Manifold(proximal, aimed, hessian, partial(_restrict, objective, None))


def _solve_along_kinks(
    lanes: Lanes, objective: Objective, point: Point, step: Array, aimed: Array, rhs: Array
) -> Array:
    objective, point, step, aimed, rhs = widened((objective, point, step, aimed, rhs))
    system = _manifold(objective, point, step, aimed)
    precondition = system.preconditioner(_preconditioner(lanes, objective, point))
    return _precisely(system.operator, rhs, precondition, objective.resolution)


def _move_of_root(
    objective: Objective, point: Point, vary: _Vary, along: _Along
) -> tuple[Array, Array]:
    """Differentiate the optimum as a root of the gradient, where no kink or bound holds it."""
    theta, penalty, fixed = point.theta, objective.penalty, lax.stop_gradient(point.theta)
    lower, upper = lax.stop_gradient(penalty.box(theta))
    on_lower, on_upper = fixed <= lower, fixed >= upper
    # Where the bounds meet, the one that the gradient presses on is the one that holds.
    on_lower &= ~on_upper | (point.gradient > 0)

    def conditions(moving: _Moving) -> tuple[Array, Array, Array]:
        moved, held = vary(moving), jnp.zeros_like(theta)
        if penalty.lower is not None:
            low, high = jax.tree.map(jnp.subtract, moved.penalty.box(theta), penalty.box(theta))
            held = jnp.where(on_lower, low, jnp.where(on_upper, high, 0))
        there = moved.evaluate(theta + held)
        gradient = there.gradient
        if moved.penalty.l1 is not None:
            gradient += along_rows(moved.penalty.l1, theta) * jnp.sign(fixed)
        return gradient, moved.in_users_units(there.value), held

    gradient_change, rise, pushed = jax.jvp(conditions, *along)[1]
    free = None if penalty.smooth else penalty.interior(fixed)
    return _solve_hessian(objective, point, free, -gradient_change) + pushed, rise


def _restrict(objective: Objective, free: Array | None, v: Array) -> Array:
    """Project `v` onto the `free` parameters. A label that never occurs has none."""
    v = v if free is None else jnp.where(free, v, 0)
    return objective.centre(v) if objective.centre.applies else jnp.where(objective.present, v, 0)


def _restricted(objective: Objective, free: Array | None, operator: Operator) -> Operator:
    return lambda v: _restrict(objective, free, operator(_restrict(objective, free, v)))


def _hessian(objective: Objective, point: Point, free: Array | None) -> Operator:
    hessian = objective.hessian(point, objective.curvature_of(objective.logits_at(point.theta)))
    return _restricted(objective, free, hessian)


def _solve_hessian(objective: Objective, point: Point, free: Array | None, rhs: Array) -> Array:
    """`H^-1 @ rhs` over the `free` parameters, differentiable in everything."""

    def solve(_: Operator, rhs: Array) -> Array:
        return call(_iterate, objective, point, free, rhs, like=rhs, x64=objective.wide)

    hessian, rhs = _hessian(objective, point, free), _restrict(objective, free, rhs)
    return lax.custom_linear_solve(hessian, rhs, solve, symmetric=True)


def _preconditioner(lanes: Lanes, objective: Objective, point: Point) -> Preconditioner:
    if takes_whole_hessian(objective, lanes):
        return exact(objective, lanes.total > 1)(point)
    by_blocks = objective.smooth and factors_each_class(objective, lanes)
    return (by_class if by_blocks else matrix_free)(objective)(point)


def _iterate(
    lanes: Lanes, objective: Objective, point: Point, free: Array | None, rhs: Array
) -> Array:
    """Solve in float64, since float32 loses as many digits as the condition number has."""
    objective, point, free, rhs = widened((objective, point, free, rhs))
    precondition = _restricted(
        objective, free, _preconditioner(lanes, objective, point).within(free).solve
    )
    hessian, rhs = _hessian(objective, point, free), _restrict(objective, free, rhs)
    return _precisely(hessian, rhs, precondition, objective.resolution)


def _precisely(operator: Operator, rhs: Array, precondition: Operator, rounding: float) -> Array:
    """Solve to the `rounding` of `rhs`, below which aliased columns leave no solution; or NaN."""
    # Cotangents come in any size, and their squares must not underflow.
    size = jnp.maximum(jnp.abs(rhs).max(), jnp.finfo(rhs.dtype).tiny)
    rhs = rhs / size
    first = inner(rhs, precondition(rhs))

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Steps that miss their aim run off along aliased columns, so a second try asks for half
        # the digits.
        aim = jnp.where(state[0] == 0, (10 * rounding) ** 2, rounding)
        end = conjugate_gradients(
            operator, rhs, precondition, lambda now: now.remaining > aim * now.decrease, _MAX_STEPS
        )
        # The residual must have lost three digits beside the solution, and one beside its start.
        solved = end.remaining <= jnp.minimum(1e-6 * end.decrease, 1e-2 * first)
        return state[0] + 1, jnp.where(solved, end.solution, jnp.nan)

    def is_unsolved(state: tuple[Array, Array]) -> Array:
        return (state[0] < 2) & jnp.isnan(state[1]).any()

    # A failed lane is asked for nothing, and must give no NaN.
    unsolved = jnp.where(rhs.any(), jnp.nan, rhs)
    return size * lax.while_loop(is_unsolved, attempt, (jnp.int32(0), unsolved))[1]
