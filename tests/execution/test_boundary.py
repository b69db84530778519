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
