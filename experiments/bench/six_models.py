"""A fresh process that imports a library and tests six nested models of one small table."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from experiments.bench import workloads
from experiments.bench.contest import Outcome, best_of, versioned, whole_process
from experiments.bench.records import Measurement, Settings
from experiments.bench.scripts import wald
from experiments.bench.wald_judge import WaldJudge

MODELS, QUICK_MODELS = 6, 2


def measure_six_models(settings: Settings, by_formula: bool = False) -> Measurement:
    X, y = workloads.clinic()
    count = QUICK_MODELS if settings.quick else MODELS
    # Each drops one more column, as in a backward elimination.
    data = [(X[:, dropped:].astype(float), y) for dropped in range(count)]
    judge = WaldJudge(data)

    def race(contender: Callable[..., Any]) -> Outcome:
        return best_of(partial(whole_process, partial(contender, data), judge.tables), settings)

    ours, peers = race(wald.with_jaxlogit_formulas if by_formula else wald.with_jaxlogit), []
    if settings.peers:
        theirs = race(wald.with_statsmodels_formulas if by_formula else wald.with_statsmodels)
        peers.append(theirs.as_peer(versioned("statsmodels"), "fresh process"))
    return ours.as_row(X.shape, peers=peers)
