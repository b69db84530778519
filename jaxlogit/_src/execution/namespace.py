"""`xp`, the array functions of whichever way of running is under way on this thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from jaxlogit._src.execution import with_jax


class _Namespace(threading.local):
    module: ModuleType = with_jax
    active: Any = None
    """On the host, in a `vmap`: which lanes the current loop or branch is run for."""
    home: Any = None
    """On the host: where arrays are put, or None for the default device."""

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.module, name)
        setattr(self, name, value)
        return value


xp: Any = _Namespace()


@contextmanager
def using(module: ModuleType, active: Any = None) -> Iterator[None]:
    state = vars(xp)
    saved = state.copy()
    try:
        state.clear()
        state.update(module=module, active=active, home=saved.get("home"))
        yield
    finally:
        state.clear()
        state.update(saved)
