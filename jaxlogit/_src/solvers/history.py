"""What a search records of each iteration."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxlogit._src.execution.kernels import Found, kernel
from jaxlogit._src.execution.manual_axes import call_user
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.solvers.base import Problem

PARAMS = object()
"""As the `history` option, it records the parameters themselves."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Recorder:
    history: Any = False
    """True for the objective, or a function of the parameters."""

    @property
    def calls_user_code(self) -> bool:
        return callable(self.history)

    def entry(self, problem: Problem, theta: Array, value: Array) -> Any:
        if isinstance(self.history, bool):
            return value if self.history else None
        params = problem.params(theta)
        return params if self.history is PARAMS else self.apply(params)

    def apply(self, params: Any) -> Any:
        return _apply(self, params).sums


@kernel
def _apply(recorder: Recorder, params: Any) -> Found:
    """As constant floats, which can be padded with NaN."""
    entry = call_user(recorder.history, params)
    return Found(sums=xp.stop_gradient(jax.tree.map(xp.rounded, entry)))


def begin(entry: Any, length: int) -> Any:
    return write(
        jax.tree.map(lambda a: xp.full((length, *a.shape), np.nan, float), entry), 0, entry
    )


def write(records: Any, index: Any, entry: Any) -> Any:
    return jax.tree.map(lambda whole, part: xp.overwrite(whole, index, part), records, entry)
