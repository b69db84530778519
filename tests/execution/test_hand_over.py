"""A plain call starts in NumPy, and is compiled once it has done enough work to repay that."""

import gc
import os
import subprocess
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import reference
import scipy.sparse
from problems import D, N, lane, simulate
from threadpoolctl import threadpool_info, threadpool_limits

import jaxlogit as jl
from jaxlogit._src.execution import costs
from jaxlogit._src.execution.alignment import aligned_zeros
from jaxlogit._src.execution.programs import LARGE, PLAIN

X, y = simulate()
GRID = np.float32([0.1, 0.003, 0.02])
PARAMS = reference.optimum(X, y)
TESTS = Path(__file__).parents[1]


@pytest.fixture
def compiled(compilations, monkeypatch):
    """`compilations`, under the default mode."""
    monkeypatch.delenv("JAXLOGIT_COMPILE_MODE")
    return compilations


@pytest.fixture
def cheap_compiler(monkeypatch):
    """A tenth of the cost, so that a test's few calls repay it."""
    monkeypatch.setattr(costs, "COMPILING_AN_EQUATION", costs.COMPILING_AN_EQUATION / 10)


def assert_solved(result, **options):
    assert reference.true_gap(jax.device_get(result.params), X, y, **options) <= 1e-6


@dataclass(frozen=True)
class Logistic(jl.Model):
    def loss(self, z, y):
        return jax.nn.softplus(z) - y * z

    def mean(self, z):
        return jax.nn.sigmoid(z)


@dataclass(frozen=True)
class Ridge(jl.Penalty):
    strength: float

    def value(self, coef):
        return self.strength * jnp.sum(coef**2) / 2


# Each call, and how many single operations it leaves to JAX.
FIRST_CALLS = {
    "fit": (lambda: jl.fit(X, y), 0),
    "softmax": (lambda: jl.fit(*simulate(jl.Softmax(3)), model=jl.Softmax(3), l2=0.1), 0),
    "sparse": (lambda: jl.fit(scipy.sparse.csr_array(X), y, l2=0.1), 0),
    "predict_proba": (lambda: jl.predict_proba(PARAMS, X), 0),
    "path": (lambda: jl.path(X, y, l1="auto", n_penalties=5), 0),
    "cross_validate": (lambda: jl.cross_validate(X, y, l2=GRID), 0),
    "infer": (lambda: str(jl.infer(X, y)), 2),
    "laplace": (lambda: jl.laplace(PARAMS, X, y).predict_proba(X), 0),
    "metric": (lambda: jl.metrics.roc_auc_score(y, X[:, 0]), 0),
    "formula": (lambda: jl.formula.fit("y ~ x", pd.DataFrame({"x": X[:, 0], "y": y})), 0),
    "estimator": (lambda: jl.sklearn.LogisticRegression().fit(X, y).predict(X), 0),
    "stream": (lambda: jl.fit_stream(lambda: [(X, y)]), 0),
    "minimize": (lambda: jl.minimize(lambda t: jnp.sum((t - 1) ** 2), np.zeros(2)), 0),
    "own model": (lambda: jl.fit(X, y, model=Logistic(), penalty=Ridge(0.1)), 2),
    "optax": (lambda: jl.fit(X, y, l2=0.1, solver=optax.sgd(1.0)), 1),
    "vmap": (lambda: jax.vmap(lambda l2: jl.fit(X, y, l2=l2))(GRID), 1),
}


@pytest.mark.parametrize("name", FIRST_CALLS)
def test_a_first_call_compiles_no_stage(name, compiled, kept_sparse):
    call, most = FIRST_CALLS[name]
    with compiled() as seen:
        call()
    assert len(seen) <= most


