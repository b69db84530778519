"""A progress bar, fed by the host's loop or from inside a compiled program."""

from importlib.util import find_spec
from typing import Any

import jax
from jax import Array

from jaxlogit._src.execution.control import range_over_lanes
from jaxlogit._src.execution.namespace import xp


def require_tqdm() -> None:
    if find_spec("tqdm") is None:
        raise ImportError("`progress=True` needs tqdm: run `pip install tqdm`.")


def new_bar(total: int | None, unit: str) -> Any:
    require_tqdm()
    from tqdm.auto import tqdm

    return tqdm(total=total, unit=unit)


class ProgressBar:
    """If it is made while a program is traced, it opens a fresh bar each time that that runs."""

    def __init__(self, total: int | None, unit: str) -> None:
        self._total, self._unit = total, unit
        self._bar: Any = None

    def show(self, count: Any, loss: Array | None = None) -> None:
        _tell(self._update, count, loss)

    def close(self, count: Any) -> None:
        _tell(self._close, count)

    def _update(self, count: Any, loss: Any = None) -> None:
        if self._bar is None:
            self._bar = new_bar(self._total, self._unit)
        if loss is not None:
            self._bar.set_postfix(loss=float(loss), refresh=False)
        self._bar.update(int(count) - self._bar.n)

    def _close(self, count: Any) -> None:
        self._update(count)
        self._bar.close()
        self._bar = None


def _tell(listener: Any, *values: Any) -> None:
    # Pooled over lanes, so that a vmap makes one call and not one a lane.
    pooled = jax.tree.map(lambda a: range_over_lanes(a, a)[1], values)
    listener(*pooled) if xp.on_host else jax.debug.callback(listener, *pooled)
