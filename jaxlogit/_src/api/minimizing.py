"""`minimize`: the same solvers on a user's own function."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.aliases import Numbers, PyTree, Transformation
from jaxlogit._src.execution.manual_axes import Untouched
from jaxlogit._src.execution.running import is_concrete, run
from jaxlogit._src.host.inputs import conversion, options
from jaxlogit._src.host.reports import reporting
from jaxlogit._src.numerics.arrays import float_dtype, integer, native
from jaxlogit._src.problem.inputs import floats
from jaxlogit._src.problem.results import Result, Status
from jaxlogit._src.solving.derivatives.minimum import minimum
from jaxlogit._src.solving.solvers.base import Solver
from jaxlogit._src.solving.solvers.driver import Search, drive
from jaxlogit._src.solving.solvers.history import Recorder
from jaxlogit._src.solving.solvers.lbfgs import LBFGS
from jaxlogit._src.solving.stages.user_function import Scaling, UserFunction
from jaxlogit._src.solving.stopping.criteria import GradientNorm


def minimize(
    fun: Callable[..., Array],
    init: PyTree,
    *,
    args: tuple[PyTree, ...] = (),
    solver: Solver | Transformation | None = None,
    tol: Numbers | None = None,
    max_iter: int | None = None,
    history: bool | Callable[[PyTree], PyTree] = False,
) -> Result:
    """Minimize a smooth scalar `fun(params, *args)` over a pytree, starting from `init`.

    Args:
        fun: Traceable, with at least one derivative.
        init: A pytree of floats. The result's `params` has its structure. Or a `Result`, to go on
            from as in `fit`.
        args: Further arguments of `fun`. They are traced, so new values compile nothing.
        solver: `LBFGS()` by default. All but `IRLS` and minibatches apply.
        tol: It is solved once the gradient's norm, which is the result's `gap`, is at most this:
            1e-5, or 1e-8 under x64.
        max_iter, history: As in `fit`.

    >>> result = minimize(lambda x, target: (x - target) ** 2, 0.0, args=(3.0,))
    >>> round(float(result.params), 4)
    3.0
    """
    if not isinstance(args, tuple):
        raise TypeError("`args` must be a tuple: for one argument, write `args=(value,)`.")
    solver = options.as_solver(solver) or LBFGS()
    init, state = options.start_of(init, solver)
    init = jax.tree.map(lambda leaf: conversion.floating(leaf, "init"), init)
    args = jax.tree.map(_unwrapped, args)
    leaves, structure = jax.tree.flatten(init)
    options.check_solver_size(solver, sum(leaf.size for leaf in leaves))
    if "rows" in solver.needs:
        raise ValueError(
            "IRLS and minibatches need the rows of a data set, which `minimize` does not see. "
            "Use `Newton()`, `LBFGS()` or an optax transformation without `batch_size`."
        )
    if tol is None:
        # These are well above the rounding error of a gradient whose terms are near 1.
        tol = 1e-5 if float_dtype() == np.float32 else 1e-8
    tol, history = options.amount(tol, "tol"), options.history_option(history)
    max_iter = options.iteration_limit(max_iter, solver)
    problem = UserFunction(Untouched(args), fun, structure, tuple(leaf.shape for leaf in leaves))
    recorder = Recorder(history, max_iter if history else 0)
    search = Search(problem, GradientNorm(tol), solver, integer(max_iter), recorder, resumed=state)
    result, rose = run(_minimize, search, init)
    if is_concrete(result.status):
        if int(result.status) == Status.INVALID_INPUT:
            raise ValueError(
                "`fun` or its gradient is not finite at `init`. Start elsewhere, and check `args`."
            )
        if tol > 0 or int(result.status) == Status.DIVERGED:
            measure = "the gradient's norm"
            reporting.warn_unless_converged(result, rose, measure, solver.has_learning_rate)
    return result


def _unwrapped(leaf: object) -> object:
    """Convert NumPy integers that are too large for JAX's to floats, so that they do not wrap."""
    leaf = native(leaf)
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu":
        fits = np.array_equal(leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)), leaf)
        return leaf if fits else conversion.floating(leaf, "args")
    return leaf


def _minimize(search: Search, init: PyTree) -> tuple[Result, Array]:
    first = lax.stop_gradient(search.problem.from_tree(init))
    given = search.problem.traced(first)
    search = lax.stop_gradient(replace(search, problem=given, criterion=floats(search.criterion)))
    problem = search.problem
    assert search.solver is not None
    build = problem.newton_scaling if search.solver.hessian == "cholesky" else lambda _: Scaling()
    start = problem.evaluate(first)
    point, check, n_iter, status, records, _, state = drive(search, build, start)
    invalid = status == Status.INVALID_INPUT.value
    theta, value = jnp.where(invalid, 0, point.theta), jnp.where(invalid, np.inf, point.value)
    theta, loss = minimum(given, theta, value, status <= Status.STALLED.value)
    params = problem.as_tree(jnp.where(invalid, np.nan, theta))
    state = {"solver": state} if search.solver.has_learning_rate else None
    result = Result(params, loss, check.gap, n_iter, status, records, solver_state=state)
    return result, value > start.value
