"""The solver and the stand-in for the Hessian that the plan's choices name."""

from typing import Any, NamedTuple

from jaxlogit._src.curvature.base import Builder
from jaxlogit._src.curvature.diagonal import diagonal
from jaxlogit._src.curvature.exact import exact
from jaxlogit._src.curvature.factored import by_class
from jaxlogit._src.curvature.orthogonal import orthogonal
from jaxlogit._src.curvature.shared import shared
from jaxlogit._src.execution import plan
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.solvers.active_set import ActiveSet
from jaxlogit._src.solvers.base import Solver
from jaxlogit._src.solvers.lbfgs import PreconditionedLBFGS
from jaxlogit._src.solvers.newton import Newton
from jaxlogit._src.solvers.proximal_newton import ProximalNewton


class Method(NamedTuple):
    solver: Solver
    build: Builder
    first_round: int = 2
    fallback: Builder | None = None
    """The Hessian itself, for when `build` proves too slow."""
    is_newton: bool = False
    """Whether `build` is that already."""


def _matrix_free(objective: Objective) -> Builder:
    design = objective.design
    has_basis = design.matrix.has_blocks and plan.shares_a_basis(design.n_rows, design.width)
    has_basis = has_basis and not objective.terms
    return shared(objective) if has_basis else diagonal(objective)


def choose_method(
    objective: Objective, solver: Solver | None, lanes_share_X: bool, hard: bool = False
) -> Method:
    """A problem that is known to be `hard` gets the Hessian itself, if that is within reach."""
    if solver is not None:
        kinds: Any = {"cholesky": exact, "qr": orthogonal, "none": _matrix_free}
        kinds["diagonal"] = diagonal
        return Method(solver, kinds[solver.hessian](objective))
    if objective.has_prior:
        # A prior's own curvature is not in the information matrix, and has to be learnt.
        return Method(PreconditionedLBFGS(), exact(objective))
    smooth, choice = objective.penalty.smooth, objective.default_method(lanes_share_X)
    whole = exact(objective, lanes_share_X) if objective.can_factor_hessian(lanes_share_X) else None
    at_once = choice.hessian == "factored"
    if objective.prox_term is not None:
        factors = whole is not None and (at_once or hard)
        return Method(ProximalNewton(), whole if whole and factors else diagonal(objective))
    if not smooth:
        narrow = plan.factors_each_face(objective.design.n_rows, objective.size)
        at_once = narrow and objective.sums == "hessian"
    if at_once or (hard and whole):
        build = whole or exact(objective)
        if smooth and not (objective.convex and objective.centre.rows is None):
            # The factor is then not quite the Hessian's, and the difference has to be learnt.
            return Method(PreconditionedLBFGS(), build)
        return Method(Newton() if smooth else ActiveSet(), build, is_newton=True)
    if not smooth:
        return Method(ActiveSet(), diagonal(objective), fallback=whole)
    if choice.hessian == "by_class":
        build = by_class(objective, choice.sample)
    else:
        build = _matrix_free(objective)
    return Method(PreconditionedLBFGS(), build, choice.first_round, whole)
