"""What the driver asks of a solver, and what a solver may ask of a problem."""

from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
from jax import Array

from jaxlogit._src.basics.linear_cg import Operator
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.problem.objective import Point

Need = Literal["smooth", "rows", "dense X", "one device", "few parameters"]


class Problem(Protocol):
    @property
    def convex(self) -> bool: ...

    @property
    def platform(self) -> str | None:
        """Of the device that could run whole steps, if one could."""

    @property
    def work(self) -> int: ...

    def evaluate(self, theta: Array) -> Point: ...

    def hessian(self, point: Point) -> Operator: ...

    def params(self, theta: Array) -> Any: ...

    def as_tree(self, theta: Array) -> Any: ...

    def from_tree(self, tree: Any) -> Array: ...


class Step(NamedTuple):
    point: Point
    state: Any
    moved: Any
    """False if the solver found no way forward."""


class Solver:
    """A frozen dataclass and a pytree: its leaves are traced, and the rest picks the program.

    One with no fields is registered as static. As empty dataclass nodes, two different solvers
    would compare equal in JAX 0.10, and `jit` could run one's program for the other.
    """

    hessian: ClassVar[Literal["cholesky", "qr", "diagonal", "none"]] = "none"
    """The factorization that the driver renews before every step, if any."""
    has_learning_rate: ClassVar[bool] = False
    """Such a solver starts from zeros, on the user's own parameters, and need not descend.

    It takes many cheap steps, so they are always traced, and may call any JAX code.
    """

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def needs(self) -> set[Need]:
        """Of a problem. One that lacks any is refused."""
        return {"smooth"}

    @property
    def default_max_iter(self) -> int:
        return 5000

    def init(self, problem: Problem, point: Point) -> Any:
        return ()

    def step(
        self, problem: Problem, point: Point, state: Any, preconditioner: Preconditioner
    ) -> Step:
        raise NotImplementedError

    def valid(self) -> Any:
        """Whether its traced settings can be used."""
        return np.True_

    @property
    def calls_user_code(self) -> bool:
        """Whether it holds a user's function, which it must call through `call_user`."""
        return False
