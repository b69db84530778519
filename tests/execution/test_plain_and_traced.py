"""A plain call launches the program in parts, and `jit` compiles it whole."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Barrier

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
import scipy.sparse
import statsmodels.api as sm
from jax.experimental.sparse import BCOO
from problems import MODELS, D, K, N, lane, memory_maps, name, simulate
from scipy.special import expit
from sklearn import metrics

import jaxlogit as jl
from jaxlogit._src.execution import plan
from jaxlogit._src.numerics.matrices.staging import pilot_rows
from jaxlogit._src.solving.stopping.convergence import DualityGap

BINARY, SOFTMAX, ONE_VS_ALL, LINEAR = MODELS
GRID = np.array([0.1, 0.003, 0.02])
TESTS = Path(__file__).parents[1]


def both_ways(function, *args, **options):
    """The plain answer and the jitted one, which are JAX arrays in the same form, on the host."""
    function = partial(function, **options)
    answers = function(*args), jax.jit(function)(*args)
    plain, jitted = (jax.tree.flatten_with_path(answer) for answer in answers)
    assert plain[1] == jitted[1]
    for (path, a), (_, b) in zip(plain[0], jitted[0], strict=True):
        assert isinstance(a, jax.Array) and isinstance(b, jax.Array), path
        assert (a.shape, a.dtype, a.weak_type) == (b.shape, b.dtype, b.weak_type), path
    return jax.device_get(answers)


def assert_solved(results, X, y, **options):
    """Each is within the allowed gap of the one optimum, and reports its own objective."""
    model, dtype = results[0].params.model, results[0].loss.dtype
    allowed = reference.allowed_gap(len(y), dtype)
    allowed *= {jl.Linear: np.var(y), jl.OneVsAll: K}.get(type(model), 1)
    find = reference.box_optimum if {"l1", "bounds"} & options.keys() else reference.optimum
    best = find(X, y, model=model, **options)
    options.pop("bounds", None)
    least = reference.objective(best, X, y, **options)
    for result in results:
        value = reference.objective(result.params, X, y, **options)
        assert result.converged and abs(value - least) <= allowed
        np.testing.assert_allclose(result.loss, value, rtol=20 * np.finfo(dtype).eps)


# Each solver and each model is traced here at least once. `test_solvers.py` crosses them plainly.
@pytest.mark.slow_except("NoneType-OneVsAll", "GradientTransformationExtraArgs-Binary")
@pytest.mark.parametrize(
    ("solver", "model"),
    [
        (None, ONE_VS_ALL),
        (jl.Newton(), SOFTMAX),
        (jl.IRLS(), BINARY),
        (jl.NewtonCG(), LINEAR),
        (jl.LBFGS(), SOFTMAX),
        (jl.BFGS(), BINARY),
        (jl.ConjugateGradient(), LINEAR),
        (jl.GradientDescent(0.8), ONE_VS_ALL),
        (optax.sgd(0.5, momentum=0.8), BINARY),
    ],
    ids=name,
)
def test_solvers_and_models(solver, model):
    (X, y), rng = simulate(model), np.random.default_rng(1)
    options = {
        "l2": np.linspace(0, 0.1, D),
        "weights": rng.integers(0, 4, N),
        "offset": rng.normal(size=(N, *model.logit_shape)),
    }
    assert_solved(both_ways(jl.fit, X, y, model=model, solver=solver, **options), X, y, **options)


@pytest.mark.core
def test_l1_and_bounds_under_x64(x64):
    X, y = simulate(SOFTMAX)
    options = {"l1": 0.03, "l2": 0.01, "bounds": (-0.3, 0.4)}
    plain, jitted = both_ways(jl.fit, X, y, model=SOFTMAX, **options)
    assert_solved([plain, jitted], X, y, **options)
    for held in [0, -0.3, 0.4]:
        assert (plain.params.coef == held).any()
        np.testing.assert_array_equal(plain.params.coef == held, jitted.params.coef == held)


@pytest.mark.slow
def test_a_wide_l1_problem_on_working_sets():
    X, y = simulate(n=100, d=520)
    assert plan.working_set_size(*X.shape)
    plain, jitted = both_ways(jl.fit, X, y, l1=0.06)
    assert_solved([plain, jitted], X, y, l1=0.06)
    assert 0 < np.count_nonzero(plain.params.coef) < 100
    np.testing.assert_array_equal(plain.params.coef != 0, jitted.params.coef != 0)


def test_sparse(kept_sparse):
    X, y = simulate(d=100)
    X = np.where(X > 2.8, X, 0)
    X[np.arange(100), np.arange(100)] = 1  # so that no column is constant
    matrix = BCOO.from_scipy_sparse(scipy.sparse.csr_array(X))
    results = both_ways(jl.fit, matrix, y, l2=0.01, standardize=True)
    assert_solved(results, X, y, l2=0.01 * X.var(axis=0))


@pytest.mark.slow
def test_history():
    X, y = simulate()
    start = jl.Params(np.ones(D), 1.0)

    def watch(params):
        return {"loss": jl.loss(params, X, y, l2=0.01), "params": params}

    results = both_ways(jl.fit, X, y, l2=0.01, init=start, history=watch, max_iter=30)
    assert_solved(results, X, y, l2=0.01)
    for result in results:
        steps, losses = int(result.n_iter), result.history["loss"]
        visited = [lane(result.history["params"], step) for step in range(steps + 1)]
        np.testing.assert_allclose(visited[0].coef, start.coef, rtol=1e-6)
        np.testing.assert_allclose(visited[-1].coef, result.params.coef, rtol=1e-6)
        expected = [reference.objective(params, X, y, l2=0.01) for params in visited]
        np.testing.assert_allclose(losses[: steps + 1], expected, rtol=1e-5)
        assert losses.shape == (31,) and np.isnan(losses[steps + 1 :]).all()


def test_a_tall_table_that_starts_from_a_sample():
    X, y = simulate(n=70_000, d=30)
    X = (X * np.logspace(-2, 2, 30) + 3).astype(np.float32)
    assert plan.starts_from_sample(len(X), plan.sample_rows(len(X), 31), 31)
    for result in both_ways(jl.fit, jnp.asarray(X), y, l2=1e-5):
        assert result.converged
        assert reference.newton_decrement(result.params, X, y, 1e-5) <= reference.allowed_gap(
            len(y)
        )


@pytest.mark.slow
def test_path():
    X, y = simulate()
    paths = both_ways(jl.path, X, y, l1=GRID)
    for index, l1 in enumerate(GRID):
        assert_solved([lane(fits, index) for fits in paths], X, y, l1=l1)


@pytest.mark.core
def test_cross_validate():
    X, y = simulate()
    plain, jitted = both_ways(jl.cross_validate, X, y, l2=GRID, folds=2)
    for field in ["folds", "fold_weights", "best", "best_1se"]:
        np.testing.assert_array_equal(getattr(plain, field), getattr(jitted, field))
    assert_solved([plain.result, jitted.result], X, y, l2=GRID[plain.best])
    for index, fold in np.ndindex(len(GRID), 2):
        held_out, fits = plain.folds == fold, [lane(a.fits, (index, fold)) for a in (plain, jitted)]
        assert_solved(fits, X, y, l2=GRID[index], weights=~held_out)
        for found, fit in zip((plain, jitted), fits, strict=True):
            params = fit.params
            score = reference.objective(params, X[held_out], y[held_out])
            assert found.scores[index, fold] == pytest.approx(score, rel=1e-5)
            if index == found.best:
                logits = X[held_out] @ params.coef + params.intercept
                np.testing.assert_allclose(found.logits[held_out], logits, atol=1e-5)


@pytest.mark.slow
def test_bootstrap():
    (X, y), key = simulate(), jax.random.key(0)
    answers = both_ways(jl.bootstrap, key, X, y, n_resamples=3, solver=jl.Newton())
    for index, weights in enumerate(np.asarray(jl.bootstrap_weights(key, N, n_resamples=3))):
        assert_solved([lane(fits, index) for fits in answers], X, y, weights=weights)


def test_loo_logits():
    """Where the loss is quadratic, one Newton step is the whole refit."""
    X, y = simulate(LINEAR)
    params = reference.optimum(X, y, model=LINEAR)
    refits = [reference.optimum(X, y, model=LINEAR, weights=np.arange(N) != i) for i in range(20)]
    expected = [X[i] @ refit.coef + refit.intercept for i, refit in enumerate(refits)]
    for logits in both_ways(jl.loo_logits, params, X, y):
        np.testing.assert_allclose(logits[:20], expected, atol=1e-5)


def test_infer():
    X, y = simulate()
    peer = sm.Logit(y, sm.add_constant(X)).fit(disp=0, cov_type="HC0")
    tables = both_ways(jl.infer, X, y, kind="HC0")
    assert_solved([table.result for table in tables], X, y)
    for table in tables:
        np.testing.assert_allclose(table.se, peer.bse, rtol=1e-4)
        np.testing.assert_allclose(table.covariance, peer.cov_params(), atol=1e-6)
        np.testing.assert_allclose([table.aic, table.bic], [peer.aic, peer.bic], rtol=1e-5)


@pytest.mark.core
def test_minimize():
    def bowl(point, target):
        return jnp.sum(jnp.cosh(point["a"] - target)) + (point["b"] - point["a"][0]) ** 2

    def solve(init, target):
        return jl.minimize(bowl, init, args=(target,), history=True)

    target = np.array([1.0, -2.0, 0.5])
    for result in both_ways(solve, {"a": np.zeros(3), "b": 0.0}, target):
        assert result.converged and result.history[result.n_iter] == result.loss == pytest.approx(3)
        np.testing.assert_allclose(
            [*result.params["a"], result.params["b"]], [*target, 1], atol=3e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["never", "always"])
def test_fits_from_several_threads_at_once(mode, monkeypatch, empty_caches):
    monkeypatch.setenv("JAXLOGIT_COMPILE_MODE", mode)
    problems = [(model, *simulate(model, seed)) for seed, model in enumerate(MODELS)]
    together = Barrier(len(problems), timeout=300)

    def work(model, X, y):
        together.wait()
        return [
            (jl.fit(X, y, model=model, l2=l2), jl.path(X, y, model=model, l2=GRID)) for l2 in GRID
        ]

    with ThreadPoolExecutor(len(problems)) as pool:
        found = jax.device_get(list(pool.map(work, *zip(*problems, strict=True))))
    for (_, X, y), answers in zip(problems, found, strict=True):
        for index, (one, fits) in enumerate(answers):
            assert_solved([one, lane(fits, index)], X, y, l2=GRID[index])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
def test_ctrl_c_stops_a_plain_call_and_spoils_no_later_one():
    """In a process of its own, which can be killed if it does not stop."""
    command = [sys.executable, TESTS / "interrupt_checks.py"]
    environment = os.environ | {"PYTHONPATH": str(TESTS.parent)}
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0 and child.stdout.count("stopped") == 9, child.stdout + child.stderr


def a_fit_of_a_new_shape(step):
    assert jl.fit(*simulate(n=200 * 2**step, d=70), l2=1.0).converged


def predictions_in_new_lanes(step):
    params, X = jl.Params(np.ones(D), 0.0), np.zeros((2 + step, 7, D), np.float32)
    assert (np.asarray(jax.vmap(partial(jl.predict_proba, params))(X)) == 0.5).all()


def searches_of_new_functions(step):
    assert (
        jl.minimize(lambda x: (x - step) ** 2, 0.5, solver=jl.GradientDescent(0.5)).params == step
    )


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it counts Linux's memory maps")
@pytest.mark.parametrize(
    "call", [a_fit_of_a_new_shape, predictions_in_new_lanes, searches_of_new_functions]
)
def test_a_full_cache_gives_its_memory_maps_back(call, empty_caches, monkeypatch, always):
    counts = []
    for step in range(6):
        if step == 3:
            for cache in empty_caches:
                monkeypatch.setattr(cache, "_capacity", 1)
        call(step)
        counts.append(memory_maps())
    assert counts[0] < counts[1] < counts[2], "a program that is kept should hold maps"
    assert max(counts[3:]) < counts[2]


def test_many_small_shapes_share_a_few_programs(compilations):
    def use(n, d):
        X, y = simulate(n=n, d=d)
        result = jl.fit(X, y, l2=0.01)
        params, p = jax.device_get((result.params, jl.predict_proba(result.params, X)))
        assert reference.true_gap(params, X, y, l2=0.01) <= reference.allowed_gap(n)
        np.testing.assert_allclose(p, expit(X @ params.coef + params.intercept), atol=1e-6)
        assert float(jl.nll(params, X, y)) == pytest.approx(reference.objective(params, X, y), 1e-5)
        for metric in set(jl.metrics.__all__) & set(dir(metrics)):
            guess = (p > 0.5) * 1 if metric in ("accuracy_score", "confusion_matrix") else p
            found, expected = (getattr(m, metric)(y, guess) for m in (jl.metrics, metrics))
            np.testing.assert_allclose(found, expected, rtol=1e-5)
        errors = sm.Logit(y, sm.add_constant(X)).fit(disp=0).bse
        np.testing.assert_allclose(jl.infer(X, y).se, errors, rtol=1e-4)

    shapes = np.random.default_rng(0).integers([150, 1], [1000, 13], (30, 2)).tolist()
    counts = []
    with compilations() as seen:
        for n, d in shapes:
            use(n, d)
            counts.append(len(seen))
    assert 0 < counts[0] <= 38 and counts[-1] == counts[0]


@pytest.mark.parametrize("model", MODELS[:2], ids=name)
def test_a_small_sparse_table_is_fitted_as_its_dense_twin(model):
    X, y = simulate(model, d=30)
    X[np.random.default_rng(0).random(X.shape) < 0.7] = 0
    found, twin = (jl.fit(A, y, model=model, l2=1e-3) for A in (scipy.sparse.csr_array(X), X))
    np.testing.assert_array_equal(found.params.coef, twin.params.coef)
    assert_solved([found], X, y, l2=1e-3)


@pytest.mark.parametrize("n", [300, 513, 1024])
def test_padded_rows_change_no_answer(dtype, n, new_programs):
    X, y = simulate(n=n)
    rng = np.random.default_rng(n)
    options = {"weights": rng.integers(3, size=n), "offset": rng.normal(size=n) / 2}
    jl.fit(X[:200], y[:200], **{key: value[:200] for key, value in options.items()})
    with new_programs() as seen:
        result = jl.fit(X, y, **options)
    assert not seen
    assert_solved([result], X, y, **options)


@pytest.mark.parametrize("code", [1e4, 999_999, 999_999_999])
@pytest.mark.parametrize("label", [0, 1])
def test_an_outlying_cell_outside_the_pilot_rows_is_solved(code, label):
    """The row is not among those that the columns' ranges are taken from."""
    X, y = simulate(n=5000)
    row = np.setdiff1d(np.arange(5000), pilot_rows(5000))[0]
    X[row, 0], y[row] = code, label
    result = jl.fit(X, y)
    assert result.converged and reference.true_gap(result.params, X, y) < 1e-6


def test_a_false_alarm_at_an_estimate_of_zero_is_not_raised_at_every_step(
    monkeypatch, empty_caches
):
    examined, check = [], DualityGap.check

    def counted(*arguments):
        jax.debug.callback(lambda: examined.append(1))
        return check(*arguments)

    monkeypatch.setattr(DualityGap, "check", counted)
    with pytest.warns(jl.ConvergenceWarning):
        jl.fit(*simulate(), solver=jl.GradientDescent(1e10), max_iter=300)
    assert 0 < len(examined) < 10


@pytest.mark.parametrize("mode", [jax.disable_jit, partial(jax.transfer_guard, "disallow")])
def test_plain_calls_in_the_modes_that_jax_has_for_debugging(mode, kept_sparse):
    X, y = simulate()
    on_device, labels, l2 = jax.device_put((X, y, np.float32(0.01)))
    with mode():
        fits = [jl.fit(A, labels, l2=l2) for A in (on_device, scipy.sparse.csr_array(X))]
        score = jl.metrics.roc_auc_score(labels, jl.predict_proba(fits[0].params, on_device))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((fits, score)))
    assert_solved(fits, X, y, l2=0.01)
