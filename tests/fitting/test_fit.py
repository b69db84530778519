"""`fit`'s options, and how it composes with `jit` and `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from problems import MODELS, D, K, N, lane, name, simulate

import jaxlogit as jl

core = pytest.mark.core


@core
def test_new_values_compile_nothing(new_programs):
    X, y = simulate()
    with new_programs() as seen:
        jl.fit(X, y, l2=0.0, tol=1e-6, max_iter=77)
        assert seen
        seen.clear()
        X, y = simulate(seed=1)
        for l2, tol in [
            (0, 1e-5),
            (0.1, 1e-6),
            (np.float32(0.5), 1e-4),
            (np.float64(2), np.float32(1e-3)),
        ]:
            jl.fit(X.astype(np.float32), y > 0, l2=l2, tol=tol, max_iter=77)
        assert not seen


@core
def test_a_traced_fit_is_one_program_with_no_callback():
    program = jax.make_jaxpr(jl.fit)(*simulate())
    assert len(program.eqns) == 1 and "callback" not in str(program)


def test_fractions_with_weights_equal_the_rows_they_count():
    X, _ = simulate()
    successes = np.random.default_rng(0).binomial(4, 1 / (1 + np.exp(-X[:, 0])))
    grouped = jl.fit(X, successes / 4, weights=np.full(N, 4)).params
    rows = (np.arange(4) < successes[:, None]).ravel()
    assert reference.true_gap(grouped, np.repeat(X, 4, axis=0), rows) < 1e-9


@pytest.mark.parametrize("model", [jl.Softmax(K), jl.OneVsAll(K, multilabel=True)], ids=name)
def test_soft_labels_without_an_intercept(model):
    X, y = simulate(model)
    soft = 0.7 * np.eye(K)[y] + (0.1 if isinstance(model, jl.Softmax) else 0.25)
    result = jl.fit(X, soft, model=model, l2=1e-3, fit_intercept=False)
    assert result.converged and not result.params.intercept.any()
    assert reference.true_gap(result.params, X, soft, l2=1e-3, fit_intercept=False) < 1e-6


@pytest.mark.slow_except("Binary")
@core
@pytest.mark.parametrize("model", MODELS[:3], ids=name)
def test_history_runs_from_init_to_the_answer(model):
    X, y = simulate(model)
    best = reference.optimum(X, y, model=model, l2=0.01)
    far = jax.tree.map(lambda leaf: -3 * leaf, best)
    options = {"model": model, "l2": 0.01, "history": True, "max_iter": 40}
    result = jl.fit(X, y, init=far, **options)
    steps, history = int(result.n_iter), np.asarray(result.history)
    assert history.shape == (41,) and np.isnan(history[steps + 1 :]).all()
    assert history[0] == pytest.approx(reference.objective(far, X, y, l2=0.01), rel=1e-5)
    assert history[steps] == pytest.approx(float(result.loss), rel=1e-6)
    assert (np.diff(history[: steps + 1]) < 1e-6).all()
    assert jl.fit(X, y, init=best, **options).n_iter <= 1 < steps


@pytest.mark.slow_except("Binary")
@pytest.mark.parametrize("model", [jl.Binary(), jl.OneVsAll(K)], ids=name)
def test_history_of_a_function(model):
    (X, y), held_out = simulate(model), simulate(model, n=50)

    def watch(params):
        return {"nll": jl.nll(params, *held_out), "coef": params.coef}

    result = jl.fit(X, y, model=model, history=watch, max_iter=30)
    last = lane(result.history, result.n_iter)
    np.testing.assert_allclose(last["coef"], result.params.coef, rtol=1e-6)
    np.testing.assert_allclose(last["nll"], jl.nll(result.params, *held_out), rtol=1e-6)
    assert np.isnan(result.history["nll"][result.n_iter + 1 :]).all()


def test_running_out_of_iterations_warns_unless_tol_is_zero():
    X, y = simulate()
    with pytest.warns(jl.ConvergenceWarning, match="Raise `max_iter`") as caught:
        assert jl.fit(X, y, tol=1e-6, max_iter=1).status == jl.Status.MAX_ITER
    assert caught[0].filename == __file__
    exact = jl.fit(X, y, tol=0, max_iter=77)
    assert exact.n_iter == 77 and reference.true_gap(exact.params, X, y) < 1e-9


@pytest.mark.slow_except("Binary")
@core
@pytest.mark.parametrize("model", MODELS[:3], ids=name)
def test_each_lane_of_a_nested_vmap_is_its_own_fit(model):
    X, y = simulate(model)
    penalties = jnp.array([1e-4, -1.0, 0.3])
    weights = np.random.default_rng(0).poisson(1, (2, N)).astype(np.float32)

    def sweep(w):
        return jax.vmap(lambda l2: jl.fit(X, y, model=model, l2=l2, weights=w))(penalties)

    results = jax.jit(jax.vmap(sweep))(weights)
    assert (results.status[:, 1] == jl.Status.INVALID_INPUT).all()
    assert np.isnan(results.params.to_vector()[:, 1]).all()
    for i, j in [(0, 0), (1, 0), (1, 2)]:
        one, options = results[i][j], {"l2": float(penalties[j]), "weights": weights[i]}
        assert one.converged and reference.true_gap(one.params, X, y, **options) < 1e-6


def test_vmap_over_whole_data_sets_keeps_a_bad_one_apart():
    X, y = map(np.stack, zip(*(simulate(seed=seed) for seed in range(4)), strict=True))
    X[1, 5, 2], y[2] = np.nan, 0
    results = jax.vmap(jl.fit)(X, y)
    assert [jl.Status(int(each.status)).name for each in results] == [
        "CONVERGED", "INVALID_INPUT", "SEPARATED", "CONVERGED",
    ]  # fmt: skip
    assert np.isfinite(results.params.to_vector()).all(axis=1).tolist() == [1, 0, 1, 1]
    assert reference.true_gap(results[3].params, X[3], y[3]) < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_lanes_share_X_and_hold_no_hessian(penalty):
    n, d, lanes = 4000, 600, 64
    sweep = jax.vmap(lambda X, y, value: jl.fit(X, y, **{penalty: value}), (None, None, 0))
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(n, d), (n,), (lanes,)]]
    temporaries = jax.jit(sweep).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
    assert temporaries < 4 * lanes * d * d / 2


def test_a_tiny_objective_is_solved_in_proportion():
    X, y = np.random.default_rng(0).normal(size=(D, 40)), np.arange(D)
    result = jl.fit(X, y, model=jl.Softmax(D), l2=1e-4)
    assert reference.true_gap(result.params, X, y, l2=1e-4) < 1e-5 * result.loss < 1e-8


def test_progress_bar_counts_the_steps(capsys):
    result = jl.fit(*simulate(), progress=True)
    jax.effects_barrier()
    assert f"{result.n_iter}step" in capsys.readouterr().err


def test_linear_with_a_large_mean_is_not_taken_for_constant(x64):
    X, _ = simulate()
    result = jl.fit(X, 1.75e9 + 1000 * X[:, 0], model=jl.Linear())
    np.testing.assert_allclose(result.params.coef, 1000 * np.eye(D)[0], atol=1e-3)


def test_lanes_out_of_range_raise():
    codes = jnp.arange(6).reshape(2, 3)
    results = jl.Result(jnp.zeros((2, 3, 4)), codes, codes, codes, codes)
    assert results[..., 0].params.shape == (2, 4) and results[1, -1].loss == 5
    for index in [(0, 3), np.int64(2)]:
        with pytest.raises(IndexError):
            results[index]


@pytest.mark.slow_except("implicit-Binary()")
@pytest.mark.parametrize("model", [jl.Binary(), jl.OneVsAll(3)], ids=str)
@pytest.mark.parametrize(
    "steps",
    [{}, {"solver": jl.GradientDescent(0.5), "tol": 0, "max_iter": 3, "derivative": "unrolled"}],
    ids=["implicit", "unrolled"],
)
def test_an_invalid_lane_is_nan_and_adds_nothing_to_a_gradient(model, steps):
    X, y = simulate(model)

    def total(l2, weights):
        fits = jax.vmap(lambda w: jl.fit(X, y, model=model, l2=l2, weights=w, **steps))(weights)
        return (fits.params.coef**2).sum(), fits.params

    slope, weights = jax.jit(jax.grad(total, has_aux=True)), np.ones((2, len(y)), np.float32)
    of_both = slope(0.1, weights)[0]
    of_one, params = slope(0.1, weights * np.float32([[1], [np.nan]]))
    assert of_both < 0 and of_one == pytest.approx(float(of_both) / 2, rel=1e-5)
    for lanes in (params.coef, params.intercept, jl.predict_proba(params, X)):
        assert np.isfinite(lanes[0]).all() and np.isnan(lanes[1]).all()


def test_a_warm_start_from_an_invalid_fit_is_the_default_start():
    X, y = simulate()
    fit = jax.jit(lambda weights, init: jl.fit(X, y, l2=0.1, weights=weights, init=init))
    invalid = fit(np.zeros(len(y)), jl.Params(jnp.zeros(X.shape[1]), jnp.zeros(())))
    after = fit(np.ones(len(y)), invalid.params)
    assert after.converged and reference.true_gap(after.params, X, y, l2=0.1) < 1e-6


@pytest.mark.parametrize("lanes", [3, 120])
def test_lanes_on_a_large_table_are_each_solved(lanes):
    """A few lanes come last in the products, and many take the rows in blocks."""
    X, y = simulate(n=8200, d=130)
    X, grid = X.astype(np.float32), np.geomspace(1, 1e-4, lanes)
    fits = jl.path(X, y, l2=grid)
    assert fits.converged.all()
    for index in (0, lanes - 1):
        assert reference.true_gap(fits[index].params, X, y, l2=grid[index]) <= 1e-6
