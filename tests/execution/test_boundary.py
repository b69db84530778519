"""JAX's strict modes, and forked processes."""

import os
import pickle
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from problems import D, K, N, simulate
from sklearn import metrics

import jaxlogit as jl

SOFTMAX = jl.Softmax(K)
X, y = simulate(SOFTMAX)
PARAMS = jl.Params(np.eye(D, K), np.zeros(K), SOFTMAX)


@contextmanager
def strict():
    rank, dtype = jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict")
    with rank, dtype, jax.transfer_guard("disallow"):
        yield


@pytest.mark.core
def test_plain_calls_and_their_results_in_strict_modes():
    on_device, labels, grid = jax.device_put((X, y, np.array([0.1, 0.01])))
    with strict():
        result = jl.path(on_device, labels, model=SOFTMAX, l2=grid)[1]
        params = jl.Params.from_vector(result.params.to_vector(), SOFTMAX)
        p = jl.softmax(jl.logits(params, on_device))
        converged, score = result.converged, jl.metrics.log_loss(labels, p)
        with pytest.raises(ValueError, match="rank_promotion"):
            on_device + grid.sum(keepdims=True)  # the user's own code stays strict
    assert converged and reference.true_gap(params, X, y, l2=0.01) <= reference.allowed_gap(N)
    assert float(score) == pytest.approx(metrics.log_loss(y, np.asarray(p)), rel=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda X: jl.fit(X, y, model=SOFTMAX, l2=0.1).params.coef,
        lambda X: jl.infer(jl.polynomial_features(X, 3), y == 0).se,  # factored by products
        lambda X: jl.predict_log_proba(PARAMS, X),
        lambda X: jl.nll(PARAMS, X, y),
        jl.softmax,
    ],
    ids=["fit", "infer", "predict_log_proba", "nll", "softmax"],
)
def test_rules_that_jax_traces_after_the_call_has_returned(call):
    def slope(X):
        value, pull_back = jax.vjp(jax.jit(call), X)
        return pull_back(value)[0]

    lanes = jax.ShapeDtypeStruct((2, N, D), np.float32)
    with strict():
        assert jax.eval_shape(jax.vmap(slope), lanes).shape == lanes.shape


def test_public_functions_can_be_sent_to_a_worker():
    for function in jl.fit, jl.metrics.log_loss:
        assert pickle.loads(pickle.dumps(function)) is function


FORKS = """
import os, signal, sys
import jax

def in_a_child(call):
    if os.fork():
        return os.wait()
    signal.alarm(120)
    try:
        print(call(), flush=True)
    except RuntimeError as error:
        print("spawn" in str(error) and "refused", flush=True)
    os._exit(0)

def fit():
    import jaxlogit
    return jaxlogit.fit([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1]).converged

if sys.argv[1] == "imported":
    import jaxlogit as jl
    in_a_child(fit)
jax.devices()
in_a_child(fit)
if sys.argv[1] == "imported":
    in_a_child(lambda: jl.encode_labels(["b", "a"])[0][0])
"""


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and threads are counted in /proc")
@pytest.mark.parametrize(
    ("when", "printed"), [("imported", ["True", "refused", "1"]), ("later", ["refused"])]
)
def test_a_fit_raises_in_a_process_forked_after_jax_has_started(when, printed):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", FORKS, when]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert child.stdout.split() == printed, child.stderr


@pytest.mark.core
@pytest.mark.slow_except("*-fit", "always-infer")
@pytest.mark.parametrize("name", ["fit", "infer", "cross_validate", "grad"])
@pytest.mark.parametrize("mode", ["never", "always"])
def test_sound_data_raises_nothing_when_jax_looks_for_nan_and_infinity(mode, name):
    call = {
        "fit": lambda: jl.fit(X, y == 0, l2=0.1, history=True).params.coef,
        "infer": lambda: jl.infer(X, y == 0).se,
        "cross_validate": lambda: jl.cross_validate(X, y == 0, l2=[0.1, 1], folds=2).scores,
        "grad": lambda: jax.grad(lambda l2: jl.fit(X, y == 0, l2=l2, bounds=(0, None)).loss)(0.1),
    }[name]
    with jl.compile_mode(mode):
        with jax.debug_nans(True), jax.debug_infs(True):
            found = call()
            with pytest.raises(FloatingPointError):
                found / 0  # the user's own code is still watched
        np.testing.assert_array_equal(found, call())


@pytest.mark.slow
def test_a_program_is_not_reused_under_other_settings_of_jax():
    def losses(transform):
        draw = transform(lambda key: jl.bootstrap(key, X, y == 0, n_resamples=2, l2=0.1).loss)
        return draw(jax.random.key(0))

    first = losses(lambda plain: plain)
    with jax.threefry_partitionable(False):
        np.testing.assert_allclose(other := losses(lambda plain: plain), losses(jax.jit), rtol=1e-5)
    assert not np.allclose(first, other)


@pytest.mark.slow_except("plain")
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_vmap_of_no_lanes_gives_empty_results(transform):
    fits = transform(jax.vmap(lambda l2: jl.fit(X, y, model=SOFTMAX, l2=l2)))(np.ones(0))
    assert fits.params.coef.shape == (0, D, K) and fits.converged.shape == (0,)


@pytest.mark.core
@pytest.mark.slow_except("history")
@pytest.mark.parametrize("name", ["grad", "infer", "history"])
def test_an_export_holds_float64_only_for_platforms_that_have_it(name):
    call = {
        "grad": jax.grad(lambda X: jl.fit(X, y == 0, l1=0.01).params.coef.sum()),
        "infer": lambda X: jl.infer(X, y == 0).se,
        "history": lambda X: jl.fit(X, y == 0, history=lambda p: p.coef * np.ones(D)).history[1],
    }[name]
    assert "f64" not in jax.export.export(jax.jit(call), platforms=["tpu"])(X).mlir_module()
    both = jax.export.export(jax.jit(call), platforms=["tpu", "cpu"])(X)
    assert "f64" in both.mlir_module()
    if name == "infer":
        np.testing.assert_allclose(both.call(X.astype(np.float32)), call(X), rtol=1e-4)


def aligned(values):
    """A copy at an address from which a CPU device would take it without a copy of its own."""
    spare = np.zeros(np.size(values) + 16, np.float32)
    array = spare[-spare.ctypes.data % 64 // 4 :][: np.size(values)].reshape(np.shape(values))
    array[:] = values
    return array


def test_sharded_rows_do_not_change_with_the_callers_arrays():
    own = aligned(X), aligned(y)
    placed = jl.shard_rows(jax.sharding.Mesh(jax.devices()[:1], "rows"), *own)
    own[0][:], own[1][:] = 0, 0
    np.testing.assert_array_equal(placed[0], X.astype(np.float32))
    np.testing.assert_array_equal(placed[1], y)


def test_a_buffer_can_be_reused_as_soon_as_a_prediction_returns(always):
    buffer = aligned(np.ones((2**18, 64)))
    found = jl.logits(jl.Params(np.ones((64, 8)), np.zeros(8), jl.Softmax(8)), buffer)
    buffer[-1] = 0
    assert (np.asarray(found[-1]) == 64).all()
