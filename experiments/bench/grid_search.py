"""A whole `GridSearchCV` script in a fresh process, with either library's estimator."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import numpy as np

from experiments.bench import contest, reference, workloads
from experiments.bench.problem import Judge, Lane, Problem
from experiments.bench.records import Measurement, Settings
from experiments.bench.scripts import grid_search as script

ROWS, QUICK_ROWS = 45_000, 1_000


def measure_grid_search(settings: Settings) -> Measurement:
    X, y = workloads.census(QUICK_ROWS if settings.quick else ROWS)
    encoded = script.preprocessing(X).fit_transform(X).toarray()

    @cache
    def judge(C: float) -> Judge:
        problem = Problem(encoded, [Lane(y, l2=1 / (C * len(y)))])
        return Judge(problem, reference.minima(problem))

    def excess(refit: script.Refit) -> np.ndarray:
        """At the C that this search chose: scores can all but tie, so the choices may differ."""
        return np.array([judge(refit.C).vector_excess(refit.theta)])

    def theirs(environment: dict[str, str] | None = None, **options: Any) -> contest.Outcome:
        search = partial(script.with_scikit_learn, X, y, **options)
        return contest.whole_process(search, excess, environment)

    ours = partial(contest.whole_process, partial(script.with_jaxlogit, X, y), excess)
    outcome, peers = contest.best_of(ours, settings), []
    if settings.peers:
        name = contest.versioned("scikit-learn")
        peers += contest.tune_scikit_learn(name, theirs, settings)
        peers.append(contest.best_of(theirs, settings).as_peer(name, "at its defaults"))
    return outcome.as_row(encoded.shape, peers=peers)
