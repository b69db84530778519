"""One whole fit, from an objective to a `Result`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import only_if, placeholder
from jaxlogit._src.execution.primitive import call
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.numerics.arrays import FALSE, TRUE, along_rows
from jaxlogit._src.problem.inputs import Settings, floats
from jaxlogit._src.problem.models.logistic import Softmax
from jaxlogit._src.problem.models.several_logits import SeveralLogits
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.results import Params, Result, Status
from jaxlogit._src.solving.solvers.base import ANOTHER_STATE, Solver
from jaxlogit._src.solving.solvers.driver import Search, Tick
from jaxlogit._src.solving.solvers.history import Recorder
from jaxlogit._src.solving.solvers.optax_adapter import Optax, is_per_example
from jaxlogit._src.solving.stages.chosen import solve_by_chosen
from jaxlogit._src.solving.stages.default import solve_by_default
from jaxlogit._src.solving.stages.solution import Solution
from jaxlogit._src.solving.stopping.convergence import DualityGap, default_tol

_PRECISE_AIMS = {np.float32: 1e-10, np.float64: 1e-14}
"""From these decrements, the last Newton step leaves little more than the dtype's rounding.

With a lower aim, the gradient of separated rows would sink into that rounding and hide them.
"""


class Given(NamedTuple):
    """Which of the controls are the user's own."""

    init: Array
    tol: Array


class Controls(NamedTuple):
    """The traced arguments that control the search, and have no say in the optimum."""

    solver: Solver | None = None
    init: Params | None = None
    tol: ArrayLike | None = None
    state: PyTree = None
    """The solver's state from an earlier fit. In a path, the default solver's is a `Screening`."""
    given: Given | None = None
    """Set if `init` and `tol` have been filled in, so that one program serves with and without."""


class Causes(NamedTuple):
    """What a warning needs, to say why a fit failed; and what a derivative needs."""

    rose: Array
    """Whether the objective ended above where it began."""
    separating: Array
    """For each feature, whether the data separates along it."""
    status: Array
    n_iter: Array
    """This and `status` are the result's, but by class if the classes are separate problems."""
    at_limit: Array
    """Whether some class has no rows while all else has an optimum. It too may be by class."""
    theta: Array


def solve(
    settings: Settings, objective: Objective, controls: Controls, tick: Tick = None,
    precise: bool = False,
) -> tuple[Result, Causes]:  # fmt: skip
    """The optimum, with no derivatives. If `precise`, to all the digits of the dtype."""
    objective, controls = lax.stop_gradient(
        (objective, controls._replace(init=floats(controls.init)))
    )
    if not splits_by_class(objective, controls.solver):
        return _solve(settings, objective, controls, recorder_of(settings), tick, precise)
    recorder = recorder_of_class(settings)

    def solve_one(
        objective: Objective, init: Params | None, state: PyTree
    ) -> tuple[Result, Causes]:
        own = controls._replace(init=init, state=state)
        return _solve(settings, objective, own, recorder, tick, precise)

    each, causes = each_class(solve_one, objective, controls.init, controls.state)
    # A class that has no rows must not hide that another is unfinished.
    unfinished = jnp.where(causes.at_limit, 0, each.status).max()
    status = jnp.where(unfinished > 0, unfinished, each.status.max())
    params = nan_if_invalid(replace(each.params, model=objective.model), status)
    records = history_of_classes(settings, each.history, each.n_iter)
    result = Result(
        params,
        each.loss.sum(),
        each.gap.max(),
        each.n_iter.max(),
        status,
        lax.stop_gradient(records),
        solver_state=each.solver_state,
    )
    return result, causes._replace(
        rose=causes.rose.any(), separating=causes.separating.any(axis=-1)
    )


def _solve(
    settings: Settings, objective: Objective, controls: Controls, recorder: Recorder, tick: Tick,
    precise: bool,
) -> tuple[Result, Causes]:  # fmt: skip
    solver, state = controls.solver, controls.state
    if is_per_example(solver):
        objective = _checked_at_zero(objective, solver, state)
    if settings.own_units:
        theta = own_start(objective, controls.init)
    else:
        objective, theta = _start(objective, controls.init)
    criterion = _criterion(objective, controls, precise)
    search = Search(objective, criterion, solver, settings.max_iter, recorder, tick, resumed=state)
    start = Solution.at_start(search, theta)
    if solver is None:
        found = _by_default(search, start, controls, precise)
    else:
        # Ctrl-C cannot stop a scan, and a bar cannot follow one.
        short = settings.length <= plan.steps_per_launch(objective.work) and tick is None
        scans = settings.fixed_steps and short
        found = solve_by_chosen(search, start, settings.length if scans else None)

    # A user's function may close over what is being differentiated.
    found = lax.stop_gradient(found)
    found = found.as_reported(criterion.tol)
    params = nan_if_invalid(
        Params(found.coef, found.intercept, objective.source._reported), found.status
    )
    if settings.own_units:
        state = solver_state(objective, found.theta, found.state)
    else:
        state = found.state if solver is None else None
    loss, gap = objective.in_users_units(found.loss), objective.in_users_units(found.gap)
    records = history_in_users_units(objective, recorder, found.history)
    result = Result(params, loss, gap, found.n_iter, found.status, records, solver_state=state)
    separating = found.separating[objective.design.first_feature :][: len(found.coef)]
    lacks_class = objective.has_empty_class()
    if isinstance(objective.model, SeveralLogits):
        lacks_class = found.separating[0]
    at_limit = (found.status == Status.SEPARATED.value) & ~separating.any() & lacks_class
    rose = found.loss > objective.evaluate(theta).value if settings.own_units else FALSE
    return result, Causes(rose, separating, found.status, found.n_iter, at_limit, found.theta)


