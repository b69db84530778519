"""Times a JAX call on resident arrays: the first, which compiles, and then warm."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from scipy.sparse import issparse

from experiments.bench.timing import best_time, time_once


class Call(NamedTuple):
    function: Callable[..., Any]
    arrays: tuple[Any, ...]  # its arguments, X first

    def resident(self) -> Call:
        """A sparse X stays in SciPy's form, so every time includes its conversion."""
        if issparse(self.arrays[0]):
            return self
        return Call(self.function, jax.block_until_ready(jax.device_put(self.arrays)))

    def first_time(self) -> float:
        jax.clear_caches()  # so that it owes nothing to earlier work
        return time_once(lambda: jax.block_until_ready(self.function(*self.arrays)))[0]

    def warm_time(self, budget: float) -> tuple[float, Any]:
        return warm_time(partial(self.function, *self.arrays), budget)


def warm_time(call: Callable[[], Any], budget: float) -> tuple[float, Any]:
    jax.block_until_ready(call())  # whatever is left to compile
    return best_time(lambda: jax.block_until_ready(call()), budget)
