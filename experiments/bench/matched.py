"""The conditional logit of a matched study, with one case in each stratum."""

from __future__ import annotations

from functools import partial
from importlib.util import find_spec

import numpy as np
from scipy.special import logsumexp, softmax

import jaxlogit as jl
from experiments.bench import workloads
from experiments.bench.calls import Call, time_calls
from experiments.bench.contest import Outcome, versioned
from experiments.bench.problem import allowed_gap
from experiments.bench.records import Measurement, PeerTime, Settings, judged
from experiments.bench.timing import best_time

STRATA, QUICK_STRATA, SIZE, FEATURES = 10_000, 100, 5, 10


def measure_matched(settings: Settings) -> Measurement:
    count, rng = QUICK_STRATA if settings.quick else STRATA, np.random.default_rng(0)
    X, strata = workloads.study(count * SIZE, FEATURES)[0], np.arange(count).repeat(SIZE)
    sets = X.astype(float).reshape(count, SIZE, FEATURES)
    chosen = (sets @ rng.normal(0, 0.4, FEATURES) + rng.gumbel(size=(count, SIZE))).argmax(axis=1)
    y, apart = (
        np.eye(SIZE, dtype=np.int32)[chosen].ravel(),
        sets - sets[np.arange(count), chosen][:, None],
    )
    best = _optimum(apart)

    def excess(coef: np.ndarray) -> np.ndarray:
        above = logsumexp(apart @ np.asarray(coef, float), axis=1) - logsumexp(apart @ best, axis=1)
        return np.array([above.sum() / len(y) / allowed_gap(len(y))])

    recipe = partial(Call, partial(jl.fit, strata=strata), (X, y))
    times, results = time_calls(recipe, settings.budget)
    peers: list[PeerTime] = []
    if settings.peers and find_spec("statsmodels"):
        for method in ("newton", "bfgs"):
            fit = partial(_with_statsmodels, X.astype(float), y, strata, method)
            time, coef = best_time(fit, settings.budget)
            peers.append(Outcome(time, excess(coef)).as_peer(versioned("statsmodels"), method))
    return judged(
        X.shape,
        [excess(result.params.coef) for result in results],
        **times._asdict(),
        iterations=int(results[-1].n_iter),
        peers=peers,
    )


def _with_statsmodels(X: np.ndarray, y: np.ndarray, strata: np.ndarray, method: str) -> np.ndarray:
    from statsmodels.discrete.conditional_models import ConditionalLogit

    return ConditionalLogit(y, X, groups=strata).fit(method=method, skip_hessian=True).params


def _optimum(apart: np.ndarray) -> np.ndarray:
    """By Newton's method, from each row's difference from its stratum's case."""
    coef = np.zeros(FEATURES)
    for _ in range(12):
        chance = softmax(apart @ coef, axis=1)
        mean = np.einsum("sr,srd->sd", chance, apart)
        hessian = np.einsum("sr,srd,sre->de", chance, apart, apart, optimize=True) - mean.T @ mean
        coef = coef - np.linalg.solve(hessian, mean.sum(axis=0))
    return coef
