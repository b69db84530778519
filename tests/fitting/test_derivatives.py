"""Derivatives through the fit, against finite differences of a float64 reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from problems import MODELS, D, K, N, name, simulate

import jaxlogit as jl

rng = np.random.default_rng(3)


def differences(function, step):
    """First and second derivatives at 0."""
    below, at, above = function(-step), function(0.0), function(step)
    return (above - below) / (2 * step), (above - 2 * at + below) / step**2


def summary(params, loss):
    """A scalar that depends on every output."""
    theta = [params.intercept, params.coef.ravel()]
    return loss + sum((leaf.ravel() * np.cos(np.arange(leaf.size))).sum() for leaf in theta)


def moved(start, direction, t):
    return jax.tree.map(lambda a, b: a + t * b, start, direction)


def soft_problem(model):
    X, y = simulate(model)
    if hasattr(model, "k"):
        y = 0.7 * np.eye(K)[y] + 0.1
    elif model == jl.Binary():
        y = 0.8 * y + 0.1
    start = {"X": X, "y": y, "l2": np.full(D, 0.02), "weights": rng.uniform(1, 2, N)}
    start["offset"] = 0.2 * rng.normal(size=y.shape)
    direction = jax.tree.map(lambda a: rng.normal(size=a.shape), start)
    direction["l2"] *= 0.02
    if isinstance(model, jl.Softmax):
        direction["y"] -= direction["y"].mean(axis=1, keepdims=True)
    return start, direction


@pytest.mark.slow_except("Binary")
@pytest.mark.parametrize(
    "model", [pytest.param(MODELS[0], marks=pytest.mark.core), *MODELS[1:]], ids=name
)
def test_first_and_second_derivatives_in_every_input(model):
    start, direction = soft_problem(model)

    def fitted(inputs):
        result = jl.fit(**inputs, model=model)
        return summary(result.params, result.loss)

    def expected(direction, t):
        inputs = moved(start, direction, t)
        params = reference.optimum(**inputs, model=model)
        return summary(params, reference.objective(params, **inputs))

    gradient, bend = jax.jit(lambda: jax.jvp(jax.grad(fitted), (start,), (direction,)))()
    for key in start:
        alone = {other: (other == key) * value for other, value in direction.items()}
        slope = differences(lambda t, alone=alone: expected(alone, t), 1e-4)[0]
        assert np.sum(gradient[key] * direction[key]) == pytest.approx(slope, rel=2e-3, abs=1e-5), (
            key
        )
    second = sum(np.sum(bend[key] * direction[key]) for key in start)
    assert second == pytest.approx(differences(lambda t: expected(direction, t), 1e-3)[1], rel=5e-3)


@pytest.mark.slow_except("bounds")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (jl.Binary(), {"l1": 0.03, "l2": 0.01, "bounds": (-0.3, 0.4)}),
        (jl.Softmax(K), {"l1": 0.02, "l2": 0.01}),
        (jl.Binary(), {"firth": True}),
    ],
    ids=["bounds", "softmax", "firth"],
)
def test_forward_and_reverse_through_kinks_bounds_and_standardizing(x64, model, options):
    X, y = simulate(model)
    firth = options.pop("firth", False)
    start = {"X": X, "weights": np.ones(N), **options}
    direction = jax.tree.map(lambda a: a * rng.normal(size=np.shape(a)), start)

    def along(t):
        inputs = moved(start, direction, t)
        result = jl.fit(y=y, model=model, standardize=True, firth=firth, tol=1e-14, **inputs)
        return summary(result.params, result.loss)

    both = jax.jit(lambda t: (*jax.value_and_grad(along)(t), jax.jacfwd(along)(t)))
    slope = differences(lambda t: both(t)[0], 1e-4)[0]
    np.testing.assert_allclose(both(0.0)[1:], slope, rtol=1e-4)


def test_reverse_twice_in_l2():
    X, y = simulate()

    def expected(t):
        return reference.objective(reference.optimum(X, y, l2=0.01 + t), X, y)

    second = jax.grad(jax.grad(lambda l2: jl.nll(jl.fit(X, y, l2=l2).params, X, y)))(0.01)
    assert second == pytest.approx(differences(expected, 1e-5)[1], rel=2e-3)


@pytest.mark.slow
def test_few_shot_head_in_float32():
    tasks, model, y = rng.normal(size=(4, 2, 5, 512)), jl.Softmax(5), np.arange(5)
    tasks[:, 1] = 0.1 * tasks[:, 0] + tasks[:, 1]

    def query_loss(support, query):
        return jl.nll(jl.fit(support, y, model=model, l2=1e-3).params, query, y)

    def expected(support, query):
        # The optimum lies in the span of the five rows.
        span = np.linalg.qr(support.T)[0]
        params = reference.optimum(support @ span, y, model=model, l2=1e-3)
        return reference.objective(params, query @ span, y)

    gradients = jax.vmap(jax.grad(query_loss))(tasks[:, 0], tasks[:, 1])
    for (support, query), gradient in zip(tasks, np.asarray(gradients, float), strict=True):
        for direction in (gradient, gradient + rng.normal(size=gradient.shape) * gradient.std()):
            unit = direction / np.linalg.norm(direction)
            slope = (
                expected(support + 1e-3 * unit, query) - expected(support - 1e-3 * unit, query)
            ) / 2e-3
            assert np.sum(gradient * unit) == pytest.approx(slope, rel=0.01)


@pytest.mark.core
def test_a_failed_lane_adds_nothing_to_a_shared_gradient():
    X, y = simulate()
    Xs, ys, weights = np.stack([X] * 4), np.stack([y] * 4), np.ones((4, N))
    Xs[1, 0, 0], ys[2], weights[3] = np.nan, 0, 0

    def total(l2, scale):
        results = jax.vmap(lambda X, y, w: jl.fit(X, y, l2=l2, weights=scale * w))(Xs, ys, weights)
        return jnp.sum(results.params.coef)

    by_l2, by_scale = jax.grad(total, (0, 1))(0.01, 1.0)
    slope = differences(lambda t: reference.optimum(X, y, l2=0.01 + t).coef.sum(), 1e-6)[0]
    assert by_l2 == pytest.approx(slope, rel=1e-3) and abs(by_scale) < 1e-4


@pytest.mark.slow
def test_memory_does_not_grow_with_the_iterations():
    X, y = simulate()

    def temporaries(max_iter):
        def loss(X):
            return jl.fit(X, y, solver=jl.LBFGS(), max_iter=max_iter).params.coef.sum()

        return jax.jit(jax.grad(loss)).lower(X).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(10_000) < 1.1 * temporaries(10)


@pytest.mark.slow
def test_second_derivative_in_a_bound():
    x = simulate()[0][:, :1]

    def loss(upper):
        return jl.fit(x, 2 * x, model=jl.Linear(), bounds=(None, upper)).loss

    assert jax.grad(jax.grad(loss))(1.0) == pytest.approx(x.var(), rel=1e-4)


def test_an_eager_gradient_still_names_bad_input():
    X, y = simulate()
    X[17, 1] = np.nan
    with pytest.raises(ValueError, match="row 17, column 1"):
        jax.grad(lambda l2: jl.fit(X, y, l2=l2).loss)(0.1)


def bowl(size, digits_of_units, digits_of_condition):
    """A quadratic whose minimum is its argument, and the units of its parameters."""
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
    units = np.logspace(0, -digits_of_units, size)
    root = np.logspace(0, -digits_of_condition / 2, size)[:, None] * rotation * units

    def lowest(target):
        start = jax.lax.stop_gradient(target)
        return jl.minimize(lambda x: jnp.sum((root @ (x - target)) ** 2), start).params

    return lowest, units


@pytest.mark.parametrize("size", [20, pytest.param(150, marks=pytest.mark.slow)])
def test_minimize_in_mixed_units(size, dtype):
    lowest, units = bowl(size, 5, 2 if dtype == np.float32 else 6)
    rtol = 1e-3 if dtype == np.float32 else 1e-7
    backward = jax.grad(lambda target: lowest(target) @ units)(jnp.ones(size))
    np.testing.assert_allclose(backward, units, rtol=rtol)
    forward = jax.jit(jax.vmap(lambda t: jax.jvp(lowest, (jnp.ones(size),), (t,))[1]))
    tangents = np.stack([1 / units, -1e-25 / units]).astype(dtype)
    np.testing.assert_allclose(forward(tangents), tangents, rtol=rtol)


@pytest.mark.slow
@pytest.mark.parametrize("size", [20, 150])
def test_minimize_has_a_derivative_of_nan_where_float32_has_no_digit_of_it(size):
    lowest, _ = bowl(size, 0, 12)
    assert np.isnan(jax.grad(lambda target: lowest(target).sum())(jnp.ones(size))).all()


@pytest.mark.slow
def test_minimize_differentiates_what_redundant_parameters_determine():
    def found(a):
        result = jl.minimize(lambda x: (x[0] + 3 * x[1] - a**2) ** 2 + a**3, jnp.zeros(3))
        x = result.params
        return jnp.stack([x[0] + 3 * x[1], result.loss, x[2]])

    np.testing.assert_allclose(jax.jacrev(found)(2.0), [4, 12, 0], rtol=1e-4)
    np.testing.assert_allclose(jax.hessian(found)(2.0), [2, 12, 0], rtol=1e-4)


@pytest.mark.slow
def test_a_derivative_of_a_fit_whose_steps_run_out_is_nan(monkeypatch):
    monkeypatch.setattr("jaxlogit._src.solving.derivatives.implicit._MAX_STEPS", 2)
    X, y = simulate(n=70, d=300)
    slope = jax.jit(jax.grad(lambda l1: jl.fit(X, y, l1=l1, l2=1e-4).params.coef.sum()))
    assert np.isnan(slope(1e-3))


@pytest.mark.slow
def test_a_dummy_trap_in_a_table_too_wide_for_its_hessian(dtype):
    draws = np.random.default_rng(0)
    X = np.c_[draws.normal(size=(2500, 600)), np.eye(3)[np.arange(2500) % 3]]
    y = draws.random(2500) < 0.5

    def contrast(t):
        # This offset is a column of X, so that column's coefficient gives way by exactly as much.
        coef = jl.fit(X, y, offset=t * X[:, -1]).params.coef
        return jnp.stack([coef[-1] - coef[-2], coef[0]])

    for derivative in jax.jacfwd, jax.jacrev:
        np.testing.assert_allclose(derivative(contrast)(0.0), [-1, 0], atol=2e-3)
