"""What every public function does first: it sets JAX's modes, and checks that JAX can run."""

import inspect
import os
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import cache, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax

from jaxlogit._src.execution.jax_internals import is_thread_of_xla

P = ParamSpec("P")
T = TypeVar("T")

_MODES: list[tuple[Any, str | bool]] = [
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.transfer_guard_host_to_device, "allow"),
    (jax.transfer_guard_device_to_device, "allow"),
    (jax.transfer_guard_device_to_host, "allow"),
    (jax.debug_nans, False),
    (jax.debug_infs, False),
]
"""The library broadcasts, promotes, transfers, and marks with NaN and infinity, all on purpose."""


def in_standard_modes(function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` under JAX's standard modes, whatever the caller has set.

    Public functions need this, and so do custom rules, which JAX may trace after those have
    returned.
    """

    @wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        changes = [mode(wanted) for mode, wanted in _MODES if mode.value not in (wanted, None)]
        if not changes:
            return function(*args, **keywords)
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(change)
            return function(*args, **keywords)

    return call


_FORKED_WITHOUT_EXEC = 0x40
"""The bit of Linux's process flags that marks a fork which has not called `exec`."""


@cache
def _has_lost_threads(process: int) -> bool:
    """Whether the process is a fork in which JAX has started, but XLA's threads are missing."""
    folder = Path(f"/proc/{process}")
    if not folder.exists():
        return False
    # The flags are the seventh field after the command's name, which is in brackets.
    flags = int((folder / "stat").read_text().rpartition(")")[2].split()[6])
    if not flags & _FORKED_WITHOUT_EXEC:
        return False
    threads = set(folder.glob("task/*"))
    if any(map(is_thread_of_xla, threads)):
        return False
    # If JAX had not started before the fork, this starts it, and new threads appear.
    jax.devices()
    return threads >= set(folder.glob("task/*"))


def refuse_if_forked() -> None:
    if _has_lost_threads(os.getpid()):
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX's threads are gone and the call "
            "would hang. Start workers with `multiprocessing.get_context('spawn')`, or fork before "
            "the first use of JAX."
        )


def _needing_threads(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        refuse_if_forked()
        return function(*args, **keywords)

    return call


def guard_exports(module: dict[str, Any], work_in_a_fork: Collection[str]) -> None:
    """Puts the boundary around each function in the `__all__` of a module's `globals()`."""
    for name in module["__all__"]:
        if inspect.isfunction(function := module[name]):
            function = function if name in work_in_a_fork else _needing_threads(function)
            module[name] = in_standard_modes(function)
        # A pickle names this path, so it outlives any move of the source.
        if inspect.isfunction(module[name]) or inspect.isclass(module[name]):
            module[name].__module__ = module["__name__"]
