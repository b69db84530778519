"""A progress bar, fed from inside a compiled program."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, SupportsFloat, SupportsInt

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlogit._src.execution.control import largest_over_lanes

if TYPE_CHECKING:
    from tqdm.auto import tqdm


def require_tqdm() -> None:
    if find_spec("tqdm") is None:
        raise ImportError("`progress=True` needs tqdm: run `pip install tqdm`.")


def new_bar(total: int | None, unit: str) -> "tqdm":
    require_tqdm()
    from tqdm.auto import tqdm

    return tqdm(total=total, unit=unit)


class ProgressBar:
    """A bar that is set up while a program is traced, and opens anew each time that it runs."""

    def __init__(self, total: int | None, unit: str) -> None:
        self._total, self._unit = total, unit
        self._bar: Any = None

    def show(self, count: ArrayLike, loss: Array | None = None) -> None:
        _tell(self._update, count, loss)

    def close(self, count: ArrayLike) -> None:
        _tell(self._close, count)

    def _update(self, count: SupportsInt, loss: SupportsFloat | None = None) -> None:
        if self._bar is None:
            self._bar = new_bar(self._total, self._unit)
        if loss is not None:
            self._bar.set_postfix(loss=float(loss), refresh=False)
        self._bar.update(int(count) - self._bar.n)

    def _close(self, count: SupportsInt) -> None:
        self._update(count)
        self._bar.close()
        self._bar = None


def show_loss(bar: "tqdm", count: Array, loss: Array) -> None:
    """Show the loss beside a bar that counts something other than steps, and so ignore `count`."""
    _tell(lambda loss: bar.set_postfix(loss=float(loss)), loss)


def _tell(listener: Callable[..., None], *values: ArrayLike | None) -> None:
    # The maximum over lanes is reported, so that a `vmap` makes one callback in all.
    pooled = jax.tree.map(lambda a: largest_over_lanes(lax.stop_gradient(a)), values)
    jax.debug.callback(listener, *pooled)