@pytest.mark.core
def test_repeated_calls_end_up_compiled(compiled, monkeypatch):
    monkeypatch.setattr(costs, "EQUATION", 100 * costs.EQUATION)
    counts = []
    with compiled() as seen:
        for _ in range(30):
            result = jl.fit(X, y, l2=0.01)
            counts.append(len(seen))
            assert_solved(result, l2=0.01)
    assert counts[0] == 0 < counts[5] < counts[-1]
    with jl.compile_mode("always"):
        np.testing.assert_array_equal(jl.fit(X, y, l2=0.01).params.coef, result.params.coef)


@pytest.mark.core
def test_a_long_call_is_compiled_on_its_way_and_loses_no_step(compiled, cheap_compiler):
    solver, theta, A = jl.GradientDescent(1e-3), np.zeros(D + 1), np.c_[np.ones(N), X]
    for _ in range(3000):
        theta -= 1e-3 * A.T @ (1 / (1 + np.exp(-A @ theta)) - y) / N
    with compiled() as seen:
        result = jl.fit(X, y, solver=solver, tol=0, max_iter=3000, history=True)
    assert len(seen) >= 1 and int(result.n_iter) == 3000
    assert (np.diff(result.history) <= 1e-7).all()
    np.testing.assert_allclose(result.params.to_vector(), theta, atol=1e-5)


def test_work_adds_up_over_calls_of_a_users_code(compiled, cheap_compiler):
    counts = []
    with compiled() as seen:
        for _ in range(5):
            jl.fit(X, y, solver=optax.sgd(0.5), tol=0, max_iter=200)
            counts.append(len(seen))
    assert counts[0] == 0 < counts[-2] == counts[-1]


def test_an_effect_happens_once_however_long_the_call(compiled, cheap_compiler):
    steps = []

    def rate(step):
        jax.debug.callback(lambda step: steps.append(int(step)), step)
        return 1e-3

    jl.fit(X, y, solver=jl.GradientDescent(rate), tol=0, max_iter=1500)
    jax.effects_barrier()
    assert sorted(steps) == list(range(1500))


def test_an_accelerator_compiles_at_once(compiled, monkeypatch):
    monkeypatch.setattr("jaxlogit._src.execution.running.platform_of", lambda _: "gpu")
    with compiled() as seen, jl.compile_mode("never"):
        jl.predict_proba(PARAMS, X)
    assert len(seen) == 1


def test_a_mode_holds_for_one_thread_and_one_block(compiled):
    def count(rows):
        with compiled() as seen:
            jl.predict_proba(PARAMS, np.zeros((rows, D)))
        return len(seen)

    with jl.compile_mode("always"), ThreadPoolExecutor() as pool:
        with jl.compile_mode("never"):
            assert count(10) == 0
        assert pool.submit(count, 10).result() == 0
        assert count(10) == 1
    assert count(2000) == 0


def test_an_unknown_mode_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="`mode` must be 'auto', 'always' or 'never', not True"):
        jl.compile_mode(True)
    monkeypatch.setenv("JAXLOGIT_COMPILE_MODE", "off")
    with pytest.raises(ValueError, match="JAXLOGIT_COMPILE_MODE must be 'auto'"):
        jl.fit(X, y)


@pytest.mark.core
def test_earlier_calls_and_the_layout_of_X_change_no_bit_under_never(empty_caches):
    def probabilities(X):
        with jl.compile_mode("never"):
            return np.asarray(jax.vmap(partial(jl.logits, PARAMS))(X[None]))

    before = probabilities(X)
    with jl.compile_mode("always"):
        jax.vmap(partial(jl.logits, PARAMS))(X[None])
    np.testing.assert_array_equal(probabilities(X), before)
    np.testing.assert_array_equal(probabilities(np.asfortranarray(X)), before)


SCRIPT = """
import hashlib, numpy as np, jaxlogit as jl
from problems import simulate
X, y = simulate(n=60_000, d=60)
fits = [np.asarray(jl.fit(X, y, l2=1e-4).params.coef).tobytes() for _ in range(12)]
print(len(set(fits)), hashlib.sha256(b"".join(fits)).hexdigest())
"""


