"""From an entry point's arguments to its JAX arrays, in launches or as one program."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding
from jax.tree_util import PyTreeDef

from jaxlogit._src.execution.boundary import refuse_if_forked
from jaxlogit._src.execution.jax_internals import (
    all_lanes,
    is_outside_transformations,
    known_primal,
)
from jaxlogit._src.execution.jaxprs import opened
from jaxlogit._src.execution.launches import flat_jaxpr, launch
from jaxlogit._src.execution.primitive import Body, Traced, call_p
from jaxlogit._src.execution.programs import LARGE, PLAIN, SMALL, Cache, Static, is_x64, once
from jaxlogit._src.execution.user_code import ClosesOverTracer, holds_user_code

T = TypeVar("T")


def is_concrete(*values: object) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def primals(tree: T) -> T:
    """Under an eager `grad` the arguments are tracers, but their values can still be read."""

    def value(leaf: object) -> object:
        if (known := known_primal(leaf)) is None:
            return leaf
        return np.asarray(known) if isinstance(known, float) else known

    return jax.tree.map(value, tree)


def is_readable(*values: object) -> bool:
    """Whether the values are concrete, and have no part that only another process holds."""
    return is_concrete(values) and all(
        leaf.is_fully_addressable or leaf.is_fully_replicated for leaf in _on_devices(values)
    )


def is_plain(*values: object) -> bool:
    """Whether a call with these arguments is under no transformation that matters."""
    if not is_concrete(values) or not all(a.is_fully_addressable for a in _on_devices(values)):
        return False
    # An eager `grad` or `vmap` leaves a function of constants concrete, and `jit` traces it.
    return is_outside_transformations() or is_concrete(SMALL.call(_constant))


def _constant() -> jax.Array:
    return jnp.zeros(())


def platform_of(X: object) -> str:
    """The platform that holds X. A host array or a tracer will go to the default device."""
    if is_concrete(X) and (arrays := _on_devices(X)):
        return next(iter(next((a for a in arrays if a.committed), arrays[0]).devices())).platform
    default = jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    return getattr(default, "platform", default)


def home_of(tree: object) -> Sharding | None:
    """Where results belong: replicated on the devices of the first committed array, if any."""
    home = next((a.sharding for a in _on_devices(tree) if is_concrete(a) and a.committed), None)
    return NamedSharding(home.mesh, PartitionSpec()) if isinstance(home, NamedSharding) else home


def with_auto_axes(mesh: Mesh) -> Mesh:
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def movable(tree: T, mesh: Mesh) -> T:
    """Replicate over `mesh` any array that is committed to devices of its own."""

    def one(a: object) -> object:
        tied = isinstance(a, jax.Array) and is_concrete(a) and a.committed
        return jax.device_put(a, NamedSharding(mesh, PartitionSpec())) if tied else a

    return jax.tree.map(one, tree)


def _on_devices(tree: object) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def run(function: Callable[..., T], *args: object, whole: bool = False, cache: Cache = LARGE) -> T:
    """`function(*args)`. Unless `whole`, it is launched in parts where no `jit` or mesh forbids."""
    refuse_if_forked()
    if whole:
        return _as_one_program(function, args, cache)
    is_mapped = not is_concrete(args)
    values = jax.tree.map(all_lanes, args) if is_mapped else args
    if not is_plain(values) or isinstance(home := home_of(values), NamedSharding):
        return _as_one_program(function, args, cache)
    if not is_mapped:
        # A user's code may turn out to close over a tracer. That of a `vmap` is handled below.
        with suppress(ClosesOverTracer):
            return on_device(launched(function, args, home), home)
    if platform_of(values) == "cpu" and (mapped := _mapped(function, args)) is not None:
        return mapped()
    return _as_one_program(function, args, cache)


def _as_one_program(function: Callable[..., T], args: tuple[object, ...], cache: Cache) -> T:
    return once(function, *args) if holds_user_code(args) else cache.call(function, *args)


def _mapped(function: Callable[..., T], args: tuple[object, ...]) -> Callable[[], T] | None:
    """The call as one use of the library's primitive, which gathers the `vmap`s and then launches.

    None if the call needs a derivative or has an effect, such as a sum over a named axis.
    """
    leaves, structure = jax.tree.flatten(args)
    types, has_user_code = tuple(map(jax.typeof, leaves)), holds_user_code(args)
    x64, mesh = is_x64(), jax.sharding.get_abstract_mesh()

    def trace() -> tuple[ClosedJaxpr, Body, PyTreeDef]:
        with jax.disable_jit(False):
            traced, results = flat_jaxpr(function, structure, types)
        flat = jax.tree.structure([*traced.consts, *types])
        known = Traced(opened(traced), has_user_code)
        return traced, Body(known, flat, tuple(traced.out_avals), x64, mesh), results

    key = _mapped, function, structure, types
    traced, body, results = trace() if has_user_code else PLAIN.traced(key, trace)
    if traced.effects or not is_concrete([*map(all_lanes, traced.consts)]):
        return None
    return lambda: jax.tree.unflatten(results, call_p.bind(*traced.consts, *leaves, body=body))


@call_p.def_impl
def _run_body(*leaves: jax.Array, body: Body) -> list[jax.Array]:
    with body.scope():
        return run(_apply, Static(body, body.has_user_code), leaves)


def _apply(body: Static[Body], leaves: tuple[jax.Array, ...]) -> list[jax.Array]:
    return body.value(*leaves)


def launched(function: Callable[..., T], args: tuple[object, ...], home: Sharding | None) -> T:
    """`function(*args)` as a plain call, on the device `home` or else the default one.

    Its results may be NumPy's, and must go through `on_device` before a user sees them.
    """
    return launch(function, args, home, platform_of(() if home is None else args))


def on_device(tree: T, home: Sharding | None) -> T:
    """Put the arrays of `tree` on `home`; or without one, move NumPy's to the default device."""
    if home is not None:
        return jax.device_put(jax.tree.map(_own, tree), home)
    leaves, structure = jax.tree.flatten(tree)
    moved = iter(jax.device_put([_own(a) for a in leaves if not isinstance(a, jax.Array)]))
    leaves = [a if isinstance(a, jax.Array) else next(moved) for a in leaves]
    return jax.tree.unflatten(structure, leaves)


def _own(a: object) -> object:
    """NumPy's array may be a view of the caller's, and a CPU device would not copy it."""
    return a if isinstance(a, jax.Array) else np.array(a, order="C")
