"""From an entry point's arguments to its JAX arrays, by whichever way of running can serve."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxlogit._src.execution import plan, with_jax, with_numpy
from jaxlogit._src.execution.boundary import refuse_if_forked
from jaxlogit._src.execution.namespace import using, xp
from jaxlogit._src.execution.programs import LARGE, SMALL, Cache, once
from jaxlogit._src.execution.user_code import ClosesOverTracer, holds_user_code, new_call
from jaxlogit._src.execution.with_lanes import Lanes

T = TypeVar("T")

with jax.core.eval_context():
    _NO_TRACE = jax.extend.core.find_top_trace(())


def is_concrete(*values: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def primals(tree: T) -> T:
    """Under an eager `grad` the arguments are tracers, but their values can still be read."""

    def value(leaf: Any) -> Any:
        known = leaf.to_concrete_value() if isinstance(leaf, jax.core.Tracer) else None
        return leaf if known is None else np.asarray(known) if isinstance(known, float) else known

    return jax.tree.map(value, tree)


def is_readable(*values: Any) -> bool:
    """Concrete, and with no part that only another process holds."""
    return is_concrete(values) and all(
        leaf.is_fully_addressable or leaf.is_fully_replicated for leaf in _on_devices(values)
    )


def is_plain(*values: Any) -> bool:
    """Whether a call with these arguments is under no transformation that matters."""
    if not is_concrete(values) or not all(a.is_fully_addressable for a in _on_devices(values)):
        return False
    # Under `jit`, even a function of constants is traced.
    return jax.extend.core.find_top_trace(()) is _NO_TRACE or is_concrete(SMALL.call(_constant))


def _constant() -> jax.Array:
    return jnp.zeros(())


def platform_of(X: Any) -> str:
    """Of the device that holds X. A host array will go to the default one, as will a trace."""
    if is_concrete(X) and (arrays := _on_devices(X)):
        return next(iter(arrays[0].devices())).platform
    default = jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    return getattr(default, "platform", default)


def home_of(tree: Any) -> Any:
    """Where results belong: whole on the devices of the first array that is tied to any."""
    home = next((a.sharding for a in _on_devices(tree) if a.committed), None)
    return NamedSharding(home.mesh, PartitionSpec()) if isinstance(home, NamedSharding) else home


def with_auto_axes(mesh: Any) -> Any:
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def movable(tree: T, mesh: Any) -> T:
    """With a copy on each device of `mesh` of any array that is tied to devices of its own."""

    def one(a: Any) -> Any:
        tied = isinstance(a, jax.Array) and is_concrete(a) and a.committed
        return jax.device_put(a, NamedSharding(mesh, PartitionSpec())) if tied else a

    return jax.tree.map(one, tree)


def _on_devices(tree: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


@contextmanager
def on_host(home: Any = None, has_user_code: bool = True) -> Iterator[None]:
    # The steering meets infinity and NaN on purpose, as traced code does.
    quiet = np.errstate(all="ignore")
    with using(with_numpy), quiet, new_call(has_user_code), jax.core.eval_context():
        xp.home = home
        yield


def run(function: Callable[..., T], *args: Any, host: bool = True, cache: Cache = LARGE) -> T:
    """`function(*args)`: steered from the host if that is possible and `host`, or else traced."""
    has_user_code = holds_user_code(args)
    if host and is_plain(args):
        with suppress(ClosesOverTracer):  # which shows only once the user's function is traced
            return _from_host(function, args, has_user_code)
    refuse_if_forked()
    return once(function, *args) if has_user_code else cache.call(function, *args)


def _from_host(function: Callable[..., T], args: Any, has_user_code: bool) -> T:
    home = home_of(args)
    if not isinstance(home, NamedSharding):
        with on_host(home, has_user_code):
            return as_results(function(*args), home)

    # Kernels leave it to the compiler how what they find is spread.
    mesh = with_auto_axes(home.mesh)

    def on_auto_axes(a: Any) -> Any:
        if not isinstance(getattr(a, "sharding", None), NamedSharding):
            return a
        return jax.device_put(a, NamedSharding(mesh, a.sharding.spec))

    with on_host(NamedSharding(mesh, PartitionSpec()), has_user_code), jax.set_mesh(mesh):
        found = function(*jax.tree.map(on_auto_axes, args))
    return jax.device_put(found, home)


def as_results(tree: T, home: Any = None) -> T:
    """JAX arrays. Scalars share one transfer, since their shapes never call for a new program."""
    leaves, structure = jax.tree.flatten(tree)
    if home is not None:
        return jax.device_put(tree, home)
    scalars = iter(SMALL.call(tuple, [np.asarray(a) for a in leaves if not a.ndim]))
    arrays = iter(jax.device_put([a for a in leaves if a.ndim]))
    return jax.tree.unflatten(structure, [next(arrays if a.ndim else scalars) for a in leaves])


def aligned_zeros(shape: tuple[int, ...], dtype: Any = None) -> np.ndarray:
    """By default of floats: an array that a CPU device can take over without a copy."""
    size = math.prod(shape)
    # XLA asks for an address that is a multiple of 64 bytes.
    spare = np.zeros(size + 16, dtype or with_jax.float_dtype())
    start = -spare.ctypes.data % 64 // spare.itemsize
    return spare[start : start + size].reshape(shape)


def place(tree: T) -> T:
    """On the host, puts what many kernels will read where X is. What is tiny goes with each."""
    if not xp.on_host:
        return tree

    def one(a: Any) -> Any:
        if type(a) is Lanes:
            return Lanes(one(a.values))
        stays = xp.home is None and plan.travels_with_each_launch(getattr(a, "size", 1))
        return a if stays else jax.device_put(a, xp.home)

    return jax.tree.map(one, tree)
