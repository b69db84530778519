"""The solver and the stand-in for the Hessian that the plan's choices name."""

from typing import NamedTuple

from jaxlogit._src.curvature.base import Builder
from jaxlogit._src.curvature.diagonal import diagonal
from jaxlogit._src.curvature.factored import factored
from jaxlogit._src.curvature.orthogonal import orthogonal
from jaxlogit._src.curvature.shared import shared
from jaxlogit._src.execution import plan
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.solvers.active_set import ActiveSet
from jaxlogit._src.solvers.base import Solver
from jaxlogit._src.solvers.lbfgs import PreconditionedLBFGS
from jaxlogit._src.solvers.newton import Newton


class Method(NamedTuple):
    solver: Solver
    build: Builder
    first_round: int = 2


def _matrix_free(objective: Objective) -> Builder:
    design = objective.design
    has_basis = design.matrix.has_blocks and plan.shares_a_basis(design.n_rows, design.width)
    return shared(objective) if has_basis else diagonal(objective)


def choose_method(objective: Objective, solver: Solver | None, lanes_share_X: bool) -> Method:
    if solver is not None:
        kinds = {"cholesky": factored, "qr": orthogonal, "none": _matrix_free}
        return Method(solver, kinds[solver.hessian](objective))
    if not objective.penalty.smooth:
        return Method(ActiveSet(), diagonal(objective))
    if not objective.convex:
        # A prior's own curvature is not in the information matrix, and has to be learnt.
        return Method(PreconditionedLBFGS(), factored(objective))
    choice = objective.default_method(lanes_share_X)
    if choice.hessian == "factored":
        return Method(Newton(), factored(objective))
    if choice.hessian == "by_class":
        build = factored(objective, choice.sample, by_class=True)
    else:
        build = _matrix_free(objective)
    return Method(PreconditionedLBFGS(), build, choice.first_round)
