"""Times a JAX call: the first and second in a fresh process, and then its compiled steady state."""

from __future__ import annotations

import compileall
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
from scipy.sparse import issparse

import jaxlogit as jl
from experiments.bench import fresh
from experiments.bench.timing import best_time, time_once


class Call(NamedTuple):
    function: Callable[..., Any]
    arrays: tuple[Any, ...]  # its arguments, X first

    def run(self) -> Any:
        return jax.block_until_ready(self.function(*self.arrays))

    def resident(self) -> Call:
        """A sparse X stays in SciPy's form, so every time includes its conversion."""
        if issparse(self.arrays[0]):
            return self
        return Call(self.function, jax.block_until_ready(jax.device_put(self.arrays)))


Recipe = Callable[[], Call]  # it pickles, so that a fresh process builds the call for itself


class Times(NamedTuple):
    """Seconds, as `Measurement` describes them."""

    first_call: float
    second_call: float
    compiled: float
    from_numpy: float


def time_calls(
    recipe: Recipe, budget: float, *, checkout: Path = fresh.ROOT, keep_results: bool = True
) -> tuple[Times, list[Any]]:
    """The times and the result of each, from a process that owes nothing to earlier rows."""
    # Or a module that the first call imports would be compiled to bytecode on the clock.
    compileall.compile_dir(checkout / "jaxlogit", quiet=2)
    return fresh.run(partial(_time_here, recipe, budget, keep_results), checkout=checkout)[1]


def _time_here(recipe: Recipe, budget: float, keep_results: bool) -> tuple[Times, list[Any]]:
    jax.devices()  # starts the backend, which belongs to start-up as the imports do
    call = recipe()
    jax.clear_caches()  # some recipes draw their data with JAX
    seconds, results = zip(
        time_once(call.run),
        time_once(call.run),
        compiled_time(call.resident().run, budget),
        compiled_time(call.run, budget),
        strict=True,
    )
    return Times(*seconds), jax.device_get(list(results)) if keep_results else []


def compiled_time(call: Callable[[], Any], budget: float) -> tuple[float, Any]:
    # A baseline from before `compile_mode` always compiles.
    with getattr(jl, "compile_mode", nullcontext)("always"):
        jax.block_until_ready(call())  # whatever is left to compile
        return best_time(lambda: jax.block_until_ready(call()), budget)
