"""Training that is resumed, and training on a gradient for each row."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from problems import D, K, N, simulate

import jaxlogit as jl

X, Y = simulate()
KEY, OTHER = jax.random.key(1), jax.random.key(2)


def assert_same(found, expected):
    np.testing.assert_allclose(found.to_vector(), expected.to_vector(), atol=2e-6, rtol=1e-5)


@pytest.mark.slow_except("minibatches")
@pytest.mark.parametrize(
    ("model", "solver"),
    [
        (jl.Binary(), jl.Optax(optax.adam(optax.cosine_decay_schedule(0.1, 30)), 50, KEY)),
        (jl.Softmax(K), optax.adamw(0.1, weight_decay=0.5)),
        (jl.OneVsAll(K), optax.adam(0.1)),
        (jl.Softmax(K), jl.GradientDescent(0.5)),
        (jl.Binary(), jl.Optax(optax.contrib.dpsgd(0.5, 1.0, 1.0, KEY), 50, OTHER, True)),
    ],
    ids=["minibatches", "weight decay", "one-vs-all", "descent", "private"],
)
def test_a_fit_that_is_resumed_equals_one_that_never_stopped(model, solver):
    X, y = simulate(model)
    X = pd.DataFrame(X, columns=list("abcde"))

    def train(steps, init=None):
        return jl.fit(X, y, model=model, l2=0.01, solver=solver, tol=0, max_iter=steps, init=init)

    first = pickle.loads(pickle.dumps(train(3)))
    assert_same(train(3, first).params, train(6).params)


@pytest.mark.slow
def test_a_result_is_carried_through_scan_and_differentiated(dtype):
    def train(rate, steps, init=None):
        options = {"tol": 0, "max_iter": steps, "derivative": "unrolled"}
        return jl.fit(X, Y, solver=optax.adam(rate), init=init, **options)

    def in_parts(rate):
        return jax.lax.scan(lambda r, _: (train(rate, 2, r), None), train(rate, 2), length=2)[
            0
        ].loss

    rates = jnp.array([0.05, 0.2])
    found = jax.jit(jax.vmap(jax.value_and_grad(in_parts)))(rates)
    expected = jax.jit(jax.vmap(jax.value_and_grad(lambda rate: train(rate, 6).loss)))(rates)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_minimize_goes_on_too():
    def train(init, steps):
        return jl.minimize(
            lambda x: (x - 3) ** 4, init, solver=optax.adam(0.1), tol=0, max_iter=steps
        )

    np.testing.assert_allclose(train(train(0.0, 4), 4).params, train(0.0, 8).params, rtol=1e-6)


def test_the_state_of_another_optimizer_is_refused():
    first = jl.fit(X, Y, solver=optax.adam(0.1), tol=0, max_iter=3)
    with pytest.raises(ValueError, match="another optimizer"):
        jl.fit(X, Y, solver=optax.sgd(0.1, momentum=0.9), init=first)
    with pytest.raises(ValueError, match=r"`init\.coef` has shape"):
        jl.fit(X[:, :3], Y, solver=optax.adam(0.1), init=first)
    polished = jl.fit(X, Y, init=first)  # the default solver has no state to confuse
    assert polished.converged and polished.solver_state is None


@pytest.mark.slow_except("binary")
@pytest.mark.parametrize("model", [jl.Binary(), jl.OneVsAll(K)], ids=["binary", "one-vs-all"])
def test_private_training_follows_a_hand_written_loop(model):
    X, y = simulate(model)
    optimizer = optax.contrib.dpsgd(0.5, 0.7, 1.1, KEY, momentum=0.5)

    def of_row(params, x, y):
        z = x @ params.coef + params.intercept
        labels = jax.nn.one_hot(y.astype(int), K) if z.ndim else y
        return optax.sigmoid_binary_cross_entropy(z, labels).sum() + 0.05 * (params.coef**2).sum()

    params = jl.Params(jnp.zeros((D, *model.logit_shape)), jnp.zeros(model.logit_shape), model)
    state = optimizer.init(params)
    for _ in range(4):
        gradients = jax.vmap(jax.grad(of_row), (None, 0, 0))(params, X, y)
        updates, state = optimizer.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
    solver = jl.Optax(optimizer, per_example=True)
    found = jl.fit(X, y, model=model, l2=0.1, solver=solver, max_iter=4)
    assert found.n_iter == 4
    assert_same(found.params, params)


@pytest.mark.slow
def test_a_per_example_fit_of_a_large_one_vs_all_has_the_optimum_s_derivative():
    rng = np.random.default_rng(0)
    rows, labels = rng.normal(size=(3000, 20)), rng.integers(0, 3, 3000)
    mean = optax.stateless(lambda g, _: jax.tree.map(lambda a: a.mean(axis=0), g))
    solver = jl.Optax(optax.chain(mean, optax.sgd(1.0)), per_example=True)

    def slope(**options):
        fit = partial(jl.fit, rows, labels, model=jl.OneVsAll(3), **options)
        return jax.grad(lambda l2: fit(l2=l2).params.coef[0, 0])(0.1)

    np.testing.assert_allclose(slope(solver=solver, max_iter=60), slope(), rtol=1e-2)


def test_the_rows_gradients_average_to_the_batch_s():
    mean = optax.stateless(lambda rows, _: jax.tree.map(lambda a: a.mean(axis=0), rows))
    options = {"l2": 0.1, "weights": np.arange(N) % 4, "offset": X[:, 0], "tol": 0, "max_iter": 3}
    by_rows = jl.Optax(optax.chain(mean, optax.sgd(0.3)), 50, KEY, per_example=True)
    found = jax.jit(lambda X: jl.fit(X, Y, solver=by_rows, **options))(X)
    assert_same(
        found.params, jl.fit(X, Y, solver=jl.Optax(optax.sgd(0.3), 50, KEY), **options).params
    )


@pytest.mark.slow_except("a scan")
@pytest.mark.parametrize("max_iter", [5, 2000], ids=["a scan", "the driver"])
def test_one_wild_row_moves_the_parameters_no_more_than_its_clipped_gradient(max_iter):
    counts, rate = np.round(np.exp(X[:, 0] / 2)), 1 / max_iter
    solver = jl.Optax(optax.contrib.dpsgd(rate, 1.0, 0.0, KEY), per_example=True)
    wild = np.vstack([[1e6, 0, 0, 0, 0], X[1:]])  # its loss overflows after one step
    fits = [
        jl.fit(A, counts, model=jl.Poisson(), solver=solver, max_iter=max_iter) for A in (X, wild)
    ]
    assert fits[1].n_iter == max_iter
    assert np.linalg.norm(fits[0].params.to_vector() - fits[1].params.to_vector()) < 2 / N


def test_nothing_else_may_influence_a_private_fit():
    solver = jl.Optax(optax.contrib.dpsgd(0.5, 1.0, 1.0, KEY), per_example=True)
    for name, value in [("tol", 1e-3), ("standardize", True), ("class_weight", "balanced")]:
        with pytest.raises(ValueError, match=f"takes no `{name}`"):
            jl.fit(X, Y, solver=solver, **{name: value})
    with pytest.raises(ValueError, match="need a secret `key`"):
        jl.fit(X, Y, solver=jl.Optax(solver.transformation, 50, per_example=True))
    with pytest.raises(TypeError, match="per_example=True"):
        jl.fit(X, Y, solver=jl.Optax(optax.lbfgs(), per_example=True))
    with pytest.raises(TypeError, match="per_example=True"):
        jl.fit(X, Y, solver=solver.transformation)
    with pytest.raises(ValueError, match="`X` is NaN at row 0"):
        jl.fit(np.vstack([[np.nan] * D, X[1:]]), Y, solver=solver, max_iter=4)


def private(key, rate=0.5):
    return jl.Optax(optax.contrib.dpsgd(rate, 1.0, 1.0, key), per_example=True)


FRAME = pd.DataFrame({"x": X[:, 0], "y": Y})
OTHER_ENTRY_POINTS = {
    "path": lambda **options: jl.path(X, Y, l2=[0.0, 0.1], **options),
    "cross_validate": lambda **options: jl.cross_validate(X, Y, l2=[0.1], **options),
    "bootstrap": lambda **options: jl.bootstrap(KEY, X, Y, **options),
    "infer": lambda **options: jl.infer(X, Y, **options),
    "minimize": lambda **options: jl.minimize(jnp.square, 1.0, **options),
    "formula.fit": lambda **options: jl.formula.fit("y ~ scale(x)", FRAME, **options),
    "formula.infer": lambda **options: jl.formula.infer("y ~ x", FRAME, **options),
    "formula.cross_validate": lambda **options: jl.formula.cross_validate(
        "y ~ x", FRAME, l2=[0.1], **options
    ),
}


@pytest.mark.parametrize("name", OTHER_ENTRY_POINTS)
def test_only_fit_takes_a_private_solver(name):
    with pytest.raises(ValueError, match=r"Only `jaxlogit\.fit` takes"):
        OTHER_ENTRY_POINTS[name](solver=private(KEY))


def with_dpsgd(seed, rate):
    return private(jax.random.key(seed), rate=rate)


def with_a_raw_key(seed, rate):
    def update(rows, key, params):
        return jax.tree.map(lambda a: -rate * a.mean(axis=0), rows), jax.random.fold_in(key, 0)

    own = optax.GradientTransformation(lambda _: jax.random.PRNGKey(seed), update)
    return jl.Optax(own, per_example=True)


@pytest.mark.parametrize("solver", [with_dpsgd, with_a_raw_key])
def test_a_private_fit_is_resumed_with_its_own_key_only(solver):
    first = jl.fit(X, Y, solver=solver(1, 0.5), max_iter=1)
    second = jl.fit(X, Y, solver=solver(1, 0.1), max_iter=1, init=first)
    public = jl.fit(X, Y, solver=jl.GradientDescent(0.1), tol=0, max_iter=1)
    for earlier in (first, second, public):
        with pytest.raises(ValueError, match="did not begin with this solver's noise key"):
            jl.fit(X, Y, solver=solver(2, 0.1), max_iter=1, init=earlier)
    assert jl.fit(X, Y, solver=solver(2, 0.1), max_iter=1, init=second.params).n_iter == 1


@pytest.mark.slow
@pytest.mark.parametrize("max_iter", [2, 2000], ids=["a scan", "the driver"])
def test_a_traced_private_fit_with_another_key_is_invalid(dtype, max_iter):
    def train(key, steps, init=None):
        return jl.fit(X, Y, solver=private(key, rate=0.01), max_iter=steps, init=init)

    first = train(KEY, 1)
    lanes = jax.jit(jax.vmap(lambda key: train(key, max_iter, first)))(jnp.stack([KEY, OTHER]))
    assert_same(lanes[0].params, train(KEY, max_iter + 1).params)
    assert lanes[1].status == jl.Status.INVALID_INPUT and np.isnan(lanes[1].params.coef).all()


@pytest.mark.slow_except("Softmax*")
@pytest.mark.parametrize(
    "model", [jl.Binary(), jl.Softmax(K), jl.OneVsAll(K), jl.Poisson(), jl.Linear()], ids=str
)
def test_a_private_fit_whose_updates_are_zero_shows_nothing_of_the_data(model):
    X, y = simulate(model if model.logit_shape else jl.Binary())
    X, y = X * [1, 1e3, 0, 1, 1] + [0, 0, 0, 50, 0], np.minimum(y, 1)  # a class has no rows
    options = {"l2": 0.1, "offset": np.ones((N, *model.logit_shape)), "max_iter": 2}
    found = jl.fit(X, y, model=model, solver=private(KEY, rate=0.0), **options)
    assert not found.params.to_vector().any()
