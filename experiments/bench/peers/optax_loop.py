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
    return ["lbfgs"]


def _fit(n_logits: int, X: jax.Array, y: jax.Array, l2: float, tol: float) -> Parameters:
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

    classes = () if n_logits == 1 else (n_logits,)
    start = (jnp.zeros((X.shape[1], *classes), X.dtype), jnp.zeros(classes, X.dtype))
    return jax.lax.while_loop(unfinished, step, (start, optimizer.init(start)))[0]


def prepare(problem: Problem, solver: str, threads: int) -> Callable[[float], Answer]:
    jax.config.update("jax_enable_x64", problem.X.dtype == "float64")
    X = jnp.asarray(problem.X)
    lanes = [(jnp.asarray(lane.y), lane.l2) for lane in problem.lanes]
    fit = jax.jit(partial(_fit, problem.n_logits)).lower(X, *lanes[0], 0.0).compile()
    return lambda tol: jax.device_get([fit(X, y, l2, tol) for y, l2 in lanes])
