"""Newton's method, in its two classical forms."""

from dataclasses import dataclass

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solving.curvature.base import Preconditioner
from jaxlogit._src.solving.solvers.base import Need, Problem, Solver, Step
from jaxlogit._src.solving.solvers.line_search import line_search


class _SecondOrder(Solver):
    @property
    def needs(self) -> set[Need]:
        return {"smooth", "dense X", "few parameters"}

    @property
    def default_max_iter(self) -> int:
        return 200

    def step(
        self, problem: Problem, point: Point, state: PyTree, preconditioner: Preconditioner
    ) -> Step:
        after, moved = line_search(problem, point, -preconditioner.solve(point.gradient))
        return Step(after, state, moved)


@dataclass(frozen=True)
class Newton(_SecondOrder):
    """Newton's method: `theta <- theta - t * H^-1 @ grad J`, by Cholesky, with a line search.

    Where the Hessian is singular, a column that is a combination of earlier ones is left alone.
    """

    hessian = "cholesky"


@dataclass(frozen=True)
class IRLS(_SecondOrder):
    """Iteratively reweighted least squares, through a QR decomposition of `sqrt(W) @ X`.

    It takes Newton's steps without forming `X.T @ W @ X`, whose condition number is the square
    of the design's. Where the design is singular, it takes the shortest step.
    """

    hessian = "qr"

    @property
    def needs(self) -> set[Need]:
        return super().needs | {"rows", "one device", "no penalty"}
