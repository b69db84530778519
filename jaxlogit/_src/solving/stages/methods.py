"""Which solver and which preconditioner suit a problem, by the thresholds of `plan.py`."""

from dataclasses import replace

import numpy as np

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.primitive import Lanes
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.solving.curvature.base import Builder
from jaxlogit._src.solving.curvature.diagonal import diagonal
from jaxlogit._src.solving.curvature.exact import exact
from jaxlogit._src.solving.curvature.orthogonal import orthogonal
from jaxlogit._src.solving.curvature.shared import shared
from jaxlogit._src.solving.solvers.active_set import ActiveSet
from jaxlogit._src.solving.solvers.base import Solver
from jaxlogit._src.solving.solvers.lbfgs import PreconditionedLBFGS
from jaxlogit._src.solving.solvers.newton import Newton
from jaxlogit._src.solving.solvers.proximal_newton import ProximalNewton


def takes_whole_hessian(objective: Objective, lanes: Lanes) -> bool:
    """Whether factoring the whole Hessian pays from the first step on."""
    rows, size = objective.design.n_rows, objective.size
    if objective.has_prior or objective.sums == "hessian":
        return True
    if not objective.can_factor_hessian(lanes.sharing > 1):
        return False
    if objective.terms or not objective.convex:
        # Without the Hessian, the preconditioner knows only a penalty's diagonal.
        is_cheap = plan.checks_with_hessian(lanes.sharing * objective.work, size)
        if objective.terms and objective.smooth and is_cheap and size <= plan.QUICK_FACTOR:
            return True
        return plan.hessian_beats_products(lanes.sharing * rows, size) or plan.takes_newton_steps(
            rows, size
        )
    if objective.sums == "moments":
        return False
    if objective.smooth:
        return plan.takes_newton_steps(rows, size, lanes.sharing, objective.dtype == np.float64)
    # With more coefficients in play than a quarter of the rows, the factor is often singular.
    return 4 * size <= rows and plan.hessian_beats_products(lanes.sharing * rows, size)


def default_solver(objective: Objective, has_hessian: bool) -> Solver:
    if objective.prox_term is not None:
        return ProximalNewton()
    if not objective.smooth:
        return ActiveSet()
    # Where the factor is not quite the Hessian's, the difference has to be learnt.
    is_exact = has_hessian and objective.convex and objective.centre.rows is None
    return Newton() if is_exact else PreconditionedLBFGS()


def summing_hessian(objective: Objective) -> Objective:
    """Have each pass sum the Hessian, so an active set's many products need not each be a pass."""
    applies = (
        objective.is_elastic_net and not objective.smooth and objective.design.matrix.has_blocks
    )
    return replace(objective, sums="hessian") if applies else objective


def matrix_free(objective: Objective, lanes: int = 1) -> Builder:
    design = objective.design
    has_basis = design.matrix.has_blocks and plan.shares_a_basis(design.n_rows, design.width)
    if has_basis and objective.smooth and not objective.terms:
        return shared(objective, lanes)
    return diagonal(objective)


def factors_each_class(objective: Objective, lanes: Lanes) -> bool:
    design = objective.design
    by_rows = design.matrix.has_blocks and objective.model._has_row_hessians
    fits = plan.factors_each_class(design.n_rows, design.width, objective.size)
    return by_rows and fits and lanes.sharing == 1 and not objective.terms


def builder_for(objective: Objective, solver: Solver) -> Builder:
    """The preconditioner that a solver of the user's choice asks for."""
    kinds = {"cholesky": exact, "qr": orthogonal, "diagonal": diagonal, "none": matrix_free}
    return kinds[solver.hessian](objective)
