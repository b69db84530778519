"""What a search records of each iteration."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution.manual_axes import call_user
from jaxlogit._src.limits import MAX_RECORDED, MAX_RECORDED_STEPS, check_size
from jaxlogit._src.numerics.arrays import as_float, float_dtype
from jaxlogit._src.solving.solvers.base import Problem


@jax.tree_util.register_static
@dataclass(frozen=True)
class Recorder:
    history: bool | Literal["params"] | Callable[[PyTree], PyTree] = False
    """True for the objective, or a function of the parameters."""
    steps: int = 0
    """The most steps that it has room for."""
    dtype: type[np.floating[Any]] = field(default_factory=float_dtype)
    """The caller's dtype, which such a function must see."""

    @property
    def _calls_user_code(self) -> bool:
        return callable(self.history)

    def entry(self, problem: Problem, theta: Array, value: Array) -> PyTree:
        if isinstance(self.history, bool):
            return value.astype(self.dtype) if self.history else None
        return self.apply(jax.tree.map(lambda a: a.astype(self.dtype), problem.params(theta)))

    def check_room(self, entry: PyTree, fits: int = 1) -> None:
        """Refuse a history that would not fit in memory, with an `entry` for each step and fit."""
        remedy = "Lower `max_iter`, or record less with `history`."
        check_size(self.steps, MAX_RECORDED_STEPS, "steps in `history`", remedy)
        size = fits * self.steps * sum(a.size for a in jax.tree.leaves(entry))
        check_size(size, MAX_RECORDED, "numbers in `history`", remedy)

    def blank(self, entry: PyTree) -> PyTree:
        self.check_room(entry)
        return jax.tree.map(lambda a: jnp.full((self.steps + 1, *a.shape), np.nan, a.dtype), entry)

    def apply(self, params: PyTree) -> PyTree:
        """Apply any user's function. Its results become floats, which can be padded with NaN."""
        if not callable(self.history):
            return params
        with jax.enable_x64(self.dtype == np.float64):
            return jax.tree.map(as_float, call_user(self.history, params))


def write(records: PyTree, index: ArrayLike, entry: PyTree) -> PyTree:
    return jax.tree.map(lambda whole, part: whole.at[index].set(part), records, entry)
