"""A fresh process that imports a library, and fits and predicts the breast cancer data."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

from experiments.bench import reference
from experiments.bench.contest import Outcome, best_of, versioned, whole_process
from experiments.bench.problem import Judge, Lane, Problem
from experiments.bench.records import Measurement, Settings
from experiments.bench.scripts import startup as script


def measure_startup(settings: Settings) -> Measurement:
    # Both are handed the arrays, so that jaxlogit's process does not import scikit-learn.
    X, y = load_breast_cancer(return_X_y=True)
    X = scale(X).astype(np.float32)
    problem = Problem(X, [Lane(y, l2=1 / len(y))])
    judge = Judge(problem, reference.minima(problem))

    def excess(answer: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        theta, labels = answer
        predicts_its_fit = np.array_equal(labels, X @ theta[1:] + theta[0] > 0)
        return np.array([judge.vector_excess(theta) if predicts_its_fit else np.inf])

    def race(contender: Callable[..., Any]) -> Outcome:
        return best_of(partial(whole_process, partial(contender, X, y), excess), settings)

    ours, peers = race(script.with_jaxlogit), []
    if settings.peers:
        theirs = race(script.with_scikit_learn)
        peers.append(theirs.as_peer(versioned("scikit-learn"), "fresh process"))
    return ours.as_row(X.shape, peers=peers)
