"""What every kind of preconditioner offers."""

from collections.abc import Callable

from jax import Array

from jaxlogit._src.numerics.arrays import inner
from jaxlogit._src.problem.objective import Point


class Preconditioner:
    """An approximation `M` of the Hessian at one point: a frozen dataclass and a pytree."""

    def solve(self, r: Array) -> Array:
        """`M^-1 r`."""
        raise NotImplementedError

    def by_columns(self, r: Array) -> Array:
        """`solve` from the columns' means and spreads alone, for solvers that learn the rest."""
        return self.solve(r)

    def within(self, open: Array | None) -> "Preconditioner":
        """The preconditioner restricted to the `open` parameters, if this kind can be."""
        return self

    def _diagonal(self, shape: tuple[int, ...]) -> Array:
        """The diagonal of `M`. Only the kinds that serve a penalty with a prox need give it."""
        raise NotImplementedError


Builder = Callable[[Point], Preconditioner]


def likely_gap(gradient: Array, preconditioner: Preconditioner) -> Array:
    """What a Newton step would gain, if the preconditioner were the Hessian."""
    return inner(gradient, preconditioner.solve(gradient)) / 2
