"""What every kind of preconditioner offers."""

from collections.abc import Callable
from dataclasses import dataclass

from jax import Array

from jaxlogit._src.problem.objective import Point

Operator = Callable[[Array], Array]


@dataclass(frozen=True)
class Preconditioner:
    """An approximation `M` of the Hessian at one point."""

    solve: Operator
    """`M^-1 r`."""
    bound: Operator
    """A cautious value of `r @ H^-1 @ r / 2`: the gap that a gradient `r` leaves."""
    rescale: Operator | None = None
    """`solve` from the columns' means and spreads alone, for solvers that learn the rest."""
    restrict: Callable[[Array], "Preconditioner"] | None = None
    squares: Array | None = None
    """The diagonal of the data's Hessian, from kinds that measure it."""
    inflation: Array | float = 0.0
    """The sum of the columns' variance inflation factors, which magnify a gradient's rounding."""

    def within(self, open: Array | None) -> "Preconditioner":
        """For the Hessian of the `open` parameters alone, where this kind can tell."""
        return self if open is None or self.restrict is None else self.restrict(open)

    @property
    def by_columns(self) -> Operator:
        return self.rescale or self.solve


Builder = Callable[[Point], Preconditioner]
