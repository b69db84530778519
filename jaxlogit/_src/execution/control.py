"""Loops, branches and maps, as `lax` has them. On the host they are Python's, so Ctrl-C works."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxlogit._src.execution import with_lanes, with_numpy
from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.execution.kernels import Deferred, row_map
from jaxlogit._src.execution.namespace import using, xp
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.execution.with_lanes import Lanes, every_lane

T = TypeVar("T")


def lane_count() -> int:
    """Of the host's `vmap`s."""
    return 1 if xp.active is None else len(xp.active)


def surely(condition: Any) -> bool:
    """Whether the host knows that `condition` holds in every lane. It may only skip work."""
    if type(condition) is Lanes:
        return bool(condition.values[xp.active].all())
    return xp.on_host and bool(condition)


def select(condition: Any, if_true: T, if_false: T) -> T:
    """`where` over pytrees. Under `vmap`, `lax.cond` would copy X for each lane."""
    if xp.on_host and type(condition) is not Lanes:
        return if_true if condition else if_false
    if surely(condition) or surely(~condition):
        return if_true if surely(condition) else if_false

    def choose(a: Any, b: Any) -> Any:
        opaque = any(isinstance(getattr(c, "values", c), Array | Deferred) for c in (a, b))
        return a if a is b else (_where_on_device if opaque else xp.where)(condition, a, b)

    return jax.tree.map(choose, if_true, if_false)


_where_on_device = row_map(jnp.where)


def where_needed(condition: Any, compute: Callable[[], T], otherwise: T) -> T:
    """`select(condition, compute(), otherwise)`, which the host skips where it can."""
    if not xp.on_host:
        return select(condition, compute(), otherwise)
    if type(condition) is not Lanes:
        return compute() if condition else otherwise
    outer = xp.active
    try:
        xp.active = outer & condition.values
        found = compute() if xp.active.any() else otherwise
    finally:
        xp.active = outer
    return select(condition, found, otherwise)


def only_if(condition: Any, function: Callable[[Any], T], operand: Any, otherwise: T) -> T:
    """`where_needed` for costly work. Traced, it is a loop of one step or none."""
    if xp.on_host:
        return where_needed(condition, lambda: function(operand), otherwise)

    def once(state: tuple[Array, T]) -> tuple[Any, T]:
        # Tied to the loop's state, the work cannot be hoisted out of the loop.
        leaves, structure = jax.tree.flatten(operand)
        arrays = [None if isinstance(leaf, Deferred) else leaf for leaf in leaves]
        tied = lax.optimization_barrier((state[0], arrays))[1]
        leaves = [old if new is None else new for old, new in zip(leaves, tied, strict=True)]
        return np.False_, function(jax.tree.unflatten(structure, leaves))

    return lax.while_loop(lambda state: state[0], once, (condition, otherwise))[1]


