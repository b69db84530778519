"""What a penalty is, beside the `l2` and `l1` that every fit has."""

from typing import Any, ClassVar

import numpy as np
from jax import Array

from jaxlogit._src.execution.pytrees import Pytree


class Penalty(Pytree):
    """The base class of `penalty=`. Yours is a frozen dataclass that gives `value`.

    If that has kinks or is a constraint, give `prox` too. Both are JAX functions of `coef`, which
    is `(d,)`, or `(d, k)` for `k` classes. Fields that hold floats are traced, so they can be
    mapped and differentiated.

    >>> from dataclasses import dataclass
    >>> @dataclass(frozen=True)
    ... class Towards(Penalty):
    ...     centre: float
    ...     def value(self, coef):
    ...         return 100 * ((coef - self.centre) ** 2).sum()
    >>> result = fit([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1], penalty=Towards(0.5))
    >>> round(float(result.params.coef[0]), 2)
    0.5
    """

    convex: ClassVar[bool] = False
    """Whether it is known to be convex. If not, a fit also looks for negative curvature."""
    quadratic: ClassVar[bool] = False
    """Whether its Hessian is the same everywhere, so that it can leave a direction free."""
    follows_l1: ClassVar[bool] = False
    """Whether its prox, applied after L1's, is the prox of their sum."""

    def value(self, coef: Array) -> Array:
        """A scalar, which is added to the objective."""
        raise NotImplementedError

    def prox(self, coef: Array, step: Array) -> Array:
        """The `x` that minimizes `step * value(x) + sum((x - coef)**2) / 2`."""
        raise NotImplementedError

    def blocks(self) -> np.ndarray | None:
        """If it is a sum over blocks of features, each feature's block, numbered from 0.

        `prox` then gets a `step` for each row of `coef`, which is the same within a block. That
        makes the fit indifferent to the blocks' units.
        """
        return None

    def check(self, features: int) -> None:
        """Raise if it does not suit this many features, or if its concrete fields are invalid."""

    def valid(self) -> Any:
        """Whether its traced fields can be used."""
        return np.True_

    def grid(self) -> "list[Penalty] | None":
        """If it stands for several penalties of a sweep, each of them."""
        return None

    @property
    def smooth(self) -> bool:
        """Whether it has no `prox`, and so is solved by its gradient."""
        return type(self).prox is Penalty.prox
