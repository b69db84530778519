"""Users' functions count as they are at each call, whatever was compiled for an earlier one."""

import gc
import weakref
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify
from problems import D, N, memory_maps, simulate
from scipy.special import expit

import jaxlogit as jl

X, y = simulate()
A = np.c_[np.ones(N), X]


def on_the_host(function, argument):
    return jax.pure_callback(
        function, jax.ShapeDtypeStruct(argument.shape, argument.dtype), argument
    )


def only_first_derivative(value, gradient):
    function = jax.custom_vjp(value)
    function.defvjp(lambda t: (function(t), t), lambda t, g: (g * on_the_host(gradient, t),))
    return function


@pytest.mark.core
@pytest.mark.parametrize("traced", [False, True], ids=["plain", "vmap"])
def test_a_changed_array_inside_an_inner_jit(traced):
    """It is long, and changes in the middle, where a printed array is cut short."""
    target = np.zeros(3000, np.float32)

    def distance(t):
        return jax.jit(lambda t: jnp.sum((t - target) ** 2))(t)

    solve = partial(jl.minimize, distance, solver=jl.GradientDescent(0.5))
    for value in (1, 5):
        target = np.where(np.arange(3000) == 1500, value, target)
        start = np.zeros((1,) * traced + target.shape)
        found = (jax.vmap(solve) if traced else solve)(start).params
        np.testing.assert_array_equal(np.ravel(found), target)


@pytest.mark.parametrize("make", [jl.GradientDescent, optax.sgd])
def test_a_changed_schedule_that_matters_only_after_step_0(make):
    solver = make(lambda step: 1 / (1 + decay * step))
    for decay in (0, 9):
        theta = np.zeros(D + 1)
        for step in range(3):
            theta -= A.T @ (expit(A @ theta) - y) / N / (1 + decay * step)
        result = jl.fit(X, y, solver=solver, tol=0, max_iter=3)
        np.testing.assert_allclose(result.params.to_vector(), theta, atol=1e-6)


@pytest.mark.slow_except("fit")
@pytest.mark.parametrize(
    "fit",
    [
        partial(jl.fit, X, y),
        partial(jl.path, X, y, l2=[0.1, 0.01]),
        partial(jl.fit_stream, lambda: [(X, y)]),
    ],
    ids=["fit", "path", "stream"],
)
def test_a_changed_history(fit):
    def history(params):
        return jax.jit(lambda coef: coef * 0 + level)(params.coef)

    for level in np.arange(2 * D, dtype=np.float32).reshape(2, D):
        assert (np.asarray(fit(history=history).history)[..., 1, :] == level).all()


def test_a_changed_metric():
    def metric(y, logits, weights):
        return jax.jit(lambda weights: (weights * cost).sum())(weights)

    folds = np.arange(N) % 2
    for cost in np.random.default_rng(0).random((2, N), np.float32):
        found = jl.cross_validate(X, y, l2=[0.1], folds=folds, metric=metric)
        np.testing.assert_allclose(found.scores[0], np.bincount(folds, cost), rtol=1e-5)


@pytest.mark.core
def test_a_changed_derivative_rule_or_callback():
    """Neither shows in the function's own trace, and a callback not even in the lowered text."""
    for target in (1.0, 5.0):
        slope = partial(lambda target, t: 2 * (t - target), target)
        distance = only_first_derivative(lambda t: jnp.zeros(()), slope)
        assert jl.minimize(distance, 0.0, solver=jl.GradientDescent(0.5)).params == target


def test_new_functions_and_new_closed_over_arrays_compile_nothing(compilations):
    def solve(target):
        result = jl.minimize(lambda t: jnp.sum((t - target) ** 2), np.zeros(2))
        np.testing.assert_allclose(result.params, target, atol=1e-5)
        assert jl.fit(X, y, l2=0.1, solver=optax.sgd(1.0)).converged

    solve(np.array([1.0, 2.0]))
    with compilations() as seen:
        solve(np.array([5.0, 6.0]))
    assert not seen


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it counts Linux's memory maps")
def test_programs_that_cannot_be_reused_are_not_kept():
    counts = []
    for _ in range(4):
        distance = only_first_derivative(lambda t: (t - 1) ** 2, lambda t: 2 * (t - 1))
        assert jl.minimize(distance, 0.0).converged
        solve = partial(jl.minimize, jnp.square, solver=jl.GradientDescent(0.5))
        assert jax.vmap(solve)(np.ones(2)).converged.all()
        counts.append(memory_maps())
    # One program that is kept holds some dozens.
    assert counts[-1] - counts[1] < 20


def test_a_stream_refuses_a_history_that_closes_over_a_tracer():
    def fit(scale):
        return jl.fit_stream(lambda: [(X, y)], history=lambda params: scale * params.coef).loss

    with pytest.raises(TypeError, match="closes over a traced value"):
        jax.vmap(fit)(jnp.ones(2))


