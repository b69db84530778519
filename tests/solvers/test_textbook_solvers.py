"""Gradient descent, optax, `minimize` and the normal equation."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from problems import D, K, N, name, simulate
from scipy.special import expit
from sklearn.linear_model import Ridge

import jaxlogit as jl

X, y = simulate()
A = np.c_[np.ones(N), X]


@pytest.mark.parametrize(
    "solver",
    [jl.GradientDescent(0.3), jl.GradientDescent(lambda t: 0.3 / (1 + t), normalize=True)],
    ids=["constant", "normalized schedule"],
)
def test_gradient_descent_steps_as_by_hand(solver):
    theta = np.zeros(D + 1)
    for t in range(3):
        gradient = A.T @ (expit(A @ theta) - y) / N + 0.1 * np.r_[0, theta[1:]]
        theta -= 0.3 * gradient / ((1 + t) * np.linalg.norm(gradient) if solver.normalize else 1)
    result = jl.fit(X, y, l2=0.1, solver=solver, tol=0, max_iter=3)
    np.testing.assert_allclose(result.params.to_vector(), theta, atol=1e-6)


def test_a_rate_that_is_too_large_says_so_and_a_new_rate_compiles_nothing(compilations):
    assert jl.fit(X, y, l2=0.1, solver=jl.GradientDescent(1)).converged
    with pytest.warns(jl.ConvergenceWarning):  # a wild point takes one more kind of pass to judge
        jl.fit(X, y, l2=0.1, solver=jl.GradientDescent(2e3))
    with compilations() as seen:
        for rate, status in [(12.0, jl.Status.MAX_ITER), (1e3, jl.Status.DIVERGED)]:
            with pytest.warns(jl.ConvergenceWarning, match="learning rate is too large"):
                result = jl.fit(X, y, l2=0.1, solver=jl.GradientDescent(rate))
            assert (
                int(result.status) == status and np.isfinite(np.asarray(result.params.coef)).all()
            )
    assert not seen


@pytest.mark.core
@pytest.mark.parametrize(
    "transformation",
    [optax.lamb(0.05), optax.lbfgs(), optax.polyak_sgd(f_min=0.3)],
    ids=["lamb", "lbfgs", "polyak"],
)
def test_optax_matches_a_hand_written_loop(transformation, compilations):
    def loss(params):
        return jl.loss(params, X, y, l2=0.01)

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(loss)(params)
        extra = {"value": value, "grad": grad, "value_fn": loss}
        updates, state = optax.with_extra_args_support(transformation).update(
            grad, state, params, **extra
        )
        return optax.apply_updates(params, updates), state

    params = jl.Params(jnp.zeros(D), jnp.zeros(()))
    state = transformation.init(params)
    with jax.numpy_dtype_promotion("standard"):  # which optax needs
        for _ in range(4):
            params, state = step(params, state)
    result = jl.fit(X, y, l2=0.01, solver=transformation, tol=0, max_iter=4)
    np.testing.assert_allclose(result.params.to_vector(), params.to_vector(), atol=1e-5)
    with compilations() as seen:
        jl.fit(X, y, l2=0.02, solver=transformation, tol=0, max_iter=4)
    assert not seen


def test_lookahead_steps_as_by_hand():
    fast = slow = np.zeros(D + 1)
    for step in range(1, 8):
        fast = fast - A.T @ (expit(A @ fast) - y) / N
        if step % 3 == 0:
            fast = slow = (slow + fast) / 2
    solver = optax.chain(optax.clip(10.0), optax.lookahead(optax.sgd(1.0), 3, 0.5))
    result = jl.fit(X, y, solver=solver, tol=0, max_iter=7)
    np.testing.assert_allclose(result.params.to_vector(), fast, atol=1e-6)


SGD = optax.sgd(1.0)
WRAPPED = {
    "MultiSteps, apply_if_finite, flatten": optax.MultiSteps(
        optax.apply_if_finite(optax.flatten(SGD), 3), 2
    ),
    "partition, masked, inject_hyperparams, reduce_on_plateau": optax.chain(
        optax.masked(optax.clip(0.1), jl.Params(True, False)),
        optax.partition(
            {"a": SGD, "b": optax.inject_hyperparams(optax.sgd)(0.5)}, jl.Params("a", "b")
        ),
        optax.contrib.reduce_on_plateau(factor=0.9),
    ),
    "schedule_free": optax.contrib.schedule_free(SGD, 1.0),
    "sam": optax.contrib.sam(SGD, optax.sgd(0.1)),
    "opaque sam": optax.contrib.sam(SGD, optax.sgd(0.1), opaque_mode=True),
}


@pytest.mark.parametrize("wrappers", WRAPPED)
def test_optax_wrappers_reach_the_optimum(wrappers):
    result = jl.fit(X, y, l2=0.1, solver=WRAPPED[wrappers])
    assert result.converged
    assert reference.true_gap(result.params, X, y, l2=0.1) <= reference.allowed_gap(N)


@pytest.mark.parametrize(
    "transformation",
    [
        optax.contrib.sophia(0.1),
        optax.masked(SGD, {"coef": True}),
        optax.stateless_with_tree_map(lambda gradient, _: gradient.sum()),
    ],
    ids=["needs a keyword", "a mask of another structure", "updates of another shape"],
)
def test_optax_transformations_that_cannot_be_solvers(transformation):
    with pytest.raises(TypeError, match=r"(?s)cannot be a solver.*write your own loop"):
        jl.fit(X, y, solver=transformation)


@pytest.fixture
def frozen_heap():
    """The check for leaks collects garbage after every trace, which is slow on a large heap."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.core