def _checked_at_zero(objective: Objective, solver: Optax, state: PyTree) -> Objective:
    """Later a loss may overflow, which must not stop a per-example fit. So bad input shows here."""
    zeros = jnp.zeros(objective.shape)
    valid = objective.summary.valid & objective.evaluate(zeros).finite
    if state is not None:
        valid &= solver.can_resume(objective.as_tree(zeros), state)
    return replace(objective, summary=objective.summary._replace(valid=valid))


def own_start(objective: Objective, init: Params | None) -> Array:
    """A solver with a learning rate starts where a hand-written loop would."""
    return jnp.zeros(objective.shape) if init is None else objective.from_tree(init)


def _start(objective: Objective, init: Params | None) -> tuple[Objective, Array]:
    """The objective without the parameters that cannot move, and a feasible start."""
    theta = objective.base_rate()
    if init is not None:
        # In a chain of warm starts, an invalid fit must not spoil all that follow.
        warm = objective.centre(objective.from_tree(init))
        theta = jnp.where(jnp.isnan(init.intercept).all(), theta, warm)
    objective = objective.in_the_limit()
    return objective, objective.feasible(objective.settled(theta))


def _criterion(objective: Objective, controls: Controls, precise: bool) -> DualityGap:
    tol: ArrayLike
    if controls.tol is None:
        tol, is_default = default_tol(objective.n_rows), TRUE
    else:
        tol, is_default = controls.tol, FALSE if controls.given is None else ~controls.given.tol
        if objective.divisor is not None:  # the user's own `tol` is in the units of the sum
            tol = jnp.where(is_default, tol, tol / objective.divisor)
    criterion = DualityGap.of(objective, tol, is_default if controls.solver is None else FALSE)
    if not precise:
        return criterion
    return replace(criterion, aim=jnp.minimum(criterion.aim, _PRECISE_AIMS[objective.dtype]))


def _by_default(
    search: Search[Objective], start: Solution, controls: Controls, precise: bool
) -> Solution:
    is_cold: Array | None
    if controls.given is not None:
        is_cold = ~controls.given.init
    else:
        is_cold = TRUE if controls.init is None else None
    is_repeated = False
    if (screening := controls.state) is not None:  # one fit of a path
        objective = replace(search.problem, typical=screening.typical)
        search = replace(search, problem=objective, resumed=None)
        start = start._replace(state=screening)
        # With another `tol`, such as 0, nothing says that the fit ends soon.
        is_repeated = controls.tol is None and plan.is_brief(objective.work)
    arguments = search, start, is_cold, Static(precise)
    return call(solve_by_default, *arguments, like=start, is_repeated=is_repeated)


def history_in_users_units(objective: Objective, recorder: Recorder, records: PyTree) -> PyTree:
    return objective.in_users_units(records) if recorder.history is True else records


def solver_state(objective: Objective, theta: Array, state: PyTree) -> dict[str, PyTree]:
    """The state to resume from, with what centring took out of softmax, which a step may see."""
    if not objective.model._coupled:
        return {"solver": state}
    own, centred = objective.as_tree(theta), objective.params(theta)
    common = Params(
        own.coef - centred.coef, own.intercept - centred.intercept, Softmax(len(theta.T))
    )
    return {"solver": state, "common": common}


def splits_by_class(objective: Objective, solver: Solver | None) -> bool:
    """Whether to solve each class alone. Copies of a private optimizer would share its noise."""
    alone = bool(objective.model._class_axis) and not objective.terms
    return alone and not is_per_example(solver)


def nan_if_invalid(params: Params, status: Array) -> Params:
    invalid = status == Status.INVALID_INPUT.value
    coef, intercept = (jnp.where(invalid, np.nan, a) for a in (params.coef, params.intercept))
    return replace(params, coef=coef, intercept=intercept)


def each_class(
    function: Callable[..., PyTree], objective: Objective, params: Params | None, *own: PyTree
) -> PyTree:
    """Map `function(objective, params, *own)` over the classes of a one-vs-all model.

    Each of `own` has a last axis over the classes, which what it returns gains too.
    """
    if params is not None:
        params = Params(params.coef.T, params.intercept, objective.model._one_class)
    if any(np.shape(a)[-1:] != objective.model.logit_shape for a in jax.tree.leaves(own)):
        raise ValueError(ANOTHER_STATE)
    axes = (0, 0, *[-1] * len(own))
    one = jax.vmap(lambda c, *rest: function(objective.of_class(c), *rest), axes, -1)
    return one(jnp.arange(objective.model.logit_shape[0]), params, *own)


def recorder_of(settings: Settings) -> Recorder:
    return Recorder(settings.history, settings.length) if settings.history else Recorder()


def recorder_of_class(settings: Settings) -> Recorder:
    """A user's function takes all classes at once, so it is applied afterwards."""
    whole = recorder_of(settings)
    return replace(whole, history="params") if callable(settings.history) else whole


def history_of_classes(settings: Settings, records: PyTree, n_iter: Array) -> PyTree:
    """Merge the classes' histories. A class that finishes early keeps its last entry to the end."""
    if records is None:
        return None
    steps, recorder = jnp.arange(settings.length + 1), recorder_of(settings)
    held = jax.tree.map(
        lambda a: jnp.take_along_axis(a, jnp.minimum(along_rows(steps, a), n_iter), 0), records
    )
    if not callable(settings.history):
        return jnp.where(steps <= n_iter.max(), held.sum(axis=-1), np.nan)

    def entry(item: tuple[Array, Params]) -> PyTree:
        apply = partial(recorder.apply, replace(item[1], model=settings.model))
        blank = jax.tree.map(lambda a: a * np.nan, placeholder(apply))
        return only_if(item[0] <= n_iter.max(), apply, blank)

    return lax.map(entry, (steps, held))
