"""Warnings that point at the user's own line, in the terms of the function that was called."""

import inspect
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any

_OWN_CODE = os.path.join(Path(__file__).parents[3], ""), inspect.getfile(contextmanager)
"""The package, and the wrappers that the decorators below put around its functions."""
_SUBSTITUTES: ContextVar[Mapping[type[Warning], type[Warning]]] = ContextVar("substitutes")
_OFFERED = ContextVar[tuple[str, ...]](
    "offered", default=("l2", "intercept_l2", "firth", "tol", "x64")
)
"""The remedies that not every entry point takes. By default they are those of `fit`."""
_REFERENCES: ContextVar[Mapping[str, str]] = ContextVar("references")


def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def substituting(categories: Mapping[type[Warning], type[Warning]]) -> Iterator[None]:
    """Warn with other classes. Unlike catching and warning again, this is safe in threads."""
    yield from _setting(_SUBSTITUTES, categories)


@contextmanager
def offering(*remedies: str) -> Iterator[None]:
    """Advise only these remedies, for an entry point that takes other options than `fit`."""
    yield from _setting(_OFFERED, remedies)


def offered(**advice: str) -> list[str]:
    """The advice for those remedies that the user's call takes. Empty advice is dropped."""
    return [text for remedy, text in advice.items() if text and remedy in _OFFERED.get()]


@contextmanager
def naming_references(levels: Mapping[str, str]) -> Iterator[None]:
    """Give the name of each factor's reference level, by the name of its first column."""
    yield from _setting(_REFERENCES, levels)


def reference_level(column: str) -> str | None:
    return _REFERENCES.get({}).get(column)


def users_frame() -> tuple[FrameType | None, int]:
    """The innermost frame outside this package, and its `stacklevel` as the caller sees it."""
    level, frame = 0, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_OWN_CODE):
        level, frame = level + 1, frame.f_back
    return frame, level


def warn(message: str, category: type[Warning]) -> None:
    # From Python 3.12, `warnings.warn` finds the level itself if given `skip_file_prefixes`.
    category = _SUBSTITUTES.get({}).get(category, category)
    warnings.warn(message, category, stacklevel=users_frame()[1])
