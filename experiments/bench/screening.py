"""A score test for each of many columns, beside the few lines of NumPy that one would write."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

import jaxlogit as jl
from experiments.bench import reference, workloads
from experiments.bench.calls import Call, time_calls
from experiments.bench.per_variable import Z_TOLERANCE
from experiments.bench.problem import Judge, Lane, Problem
from experiments.bench.records import Measurement, PeerTime, Settings, judged
from experiments.bench.timing import best_time

ROWS, COVARIATES, CANDIDATES = 2_000, 10, 5_000
QUICK_CANDIDATES = 50
NEWTON_STEPS = 6


def screen(covariates: Any, candidates: Any, y: Any) -> tuple[jl.Params, jl.ScoreTest]:
    params = jl.fit(covariates, y).params
    return params, jl.score_test(params, covariates, y, candidates)


def by_hand(covariates: np.ndarray, candidates: np.ndarray, y: np.ndarray) -> np.ndarray:
    """In float64, since the information is a difference. It checks nothing, and has no blocks."""
    A, G = np.column_stack([np.ones(len(y)), covariates]), candidates.astype(float)
    theta = np.zeros(A.shape[1])
    for _ in range(NEWTON_STEPS):
        p = expit(A @ theta)
        weighted = A.T * (p * (1 - p))
        theta += np.linalg.solve(weighted @ A, A.T @ (y - p))
    overlap = weighted @ G
    explained = np.sum(overlap * np.linalg.solve(weighted @ A, overlap), axis=0)
    return (y - p) @ G / np.sqrt(weighted[0] @ G**2 - explained)


def screening_call(settings: Settings) -> Call:
    count = QUICK_CANDIDATES if settings.quick else CANDIDATES
    covariates, y = workloads.study(ROWS, COVARIATES)
    # Counts of a minor allele, as in a genetic association study.
    rng = np.random.default_rng(0)
    candidates = rng.binomial(2, rng.uniform(0.05, 0.5, count), (ROWS, count))
    return Call(screen, (covariates, candidates.astype(np.int8), y))


def measure_screening(settings: Settings) -> Measurement:
    covariates, candidates, y = screening_call(settings).arrays
    times, results = time_calls(partial(screening_call, settings), settings.budget)
    seconds, z = best_time(partial(by_hand, covariates, candidates, y), settings.budget)
    if not all(np.allclose(tests.z, z, rtol=0, atol=Z_TOLERANCE) for _, tests in results):
        raise ArithmeticError("jaxlogit's z scores differ from those by hand")
    problem = Problem(covariates.astype(float), [Lane(y)])
    judge = Judge(problem, reference.minima(problem))
    excess = [judge.excess([(params.coef, params.intercept)]) for params, _ in results]
    peers = [PeerTime("NumPy", seconds, "by hand, in float64")] if settings.peers else []
    return judged(candidates.shape, excess, **times._asdict(), peers=peers)