def branch(condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond`, for where there are no lanes."""
    if xp.on_host:
        return if_true() if condition else if_false()
    return lax.cond(condition, if_true, if_false)


def while_loop(goes_on: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    if not xp.on_host:
        return lax.while_loop(goes_on, step, state)
    while not surely(~(wanted := goes_on(state))):
        state = where_needed(wanted, lambda state=state: step(state), state)  # type: ignore[misc]
    return state


def scan(step: Callable[[T, Any], tuple[T, Any]], state: T, items: Any) -> tuple[T, Any]:
    if not xp.on_host:
        return lax.scan(step, state, items)
    outputs = []
    for index in range(len(jax.tree.leaves(items)[0])):
        state, output = step(state, jax.tree.map(lambda a, index=index: a[index], items))
        outputs.append(output)
    return state, jax.tree.map(lambda *parts: xp.stack(parts), *outputs)


def one_by_one(function: Callable[[Any], T], items: Any) -> T:
    """`lax.map`."""
    return scan(lambda _, item: (None, function(item)), None, items)[1]


def both(function: Callable[[Array], Array], first: Array, second: Array) -> Any:
    """`function` of each. Traced, it is compiled once."""
    if xp.on_host:
        return function(first), function(second)
    return jax.vmap(function)(jnp.stack([first, second]))


def vmap(function: Callable[..., T], items: Any, *shared: Any) -> T:
    """`function(item, *shared)` side by side. It must close over nothing that has lanes."""
    if not xp.on_host:
        return jax.vmap(lambda item: function(item, *shared))(items)
    count, outer = len(jax.tree.leaves(items)[0]), xp.active
    if outer is None:
        with using(with_lanes, np.ones(count, bool)):
            return jax.tree.map(every_lane, function(jax.tree.map(Lanes, items), *shared))

    # Nested lanes become one axis.
    def repeated(a: Any) -> Any:
        if type(a) is not Lanes:
            return a
        if isinstance(a.values, Array):
            return Lanes(_repeat_on_device(a.values, Static(count)))
        return Lanes(a.values.repeat(count, axis=0))

    items = jax.tree.map(lambda a: Lanes(np.concatenate(every_lane(a))), items)
    with using(with_lanes, outer.repeat(count)):
        found = jax.tree.map(every_lane, function(items, *jax.tree.map(repeated, shared)))
    return jax.tree.map(lambda a: Lanes(a.reshape(len(outer), count, *a.shape[1:])), found)


_repeat_on_device = row_map(lambda a, count: jnp.repeat(a, count.value, axis=0))


def lane_by_lane(condition: Any, function: Callable[[T, Any], T], found: T, operand: Any) -> T:
    """On the host, `function(found, operand)` in place of `found` where `condition` holds.

    Each such lane runs alone, so the others pay nothing.
    """
    if xp.active is None:
        return function(found, operand) if condition else found
    chosen = np.flatnonzero(every_lane(condition) & xp.active)
    if not len(chosen):
        return found
    whole = jax.tree.map(lambda a: np.array(every_lane(a)), found)
    for lane in chosen:
        own = jax.tree.map(partial(_one_lane, lane), (found, operand))
        with using(with_numpy):
            jax.tree.map(lambda a, new, lane=lane: a.__setitem__(lane, new), whole, function(*own))
    return jax.tree.map(Lanes, whole)


def _one_lane(lane: Any, a: Any) -> Any:
    if isinstance(a, Deferred):
        return a.with_arguments(partial(_one_lane, lane))
    return np.asarray(a.values)[lane] if type(a) is Lanes else a


def placeholder(function: Callable[..., T], *args: Any) -> Any:
    """Stands for a result, so that a traced loop can hold the only copy of `function`."""
    if xp.on_host:
        return None
    return jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(function, *args))


def range_over_lanes(low: Any, high: Any) -> tuple[Any, Any]:
    """The least `low` and the greatest `high` over all enclosing lanes. It may only steer speed."""
    if not xp.on_host:
        return _traced_range(low, high)
    return (low, high) if xp.active is None else (every_lane(low).min(0), every_lane(high).max(0))


@custom_vmap
def _traced_range(low: Array, high: Array) -> tuple[Array, Array]:
    return low, high


@_traced_range.def_vmap
def _pool(size: int, batched: list[bool], low: Array, high: Array) -> tuple[Any, Any]:
    low = jnp.min(low, axis=0) if batched[0] else low
    high = jnp.max(high, axis=0) if batched[1] else high
    return _traced_range(low, high), (False, False)


def in_any_lane(flags: Array, X: Array) -> Array:
    """Whether each flag is set in any of the enclosing lanes that share this `X`."""
    return flags if xp.on_host else _in_any_lane(flags, lax.stop_gradient(X.ravel()[:1]))


@custom_vmap
def _in_any_lane(flags: Array, token: Array) -> Array:
    return flags


@_in_any_lane.def_vmap
def _over_sharers(size: int, batched: list[bool], flags: Array, token: Array) -> tuple[Any, bool]:
    pools = batched[0] and not batched[1]
    return _in_any_lane(flags.any(axis=0) if pools else flags, token), all(batched)


def by_sharing(solve: Callable[[Any, Any, bool], T], X: Any, rest: Any) -> T:
    """`solve(X, rest, shared)`, where `shared` says whether lanes of a `vmap` share X."""
    if xp.on_host:
        return solve(X, rest, xp.active is not None)

    @custom_vmap
    def alone(X: Any, rest: Any) -> T:
        return solve(X, rest, False)

    @alone.def_vmap
    @in_standard_modes
    def together(size: int, batched: list[Any], X: Any, rest: Any) -> tuple[T, Any]:
        shared = not any(jax.tree.leaves(batched[0]))
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        out = jax.vmap(lambda X, rest: solve(X, rest, shared), axes, axis_size=size)(X, rest)
        return out, jax.tree.map(lambda _: True, out)

    return alone(X, rest)
