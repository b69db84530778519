"""One whole fit, from arrays to a `Result`, as a traceable function."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import along_rows, inner, select
from jaxlogit._src.basics.lanes import by_sharing
from jaxlogit._src.basics.models import (
    Binary,
    Linear,
    Model,
    OneVsAll,
    Softmax,
    targets,
    valid_labels,
)
from jaxlogit._src.basics.types import Params, Result, Status
from jaxlogit._src.design import kind_of
from jaxlogit._src.design.in_place import in_place_if_quicker
from jaxlogit._src.optimum.plan import plan
from jaxlogit._src.optimum.warm_start import sample_size, warm_start
from jaxlogit._src.optimum.working_set import solve_on_working_sets, working_set_size
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solvers.base import Solver
from jaxlogit._src.solvers.driver import Outcome, Schedule, drive
from jaxlogit._src.stopping.certificate import GapCertificate


@dataclass(frozen=True)
class Settings:
    """What picks the program. Every other argument of a fit is traced."""

    model: Model
    intercept: bool
    max_iter: int
    standardize: bool = False
    firth: bool = False
    history: bool | Callable[[Params], Any] = False
    progress: bool = False
    fingerprint: Hashable | None = ()
    """Of the user's functions: see `closures.fingerprint`."""


class Controls(NamedTuple):
    """The traced arguments that steer the search, and have no say in the optimum."""

    solver: Solver | None = None
    init: Params | None = None
    tol: Any = None


class Clues(NamedTuple):
    """What a warning needs to name the cause."""

    rose: Array
    separating: Array
    """For each feature, whether the data separates along it."""


Tick = Callable[[Array, Array], None] | None


def solve(
    settings: Settings, inputs: Inputs, controls: Controls, tick: Tick = None
) -> tuple[Result, Clues]:
    """The optimum, with no derivatives. Any standardizing is already in the penalties."""
    inputs, controls = lax.stop_gradient((inputs, controls))
    if isinstance(settings.model, OneVsAll):
        return _solve_each_class(settings, inputs, controls, tick)
    if controls.solver is not None or callable(settings.history):
        return _solve(settings, inputs, controls, tick, False)

    def with_X(X: Any, rest: tuple[Inputs, Controls], shared: bool) -> tuple[Result, Clues]:
        return _solve(settings, rest[0]._replace(X=X), rest[1], tick, shared)

    return by_sharing(with_X, inputs.X, (inputs._replace(X=None), controls))


def null_params(settings: Settings, inputs: Inputs) -> Params:
    """The best parameters that use no feature, if there is no offset."""
    model, design = settings.model, kind_of(inputs.X).raw(inputs.X, settings.intercept)
    if isinstance(model, OneVsAll):
        binary = partial(null_params, replace(settings, model=Binary()))
        each = jax.vmap(binary, (class_axes(inputs),), -1)
        return replace(each(inputs._replace(y=targets(model, inputs.y))), model=model)
    objective = inputs.objective(model, design)
    return objective.as_tree(objective.base_rate())


def as_floats(record: Any) -> Any:
    """A user's pytree as constant floats, which a history can pad with NaN."""
    return jax.tree.map(lambda leaf: lax.stop_gradient(jnp.asarray(leaf, float)), record)


def gap_certificate(objective: Objective, controls: Controls) -> GapCertificate:
    weights, tol = objective.weights, controls.tol
    if tol is None:
        tol = min(1e-6 if weights.dtype == jnp.float32 else 1e-10, 0.005 / len(weights))
    tol = jnp.asarray(tol, weights.dtype)
    relative = jnp.zeros((), bool)
    if isinstance(objective.model, Linear):
        level = jnp.where(weights > 0, objective.targets, -jnp.inf).max()
        y = objective.targets - level
        variance = inner(weights, (y - inner(weights, y)) ** 2)
        # A constant y has no scale but its size.
        tol *= jnp.where(variance > 0, variance, jnp.where(level == 0, 1, level**2))
    elif controls.tol is None and controls.solver is None:
        features = objective.penalty.unpenalized[int(objective.design.intercept) :]
        relative = ~features.any() & ~objective.has_empty_class() & objective.convex
    return GapCertificate(objective, tol, relative)


