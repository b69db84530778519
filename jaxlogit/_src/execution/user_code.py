"""Users' functions are traced anew at every call, because what they close over may have changed.

A traced program that holds one is kept by nobody. A kernel that holds one is lowered once a call,
and shares the compiled code of an earlier kernel only if the two lower to the same text.
"""

import hashlib
import re
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlogit._src.execution.programs import Cache, traceable

_BEYOND_THE_TEXT = re.compile(r"callback|jax\.const")
"""Python callbacks and hoisted constants are named by the lowered text, but are not in it."""


class ClosesOverTracer(TypeError):
    """The host cannot run such a function, so the call has to be traced whole."""


def holds_user_code(tree: Any) -> bool:
    """Whether any node says so, by its attribute `calls_user_code`."""

    def says_so(node: Any) -> bool:
        return getattr(node, "calls_user_code", False)

    return any(map(says_so, jax.tree.leaves(tree, is_leaf=says_so)))


class _ThisCall(threading.local):
    kernels: dict[Hashable, Callable[..., Any]] | None = None
    """Those with user code that it has traced, or None if it is known to have no user code."""


_this_call = _ThisCall()


@contextmanager
def new_call(may_have_user_code: bool) -> Iterator[None]:
    outer, _this_call.kernels = _this_call.kernels, {} if may_have_user_code else None
    try:
        yield
    finally:
        _this_call.kernels = outer


def launch(cache: Cache, function: Callable[..., Any], *args: Any) -> Any:
    """`cache.call(function, *args)`, with any user code in `args` as this call found it."""
    kernels = _this_call.kernels
    if kernels is None or not holds_user_code(args):
        return cache.call(function, *args)
    leaves, structure = jax.tree.flatten(args)
    key = function, structure, *map(jax.typeof, leaves)
    if (kernel := kernels.get(key)) is None:
        kernel = kernels[key] = _traced_anew(cache, function, structure, leaves)
    return kernel(leaves)


def fingerprint(function: Callable[..., Any], *shapes: Any) -> bytes | None:
    """The same for two functions only if they compute the same; None if that cannot be told."""
    traced = jax.make_jaxpr(function)(*shapes)
    # JAX keeps its copy of a NumPy array for as long as a program does, and misses changes to it.
    if not all(
        isinstance(a, jax.Array) and not isinstance(a, jax.core.Tracer) for a in traced.consts
    ):
        return None
    program = jax.jit(_Program(object(), traced.jaxpr), keep_unused=True)
    text = program.lower(traced.consts, jax.tree.leaves(shapes)).as_text()
    digest = hashlib.sha256(text.encode())
    for constant in traced.consts:
        digest.update(np.asarray(constant).tobytes())
    return None if _BEYOND_THE_TEXT.search(text) else digest.digest()


@dataclass(frozen=True)
class _Program:
    """Equal to any other that lowers to the same text. It calls none of the user's Python."""

    identity: Hashable
    jaxpr: Any = field(compare=False)

    __name__ = "with_user_code"

    def __call__(self, constants: list[Any], leaves: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(self.jaxpr, constants, *leaves)


def _traced_anew(
    cache: Cache, function: Callable[..., Any], structure: Any, leaves: list[Any]
) -> Callable[[list[Any]], Any]:
    # JAX's trace caches know a function by its identity, and this one is new.
    def flat(leaves: list[Any]) -> Any:
        return traceable(function)(*jax.tree.unflatten(structure, leaves))

    traced, shapes = jax.make_jaxpr(flat, return_shape=True)(leaves)
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise ClosesOverTracer(
            "A function that you passed closes over a traced value, but this call runs on the "
            "host. Make it outside `jit`, `vmap` and `grad`."
        )
    # As arguments, closed-over arrays can change without a new program.
    constants, results = jax.device_put(traced.consts), jax.tree.structure(shapes)
    run: Callable[..., Any] = jax.jit(_Program(object(), traced.jaxpr), keep_unused=True)
    text = run.lower(constants, leaves).as_text()  # type: ignore[attr-defined]
    if not _BEYOND_THE_TEXT.search(text):
        identity = hashlib.sha256(text.encode()).digest(), *traced.in_avals, *traced.out_avals
        run = partial(cache.call, _Program(identity, traced.jaxpr))
    return lambda leaves: jax.tree.unflatten(results, run(constants, leaves))
