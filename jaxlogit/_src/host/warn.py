"""Warnings that point at the user's own line."""

import inspect
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[2])


def warn(message: str, category: type[Warning]) -> None:
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
