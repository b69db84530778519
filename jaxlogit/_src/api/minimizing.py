"""`minimize`: the same solvers on a user's own function."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxlogit._src.basics.arrays import epsilon
from jaxlogit._src.basics.linear_cg import conjugate_gradients
from jaxlogit._src.basics.types import Result, Status
from jaxlogit._src.host import closures, conversion, options, reporting
from jaxlogit._src.optimum.solving import as_floats
from jaxlogit._src.optimum.user_function import GradientNorm, UserFunction
from jaxlogit._src.solvers.base import Solver
from jaxlogit._src.solvers.driver import Schedule, drive
from jaxlogit._src.solvers.lbfgs import LBFGS


@dataclass(frozen=True)
class _Settings:
    fun: Callable[..., Array]
    max_iter: int
    history: Any
    fingerprint: Hashable | None


def minimize(
    fun: Callable[..., Array],
    init: Any,
    *,
    args: tuple[Any, ...] = (),
    solver: Any = None,
    tol: Any = None,
    max_iter: int | None = None,
    history: bool | Callable[[Any], Any] = False,
) -> Result:
    """Minimize a smooth scalar `fun(params, *args)` over a pytree, starting from `init`.

    It is solved once the gradient's norm is at most `tol`: 1e-5, or 1e-8 under x64. That norm is
    the result's `gap`. The default solver is `LBFGS()`; all but `IRLS` and minibatches apply.
    `args` are traced, so new values compile nothing.

    >>> result = minimize(lambda x, target: (x - target) ** 2, 0.0, args=(3.0,))
    >>> round(float(result.params), 4)
    3.0
    """
    if not isinstance(args, tuple):
        raise TypeError("`args` must be a tuple: for one argument, write `args=(value,)`.")
    init = jax.tree.map(lambda leaf: conversion.floating(leaf, "init"), init)
    args = jax.tree.map(_unwrapped, args)
    solver = options.as_solver(solver, sum(leaf.size for leaf in jax.tree.leaves(init))) or LBFGS()
    if solver.hessian == "qr" or getattr(solver, "batch_size", None) is not None:
        raise ValueError(
            "IRLS and minibatches need the rows of a data set, which `minimize` does not see. "
            "Use `Newton()`, `LBFGS()` or an optax transformation without `batch_size`."
        )
    if tol is None:
        tol = 1e-5 if conversion.float_dtype() == np.float32 else 1e-8
    tol, history = options.amount(tol, "tol"), options.history_option(history)
    max_iter = options.iteration_limit(max_iter, solver)

    def user_code(init: Any, args: Any) -> Any:
        others = [solver.user_code(), history]
        return fun(init, *args), [function(init) for function in others if callable(function)]

    fingerprint = closures.fingerprint(
        lambda init, args: user_code(as_floats(init), args), init, args
    )
    settings = _Settings(fun, max_iter, history, fingerprint)
    result, rose = closures.call(_compiled, settings, init, args, solver, tol)
    if reporting.is_concrete(result.status):
        if int(result.status) == Status.INVALID_INPUT:
            raise ValueError(
                "`fun` or its gradient is not finite at `init`. Start elsewhere, and check `args`."
            )
        if tol > 0 or int(result.status) == Status.DIVERGED:
            measure = "the gradient's norm"
            reporting.warn_unless_converged(result, rose, measure, solver.has_learning_rate)
    return result


def _unwrapped(leaf: Any) -> Any:
    """Host integers too large for JAX's become floats, and do not wrap."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu":
        fits = np.array_equal(leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)), leaf)
        return leaf if fits else conversion.floating(leaf, "args")
    return leaf


@partial(jax.jit, static_argnums=0)
def _compiled(
    settings: _Settings, init: Any, args: Any, solver: Solver, tol: Array
) -> tuple[Result, Array]:
    theta, unravel = ravel_pytree(as_floats(init))
    solver, tol = lax.stop_gradient((solver, tol))
    problem = UserFunction(lambda params: settings.fun(params, *lax.stop_gradient(args)), unravel)

    def record(theta: Array, value: Array) -> Any:
        if callable(settings.history):
            return as_floats(settings.history(unravel(theta)))
        return value if settings.history else None

    outcome = drive(
        problem,
        GradientNorm(tol),
        problem.newton_scaling if solver.hessian == "cholesky" else problem.no_scaling,
        solver,
        problem.evaluate(theta),
        jnp.ones((), bool),
        Schedule(settings.max_iter, record=record),
    )
    usable = outcome.status <= Status.STALLED.value

    def only_if_usable(leaf: Array) -> Array:
        return jnp.where(usable, leaf, lax.stop_gradient(leaf))

    # Closed-over values are made arguments, so that a failed lane passes them no NaN either.
    flat, closed = jax.closure_convert(lambda t, args: settings.fun(unravel(t), *args), theta, args)
    masked = jax.tree.map(only_if_usable, (args, *closed))

    def value(theta: Array) -> Array:
        return flat(theta, *masked)

    theta = only_if_usable(
        lax.custom_root(jax.grad(value), outcome.theta, lambda _, theta: theta, _solve_tangent)
    )
    loss = jnp.where(usable, value(theta), outcome.value)
    result = Result(
        unravel(theta), loss, outcome.gap, outcome.n_iter, outcome.status, outcome.history
    )
    return result, outcome.rose


def _solve_tangent(hessian_times: Callable[[Array], Array], rhs: Array) -> Array:
    def solve(times: Callable[[Array], Array], rhs: Array) -> Array:
        enough = (10 * epsilon(rhs)) ** 2 * jnp.sum(rhs**2)
        solution = conjugate_gradients(
            lambda v: (times(v), None),
            rhs,
            lambda r: r,
            lambda progress: jnp.sum(progress.residual**2) > enough,
            10 * len(rhs),
        ).solution
        return jnp.where(jnp.isfinite(solution), solution, 0)

    return lax.custom_linear_solve(hessian_times, rhs, solve, symmetric=True)
