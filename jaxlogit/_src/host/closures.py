"""Users' functions as part of a compiled program's identity."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax


def closes_over_tracer(function: Callable[..., Any], *args: Any) -> bool:
    # The lambda keeps `function` itself out of JAX's trace caches.
    constants = jax.make_jaxpr(lambda *args: function(*args))(*args).consts
    return any(isinstance(constant, jax.core.Tracer) for constant in constants)


def uncached(compiled: Any, static: Any, *args: Any) -> Any:
    """`compiled(static, *args)`, for arguments that hold a tracer, which no cache may keep."""
    leaves, structure = jax.tree.flatten(args)
    function = partial(compiled.__wrapped__, static)
    return jax.jit(lambda leaves: function(*jax.tree.unflatten(structure, leaves)))(leaves)
