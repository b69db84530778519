"""One Wald test for each of many variables, adjusted for the same covariates."""

from __future__ import annotations

from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import threadpool_limits

import jaxlogit as jl
from experiments.bench import reference, workloads
from experiments.bench.calls import Call, time_calls
from experiments.bench.problem import Judge, Lane, Problem
from experiments.bench.records import Measurement, PeerTime, Settings, judged
from experiments.bench.timing import best_time

ROWS, COVARIATES, VARIABLES = 2_000, 5, 2_000
QUICK_VARIABLES = 20
Z_TOLERANCE = 1e-3


@jax.jit
def infer_each(covariates: Any, variables: Any, y: Any) -> jl.Inference:
    return jax.vmap(lambda x: jl.infer(jnp.column_stack([covariates, x]), y))(variables)


def per_variable_call(settings: Settings) -> Call:
    count = QUICK_VARIABLES if settings.quick else VARIABLES
    covariates, y = workloads.study(ROWS, COVARIATES)
    # Counts of a minor allele, as in a genetic association study.
    rng = np.random.default_rng(0)
    variables = rng.binomial(2, rng.uniform(0.05, 0.5, (count, 1)), (count, ROWS))
    return Call(infer_each, (covariates, variables.astype(np.float32), y))


def measure_per_variable(settings: Settings) -> Measurement:
    covariates, variables, y = per_variable_call(settings).arrays
    times, results = time_calls(partial(per_variable_call, settings), settings.budget)
    tables, fits = results[-1], [each.result.params for each in results]

    excess = []
    for lane, x in enumerate(variables):
        problem = Problem(np.column_stack([covariates, x]).astype(float), [Lane(y)])
        judge = Judge(problem, reference.minima(problem))
        excess.append([judge.excess([(fit.coef[lane], fit.intercept[lane])])[0] for fit in fits])
    peers = (
        [_time_statsmodels(covariates, variables, y, tables, settings.budget)]
        if settings.peers
        else []
    )
    return judged(
        (ROWS, COVARIATES + 1),
        np.transpose(excess),
        **times._asdict(),
        iterations=int(tables.result.n_iter.max()),
        peers=peers,
    )


def _time_statsmodels(
    covariates: np.ndarray, variables: np.ndarray, y: np.ndarray, ours: jl.Inference, budget: float
) -> PeerTime:
    if find_spec("statsmodels") is None:
        return PeerTime("statsmodels", None, "not run: `pip install statsmodels`")
    import statsmodels.api as sm

    shared, labels = sm.add_constant(covariates.astype(float)), y.astype(float)

    def loop() -> np.ndarray:
        fits = (sm.Logit(labels, np.column_stack([shared, x])).fit(disp=0) for x in variables)
        return np.array([(fit.tvalues[-1], fit.pvalues[-1]) for fit in fits])

    # More threads only slow products this small.
    with threadpool_limits(1):
        seconds, tests = best_time(loop, 3 * budget)
    if not np.allclose(ours.z[:, -1], tests[:, 0], rtol=0, atol=Z_TOLERANCE):
        raise ArithmeticError("jaxlogit's z scores differ from statsmodels'")
    return PeerTime(f"statsmodels {sm.__version__}", seconds, "a loop of Logit.fit, 1 thread")
