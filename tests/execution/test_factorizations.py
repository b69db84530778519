"""Factorizations under `vmap`: their values, their derivatives, and the size of their batches."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlogit as jl
from jaxlogit._src.numerics.factorizations import inverse_cholesky, solve_small
from jaxlogit._src.numerics.matrices.whitening import least_damped


def positive_definite(*lanes, size):
    rows = np.random.default_rng(0).standard_normal((*lanes, 4 * size, size), np.float32)
    return rows.swapaxes(-1, -2) @ rows / (4 * size)


@pytest.mark.parametrize(("lanes", "size"), [((7, 43), 4), ((2, 3), 40), ((0, 3), 4)])
def test_nested_lanes_equal_numpy(lanes, size):
    matrices = positive_definite(*lanes, size=size)
    expected = np.linalg.inv(np.linalg.cholesky(matrices.astype(float))).swapaxes(-1, -2)
    np.testing.assert_allclose(jax.vmap(jax.vmap(inverse_cholesky))(matrices), expected, atol=1e-4)


def test_a_factorization_that_fails_is_damped_further_in_a_large_batch():
    matrices = positive_definite(200, size=40)
    matrices[7] = np.ones((40, 40)) - 1e-4 * np.eye(40)
    factors, dampings = jax.jit(jax.vmap(least_damped))(matrices)
    assert np.isfinite(factors).all() and np.flatnonzero(dampings > 1e-4).tolist() == [7]


def test_second_derivatives_equal_those_of_jax():
    def hessians(factor, solve):
        def value(root):
            matrix = root @ root.T + jnp.eye(3)
            return jnp.sin(factor(matrix)).sum() + jnp.sin(solve(matrix + root / 4, root[0])).sum()

        return jax.jit(jax.vmap(jax.hessian(value)))(positive_definite(5, size=3))

    expected = hessians(lambda a: jnp.linalg.inv(jnp.linalg.cholesky(a)).T, jnp.linalg.solve)
    np.testing.assert_allclose(hessians(inverse_cholesky, solve_small), expected, atol=1e-4)


def leave_one_out_slope(X, y):
    def score(l2):
        params = jl.fit(X, y, model=jl.Softmax(3), l2=l2).params
        return jnp.sum(jl.loo_logits(params, X, y, l2=l2) ** 2)

    return jax.grad(score)(0.01)


@pytest.mark.slow_except("irls")
@pytest.mark.parametrize(
    "lane",
    [
        lambda X, y: jl.infer(X, y, firth=True),
        lambda X, y: jl.fit(X, y, solver=jl.IRLS()),
        leave_one_out_slope,
        jl.normal_equation,
    ],
    ids=["firth", "irls", "leave-one-out", "normal_equation"],
)
def test_many_lanes_give_lapack_no_batch_that_can_hang_the_thread_pool(lane):
    if jax.default_backend() != "cpu":
        pytest.skip("only a CPU calls LAPACK")
    X, y = jnp.ones((5000, 40, 3)), jnp.ones((5000, 40), int)
    program = jax.jit(jax.vmap(lane)).lower(X, y).as_text()
    shapes = re.findall(r"custom_call @lapack.*? : \(tensor<([\dx]+)x[a-z]", program)
    assert shapes
    for shape in shapes:
        sizes = [int(size) for size in shape.split("x")]
        assert math.prod(sizes) * sizes[-1] < 20_000, shape