@pytest.mark.parametrize("make", [jl.GradientDescent, optax.sgd])
def test_rates_can_be_swept_and_have_no_derivative(make, frozen_heap):
    def final_loss(rate):
        return jl.fit(X, y, solver=make(rate), tol=0, max_iter=1).loss

    with jax.checking_leaks():
        losses, slopes = jax.vmap(jax.value_and_grad(final_loss))(jnp.array([0.1, 1.0]))
    step = A.T @ (y - 0.5) / N
    expected = [reference.objective(jl.Params.from_vector(rate * step), X, y) for rate in (0.1, 1)]
    np.testing.assert_allclose(losses, expected, rtol=1e-6)
    assert not slopes.any()


def test_minibatches_visit_every_row_once_an_epoch():
    def run(rate, seed, batch_size=70):
        solver = jl.Optax(optax.sgd(rate), batch_size, jax.random.key(seed))
        return jl.fit(X, y, solver=solver, tol=0, max_iter=1).params.to_vector()

    # At a tiny rate an epoch is the sum of its batches' gradients at zero.
    rates, seeds = jnp.array([1e-5, 0.5, 0.5]), jnp.arange(3)
    tiny, one, other = jax.vmap(lambda rate, seed: run(rate, seed, 60))(rates, seeds)
    np.testing.assert_allclose(tiny / 1e-5, 4 * A.T @ (y - 0.5) / N, rtol=1e-3)
    assert np.abs(one - other).max() > 1e-3


def test_rows_of_no_weight_change_no_minibatch():
    """All rows are alike, so the order in which they are drawn cannot matter."""
    X, y, kept = np.ones((200, 2)), np.full(200, 0.8), np.arange(200) % 5 == 0
    options = {"solver": jl.Optax(optax.adam(0.1), 16), "max_iter": 3, "tol": 0}
    padded, sliced = jl.fit(X, y, weights=kept, **options), jl.fit(X[kept], y[kept], **options)
    np.testing.assert_allclose(padded.params.to_vector(), sliced.params.to_vector(), rtol=1e-4)


def test_minibatches_of_uneven_size_approach_the_optimum():
    X, y = simulate(jl.Softmax(K))
    solver = jl.Optax(optax.sgd(optax.cosine_decay_schedule(0.5, 2000)), 70, jax.random.key(0))
    result = jl.fit(X, y, model=jl.Softmax(K), l2=0.05, solver=solver, tol=1e-4, max_iter=500)
    assert result.converged and reference.true_gap(result.params, X, y, l2=0.05) < 1e-4


def rosenbrock(point, a):
    return (a - point["x"]) ** 2 + 100 * (point["y"] - point["x"] ** 2) ** 2


@pytest.mark.parametrize(
    "solver", [None, jl.Newton(), jl.NewtonCG(), jl.BFGS(), jl.ConjugateGradient()], ids=name
)
def test_minimize_rosenbrock(dtype, solver):
    tol = 1e-3 if dtype == np.float32 else None
    result = jl.minimize(rosenbrock, {"x": -1.2, "y": 1}, args=(1.5,), solver=solver, tol=tol)
    assert result.converged and result.gap <= (tol or 1e-8)
    found = [result.params["x"], result.params["y"]]
    np.testing.assert_allclose(found, [1.5, 2.25], atol=10 * (tol or 1e-8))


