"""Holds this checkout's first and compiled calls against those of another revision of jaxlogit.

The other revision's process imports `calls` and the recipe's module, so neither may import anything
of jaxlogit's but its public names.
"""

from __future__ import annotations

from pathlib import Path

from experiments.bench import fresh
from experiments.bench.calls import Recipe, time_calls
from experiments.bench.records import Ratio, VersusBaseline

# The most that a figure may be, over the baseline's.
MAX_OVERHEAD = 0.2  # a plain call can choose what to compile, having seen the data
MAX_TRANSFORMED_OVERHEAD = 0.5  # under the user's jit, vmap or grad, all of it must be traced
MAX_COMPILED = 1.0  # a quicker first call is not to be paid for by the later ones


def compare(recipe: Recipe, baseline: Path, budget: float, *, transformed: bool) -> VersusBaseline:
    # Another revision's results need not unpickle here.
    ours, theirs = (
        time_calls(recipe, budget, checkout=checkout, keep_results=False)[0]
        for checkout in (fresh.ROOT, baseline)
    )
    most = MAX_TRANSFORMED_OVERHEAD if transformed else MAX_OVERHEAD
    return VersusBaseline(
        overhead=Ratio.of(
            ours.first_call - ours.compiled, theirs.first_call - theirs.compiled, most
        ),
        compiled=Ratio.of(ours.compiled, theirs.compiled, MAX_COMPILED),
    )
