"""The host's `vmap` against JAX's, and the penalty's proximal step against its definition."""

import jax
import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from jaxlogit._src.execution import running
from jaxlogit._src.execution.control import only_if, scan, select, vmap, while_loop
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.penalties import ElasticNet

RNG = np.random.default_rng(0)
# As many lanes as rows, so that taking one axis for the other gives wrong values and not an error.
MATRICES, SHARED = RNG.normal(size=(3, 3, 3)), RNG.normal(size=(3, 3))


def arithmetic(a, shared):
    return 2 - a, a[0] / shared, a[0, 0] * a, ~(a > 0) | (shared < a), xp.where(a[0] > 0, a, 0.0)


def reductions(a, shared):
    return a.sum(), a.max(axis=0), a.mean(axis=-1, keepdims=True), (a > 0).any(axis=1)


def shapes(a, shared):
    joined = xp.concatenate([a, shared], 1), xp.stack([shared[0], a[1]], -1)
    return a.T, a.ravel(), a[:, None].swapaxes(0, 2), xp.moveaxis(a, 0, -1), xp.diagonal(a), joined


def products(a, shared):
    operands = [a, a[0], shared, shared[0]]
    every = [xp.matmul(left, right) for left in operands for right in operands]
    return every, xp.cross(a, shared), xp.inner(a, shared)


def indices(a, shared):
    index = xp.argmax(a[0])
    return xp.pick(a, index), xp.pick(shared, index), xp.overwrite(2 * a, index, shared[0])


def loops_that_end_apart(a, shared):
    def step(state):
        count, value, records = state
        return count + 1, 2 * value, xp.overwrite(records, count, value)

    start = np.int32(0), xp.abs(a[0, 0]), xp.zeros(8) * a[0, 0]
    return while_loop(lambda state: state[1] < 4, step, start)


def branches(a, shared):
    positive = a[0, 0] > 0
    totals = scan(lambda total, row: (total + row, total), a[0], shared)
    return select(positive, a, shared), only_if(positive, lambda a: a * a, a, a), totals


def nested_lanes(a, shared):
    return vmap(lambda row, a: xp.matmul(a, row), a + shared, a)


@pytest.mark.parametrize(
    "function",
    [
        arithmetic, reductions, shapes, products, indices, loops_that_end_apart, branches,
        nested_lanes,
    ],
)  # fmt: skip
def test_lanes_on_the_host_are_those_of_jax(function, x64):
    with running.on_host():
        found = vmap(function, MATRICES, SHARED)
    expected = jax.jit(jax.vmap(function, (0, None)))(MATRICES, SHARED)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, strict=True)


def test_lanes_cannot_steer_a_python_branch():
    with running.on_host(), pytest.raises(TypeError, match="Lanes may disagree"):
        vmap(lambda a: a if a.sum() > 0 else -a, MATRICES)


@pytest.mark.parametrize("step", [0, 0.7])
@pytest.mark.parametrize("bounded", [False, True], ids=["free", "bounded"])
@pytest.mark.parametrize("l1", [None, np.array([0, 0.5, 3, 1])], ids=["ridge", "l1"])
def test_prox_minimizes_the_penalty_and_the_distance(l1, bounded, step, x64):
    coef, l2 = np.array([[2.0, -1], [0.2, -3], [1, -2.5], [4, -0.5]]), np.array([1.0, 0, 2, 0.3])
    lower, upper = np.array([-np.inf, -1, 0.5, -2]), np.array([np.inf, 1, 2, -1])
    penalty = ElasticNet(l2, l1, *((lower, upper) if bounded else ()))

    def cost(x, row, column):
        value = l2[row] * x**2 / 2 + (0 if l1 is None else l1[row] * abs(x))
        return step * value + (x - coef[row, column]) ** 2 / 2

    expected = np.empty_like(coef)
    for row, column in np.ndindex(coef.shape):
        box = np.clip([lower[row], upper[row]], -9, 9) if bounded else (-9, 9)
        best = minimize_scalar(cost, bounds=box, args=(row, column), options={"xatol": 1e-9})
        expected[row, column] = best.x
    with running.on_host():
        on_host = penalty.prox(coef, step)
    for found in [on_host, jax.jit(ElasticNet.prox)(penalty, coef, step)]:
        np.testing.assert_allclose(found, expected, atol=1e-6)
        np.testing.assert_array_equal(found == 0, np.abs(expected) < 1e-6)
