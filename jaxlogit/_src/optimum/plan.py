"""Which stand-in for the Hessian, and for `solver=None` which solver, suits a problem's shape."""

from typing import NamedTuple

from jaxlogit._src.curvature.base import Builder
from jaxlogit._src.curvature.diagonal import diagonal
from jaxlogit._src.curvature.factored import factored
from jaxlogit._src.curvature.orthogonal import orthogonal
from jaxlogit._src.curvature.sampling import row_importance
from jaxlogit._src.curvature.shared import shared
from jaxlogit._src.problem.firth import FirthObjective
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.solvers.active_set import ActiveSet
from jaxlogit._src.solvers.base import Solver
from jaxlogit._src.solvers.lbfgs import PreconditionedLBFGS
from jaxlogit._src.solvers.newton import Newton

_CHEAP_PRODUCTS = 5e7
_MAX_SAMPLED_PARAMETERS = 512
_MAX_SHARED_WIDTH = 2048


class Plan(NamedTuple):
    solver: Solver
    build: Builder
    first_round: int = 2


def _matrix_free(objective: Objective) -> Builder:
    design = objective.design
    fits = design.has_blocks and design.width <= min(_MAX_SHARED_WIDTH, design.n_rows)
    return shared(objective) if fits else diagonal(objective)


def plan(objective: Objective, solver: Solver | None, lanes_share_X: bool) -> Plan:
    if solver is not None:
        kinds = {"cholesky": factored, "qr": orthogonal, "none": _matrix_free}
        return Plan(solver, kinds[solver.hessian](objective))
    if not objective.penalty.smooth:
        return Plan(ActiveSet(), diagonal(objective))
    if isinstance(objective, FirthObjective):
        # The prior's own curvature is not in the information matrix, and has to be learnt.
        return Plan(PreconditionedLBFGS(), factored(objective))
    n, size = objective.design.n_rows, objective.size
    design = objective.design
    if design.has_blocks and not lanes_share_X:
        if size <= min(_MAX_SAMPLED_PARAMETERS, max(n, 64)) and n * size**2 <= _CHEAP_PRODUCTS:
            return Plan(Newton(), factored(objective))
        if size * design.width <= _MAX_SAMPLED_PARAMETERS**2 and design.width <= n:
            rows = max(2048, 40 * design.width, n // 32)
            sample = None
            if 2 * rows < n and design.can_take_rows:
                sample = (row_importance(design, objective.weights, rows), rows)
            return Plan(PreconditionedLBFGS(), factored(objective, sample, coupled=False), 3)
    return Plan(PreconditionedLBFGS(), _matrix_free(objective), 12)
