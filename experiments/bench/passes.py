"""Counts how often a call reads X, by compiling it again with a counter on each product."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import jax

import jaxlogit as jl
from jaxlogit._src.execution import programs
from jaxlogit._src.numerics.matrices.columns import Columns
from jaxlogit._src.numerics.matrices.design import Design
from jaxlogit._src.problem.objective import Objective


def _cells(design: Design) -> int:
    return 0 if isinstance(design.matrix, Columns) else design.shape[0] * design.shape[1]


# Each method that reads X, and the cells that it reads.
READERS: list[tuple[type, str, Callable[[Any], int]]] = [
    *((Design, name, _cells) for name in ("sweep", "times", "transpose_times", "moments", "gram")),
    (Objective, "evaluate", lambda objective: _cells(objective.design)),
]


def count_passes(call: Callable[[], Any], shape: tuple[int, ...]) -> float:
    """The cells that passes read, over those of an X of this shape.

    A sample of rows counts as its share, and lanes that share a pass count once. A working set of
    columns is a copy, and is not counted.
    """
    cells: list[int] = []
    depth = 0

    def counting(method: Callable[..., Any], read: Callable[[Any], int]) -> Callable[..., Any]:
        def counted(owner: Any, *arguments: Any) -> Any:
            nonlocal depth
            size = min(read(owner), shape[0] * shape[1])  # padding is no part of X
            if not depth:
                jax.debug.callback(lambda: cells.append(size))
            depth += 1
            try:
                return method(owner, *arguments)
            finally:
                depth -= 1

        return counted

    with ExitStack() as stack:
        stack.enter_context(jl.compile_mode("always"))
        jax.clear_caches()
        stack.callback(jax.clear_caches)
        for cache in (programs.PLAIN, programs.LARGE):
            stack.enter_context(patch.object(cache, "_entries", {}))
        for owner, name, read in READERS:
            stack.enter_context(patch.object(owner, name, counting(getattr(owner, name), read)))
        jax.block_until_ready(call())
        jax.effects_barrier()
    return sum(cells) / (shape[0] * shape[1])
