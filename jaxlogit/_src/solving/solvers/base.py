"""What the driver asks of a solver, and what a solver may ask of a problem."""

from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution.pytrees import Pytree
from jaxlogit._src.numerics.linear_cg import Operator
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solving.curvature.base import Preconditioner

Need = Literal["smooth", "rows", "dense X", "one device", "few parameters", "no penalty"]
ANOTHER_STATE = (
    "`init.solver_state` is of another optimizer, or of parameters of another shape. Pass the "
    "solver of that fit, or start afresh from `init=result.params`."
)


class Problem(Protocol):
    """What a solver is given to minimize, over one array of parameters, `theta`."""

    @property
    def convex(self) -> bool: ...

    @property
    def work(self) -> int: ...

    def evaluate(self, theta: Array) -> Point:
        """The objective and its gradient: one pass over the data."""

    def hessian(self, point: Point) -> Operator:
        """A function that multiplies by the Hessian, with the loss's curvature made positive."""

    def params(self, theta: Array) -> PyTree:
        """The parameters in the form in which the result will have them."""

    def as_tree(self, theta: Array) -> PyTree: ...

    def from_tree(self, tree: PyTree) -> Array: ...


class Step(NamedTuple):
    """What `Solver.step` returns."""

    point: Point
    state: PyTree
    moved: Array | np.bool_ | bool = np.True_
    """False if the solver found no way forward."""


class Solver(Pytree):
    """The base class of solvers. Yours is a frozen dataclass that gives `step`, in JAX.

    The library runs the loop, decides when the problem is solved, and supplies the derivative.
    Fields that hold floats are traced, so they can be mapped.

    >>> from dataclasses import dataclass
    >>> @dataclass(frozen=True)
    ... class Damped(Solver):
    ...     share: float
    ...     def step(self, problem, point, state, preconditioner):
    ...         move = self.share * preconditioner.solve(point.gradient)
    ...         return Step(problem.evaluate(point.theta - move), state)
    >>> bool(fit([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1], solver=Damped(0.5)).converged)
    True
    """

    hessian: ClassVar[Literal["cholesky", "qr", "diagonal", "none"]] = "none"
    """The factorization that the driver renews before every step, if any."""
    has_learning_rate: ClassVar[bool] = False
    """Such a solver starts from zeros, on the user's own parameters, and need not descend."""

    @property
    def name(self) -> str:
        """The solver's name in error messages."""
        return type(self).__name__

    @property
    def needs(self) -> set[Need]:
        """What the solver requires of a problem. One that lacks any of these is refused."""
        return {"smooth"}

    @property
    def default_max_iter(self) -> int:
        """The limit on iterations in a fit that is given no `max_iter`."""
        return 5000

    def init(self, problem: Problem, point: Point) -> PyTree:
        """The first `state`: a pytree of arrays, which each step must keep in shape."""
        return ()

    def step(
        self, problem: Problem, point: Point, state: PyTree, preconditioner: Preconditioner
    ) -> Step:
        """One iteration. The new point must come from `problem.evaluate`."""
        raise NotImplementedError

    def valid(self) -> Any:
        """Whether its traced settings can be used."""
        return np.True_

    def _work(self, problem: Problem) -> int:
        """About what a step costs, in products."""
        return problem.work

    def _can_go_on(self, point: Point) -> Array:
        """Whether `point` is usable. If not, the start is invalid or the search has diverged."""
        return point.finite


def first_state(solver: Solver, problem: Problem, point: Point, resumed: PyTree) -> PyTree:
    """The state to start from: a fresh one, or the one that an earlier fit has left."""
    fresh = solver.init(problem, point)
    if resumed is None:
        return fresh
    if _outline(resumed) != _outline(fresh):
        raise ValueError(ANOTHER_STATE)
    return jax.tree.map(lambda a, like: a.astype(jax.typeof(like).dtype), resumed, fresh)


def _outline(tree: PyTree) -> tuple[PyTreeDef, list[tuple[int, ...]]]:
    return jax.tree.structure(tree), [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def check_step(solver: Solver, step: object, point: Point, state: PyTree) -> None:
    """Refuse a malformed step. JAX's loop would too, but without saying whose mistake it is."""
    if not (isinstance(step, Step) and _outline(step.point) == _outline(point)):
        raise TypeError(f"`{solver.name}.step` must return `Step(problem.evaluate(theta), state)`.")
    if _outline(step.state) != _outline(state):
        raise TypeError(
            f"`{solver.name}.step` returns a state of another form than `{solver.name}.init` does: "
            f"{_outline(step.state)} for {_outline(state)}. Give both the same arrays and shapes."
        )
