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
from jaxlogit._src.execution.manual_axes import as_on_one_device
from jaxlogit._src.execution.namespace import using

T = TypeVar("T")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """An argument that picks the program, as a model does."""

    value: Any
    calls_user_code: bool = False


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
                traceable(function), compiler_options=self._options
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


def once(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)` as a program that is not kept, which suits one with user code in it."""
    leaves, structure = jax.tree.flatten(args)
    traced = traceable(function, has_user_code=True)
    return jax.jit(lambda leaves: traced(*jax.tree.unflatten(structure, leaves)))(leaves)


def traceable(function: Callable[..., T], has_user_code: bool = False) -> Callable[..., T]:
    """With `xp` as JAX, any Explicit axes left to the compiler, and any Manual ones hidden."""

    def local(*args: Any) -> T:
        return as_on_one_device(function, args, has_user_code)

    def traced(*args: Any) -> T:
        args = jax.tree.map(jnp.asarray, args)  # under `disable_jit`, nothing else converts them
        with using(with_jax):
            for leaf in jax.tree.leaves(args):
                mesh = jax.typeof(leaf).sharding.mesh
                if mesh.explicit_axes:
                    replicated = NamedSharding(mesh, PartitionSpec())
                    partitioned = auto_axes(local, axes=mesh.explicit_axes, out_sharding=replicated)
                    with jax.sharding.use_abstract_mesh(mesh):
                        return partitioned(*args)
            return local(*args)

    traced.__name__ = function.__name__
    return traced
