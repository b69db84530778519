"""Branches that stay branches under `vmap`, and values that are pooled over its lanes."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.jax_internals import jaxpr_of

S = TypeVar("S")
T = TypeVar("T")


def select(condition: ArrayLike, if_true: T, if_false: T) -> T:
    """`where` over pytrees."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


@custom_vmap
def any_lane(flag: Array) -> Array:
    """Whether `flag` holds in any lane. On this, `lax.cond` runs one branch and copies no X."""
    return flag


@any_lane.def_vmap
def _any_over_lanes(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_lane(flags.any(axis=0)), False


@custom_vmap
def own_lane(flag: Array) -> Array:
    """`flag`, where it is known to hold in some lane. Outside `vmap` that is a constant True."""
    return jnp.ones((), bool)


own_lane.def_vmap(lambda size, batched, flags: (flags, True))


def steps_per_launch(flag: Array, work: int) -> Array:
    """`plan.steps_per_launch` for the `work` of all the lanes that `flag` has."""

    @custom_vmap
    def steps(flag: Array) -> Array:
        return jnp.int32(plan.steps_per_launch(work))

    steps.def_vmap(lambda size, _, flags: (steps_per_launch(flags.any(axis=0), size * work), False))
    return steps(flag)


def only_if(condition: ArrayLike, compute: Callable[[], T], otherwise: T) -> T:
    """`select(condition, compute(), otherwise)`, which is skipped if no lane needs it."""
    condition = jnp.asarray(condition)
    return lax.cond(
        any_lane(condition),
        lambda: select(own_lane(condition), compute(), otherwise),
        lambda: otherwise,
    )


def in_lanes_of(flag: Array, state: T) -> T:
    """A loop's first `state`, unchanged but with the lanes that `flag` has under `vmap`.

    Otherwise `vmap` traces the loop, and every loop inside it, again to find which parts have them.
    """
    return jax.tree.map(lambda a: lax.select(flag, a, a), state)


def placeholder(function: Callable[..., T], *args: object) -> T:
    """Zeros in the form of a result, so that a loop can hold the only copy of `function`."""
    return jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(function, *args))


def traced_once(function: Callable[[S], T], example: S) -> tuple[Callable[[S], T], T]:
    """`function` for arguments like `example`, and its `placeholder`, at the cost of one trace."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(example)

    def again(argument: S) -> T:
        found = jax.core.eval_jaxpr(jaxpr_of(traced), traced.consts, *jax.tree.leaves(argument))
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    return again, jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)


@custom_vmap
def largest_over_lanes(values: Array) -> Array:
    """The maximum over all enclosing lanes. It may only affect speed, never an answer."""
    return values


@largest_over_lanes.def_vmap
def _pool(size: int, batched: list[bool], values: Array) -> tuple[Array, bool]:
    return largest_over_lanes(values.max(axis=0)), False


def largest_over_sharers(values: Array, X: Array) -> Array:
    """The maximum over the enclosing lanes that share this `X`."""
    return _over_sharers(values, lax.stop_gradient(X[:1]))


@custom_vmap
def _over_sharers(values: Array, token: Array) -> Array:
    return values


@_over_sharers.def_vmap
def _pool_if_shared(
    size: int, batched: list[bool], values: Array, token: Array
) -> tuple[Array, bool]:
    pools = batched[0] and not batched[1]
    return _over_sharers(values.max(axis=0) if pools else values, token), all(batched)
