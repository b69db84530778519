"""Finds a peer's fastest solver, dtype, thread count and tolerance that solve a problem.

The search has a process of its own, so that it can run in the peers' environment. It forks for
each configuration, because only the end of its process stops a hopeless fit in compiled code.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import itertools
import math
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from experiments.bench import fresh
from experiments.bench.peers import BACKEND_VARIABLE, Peer
from experiments.bench.problem import Answer, Judge, Problem
from experiments.bench.records import PeerTime
from experiments.bench.timing import best_time, time_once

TOLERANCES = [10 ** (-halves / 2) for halves in range(2, 29)]  # a ladder, loosest rung first
FIRST_RUNG = TOLERANCES.index(1e-3)
MAX_FIT_SECONDS = 120.0
COSTLY_SECONDS = 3.0  # a solver cut off after this long gets no other dtype or thread count

Fit = Callable[[float], Answer]  # of a tolerance
Solves = Iterator[tuple[float, int]]  # the seconds and rung of each fit that solved


@dataclass(frozen=True)
class Job:
    peer: Peer
    problem: Problem
    minima: np.ndarray
    to_beat: float  # seconds of the fastest peer so far
    budget: float


class Configuration(NamedTuple):
    solver: str
    dtype: str
    threads: int


class Trial(NamedTuple):
    """A fit that solved every lane."""

    seconds: float
    rung: int
    configuration: Configuration
    set_up: float


def tune(job: Job, python: Path, backend: str) -> PeerTime:
    """Runs the search under the given interpreter; `backend` is JAX's."""
    search = partial(_search_if_installed, job)
    return fresh.run(search, python=python, environment={BACKEND_VARIABLE: backend})[1]


def thread_counts() -> list[int]:
    """Those worth trying: every core, and one."""
    return sorted({os.cpu_count() or 1, 1}, reverse=True)


def loosest_solving(
    attempt: Callable[[float], tuple[float, float]], rung: int, to_beat: float
) -> Solves:
    """Tightens the tolerance until a fit solves, then loosens it until one does not.

    `attempt(tol)` returns a fit's seconds and its gap over the gap allowed.
    """
    too_loose, solves = -1, len(TOLERANCES)
    closest, stalls = math.inf, 0
    while too_loose < rung < solves:
        seconds, excess = attempt(TOLERANCES[rung])
        if excess <= 1:
            yield seconds, rung
            solves, rung = rung, rung - 1
            continue
        stalls = 0 if excess < 0.9 * closest else stalls + 1
        if seconds > to_beat or stalls == 2:
            return
        too_loose, closest = rung, min(closest, excess)
        # The gap goes as the tolerance squared, so a rung buys about one digit.
        rung += 3 if stalls else int(np.clip(math.log10(excess), 1, 3))


class Search:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.module = importlib.import_module(f"experiments.bench.peers.{job.peer.module}")
        self.judge = Judge(job.problem, job.minima)
        self.problems = {"float32": job.problem, "float64": self.judge.problem}
        self.trials: list[Trial] = []
        self.crashes = 0

    @property
    def to_beat(self) -> float:
        return min([self.job.to_beat, *(trial.seconds for trial in self.trials)])

    @property
    def limit(self) -> float:
        """Seconds after which a fit is clearly slower than the best so far."""
        return min(1.3 * self.to_beat + 0.2, MAX_FIT_SECONDS)

    def run(self) -> PeerTime:
        peer = self.job.peer
        counts = thread_counts() if peer.tunes_threads else thread_counts()[:1]
        warm_up = 0.0
        if hasattr(self.module, "warm_up"):
            warm_up = time_once(partial(self.module.warm_up, self.job.problem))[0]
        for solver in self.module.solvers(self.job.problem):
            rung = FIRST_RUNG
            for dtype, threads in itertools.product(self.module.DTYPES, counts):
                configuration = Configuration(solver, dtype, threads)
                trials, cut_off = self._fork(self._explore, configuration, rung)
                self.trials += trials
                rung = trials[-1].rung if trials else rung
                # A line search in float32 can stall on a large problem that float64 soon solves.
                if cut_off and not trials and self.limit > COSTLY_SECONDS and not peer.on_device:
                    break

        name = f"{peer.name} {importlib.metadata.version(peer.distribution)}"
        notes = [f"{self.crashes} configurations crashed"] if self.crashes else []
        if not self.trials:
            miss = f"miss: not solved within {min(self.to_beat, self.limit):.3g} s"
            return PeerTime(name, None, ", ".join([miss, *notes]))
        best = min(self.trials)
        if best.seconds < self.job.budget:
            best = min([best, *self._fork(self._repeat, best.configuration, best.rung)[0]])
        solver, dtype, threads = best.configuration
        details = [solver, dtype, f"tol={TOLERANCES[best.rung]:.0e}"]
        details += [f"threads={threads}"] if peer.tunes_threads else []
        detail = ", ".join(details + notes)
        return PeerTime(name, best.seconds, detail, set_up=warm_up + best.set_up)

    def _explore(self, fit: Fit, rung: int) -> Solves:
        def attempt(tol: float) -> tuple[float, float]:
            seconds, answer = best_time(partial(fit, tol), self.job.budget / 20)
            return seconds, self.judge.excess(answer).max()

        return loosest_solving(attempt, rung, self.to_beat)

    def _repeat(self, fit: Fit, rung: int) -> Solves:
        yield best_time(partial(fit, TOLERANCES[rung]), self.job.budget)[0], rung

    def _fork(
        self,
        work: Callable[[Fit, int], Solves],
        configuration: Configuration,
        rung: int,
    ) -> tuple[list[Trial], bool]:
        """The trials that `work` completes in a child, and whether the limit cut it off."""

        def child() -> None:
            solver, dtype, threads = configuration
            with threadpool_limits(threads):
                prepare = partial(self.module.prepare, self.problems[dtype], solver, threads)
                set_up, fit = time_once(prepare)
                for found in work(partial(_within, self.limit, fit), rung):
                    queue.put(Trial(*found, configuration, set_up))

        context = multiprocessing.get_context("fork")
        queue = context.SimpleQueue()
        process = context.Process(target=child)
        process.start()
        process.join()
        trials = []
        while not queue.empty():
            trials.append(queue.get())
        cut_off = process.exitcode == -signal.SIGALRM
        self.crashes += process.exitcode != 0 and not cut_off
        return trials, cut_off


def _within(seconds: float, fit: Fit, tol: float) -> Answer:
    """Fits, or ends the process after `seconds`."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    answer = fit(tol)
    signal.setitimer(signal.ITIMER_REAL, 0)
    return answer


def _search_if_installed(job: Job) -> PeerTime:
    warnings.simplefilter("ignore")  # the judge decides what has converged
    try:
        search = Search(job)
    except ImportError as reason:
        return PeerTime(job.peer.name, None, f"not run: {reason}; {job.peer.how_to_install}")
    return search.run()
