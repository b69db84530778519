"""Compiled programs, of which only so many are kept.

Each holds memory maps for as long as it lives, and a process dies when it has Linux's 65,530.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, auto_axes

from jaxlogit._src.execution import with_jax
from jaxlogit._src.execution.namespace import using

T = TypeVar("T")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """An argument that picks the program, as a model does."""

    value: Any


class Cache:
    """Emptied whole when it is full, because `jit` cannot drop one shape of a function."""

    _compilations = 0
    """In this process. An eager `vmap` compiles for each count of lanes without tracing again."""

    def __init__(self, capacity: int, options: dict[str, Any] | None = None) -> None:
        self._capacity, self._options, self._held = capacity, options, 0
        self._jitted: dict[Callable[..., Any], Any] = {}

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """`jax.jit(function)(*args)`."""
        if self._held >= self._capacity:
            self._jitted, self._held = {}, 0
        if (jitted := self._jitted.get(function)) is None:
            jitted = self._jitted[function] = jax.jit(
                _traceable(function), compiler_options=self._options
            )
        before = Cache._compilations
        try:
            return jitted(*args)
        finally:
            self._held += Cache._compilations > before

    @staticmethod
    def count(event: str, duration_secs: float, **_: Any) -> None:
        Cache._compilations += event.endswith("backend_compile_duration")


jax.monitoring.register_event_duration_secs_listener(Cache.count)

SMALL = Cache(300)
"""For kernels and other programs that hold up to about 40 maps each."""
TINY = Cache(
    200, {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None
)
"""JAX 0.10 still has XLA's older code generator, which takes less time to make slower code.

A trace forbids such options, so this is for the host's kernels alone.
"""
LARGE = Cache(16)
"""For programs with a solver's loop in them, which hold up to about 1,500."""


def whole_program(function: Callable[..., T], *args: Any, cache: Cache | None = LARGE) -> T:
    """`function(*args)` as one program. A static argument that holds a tracer rules out a cache."""
    if cache is not None:
        return cache.call(function, *args)
    leaves, structure = jax.tree.flatten(args)
    traceable = _traceable(function)
    return jax.jit(lambda leaves: traceable(*jax.tree.unflatten(structure, leaves)))(leaves)


def _traceable(function: Callable[..., T]) -> Callable[..., T]:
    """With `xp` as JAX, and any Explicit axes left to the compiler."""

    def traced(*args: Any) -> T:
        args = jax.tree.map(jnp.asarray, args)  # under `disable_jit`, nothing else converts them
        with using(with_jax):
            for leaf in jax.tree.leaves(args):
                mesh = jax.typeof(leaf).sharding.mesh
                if mesh.explicit_axes:
                    replicated = NamedSharding(mesh, PartitionSpec())
                    partitioned = auto_axes(
                        function, axes=mesh.explicit_axes, out_sharding=replicated
                    )
                    with jax.sharding.use_abstract_mesh(mesh):
                        return partitioned(*args)
            return function(*args)

    traced.__name__ = function.__name__
    return traced
