"""One process that analyses hundreds of small tables, no two of the same shape."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

from experiments.bench import contest, fresh, workloads
from experiments.bench.contest import Outcome
from experiments.bench.records import Limit, Measurement, PeerTime, Settings
from experiments.bench.scripts import many_shapes as script
from experiments.bench.scripts import wald
from experiments.bench.wald_judge import WaldJudge, deviation

SHAPES, QUICK_SHAPES = 300, 2
MAX_NEW_MAPS = 10_000  # compiled programs hold maps, and Linux allows 65,530 by default
PROBABILITY_TOLERANCE = 1e-5  # float32's rounding over some tens of terms, with room to spare


def measure_many_shapes(settings: Settings) -> Measurement:
    data = workloads.assorted(QUICK_SHAPES if settings.quick else SHAPES)
    judge, new_maps = WaldJudge(data), []

    def attempt() -> Outcome:
        _, loop = fresh.run(partial(script.with_jaxlogit, data))
        if loop.new_maps is not None:
            new_maps.append(loop.new_maps)
        return Outcome(loop.seconds, excess(data, judge, loop.answers))

    ours = contest.best_of(attempt, settings)
    return ours.as_row(
        (max(len(X) for X, _ in data), max(X.shape[1] for X, _ in data)),
        peers=_time_peers(data, judge, settings) if settings.peers else [],
        limits=[Limit("new memory maps", max(new_maps), MAX_NEW_MAPS)] if new_maps else [],
    )


def excess(data: wald.DataSets, judge: WaldJudge, answers: Sequence[script.Answers]) -> np.ndarray:
    """Each data set's worst answer. Probabilities are held against their own fit's, in float64."""
    thetas, probabilities, tables = zip(*answers, strict=True)
    errors = [
        deviation(p, expit(X @ theta[1:] + theta[0])) / PROBABILITY_TOLERANCE
        for (X, _), theta, p in zip(data, thetas, probabilities, strict=True)
    ]
    return np.max([judge.fits(thetas), np.array(errors), judge.tables(tables)], axis=0)


def _time_peers(data: wald.DataSets, judge: WaldJudge, settings: Settings) -> list[PeerTime]:
    # Only its accuracy matters here, so this search needs neither a clock nor a process.
    tol = contest.loosest_tolerance(
        lambda tol: Outcome(0.0, judge.tables(wald.with_statsmodels(data, tol=tol)))
    )
    if tol is None:
        raise ArithmeticError("statsmodels does not reach the reference minima")

    def attempt(environment: dict[str, str], **options: Any) -> Outcome:
        peers = partial(script.with_peers, data, tol, **options)
        _, loop = fresh.run(peers, environment=environment)
        return Outcome(loop.seconds, excess(data, judge, loop.answers))

    name = " and ".join(map(contest.versioned, ("scikit-learn", "statsmodels")))
    return contest.tune_scikit_learn(name, attempt, settings)