BOWL = only_first_derivative(
    lambda t: jnp.sum(jnp.cosh(t - jnp.arange(2.0))), lambda t: np.sinh(t - np.arange(2, dtype="f"))
)


@pytest.mark.parametrize(
    ("solver", "transform"),
    [
        (None, partial),
        (None, jax.jit),
        (optax.sgd(0.3), partial),
        (jl.Newton(), partial),
        (jl.NewtonCG(), partial),
    ],
    ids=["default", "jit", "optax", "Newton", "NewtonCG"],
)
def test_a_function_with_only_a_first_derivative(solver, transform):
    result = transform(partial(jl.minimize, BOWL, solver=solver))(np.array([2.0, -1.0]))
    assert result.converged
    np.testing.assert_allclose(result.params, [0, 1], atol=2e-5)


def test_such_a_function_has_no_derivative_of_its_optimum():
    def optimum(scale):
        return jl.minimize(lambda t: scale * BOWL(t), np.zeros(2)).params[0]

    with pytest.raises(TypeError, match="second derivative of `fun`"):
        jax.grad(optimum)(2.0)


def distance_to(target):
    return lambda t: jnp.sum((t - target) ** 2)


def as_jax_sees(array):
    return jax.jit(lambda: jnp.ones(()) * array)()


@pytest.mark.core
@pytest.mark.parametrize("mode", ["never", "always"])
@pytest.mark.parametrize("wrap", [partial, jax.jit], ids=["bare", "jitted"])
def test_minimize_keeps_no_copy_of_an_array_that_it_closes_over(mode, wrap):
    target = np.zeros(3)
    for value, x64 in [(1.0, False), (2.0, False), (1 / 3, True)]:
        target[:] = value
        with jax.enable_x64(x64), jl.compile_mode(mode):
            np.testing.assert_allclose(as_jax_sees(target), value)
            found = jl.minimize(wrap(distance_to(target)), np.zeros(3)).params
        np.testing.assert_allclose(found, value, atol=1e-9 if x64 else 1e-5)
    held = weakref.ref(target)
    del target
    gc.collect()
    assert held() is None


@pytest.mark.slow_except("penalty")
@pytest.mark.parametrize("holder", ["penalty", "jitted penalty", "history", "schedule"])
def test_a_fit_sees_an_array_that_has_changed_in_place(holder):
    strength = np.zeros(D)

    class Ridge(jl.Penalty):
        def value(self, coef):
            wrap = jax.jit if holder == "jitted penalty" else partial
            return wrap(lambda coef: jnp.sum(strength * coef**2) / 2)(coef)

    for value in (1.0, 0.1):
        strength[:] = value
        if holder == "history":
            found = jl.fit(X, y, history=lambda params: 0 * params.coef + strength).history[0]
            wanted = strength
        elif holder == "schedule":
            solver = optax.sgd(lambda _: jnp.mean(strength))
            found = jl.fit(X, y, solver=solver, tol=0, max_iter=1).params.coef
            wanted = value * X.T @ (y - 0.5) / N
        else:
            found = jl.fit(X, y, penalty=Ridge()).params.coef
            wanted = jl.fit(X, y, l2=value).params.coef
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def calling(hook):
    """Calls of X, each of which passes some array to `hook` from a function of the user's."""

    class Watched(jl.Model):
        def loss(self, z, y):
            hook(z)
            return jnp.logaddexp(0, z) - y * z

        def mean(self, z):
            return jax.nn.sigmoid(z)

    def passing(array):
        hook(array)
        return array

    return {
        "model": lambda X: jl.fit(X, y, l2=0.1, model=Watched()),
        "history": lambda X: jl.fit(X, y, l2=0.1, history=lambda p: passing(p.coef)),
        "minimize": lambda X: jl.minimize(lambda t: distance_to(X[0])(passing(t)), np.zeros(D)),
    }


@pytest.mark.core
@pytest.mark.slow_except("history")
@pytest.mark.parametrize("holder", ["model", "history", "minimize"])
def test_ordered_callbacks_run_under_jit_and_grad(holder):
    seen = []
    call = calling(partial(jax.debug.callback, seen.append, ordered=True))[holder]
    result = jax.jit(call)(X)
    jax.effects_barrier()
    assert result.converged and len(seen) > result.n_iter
    if holder == "history":
        steps = np.asarray(result.history)[1 : result.n_iter]
        places = [next(i for i, a in enumerate(seen) if (a == step).all()) for step in steps]
        assert places == sorted(places)
    jax.jit(jax.grad(lambda X: call(X).loss)).lower(X)


@pytest.mark.parametrize("holder", ["model", "history", "minimize"])
def test_a_check_is_refused_with_its_reason(holder):
    call = calling(lambda a: checkify.check(jnp.isfinite(a).all(), "overflow"))[holder]
    with pytest.raises(TypeError, match="does not see into the solver"):
        call(X)
