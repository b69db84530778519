"""When a plain call on a CPU compiles."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Literal, cast, get_args

Mode = Literal["auto", "always", "never"]

_VARIABLE = "JAXLOGIT_COMPILE_MODE"
_chosen: ContextVar[Mode] = ContextVar("compile_mode")


def compile_mode(mode: Mode) -> AbstractContextManager[None]:
    """A context manager that says when the calling thread's calls on a CPU compile, outside `jit`.

    The default is the environment's `JAXLOGIT_COMPILE_MODE`, or else "auto". Under "always" and
    "never", earlier calls make no difference to a result. Under "auto" they can change its
    rounding.

    Args:
        mode: "auto" starts in NumPy, and compiles what has done enough work to repay that.
            "always" compiles at once. "never" compiles only single operations that NumPy lacks.

    >>> with compile_mode("never"):
    ...     bool(fit([[0.0], [1.0], [2.0], [3.0]], [0, 1, 0, 1]).converged)
    True
    """
    return _choosing(_checked(mode, "`mode`"))


@contextmanager
def _choosing(mode: Mode) -> Iterator[None]:
    before = _chosen.set(mode)
    try:
        yield
    finally:
        _chosen.reset(before)


def current_mode() -> Mode:
    return _chosen.get(None) or _checked(os.environ.get(_VARIABLE) or "auto", _VARIABLE)


def _checked(mode: object, name: str) -> Mode:
    if not (isinstance(mode, str) and mode in get_args(Mode)):
        raise ValueError(f"{name} must be 'auto', 'always' or 'never', not {mode!r}.")
    return cast(Mode, mode)
