"""The switch from a cheap stand-in to the Hessian itself, lane by lane."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from jaxlogit._src.curvature.base import Builder, Preconditioner
from jaxlogit._src.curvature.exact import WholeHessian
from jaxlogit._src.execution.control import only_if, placeholder, select, surely
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.objective import Point


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Either(Preconditioner):
    """A cheap stand-in, or in the lanes for which that has proved too slow, the Hessian itself."""

    cheap: Preconditioner
    whole: Preconditioner
    exact: Any

    @classmethod
    def of(cls, cheap: Builder, whole: Builder, point: Point, exact: Any) -> Preconditioner:
        if surely(exact) or surely(~exact):
            return whole(point) if surely(exact) else cheap(point)
        return cls(cheap(point), _if_exact(exact, whole, point), exact)

    def _chosen(self, use: Callable[[Preconditioner], Array]) -> Array:
        return select(self.exact, use(self.whole), use(self.cheap))

    def solve(self, r: Array) -> Array:
        return self._chosen(lambda one: one.solve(r))

    def bound(self, r: Array) -> Array:
        return self._chosen(lambda one: one.bound(r))

    def within(self, open: Array | None) -> Preconditioner:
        if not isinstance(self.whole, WholeHessian):
            return self
        whole = _if_exact(self.exact, self.whole.within, open)
        return Either(self.cheap.within(open), whole, self.exact)


def _if_exact(exact: Any, make: Callable[[Any], Preconditioner], operand: Any) -> Preconditioner:
    if xp.on_host:
        return make(operand)
    return only_if(exact, make, operand, placeholder(make, operand))