@pytest.mark.slow
def test_a_script_gives_the_same_bits_at_every_run():
    environment = os.environ | {"PYTHONPATH": f"{TESTS}{os.pathsep}{TESTS.parent}"}
    environment["JAXLOGIT_COMPILE_MODE"] = "auto"
    run = partial(subprocess.check_output, [sys.executable, "-c", SCRIPT], text=True)
    one, other = (run(env=environment | {"PYTHONHASHSEED": seed}) for seed in "12")
    assert one == other
    assert int(one.split()[0]) > 1, "the hand-over should show in the rounding"


@pytest.mark.slow_except("noise")
@pytest.mark.parametrize("kind", ["noise", "rows", "repeats", "minibatches"])
def test_random_draws_are_the_same_in_every_mode(kind):
    """Each answer is a sum of draws that is exact, or a fit that one other draw would change."""
    key, counts = jax.random.key(3), np.arange(N) % 4
    resampled = partial(jl.bootstrap, key, X, y, n_resamples=3)
    noise = optax.chain(optax.set_to_zero(), optax.add_noise(1.0, 0.0, key))
    call, tolerance = {
        "noise": (partial(jl.fit, X, y, solver=noise, tol=0, max_iter=1), 0),
        "rows": (resampled, 1e-5),
        "repeats": (partial(resampled, weights=counts, weight_kind="frequency"), 1e-5),
        "minibatches": (
            partial(jl.fit, X, y, solver=jl.Optax(optax.sgd(0.5), 32, key), tol=0, max_iter=2),
            1e-5,
        ),
    }[kind]
    found = []
    for mode in "never", "always":
        with jl.compile_mode(mode):
            found.append(np.asarray(call().params.coef))
    assert found[0].all()
    np.testing.assert_allclose(*found, rtol=0, atol=tolerance)


def shareable(values):
    """A copy that a CPU device would take as it is."""
    copy = aligned_zeros(np.shape(values), np.float32)
    copy[...] = values
    return copy


OWNED = {
    "fit": lambda a: jl.fit(a["X"], a["y"], init=a["params"], tol=0, max_iter=0),
    "path": lambda a: jl.path(a["X"], a["y"], l2=a["grid"]),
    "cross_validate": lambda a: jl.cross_validate(a["X"], a["y"], l2=a["grid"]),
    "laplace": lambda a: jl.laplace(a["params"], a["X"], a["y"]),
    "polynomial_features": lambda a: jl.polynomial_features(a["large"], 1),
    "minimize": lambda a: jl.minimize(jnp.sum, a["large"], tol=0, max_iter=0),
}


@pytest.mark.parametrize(
    ("name", "mode"), [*((name, "never") for name in OWNED), ("polynomial_features", "always")]
)
def test_results_are_jaxs_arrays_and_share_no_memory_with_the_callers(name, mode):
    given = {"X": X, "y": y, "grid": GRID, "params": PARAMS, "large": np.ones((5000, 4))}
    given = jax.tree.map(shareable, given)
    with jl.compile_mode(mode):
        found = jax.tree.leaves(OWNED[name](given))
    assert all(isinstance(leaf, jax.Array) for leaf in found)
    before = [np.array(leaf) for leaf in found]
    for array in jax.tree.leaves(given):
        array[...] = -7
    for leaf, kept in zip(found, before, strict=True):
        np.testing.assert_array_equal(leaf, kept)


@pytest.mark.core
def test_numpys_error_state_and_the_processs_settings_are_left_alone(empty_caches):
    outlying = X.copy()
    outlying[0, 0], outlying[1, 1] = 1e30, -1e25
    with threadpool_limits(2), np.errstate(all="raise"), warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        pools = threadpool_info()
        p = jl.predict_proba(PARAMS, outlying.astype(np.float32))
        jl.fit(X, y, l2=0.1, offset=1e3 * (np.arange(N) == 0))
        assert set(np.geterr().values()) == {"raise"}
        assert gc.isenabled() and all(pool in threadpool_info() for pool in pools)
    assert set(np.asarray(p)[:2]) <= {0, 1}


