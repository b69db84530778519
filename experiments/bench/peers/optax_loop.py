"""What a JAX user would write: `optax.lbfgs` in a compiled loop, on resident arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from experiments.bench.problem import Answer, Problem

DTYPES = ("float32", "float64")
MAX_ITER = 20_000

Parameters = tuple[jax.Array, jax.Array]


def solvers(problem: Problem) -> list[str]:
    return list(SWEEPS) if problem.is_sweep else ["lbfgs"]


def _zeros(n_logits: int, X: jax.Array) -> Parameters:
    classes = () if n_logits == 1 else (n_logits,)
    return jnp.zeros((X.shape[1], *classes), X.dtype), jnp.zeros(classes, X.dtype)


def _fit(
    n_logits: int, X: jax.Array, y: jax.Array, l2: Any, tol: float, start: Parameters | None = None
) -> Parameters:
    def objective(params: Parameters) -> jax.Array:
        coef, intercept = params
        logits = jnp.matmul(X, coef, precision="highest") + intercept
        if n_logits == 1:
            rows = optax.sigmoid_binary_cross_entropy(logits, y)
        else:
            rows = optax.softmax_cross_entropy_with_integer_labels(logits, y)
        return rows.mean() + l2 * jnp.sum(coef**2) / 2

    optimizer = optax.lbfgs()
    value_and_grad = optax.value_and_grad_from_state(objective)

    def step(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        params, state = carry
        value, grad = value_and_grad(params, state=state)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=objective
        )
        return optax.apply_updates(params, updates), state

    def unfinished(carry: tuple[Any, Any]) -> jax.Array:
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < MAX_ITER) & (optax.tree.norm(grad) > tol))

    start = start or _zeros(n_logits, X)
    return jax.lax.while_loop(unfinished, step, (start, optimizer.init(start)))[0]


def _side_by_side(
    n_logits: int, X: jax.Array, y: jax.Array, grid: jax.Array, tol: float
) -> Parameters:
    return jax.vmap(lambda l2: _fit(n_logits, X, y, l2, tol))(grid)


def _warm_started(
    n_logits: int, X: jax.Array, y: jax.Array, grid: jax.Array, tol: float
) -> Parameters:
    def advance(start: Parameters, l2: jax.Array) -> tuple[Parameters, Parameters]:
        params = _fit(n_logits, X, y, l2, tol, start)
        return params, params

    return jax.lax.scan(advance, _zeros(n_logits, X), grid)[1]


SWEEPS = {"lbfgs, warm-started": _warm_started, "lbfgs under vmap": _side_by_side}


def prepare(problem: Problem, solver: str, threads: int) -> Callable[[float], Answer]:
    jax.config.update("jax_enable_x64", problem.X.dtype == "float64")
    X = jnp.asarray(problem.X)
    if solver in SWEEPS:
        grid = jnp.array([lane.l2 for lane in problem.lanes], X.dtype)
        arrays = X, jnp.asarray(problem.lanes[0].y), grid
        sweep = jax.jit(partial(SWEEPS[solver], problem.n_logits)).lower(*arrays, 0.0).compile()
        return lambda tol: list(zip(*jax.device_get(sweep(*arrays, tol)), strict=True))
    lanes = [(jnp.asarray(lane.y), lane.l2) for lane in problem.lanes]
    fit = jax.jit(partial(_fit, problem.n_logits)).lower(X, *lanes[0], 0.0).compile()
    return lambda tol: jax.device_get([fit(X, y, l2, tol) for y, l2 in lanes])
