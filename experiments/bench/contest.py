"""Races scripts in fresh processes: repeats each, and finds scikit-learn's best configuration."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple, TypeVar

import numpy as np

from experiments.bench import fresh
from experiments.bench.peers.sklearn_loop import MAX_ITER
from experiments.bench.records import Measurement, PeerTime, Settings, judged
from experiments.bench.search import FIRST_RUNG, TOLERANCES, loosest_solving, thread_counts

T = TypeVar("T")

# liblinear penalizes the intercept, and sag and saga need many passes to be this accurate.
SOLVERS = ("newton-cholesky", "newton-cg", "lbfgs")
AMPLE_SECONDS = 10  # a hiccup or a cold file cache no longer decides a time this long
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Outcome(NamedTuple):
    seconds: float
    excess: np.ndarray  # each lane's error over the error allowed

    def as_row(self, shape: tuple[int, ...], **others: Any) -> Measurement:
        return judged(shape, self.excess, first_call=self.seconds, **others)

    def as_peer(self, name: str, detail: str) -> PeerTime:
        worst = float(self.excess.max())
        miss = f", miss: {worst:.3g}x the gap allowed" if worst > 1 else ""
        return PeerTime(name, self.seconds, detail + miss, solved=not miss)


def versioned(distribution: str) -> str:
    return f"{distribution} {version(distribution)}"


def whole_process(
    script: Callable[[], T],
    judge: Callable[[T], np.ndarray],
    environment: dict[str, str] | None = None,
) -> Outcome:
    seconds, answer = fresh.run(script, environment=environment)
    return Outcome(seconds, judge(answer))


def best_of(attempt: Callable[[], Outcome], settings: Settings) -> Outcome:
    """The shortest time, and each lane's worst answer."""
    outcomes = [attempt()]
    while len(outcomes) < settings.processes and sum(o.seconds for o in outcomes) < AMPLE_SECONDS:
        outcomes.append(attempt())
    times, excesses = zip(*outcomes, strict=True)
    return Outcome(min(times), np.max(excesses, axis=0))


def tune_scikit_learn(
    name: str, attempt: Callable[..., Outcome], settings: Settings
) -> list[PeerTime]:
    """A line for each solver, at its best thread count and the loosest tolerance that solves.

    `attempt(environment, **options)` runs a process with these options for the estimator.
    """
    solvers = SOLVERS[:1] if settings.quick else SOLVERS
    return [_tune_solver(name, attempt, solver, settings) for solver in solvers]


def _tune_solver(
    name: str, attempt: Callable[..., Outcome], solver: str, settings: Settings
) -> PeerTime:
    def run(threads: int, tol: float) -> Outcome:
        environment = dict.fromkeys(THREAD_VARIABLES, str(threads))
        return attempt(environment, solver=solver, tol=tol, max_iter=MAX_ITER)

    first, *others = thread_counts()
    found = loosest_tolerance(partial(run, first))
    if found is None:
        return PeerTime(name, None, f"{solver}, miss: no tolerance solves")
    # The thread count changes an answer only by rounding, so one search serves them all.
    by_threads = {
        threads: best_of(partial(run, threads, found), settings) for threads in (first, *others)
    }
    threads = min(by_threads, key=lambda count: by_threads[count].seconds)
    return by_threads[threads].as_peer(name, f"{solver}, tol={found:.0e}, threads={threads}")


def loosest_tolerance(attempt: Callable[[float], Outcome]) -> float | None:
    def worst(tol: float) -> tuple[float, float]:
        seconds, excess = attempt(tol)
        return seconds, float(excess.max())

    solves = loosest_solving(worst, FIRST_RUNG, math.inf)
    return max((TOLERANCES[rung] for _, rung in solves), default=None)