def _solve(
    settings: Settings, inputs: Inputs, controls: Controls, tick: Tick, lanes_share_X: bool
) -> tuple[Result, Clues]:
    own_units = controls.solver is not None and controls.solver.has_learning_rate
    intercept = settings.intercept
    design = kind_of(inputs.X).raw(inputs.X, intercept) if own_units else inputs.design(intercept)
    one_logit = not lanes_share_X and not isinstance(settings.model, Softmax)
    tuned = controls.solver is None and not callable(settings.history)
    if one_logit and tuned and inputs.l1 is None:
        design = in_place_if_quicker(design)
    objective = inputs.objective(settings.model, design, settings.firth)

    if controls.init is None:
        theta = jnp.zeros(objective.shape, inputs.y.dtype) if own_units else objective.base_rate()
    else:
        theta = objective.from_tree(controls.init)
        theta = theta if own_units else objective.centre(theta)
    alone = controls.solver is None and controls.init is None and not lanes_share_X
    sample = sample_size(objective) if alone else 0
    theta = objective.penalty.clip(theta)
    start = warm_start(objective, theta, sample) if sample else objective.evaluate(theta)

    def record(theta: Array, value: Array) -> Any:
        if callable(settings.history):
            return as_floats(settings.history(objective.params(theta)))
        return value if settings.history else None

    judge, valid = gap_certificate(objective, controls), inputs.valid(settings.model)

    def search(objective: Objective, start: Point, n_iter: Any, wanted: Any = True) -> Outcome:
        solver, build, first_round = plan(objective, controls.solver, lanes_share_X)
        first_round = 8 if sample else first_round
        eager = controls.solver is None and solver.hessian == "none"
        schedule = Schedule(settings.max_iter, first_round, eager, record, tick)
        its_judge = replace(judge, objective=objective)
        return drive(objective, its_judge, build, solver, start, valid & wanted, schedule, n_iter)

    sparse_answer = inputs.l1 is not None and working_set_size(inputs.X)
    if sparse_answer and not lanes_share_X and not settings.history:
        start, narrow, settled = solve_on_working_sets(objective, start, valid, search)
        outcome = select(settled, narrow, search(objective, start, narrow.n_iter, ~settled))
    else:
        outcome = search(objective, start, 0)

    status = outcome.status
    unbounded = objective.has_empty_class() & (judge.tol > 0)
    status = jnp.where(unbounded, jnp.maximum(status, Status.SEPARATED.value), status)
    params = _zero_if_invalid(objective.params(outcome.theta), status)
    result = Result(params, outcome.value, outcome.gap, outcome.n_iter, status, outcome.history)
    return result, Clues(outcome.rose, outcome.separating[int(intercept) :])


def _zero_if_invalid(params: Params, status: Array) -> Params:
    return jax.tree.map(lambda a: jnp.where(status == Status.INVALID_INPUT.value, 0, a), params)


def class_axes(inputs: Inputs) -> Inputs:
    """For a `vmap` of a binary problem over the classes of a one-vs-all one."""
    return Inputs(None, 1, None, None if inputs.offset is None else 1, None)


def _solve_each_class(
    settings: Settings, inputs: Inputs, controls: Controls, tick: Tick
) -> tuple[Result, Clues]:
    model, history = settings.model, settings.history
    # A user's function takes all classes at once, so it is applied afterwards.
    binary = replace(settings, model=Binary(), history=_itself if callable(history) else history)
    y = jnp.where(valid_labels(model, inputs.y)[:, None], targets(model, inputs.y), jnp.nan)
    init = controls.init and Params(controls.init.coef, controls.init.intercept)
    last_axis: Any = -1
    each, clues = jax.vmap(
        partial(_solve, binary, tick=tick, lanes_share_X=True),
        (class_axes(inputs), Controls(None, last_axis, None)),
        -1,
    )(inputs._replace(y=y), controls._replace(init=init))

    status, n_iter = each.status.max(), each.n_iter.max()
    params = _zero_if_invalid(Params(each.params.coef, each.params.intercept, model), status)

    def hold_last(records: Array) -> Array:
        """A class that finishes early keeps its last entry while the others go on."""
        step = along_rows(jnp.arange(len(records)), records)
        held = jnp.take_along_axis(records, jnp.minimum(step, each.n_iter), axis=0)
        return jnp.where(step <= n_iter, held, jnp.nan)

    records = jax.tree.map(hold_last, each.history)
    if callable(history):
        records = _apply_to_first(history, replace(records, model=model), n_iter + 1)
    elif history:
        records = records.sum(axis=-1)
    result = Result(params, each.loss.sum(), each.gap.max(), n_iter, status, records)
    return result, Clues(clues.rose.any(), clues.separating.any(axis=-1))


def _itself(params: Params) -> Params:
    return params


def _apply_to_first(function: Callable[[Params], Any], steps: Params, count: Array) -> Any:
    def entry(index: Array | int) -> Any:
        return as_floats(function(jax.tree.map(lambda leaf: leaf[index], steps)))

    def write(index: Array, records: Any) -> Any:
        return jax.tree.map(lambda whole, part: whole.at[index].set(part), records, entry(index))

    blank = jax.tree.map(
        lambda leaf: jnp.full((len(steps.coef), *leaf.shape), jnp.nan, leaf.dtype),
        jax.eval_shape(entry, 0),
    )
    return lax.fori_loop(0, count, write, blank)
