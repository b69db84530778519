"""Warnings that point at the user's own line."""

import inspect
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_PACKAGE = os.path.join(Path(__file__).parents[2], "")
_SUBSTITUTES: ContextVar[Mapping[type[Warning], type[Warning]]] = ContextVar("substitutes")


@contextmanager
def substituting(categories: Mapping[type[Warning], type[Warning]]) -> Iterator[None]:
    """Warn with other classes. Unlike catching and warning again, this is safe in threads."""
    token = _SUBSTITUTES.set(categories)
    try:
        yield
    finally:
        _SUBSTITUTES.reset(token)


def warn(message: str, category: type[Warning]) -> None:
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, _SUBSTITUTES.get({}).get(category, category), stacklevel=level)
