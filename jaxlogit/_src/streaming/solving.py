"""From the first pass's survey to a `Result`. It must run with jit off: its loops read data."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.basics.types import Result, Status
from jaxlogit._src.design import Design
from jaxlogit._src.optimum.solving import Clues, Controls, Settings, Tick, as_floats
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solvers.driver import Outcome, Schedule, drive
from jaxlogit._src.solvers.lbfgs import PreconditionedLBFGS
from jaxlogit._src.solvers.newton import Newton
from jaxlogit._src.streaming.blocks import Blocks, block_length
from jaxlogit._src.streaming.certificate import StreamCertificate
from jaxlogit._src.streaming.curvature import by_diagonal, by_factors
from jaxlogit._src.streaming.objective import StreamObjective, has_few_parameters
from jaxlogit._src.streaming.source import Chunk, Source
from jaxlogit._src.streaming.survey import Survey

_MAX_SAMPLE_STEPS = 15
_PRIOR_LOGIT_SPREAD = 2.0


def solve_stream(
    settings: Settings, source: Source, survey: Survey, l2: Any, controls: Controls, tick: Tick
) -> tuple[Result, Clues]:
    objective = _objective(settings, source, survey, l2)
    weight = survey.sample.weights.sum(dtype=float)
    sample = replace(objective, blocks=Blocks([survey.sample], weight, objective.blocks.length))
    judge = StreamCertificate.of(objective, sample, controls.tol, source.n_rows)

    if controls.init is not None:
        start = objective.evaluate(objective.centre(objective.from_tree(controls.init)))
    elif (
        has_few_parameters(objective)
        and objective.can_separate
        and len(survey.sample.y) < source.n_rows
    ):
        start = _warm_start(objective, sample, survey.sample)
    else:
        start = objective.evaluate(objective.base_rate())

    def record(theta: Array, value: Array) -> Any:
        if not callable(settings.history):
            return value if settings.history else None
        params = objective.params(theta)
        with jax.disable_jit(False):
            return as_floats(settings.history(params))

    outcome = _search(judge, start, Schedule(settings.max_iter, record=record, tick=tick))
    status = outcome.status
    if objective.has_empty_class() and judge.tol > 0:
        status = jnp.maximum(status, Status.SEPARATED.value)
    params = objective.params(outcome.theta)
    result = Result(params, outcome.value, outcome.gap, outcome.n_iter, status, outcome.history)
    return result, Clues(outcome.rose, outcome.separating[int(settings.intercept) :])


def _objective(settings: Settings, source: Source, survey: Survey, l2: Any) -> StreamObjective:
    design = Design.conditioned(jnp.asarray(survey.ranges), settings.intercept, weighted=True)
    if settings.standardize:
        l2 = l2 * np.where(survey.variance > 0, survey.variance, 1)
    summary = survey.labels._replace(l2=l2).as_floats().objective(settings.model, design)
    cells = summary.size if has_few_parameters(summary) else sum(summary.shape)
    blocks = Blocks(source, survey.weight, block_length(source.n_rows, cells))
    return StreamObjective(**vars(summary), blocks=blocks, shares=jnp.asarray(survey.class_shares))


def _search(judge: StreamCertificate, start: Point, schedule: Schedule) -> Outcome:
    objective, valid = judge.objective, jnp.ones((), bool)
    if has_few_parameters(objective):
        build = partial(by_factors, objective)
        return drive(objective, judge, build, Newton(), start, valid, schedule)
    build, schedule = partial(by_diagonal, objective), replace(schedule, first_round=4, eager=True)
    return drive(objective, judge, build, PreconditionedLBFGS(), start, valid, schedule)


def _warm_start(objective: StreamObjective, sample: StreamObjective, rows: Chunk) -> Point:
    """The sample's optimum, which saves the passes of Newton's first few steps."""
    design, count = objective.design, len(rows.y)
    cells = np.abs((rows.X - np.asarray(design.shift)) * np.asarray(design.scale))
    # A rare column can separate the sample. A weak prior on the effect of its typical non-zero
    # value keeps the start where the whole stream still has curvature.
    sizes = cells.sum(axis=0)
    typical = np.divide((cells**2).sum(axis=0), sizes, out=np.ones_like(sizes), where=sizes > 0)
    prior = design.pad(jnp.asarray((typical / _PRIOR_LOGIT_SPREAD) ** 2 / count))
    sample = replace(sample, penalty=sample.penalty._replace(l2=sample.penalty.l2 + prior))

    judge = StreamCertificate.of(sample, sample, jnp.asarray(0.1 / count), count)
    plain = sample.evaluate(sample.base_rate())
    start = objective.evaluate(_search(judge, plain, Schedule(_MAX_SAMPLE_STEPS)).theta)
    # A wild cell outside the sample can make its optimum worse than no fit at all.
    misled = not start.finite or start.value > 1.5 * plain.value
    return objective.evaluate(plain.theta) if misled else start
