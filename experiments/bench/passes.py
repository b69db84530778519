"""Counts how often a call reads X, by compiling it again with a counter on each product."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import jax

from jaxlogit._src.design import dense
from jaxlogit._src.design.dense import Design
from jaxlogit._src.design.sparse import SparseMatrix

# Every read of X goes through one of these functions. With each is the matrix that it reads.
READERS: list[tuple[object, str, Callable[..., Any]]] = [
    (dense, "sum_rows", lambda _, block: block),
    (Design, "_features", lambda _, block: block),
    (Design, "squared_lengths", lambda design, _: design.X),
    (SparseMatrix, "times", lambda matrix, _: matrix),
    (SparseMatrix, "pull", lambda matrix, _: matrix),
]


def count_passes(call: Callable[[], Any], shape: tuple[int, ...]) -> float:
    """The cells that products read, over those of an X of this shape.

    A sample of rows counts as its share, and lanes that share a product count once.
    """
    cells: list[int] = []

    def counting(method: Callable[..., Any], matrix: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: Any) -> Any:
            size = math.prod(matrix(*arguments).shape)
            jax.debug.callback(lambda: cells.append(size))
            return method(*arguments)

        return counted

    with ExitStack() as stack:
        jax.clear_caches()
        stack.callback(jax.clear_caches)
        for owner, name, matrix in READERS:
            stack.enter_context(patch.object(owner, name, counting(getattr(owner, name), matrix)))
        jax.block_until_ready(call())
        jax.effects_barrier()
    return sum(cells) / math.prod(shape)
