"""Counts how often a call reads X, by compiling it again with a counter on each product."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import jax

from jaxlogit._src.design.design import Design
from jaxlogit._src.optimum import exact_faces, shortcut
from jaxlogit._src.problem.objective import Objective


def _cells(design: Design) -> int:
    return design.shape[0] * design.shape[1]


# Each method that reads X, and the cells that it reads, or None for all of them.
READERS: list[tuple[type, str, Callable[[Any], int | None]]] = [
    *((Design, name, _cells) for name in ("sweep", "times", "moments", "gram", "squared_lengths")),
    (Objective, "evaluate", lambda objective: _cells(objective.design)),
    (shortcut._Table, "newton_system", lambda _: None),
    *(
        (exact_faces._Lasso, name, lambda lasso: lasso.columns.size)
        for name in ("rows_at", "gradient")
    ),
]


def count_passes(call: Callable[[], Any], shape: tuple[int, ...]) -> float:
    """The cells that passes read, over those of an X of this shape.

    A sample of rows or of columns counts as its share, and lanes that share a pass count once.
    """
    cells: list[int] = []
    depth = 0

    def counting(
        method: Callable[..., Any], read: Callable[[Any], int | None]
    ) -> Callable[..., Any]:
        def counted(owner: Any, *arguments: Any) -> Any:
            nonlocal depth
            size = shape[0] * shape[1] if (part := read(owner)) is None else part
            if not depth:
                jax.debug.callback(lambda: cells.append(size))
            depth += 1
            try:
                return method(owner, *arguments)
            finally:
                depth -= 1

        return counted

    with ExitStack() as stack:
        jax.clear_caches()
        stack.callback(jax.clear_caches)
        for owner, name, read in READERS:
            stack.enter_context(patch.object(owner, name, counting(getattr(owner, name), read)))
        jax.block_until_ready(call())
        jax.effects_barrier()
    return sum(cells) / (shape[0] * shape[1])
