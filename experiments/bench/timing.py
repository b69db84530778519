"""The one clock for every contender."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def best_time(call: Callable[[], T], budget: float = 0.0) -> tuple[float, T]:
    """The shortest of the calls that start within `budget` seconds (at least one), and a result.

    Other work on the machine can only add time, so the shortest is the most repeatable.
    """
    deadline = time.perf_counter() + budget
    shortest = float("inf")
    while True:
        start = time.perf_counter()
        result = call()
        end = time.perf_counter()
        shortest = min(shortest, end - start)
        if end >= deadline:
            return shortest, result