def test_programs_that_are_only_evaluated_are_bounded(empty_caches, monkeypatch):
    monkeypatch.setattr(PLAIN, "_capacity", 4)
    with jl.compile_mode("never"):
        for width in range(1, 14):
            jl.polynomial_features(np.ones((2, width)), 1)
            assert 1 <= len(PLAIN._entries) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
def test_numpy_holds_little_beside_a_large_table(masked, compiled):
    """NumPy reports its arrays to `tracemalloc`, and XLA does not."""
    rng = np.random.default_rng(0)
    # Any other table is first copied for the device, and that copy is NumPy's.
    table = rng.standard_normal(dtype=np.float32, out=aligned_zeros((500_000, 100)))
    labels, weights = table[:, 0] > rng.logistic(size=len(table)), np.arange(len(table)) % 9
    tracemalloc.start()
    try:
        result = jl.fit(table, labels, l2=1e-5, weights=weights if masked else None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.converged and peak < 0.75 * table.nbytes


@pytest.mark.core
def test_nested_maps_without_jit(dtype):
    weights = np.stack([np.ones(N), np.arange(N) % 3])
    sweep = jax.vmap(lambda w, l2: jl.fit(X, y, weights=w, l2=l2), (None, 0))
    fits = jax.vmap(sweep, (1, None))(weights.T, GRID)
    assert fits.loss.shape == (2, 3) and fits.loss.dtype == dtype
    for index in np.ndindex(2, 3):
        assert_solved(lane(fits, index), weights=weights[index[0]], l2=GRID[index[1]])


def test_a_map_over_what_a_users_code_closes_over(compiled):
    def fit(rate):
        return jl.fit(X, y, solver=optax.sgd(rate), tol=0, max_iter=1).params.coef

    with compiled() as seen:
        found = jax.vmap(fit)(GRID)
    np.testing.assert_allclose(found, np.outer(GRID, X.T @ (y - 0.5) / N), atol=1e-7)
    assert len(seen) <= 2  # single operations, of which one is optax's own


def test_a_map_over_what_a_users_model_closes_over():
    def fit(stretch):
        class Stretched(Logistic):
            def loss(self, z, y):
                return super().loss(stretch * z, y)

        return jl.fit(X, y, model=Stretched()).params.coef

    found = jax.vmap(fit)(np.float32([1, 2]))
    np.testing.assert_allclose(found, np.outer([1, 0.5], PARAMS.coef), atol=1e-4)


def test_a_users_function_can_still_name_the_axis_of_a_map():
    def centre(value):
        return jl.minimize(lambda t: (t - jax.lax.pmean(value, "lanes")) ** 2, 0.0).params

    found = jax.vmap(centre, axis_name="lanes")(np.float32([1, 2, 6]))
    np.testing.assert_allclose(found, 3, atol=1e-5)


@pytest.mark.slow
def test_grad_of_a_map_and_a_map_of_grad_without_jit():
    def loss(l2):
        return jl.fit(X, y, l2=l2).loss

    expected = [np.sum(reference.optimum(X, y, l2=l2).coef ** 2) / 2 for l2 in GRID]
    np.testing.assert_allclose(jax.vmap(jax.grad(loss))(GRID), expected, rtol=1e-4)
    found = jax.grad(lambda grid: jax.vmap(loss)(grid).sum())(GRID)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.slow
def test_a_path_that_is_run_often_is_launched_whole_and_gives_the_same(compiled, monkeypatch):
    monkeypatch.setattr(costs, "CALLS_IN_PARTS", len(GRID) + 1)
    in_parts = jl.path(X, y, l1=GRID)
    assert not LARGE._held
    whole = jl.path(X, y, l1=GRID)
    assert LARGE._held == 1 and whole.converged.all()
    np.testing.assert_allclose(whole.params.coef, in_parts.params.coef, atol=1e-5)
