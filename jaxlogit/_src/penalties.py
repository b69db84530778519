"""The penalties of the objective."""

from typing import NamedTuple

from jax import Array

from jaxlogit._src.arrays import along_rows, inner


class Penalty(NamedTuple):
    """One strength for each row of the coefficients that it applies to."""

    l2: Array

    def value(self, coef: Array) -> Array:
        return inner(self.hessian_times(coef), coef) / 2

    def hessian_times(self, direction: Array) -> Array:
        return along_rows(self.l2, direction) * direction

    @property
    def free(self) -> Array:
        """The rows that nothing holds back."""
        return self.l2 == 0
