"""Ctrl-C during calls that would never end. `test_plain_and_traced.py` runs it in a new process."""

import gc
import os
import signal
import threading
from functools import partial
from itertools import product

import jax
import numpy as np
import optax
import pytest
import reference
from problems import N, simulate
from threadpoolctl import threadpool_info

import jaxlogit as jl

X, y = simulate()
CALLS = [
    partial(jl.fit, X, y, l2=0.1),
    partial(jl.fit, X, y, l2=0.1, solver=jl.GradientDescent(0.5)),
    partial(jl.path, X, y, l2=[0.1, 0.01]),
]

if __name__ == "__main__":
    # A background job inherits an ignored SIGINT, and Python drops what a collector's hook raises.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()
    pools = threadpool_info()
    for mode, call in product(["never", "always"], CALLS):
        with jl.compile_mode(mode):
            # The first signal finds it tracing or compiling, and the second in its loop.
            for delay in 0.1, 0.3:
                with pytest.raises(KeyboardInterrupt):
                    threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()
                    call(max_iter=10**9, tol=0)
                assert np.all(call(max_iter=10**9).converged)
        print("stopped", flush=True)
    # Each of these would be one launch of many minutes, if its steps counted as one pass each.
    rows, by_row = simulate(n=100_000, d=2), jl.Optax(optax.adam(1e-9), batch_size=1)
    slowly = partial(jl.fit, *rows, solver=jl.GradientDescent(1e-9), max_iter=10**9)
    for call in [
        partial(jl.fit, *rows, solver=by_row, max_iter=10**9),
        partial(jl.fit, *rows, solver=by_row, max_iter=1000, tol=0),
        partial(jax.vmap(lambda l2: slowly(l2=l2)), np.linspace(0, 1, 100)),
    ]:
        with jl.compile_mode("always"), pytest.raises(KeyboardInterrupt):
            threading.Timer(10, os.kill, [os.getpid(), signal.SIGINT]).start()
            jax.block_until_ready(call())
        assert jax.numpy.ones(3).sum() == 3  # which waits for any launch that is still running
        print("stopped", flush=True)
    assert all(pool in threadpool_info() for pool in pools)
    for result in [jl.fit(X, y), jax.jit(jl.fit)(X, y)]:
        assert result.converged
        assert reference.true_gap(result.params, X, y) <= reference.allowed_gap(N)
