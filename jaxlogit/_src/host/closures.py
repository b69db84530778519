"""Users' functions as part of a compiled program's identity."""

import zlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np


def fingerprint(function: Callable[..., Any], *args: Any) -> Hashable | None:
    """What `function` computes just now, or None if it closes over a tracer.

    `jit` knows a function by identity alone, and would go on using closed-over values that have
    since changed.
    """
    # The lambda keeps `function` itself out of JAX's trace caches.
    traced = jax.make_jaxpr(lambda *args: function(*args))(*args)
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        return None
    return str(traced), tuple(map(_checksum, traced.consts))


def _checksum(constant: Any) -> int:
    if jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key):
        constant = jax.random.key_data(constant)
    if isinstance(constant, jax.Array) and not constant.is_fully_addressable:
        return id(constant)
    return zlib.crc32(np.asarray(constant).tobytes())
