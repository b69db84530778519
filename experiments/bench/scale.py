"""The rows that measure growth and memory: ten times `table`, and a stream on disk."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxlogit as jl
from experiments.bench import fresh, reference, workloads
from experiments.bench.calls import Call, time_calls
from experiments.bench.problem import allowed_gap
from experiments.bench.records import Limit, Measurement, PeerTime, Settings, judged
from experiments.bench.scripts import stream

L2 = 1e-5
STREAM_REPEATS = 20  # of `table`, which makes 4 GB
MAX_RESIDENT_GB = 1.5
MAX_PASSES = 10
MAX_TEMPORARIES = 0.5


def _table_rows(settings: Settings) -> int:
    return 10_000 if settings.quick else 500_000


def measure_stream(settings: Settings) -> Measurement:
    X, y = workloads.table(_table_rows(settings))
    with tempfile.TemporaryDirectory() as folder:
        for name, array in [("X", X), ("y", y)]:
            with open(Path(folder, name), "wb") as file:
                for _ in range(STREAM_REPEATS):
                    array.tofile(file)
        # A fresh process, so that its peak is the fit's alone.
        fit = partial(stream.with_jaxlogit, Path(folder), X.shape[1], L2)
        _, (theta, steps, seconds, passes, peak) = fresh.run(fit)

    # Repeating every row leaves the objective as it is, and tightens only the gap allowed.
    shape = (STREAM_REPEATS * len(X), X.shape[1])
    excess = reference.binary_gap(X, y, L2, theta) / allowed_gap(shape[0])
    limits = [
        Limit("peak resident memory, GB", peak / 1e9, MAX_RESIDENT_GB),
        Limit("passes", passes, MAX_PASSES),
    ]
    return judged(shape, excess, first_call=seconds, iterations=steps, limits=limits)


def measure_growth(settings: Settings) -> Measurement:
    """The yardstick is jaxlogit's own time on a tenth of the rows."""
    small, large = (_measure_table(times * _table_rows(settings), settings) for times in (1, 10))
    return replace(
        large,
        lanes=2,
        missed_lanes=small.missed_lanes + large.missed_lanes,
        worst_excess=max(small.worst_excess, large.worst_excess),
        peers=[PeerTime("jaxlogit", small.compiled, f"{small.shape[0]:,} rows")],
        limits=small.limits + large.limits,
    )


def _table_call(n: int) -> Call:
    return Call(jax.jit(partial(jl.fit, l2=L2)), workloads.table(n))


def _measure_table(n: int, settings: Settings) -> Measurement:
    times, results = time_calls(partial(_table_call, n), settings.budget)
    fit: Any
    fit, (X, y) = _table_call(n)
    # Judging reads all of X, and one program usually repeats its answer exactly.
    thetas = np.unique([result.params.to_vector() for result in results], axis=0)
    excess = max(reference.binary_gap(X, y, L2, theta) for theta in thetas) / allowed_gap(n)
    share = fit.lower(X, y).compile().memory_analysis().temp_size_in_bytes / X.nbytes
    limits = [Limit(f"temporaries over X, at {n:,} rows", share, MAX_TEMPORARIES)]
    steps = int(results[-1].n_iter)
    return judged(X.shape, excess, **times._asdict(), iterations=steps, limits=limits)
