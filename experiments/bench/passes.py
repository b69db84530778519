"""Counts how often a call reads X, by compiling it again with a counter on each product."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import jax

from jaxlogit._src.design.design import Design

READERS = ("sweep", "times", "moments", "gram", "squared_lengths")
"""The passes of the solvers that the benchmark times, but for softmax's coupled Hessian."""


def count_passes(call: Callable[[], Any], shape: tuple[int, ...]) -> float:
    """The cells that passes read, over those of an X of this shape.

    A sample of rows or of columns counts as its share, and lanes that share a pass count once.
    """
    cells: list[int] = []
    depth = 0

    def counting(method: Callable[..., Any]) -> Callable[..., Any]:
        def counted(design: Design, *arguments: Any) -> Any:
            nonlocal depth
            size = design.shape[0] * design.shape[1]
            if not depth:
                jax.debug.callback(lambda: cells.append(size))
            depth += 1
            try:
                return method(design, *arguments)
            finally:
                depth -= 1

        return counted

    with ExitStack() as stack:
        jax.clear_caches()
        stack.callback(jax.clear_caches)
        for name in READERS:
            stack.enter_context(patch.object(Design, name, counting(getattr(Design, name))))
        jax.block_until_ready(call())
        jax.effects_barrier()
    return sum(cells) / (shape[0] * shape[1])
