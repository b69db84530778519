"""Times jaxlogit and its peers on one task, and judges every lane."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from joblib import Memory
from scipy.sparse import issparse

import jaxlogit as jl
from experiments.bench import search
from experiments.bench.calls import compiled_time, time_calls
from experiments.bench.passes import count_passes
from experiments.bench.problem import Answer, Judge, Problem
from experiments.bench.records import Measurement, PeerTime, Settings, judged
from experiments.bench.tasks import Task, call_of


def measure(make_task: Callable[[], Task], settings: Settings) -> Measurement:
    task = make_task()
    problem, budget = task.problem, settings.budget
    minima = Memory(settings.output / "minima", verbose=0).cache(task.minima)(problem)

    times, results = time_calls(partial(call_of, make_task), budget)
    result = results[-1]
    X, y = task.on_host.resident().arrays
    bare_pass = _time_bare_pass(X, jax.device_put(result.params), budget / 10)

    judge = Judge(problem, minima)
    excess = [judge.excess(_lanes(fit.params)) for fit in results]

    peers = _time_peers(task, minima, settings) if settings.peers else []
    if task.versus_one_fit:
        peers.append(_time_one_fit(problem, X, y, budget))
    if task.built_in is not None:
        built_in = compiled_time(partial(task.built_in, X, y), budget)[0]
        peers.append(PeerTime("jaxlogit", built_in, "the built-in sweep"))
    counts = settings.passes and not settings.quick
    passes = count_passes(partial(task.call, X, y), X.shape) if counts else None
    return judged(
        problem.X.shape,
        excess,
        **times._asdict(),
        bare_pass=bare_pass,
        iterations=int(np.max(result.n_iter)),
        passes=passes,
        peers=peers,
    )


def _lanes(params: jl.Params) -> Answer:
    coef, intercept = np.asarray(params.coef), np.asarray(params.intercept)
    if isinstance(params.model, jl.Softmax):
        k = params.model.k
        return list(
            zip(coef.reshape(intercept.size // k, -1, k), intercept.reshape(-1, k), strict=True)
        )
    if isinstance(params.model, jl.OneVsAll):
        coef = coef.T
    return list(zip(coef.reshape(intercept.size, -1), intercept.ravel(), strict=True))


def _time_bare_pass(X: Any, params: jl.Params, budget: float) -> float:
    """One `X @ coef`, as wide as one fit's logits. SciPy multiplies a sparse X."""
    coef = jnp.ones(X.shape[1]) if isinstance(params.model, jl.Binary) else params.coef
    coef = coef[0] if coef.ndim == 3 else coef
    if issparse(X):
        return compiled_time(partial(X.dot, np.asarray(coef)), budget)[0]
    categorical = isinstance(X, jl.CategoricalMatrix)
    product = type(X).times if categorical else partial(jnp.matmul, precision="highest")
    return compiled_time(partial(jax.jit(product), X, coef), budget)[0]


def _time_one_fit(problem: Problem, X: jax.Array, y: jax.Array, budget: float) -> PeerTime:
    def loop() -> list[jl.Result]:
        return [jl.fit(X, y, l2=lane.l2) for lane in problem.lanes]

    seconds = compiled_time(loop, budget)[0] / len(problem.lanes)
    return PeerTime("jaxlogit", seconds, "one fit, mean over the lanes")


def _time_peers(task: Task, minima: np.ndarray, settings: Settings) -> list[PeerTime]:
    times: list[PeerTime] = []
    for peer in task.peers:
        python = settings.peers_python if peer.isolated else Path(sys.executable)
        if python is None or not python.exists():
            times.append(PeerTime(peer.name, None, f"not run: {peer.how_to_install}"))
            continue
        to_beat = min((time.seconds for time in times if time.seconds), default=math.inf)
        job = search.Job(peer, task.problem, minima, to_beat, settings.budget)
        times.append(search.tune(job, python, jax.default_backend()))
    return times
