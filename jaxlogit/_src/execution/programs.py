"""Compiled programs, and the bounded caches that keep them.

Each holds memory maps while it lives, and a process dies when it reaches Linux's limit of 65,530.
"""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr
from jax.sharding import NamedSharding, PartitionSpec, auto_axes

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.jax_internals import QUICK_TO_COMPILE, compilations, trace_context
from jaxlogit._src.execution.jaxprs import Value, with_own_constants
from jaxlogit._src.execution.manual_axes import as_on_one_device
from jaxlogit._src.execution.user_code import digest

T = TypeVar("T")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static(Generic[T]):
    """An argument that picks the program, as a model does."""

    value: T
    _calls_user_code: bool = False


_ENTRIES_PER_PLACE = 10
"""A cache's capacity counts programs. Its other entries, such as budgets, need a bound too."""


class Cache:
    """A bounded cache. It is emptied whole, because `jit` cannot drop one shape of a function."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._held = capacity, 0
        self._entries: dict[Hashable, Any] = {}

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for this `key` under JAX's present settings, if that is still held."""
        key = key, trace_context()
        most_entries = _ENTRIES_PER_PLACE * self._capacity
        if self._held >= self._capacity or len(self._entries) >= most_entries:
            self._entries, self._held = {}, 0
        if (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = make()
        return entry

    def traced(self, key: Hashable, trace: Callable[[], T]) -> T:
        """`kept`, for a jaxpr. That holds megabytes, so it takes a place even if never compiled."""

        def make() -> T:
            self._held += 1
            return trace()

        return self.kept(key, make)

    def counted(self, jitted: Callable[..., T], *args: object) -> T:
        """`jitted(*args)`. If that compiles, it takes one of this cache's places."""
        # Counting traces would not do: an eager `vmap` compiles for each size without tracing.
        before = compilations()
        try:
            return jitted(*args)
        finally:
            if compilations() > before:
                self._held += 1

    def call(self, function: Callable[..., T], *args: object) -> T:
        """`jax.jit(function)(*args)`."""
        return self.counted(self.kept(function, lambda: jax.jit(traceable(function))), *args)


SMALL = Cache(300)
"""Small programs hold up to about 40 memory maps each."""
PLAIN = Cache(480)
"""A compiled launch holds about 30 memory maps, and there is a jaxpr of 2 MB for each four."""
LARGE = Cache(16)
"""Whole fits hold up to about 1,000 memory maps each."""


class Compiled:
    """A jaxpr that is compiled when it is first called."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        jaxpr = with_own_constants(jaxpr)

        def stretch(*values: Array) -> list[Array]:
            return [*map(_strongly_typed, jax.core.eval_jaxpr(jaxpr, (), *values))]

        largest = max((getattr(var.aval, "size", 0) for var in jaxpr.invars), default=0)
        options = None if plan.needs_quick_code(largest) else QUICK_TO_COMPILE
        self._jitted = jax.jit(stretch, keep_unused=True, compiler_options=options)
        self._results = tuple(var.aval for var in jaxpr.outvars)
        self._is_new = True

    def __call__(self, *values: Value) -> Sequence[Array]:
        if self._is_new:
            # Programs that differ in a detail, or were traced anew, have most stretches in common.
            if code := digest(self._jitted.lower(*values)):
                key = code, *map(jax.typeof, values), self._results
                self._jitted = PLAIN.kept(key, lambda: self._jitted)
            self._is_new = False
        return PLAIN.counted(self._jitted, *values)


def _strongly_typed(a: Array) -> Array:
    """A weak type would make the next stretch compile twice."""
    return lax.convert_element_type(a, a.dtype) if jax.typeof(a).weak_type else a


@contextmanager
def without_collecting() -> Iterator[None]:
    """Pause Python's collector, which would search a trace's many objects and find no garbage."""
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


def is_x64() -> bool:
    return jax.config.jax_enable_x64  # type: ignore[attr-defined]


def once(function: Callable[..., T], *args: object) -> T:
    """`function(*args)` as a program that is not kept, which suits one with user code in it."""
    leaves, structure = jax.tree.flatten(args)
    traced = traceable(function, has_user_code=True)
    return jax.jit(lambda leaves: traced(*jax.tree.unflatten(structure, leaves)))(leaves)


def traceable(function: Callable[..., T], has_user_code: bool = False) -> Callable[..., T]:
    """Wrap `function` to leave Explicit mesh axes to the compiler, and to hide Manual ones."""

    def local(*args: object) -> T:
        return as_on_one_device(function, args, has_user_code)

    def traced(*args: object) -> T:
        args = jax.tree.map(jnp.asarray, args)  # under `disable_jit`, nothing else converts them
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
