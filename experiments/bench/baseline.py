"""Holds this checkout's first and warm calls against those of another revision of jaxlogit.

The other revision's process imports this module and the recipe's, so neither may import anything
of jaxlogit's but its public names.
"""

from __future__ import annotations

import compileall
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax

from experiments.bench import fresh
from experiments.bench.calls import Call
from experiments.bench.records import Ratio, VersusBaseline

# The most that a figure may be, over the baseline's.
MAX_OVERHEAD = 0.2  # a plain call can choose what to compile, having seen the data
MAX_TRANSFORMED_OVERHEAD = 0.5  # under the user's jit, vmap or grad, all of it must be traced
MAX_WARM = 1.0  # a quicker first call is not to be paid for by the later ones

Recipe = Callable[[], Call]  # it pickles, so that each revision builds the call for itself


def compare(recipe: Recipe, baseline: Path, budget: float, *, transformed: bool) -> VersusBaseline:
    (our_first, our_warm), (first, warm) = (
        _time_checkout(checkout, recipe, budget) for checkout in (fresh.ROOT, baseline)
    )
    most = MAX_TRANSFORMED_OVERHEAD if transformed else MAX_OVERHEAD
    return VersusBaseline(
        overhead=Ratio.of(our_first - our_warm, first - warm, most),
        warm=Ratio.of(our_warm, warm, MAX_WARM),
    )


def _time_checkout(checkout: Path, recipe: Recipe, budget: float) -> tuple[float, float]:
    # Or a module that the first call imports would be compiled to bytecode on the clock.
    compileall.compile_dir(checkout / "jaxlogit", quiet=2)
    return fresh.run(partial(_first_and_warm, recipe, budget), checkout=checkout)[1]


def _first_and_warm(recipe: Recipe, budget: float) -> tuple[float, float]:
    jax.devices()  # starts the backend, which a sparse X would leave to the first call
    call = recipe().resident()
    return call.first_time(), call.warm_time(budget)[0]
