"""The latest few of some pytree, newest first: stacked when traced, and on the host a list."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlogit._src.execution.namespace import xp


def filled(item: Any, length: int) -> Any:
    return [item] * length if xp.on_host else jax.tree.map(lambda a: jnp.stack([a] * length), item)


def push(item: Any, queue: Any) -> Any:
    if xp.on_host:
        return [item, *queue[:-1]]
    return jax.tree.map(lambda new, old: jnp.concatenate([new[None], old[:-1]]), item, queue)


def newest(queue: Any) -> Any:
    return queue[0] if xp.on_host else jax.tree.map(lambda a: a[0], queue)


def each(function: Callable[[Any], Any], queue: Any) -> Any:
    return list(map(function, queue)) if xp.on_host else jax.vmap(function)(queue)


def scan(step: Callable[..., Any], state: Any, *queues: Any, reverse: bool = False) -> Any:
    if not xp.on_host:
        return lax.scan(lambda state, items: step(state, *items), state, queues, reverse=reverse)
    order, outputs = -1 if reverse else 1, []
    for items in [*zip(*queues, strict=True)][::order]:
        state, output = step(state, *items)
        outputs.append(output)
    return state, outputs[::order]