@pytest.mark.core
def test_minimize_takes_the_loss_and_is_differentiable():
    def length(l2):
        def fun(params):
            return jl.nll(params, X, y) + l2 * jnp.sum(params.coef**2) / 2

        result = jl.minimize(fun, jl.Params(np.zeros(D), 0.0))
        return jnp.sum(result.params.coef**2), result.converged

    def expected(l2):
        return np.sum(reference.optimum(X, y, l2=l2).coef ** 2)

    (value, converged), slope = jax.value_and_grad(length, has_aux=True)(0.05)
    assert converged and value == pytest.approx(expected(0.05), rel=1e-3)
    assert slope == pytest.approx((expected(0.0501) - expected(0.0499)) / 2e-4, rel=1e-3)


def test_minimize_reports_failure():
    with pytest.warns(jl.ConvergenceWarning, match="gradient's norm"):
        result = jl.minimize(jnp.cosh, 3.0, solver=optax.sgd(1e-3), max_iter=5, history=True)
    assert result.status == jl.Status.MAX_ITER and result.history[0] == pytest.approx(np.cosh(3))
    with pytest.raises(ValueError, match="not finite at `init`"):
        jl.minimize(jnp.log, -1.0)
    with pytest.raises(ValueError, match="Newton"):
        jl.minimize(jnp.cosh, 3.0, solver=jl.IRLS())


def test_normal_equation(dtype):
    X, y = simulate(jl.Linear(), n=20, d=30)
    weights, atol = np.arange(20) % 3, 300 * np.finfo(dtype).eps
    ridge = Ridge(0.1 * weights.sum()).fit(X, y, weights)
    found = jl.normal_equation(X, y, l2=0.1, weights=weights)
    np.testing.assert_allclose(found.to_vector(), np.r_[ridge.intercept_, ridge.coef_], atol=atol)
    np.testing.assert_allclose(jl.predict(jl.normal_equation(X, y), X), y, atol=atol)

    repeated = np.c_[X[:, :2], X[:, 0], np.full(20, 0.1)]
    level, first, second = np.linalg.lstsq(np.c_[np.ones(20), X[:, :2]], y)[0]
    expected = [level, first / 2, second, first / 2, 0]
    np.testing.assert_allclose(jl.normal_equation(repeated, y).to_vector(), expected, atol=atol)
    with pytest.raises(ValueError, match="`l2` is -1"):
        jl.normal_equation(repeated, y, l2=-1)


def test_normal_equation_has_a_derivative_in_a_weight_of_zero():
    X, y = simulate(jl.Linear(), n=20, d=2)
    A, weights = np.c_[np.ones(20), X], np.arange(20.0) % 3
    influence = np.linalg.solve(A.T * weights @ A, A.T)
    residuals = y - A @ (influence @ (weights * y))
    found = jax.jit(jax.grad(lambda w: jl.normal_equation(X, y, weights=w).coef[0]))(weights)
    np.testing.assert_allclose(found, influence[1] * residuals, atol=1e-5)


def test_minimize_sees_closed_over_values_change():
    target, shift = 1.0, np.zeros(2)

    def distance(v):
        return jnp.sum((v - target - shift) ** 2)

    found = [jl.minimize(distance, np.zeros(2)).params]
    target = 5.0
    found.append(jl.minimize(distance, np.zeros(2)).params)
    shift = np.ones(2)
    found.append(jl.minimize(distance, np.zeros(2)).params)
    np.testing.assert_allclose(found, [[1, 1], [5, 5], [6, 6]], atol=1e-4)


def test_a_bad_lane_of_minimize_spares_a_closed_over_gradient():
    def total(scale):
        def lane(a):
            return jl.minimize(lambda v: (v - scale * a) ** 2, 0.0).params

        return jax.vmap(lane)(jnp.array([1.0, jnp.nan])).sum()

    assert jax.grad(total)(2.0) == pytest.approx(1)


def test_normal_equation_has_the_derivative_of_its_own_answer():
    twice, target = X[:20, [0, 0]], 2 * X[:20, 0]
    change = jax.jvp(lambda y: jl.normal_equation(twice, y).coef, (target,), (target,))[1]
    np.testing.assert_allclose(change, [1, 1], rtol=1e-5)
