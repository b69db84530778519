"""A linear probe of ImageNet's size: its embeddings and its minima are found on JAX's device."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import minimize

import jaxlogit as jl
from experiments.bench.peers import OPTAX, SKLEARN, TORCH
from experiments.bench.problem import Lane, Problem
from experiments.bench.tasks import Task

L2 = 1e-4
PATH = np.geomspace(1e-2, L2, 8)
BLOCK_ROWS = 1_000  # it divides every size that is run
GRADIENT_LEFT = 1e-12  # squared, where the curvature is about 1: far under any gap allowed


def draw(n: int, d: int, k: int) -> tuple[Array, Array]:
    """Bfloat16 rows around `k` centres, with a common mean and a spectrum that falls as 1/j."""
    keys = jax.random.split(jax.random.key(0), 4)
    mixing = jax.random.orthogonal(keys[0], d) / jnp.sqrt(jnp.arange(1.0, d + 1))[:, None]
    # This far apart, about three rows in four are nearest their own centre, as on ImageNet.
    centres = jax.random.normal(keys[1], (k, d)) * jnp.sqrt((3 + 1.8 * jnp.log(k)) / d)
    mean = jax.random.normal(keys[2], (d,)) / 2

    def block(key: Array) -> tuple[Array, Array]:
        label_key, noise_key = jax.random.split(key)
        y = jax.random.randint(label_key, (BLOCK_ROWS,), 0, k)
        rows = (centres[y] + jax.random.normal(noise_key, (BLOCK_ROWS, d))) @ mixing
        return (rows / jnp.sqrt(jnp.square(mixing).sum() / d) + mean).astype(jnp.bfloat16), y

    X, y = jax.lax.map(block, jax.random.split(keys[3], n // BLOCK_ROWS))
    return X.reshape(n, d), y.reshape(n)


def task(n: int, d: int, k: int, path: bool = False) -> Task:
    """The peers get the same numbers in float32 or float64."""
    X, y = map(np.asarray, draw(n, d, k))
    lanes = [Lane(y, float(l2)) for l2 in (PATH if path else [L2])]
    call: Any = partial(jl.path, l2=PATH) if path else partial(jl.fit, l2=L2)
    peers = [TORCH, OPTAX] + [SKLEARN] * (jax.default_backend() == "cpu")
    problem = Problem(X.astype(np.float32), lanes, n_logits=k)
    return Task(problem, y, partial(call, model=jl.Softmax(k)), peers, own_X=X, minima=minima)


@jax.jit
def _mean_loss_and_gradient(theta: Array, X: Array, y: Array) -> Any:
    def loss(theta: Array, x: Array, labels: Array) -> Array:
        log_p = jax.nn.log_softmax(x.astype(float) @ theta[1:] + theta[0])
        return -jnp.take_along_axis(log_p, labels[:, None], axis=1).sum() / y.size

    def add_block(total: Any, block: tuple[Array, Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(theta, *block)), None

    return jax.lax.scan(add_block, (jnp.zeros(()), jnp.zeros_like(theta)), (X, y))[0]


def minima(problem: Problem) -> np.ndarray:
    """By SciPy's L-BFGS in whitened coordinates, since NumPy would take hours over the passes."""
    (n, d), k = problem.X.shape, problem.n_logits
    blocks = problem.X.reshape(-1, BLOCK_ROWS, d)
    gram = sum(a.T @ a for a in (np.c_[np.ones(BLOCK_ROWS), x] for x in blocks)) / n
    data = jax.device_put((blocks, problem.lanes[0].y.reshape(-1, BLOCK_ROWS)))

    def descend(start: np.ndarray, l2: float) -> tuple[np.ndarray, float]:
        ridge = np.r_[0.0, np.full(d, l2)]
        basis = np.linalg.inv(np.linalg.cholesky(gram / (4 * k) + np.diag(ridge))).T

        def objective(move: np.ndarray) -> tuple[float, np.ndarray]:
            theta = start + basis @ move.reshape(start.shape)
            with jax.enable_x64(True):
                loss, gradient = map(np.asarray, _mean_loss_and_gradient(theta, *data))
            pull = ridge[:, None] * theta
            return loss + np.vdot(pull, theta) / 2, (basis.T @ (gradient + pull)).ravel()

        options = {"ftol": 1e-15, "gtol": 0}
        best = minimize(
            objective, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options
        )
        if best.jac @ best.jac > GRADIENT_LEFT:
            raise ArithmeticError("the reference L-BFGS solver did not converge")
        return start + basis @ best.x.reshape(start.shape), best.fun

    theta, values = np.zeros((d + 1, k)), []
    for lane in problem.lanes:
        theta, value = descend(theta, lane.l2)
        values.append(value)
    return np.array(values)
