"""The one clock for every contender."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

SHORT_SECONDS = 0.3


def time_once(call: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def best_time(call: Callable[[], T], budget: float) -> tuple[float, T]:
    """The shortest of the calls that start within `budget` seconds, and a result.

    Other work on the machine can only add time, so the shortest is the most repeatable. A short
    call runs at least twice, so that a cold start or one hiccup does not decide its time.
    """
    deadline = time.perf_counter() + budget
    times = []
    while True:
        seconds, result = time_once(call)
        times.append(seconds)
        if time.perf_counter() >= deadline and (len(times) > 1 or times[0] > SHORT_SECONDS):
            return min(times), result
