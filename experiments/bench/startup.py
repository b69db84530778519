"""A fresh process that imports a library and fits the breast cancer data."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import sklearn
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

from experiments.bench import reference
from experiments.bench.problem import Judge, Lane, Problem
from experiments.bench.records import Measurement, PeerTime, Settings
from experiments.bench.search import ROOT
from experiments.bench.timing import best_time

# Both read a file, so that jaxlogit's process does not pay for importing scikit-learn.
LOAD = """
import sys
import numpy as np
X, y = np.load(sys.argv[1]).values()
"""
JAXLOGIT = """
import jaxlogit as jl
params = jl.fit(X, y, l2=1 / len(y)).params
print(float(params.intercept), *params.coef.tolist())
"""
SKLEARN = """
from sklearn.linear_model import LogisticRegression
model = LogisticRegression(solver="newton-cholesky", tol=1e-5).fit(X, y)
print(*model.intercept_.tolist(), *model.coef_[0].tolist())
"""


def measure_startup(settings: Settings, *, cached: bool) -> Measurement:
    X, y = load_breast_cancer(return_X_y=True)
    problem = Problem(scale(X).astype(np.float32), [Lane(y, l2=1 / len(y))])
    judge = Judge(problem, reference.minima(problem))

    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.npz")
        np.savez(data, X=problem.X, y=y)
        environment = os.environ | {
            # An installed package has its bytecode, which a checkout may lack.
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(Path(folder, "bytecode")),
            "JAX_ENABLE_COMPILATION_CACHE": str(cached),
            "JAX_COMPILATION_CACHE_DIR": str(Path(folder, "cache")),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }

        def time_process(script: str) -> tuple[float, float]:
            def run() -> str:
                command = [sys.executable, "-c", LOAD + script, str(data)]
                return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)

            run()  # fills the file cache, and JAX's where it is on
            seconds, printed = best_time(run, 3 * settings.budget)
            theta = np.array(printed.split(), float)
            return seconds, float(judge.excess([(theta[1:], theta[0])])[0])

        seconds, excess = time_process(JAXLOGIT)
        peers = [_peer_time(*time_process(SKLEARN))] if settings.peers else []
    return Measurement(X.shape, 1, int(excess > 1), excess, seconds, peers=peers)


def _peer_time(seconds: float, excess: float) -> PeerTime:
    name = f"scikit-learn {sklearn.__version__}"
    return PeerTime(name, seconds, "fresh process") if excess <= 1 else PeerTime(name, None, "miss")
