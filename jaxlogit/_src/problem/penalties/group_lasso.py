"""The group lasso (Yuan and Lin, Journal of the Royal Statistical Society B 68, 2006)."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.execution.running import is_concrete, is_readable
from jaxlogit._src.numerics.arrays import along_rows, divide, pick
from jaxlogit._src.problem.penalties.base import Penalty


@dataclass(frozen=True, eq=False)
class GroupLasso(Penalty):
    """`strength * sum(sqrt(size of g) * norm(coef[g]))`, which zeroes whole groups of features.

    Args:
        strength: A number. In `path` and `cross_validate`, also a grid of them, or "auto".
        groups: A label for each feature. With several classes, a group spans them all, and its
            size is still its number of features.

    >>> X, y = [[0.0, 1, 0], [1, 0, 0.1], [2, 1, 0], [3, 2, 0], [1, 1, 0]], [0, 1, 0, 1, 0]
    >>> result = fit(X, y, penalty=GroupLasso(0.05, ["dose", "dose", "site"]))
    >>> (result.params.coef != 0).tolist()
    [True, True, False]
    """

    strength: Any = field(metadata={"static": False})
    groups: Any = field(metadata={"static": True})

    convex = follows_l1 = True

    def __post_init__(self) -> None:
        if not is_concrete(self.groups):
            raise TypeError("`groups` shapes the program, so it cannot be traced. Close over it.")
        labels = np.asarray(self.groups)
        if labels.ndim != 1 or any(label is None or label != label for label in labels.tolist()):
            raise ValueError("`groups` must be one label for each feature, with none missing.")
        if hasattr(self.strength, "iloc") and self.strength.index.dtype.kind not in "iuf":
            raise ValueError(
                "`strength` is a series with names, but all groups share one strength. For a grid "
                "of them, pass `strength.to_numpy()`."
            )
        if hasattr(self.groups, "iloc"):
            object.__setattr__(self, "_features", tuple(self.groups.index))
        # JAX keeps one copy of a NumPy constant for both precisions, and int32 suits both.
        codes = np.unique(labels, return_inverse=True)[1].astype(np.int32)
        object.__setattr__(self, "groups", codes)
        if isinstance(self.strength, list | tuple):
            library = np if is_concrete(self.strength) else jnp
            object.__setattr__(self, "strength", library.asarray(self.strength, float))

    @property
    def sizes(self) -> Any:
        """The number of features in each group."""
        return np.bincount(self.groups).astype(np.int32)

    def relative_norms(self, coef: Array) -> Array:
        """Each group's norm, over the root of its size."""
        sizes = self.sizes.astype(coef.dtype)
        squares = jnp.square(coef).reshape(len(coef), -1).sum(axis=1)
        means = jax.ops.segment_sum(squares, self.groups, len(sizes)) / sizes
        # The root has no derivative at zero, where 0 is a subgradient.
        return jnp.where(means > 0, jnp.sqrt(jnp.where(means > 0, means, 1)), 0)

    def value(self, coef: Array) -> Array:
        return self.strength * jnp.sum(self.sizes.astype(coef.dtype) * self.relative_norms(coef))

    def prox(self, coef: Array, step: Array) -> Array:
        norms = along_rows(self.relative_norms(coef)[self.groups], coef)
        reach = step * self.strength
        return coef * jnp.where(norms >= reach, 1 - divide(reach, norms), 0)

    def blocks(self) -> np.ndarray:
        return self.groups

    def restricted(self, features: Array, factor: Array) -> "GroupLasso":
        """`factor` times this penalty, on some `features`, where all the others are zero."""
        groups, places = pick(self.groups, features), jnp.arange(len(features), dtype=np.int32)
        # A group takes the number of its first place, so there are no more groups than places.
        firsts = jax.ops.segment_min(places, groups, len(self.sizes))
        return _Restricted(factor * self.strength, firsts[groups], pick(self.sizes, groups))

    def valid(self) -> Any:
        return (self.strength >= 0) & (self.strength < np.inf)

    def grid(self) -> list[Penalty] | None:
        if np.ndim(self.strength) != 1:
            return None
        strengths = np.asarray(self.strength) if is_concrete(self.strength) else self.strength
        return [replace(self, strength=strength) for strength in strengths]

    def check(self, features: int) -> None:
        if len(self.groups) != features:
            raise ValueError(
                f"`groups` has {len(self.groups)} labels, but `X` has {features} columns. Give one "
                "for each column, and none for the intercept."
            )
        if np.ndim(self.strength):
            raise ValueError("`strength` must be one number. To try several, use `jaxlogit.path`.")
        if is_readable(self.strength) and not 0 <= np.asarray(self.strength) < np.inf:
            raise ValueError(f"`strength` is {self.strength}. Use a finite value, zero or more.")


@dataclass(frozen=True, eq=False)
class _Restricted(GroupLasso):
    """The group lasso on a working set, whose groups are known only when the program runs."""

    groups: Array = field(metadata={"static": False})
    whole_sizes: Array = field(metadata={"static": False})

    def __post_init__(self) -> None:
        pass

    @property
    def sizes(self) -> Array:
        return self.whole_sizes
