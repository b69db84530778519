"""Resuming from a `Result` given as `init`, so that a solver goes on as if it had never stopped."""

from dataclasses import replace

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.results import Result
from jaxlogit._src.solvers.base import Solver


def start_of(init: PyTree, solver: Solver | None) -> tuple[PyTree, PyTree]:
    """Split `init` into the solver's last parameters, and its state if `solver` can resume one."""
    if not isinstance(init, Result):
        return init, None
    params, state = init.params, init.solver_state
    if state is None or solver is None or not solver.has_learning_rate:
        return params, None
    if (common := state.get("common")) is not None:
        coef, intercept = params.coef + common.coef, params.intercept + common.intercept
        params = replace(params, coef=coef, intercept=intercept)
    return params, state["solver"]
