"""Users' functions are traced anew at every call, because what they close over may have changed."""

import hashlib
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.stages import Lowered

from jaxlogit._src.execution.jax_internals import BEYOND_THE_TEXT, is_check, jaxpr_of
from jaxlogit._src.execution.jaxprs import with_own_constants

T = TypeVar("T")


class ClosesOverTracer(TypeError):
    """A user's function closes over a tracer, so the call must be traced whole, not launched."""


def holds_user_code(tree: object) -> bool:
    """Whether any node of `tree` has a true `_calls_user_code`."""

    def says_so(node: object) -> bool:
        return getattr(node, "_calls_user_code", False)

    return any(map(says_so, jax.tree.leaves(tree, is_leaf=says_so)))


def refuse_checks(jaxpr: Jaxpr) -> None:
    for each in jaxpr.eqns if jaxpr.effects else ():
        if is_check(each):
            raise TypeError(
                "A function of yours calls `checkify.check`, which cannot run here: `checkify` "
                "does not see into the solver, which also tries points that it then rejects. Check "
                "the arguments before the call and the result after it, or watch the values with "
                "`jax.debug.callback`."
            )
        for inner in jaxprs_in_params(each.params):
            refuse_checks(inner)


def traced_once_a_shape(function: Callable[..., T]) -> Callable[..., T]:
    """For a function that a program calls many times. A user's code is still traced each time."""
    cached = jax.jit(function, inline=True)

    @wraps(function)
    def call(*args: object) -> T:
        return (function if holds_user_code(args) else cached)(*args)

    return call


def digest(lowered: Lowered) -> bytes | None:
    """A hash that two programs share only if they compute the same; None if that cannot be told."""
    text = lowered.as_text()
    return None if BEYOND_THE_TEXT.search(text) else hashlib.sha256(text.encode()).digest()


def fingerprint(function: Callable[..., Any], *shapes: object) -> bytes | None:
    """The `digest` of a function, with the values that it closes over."""
    traced = jax.make_jaxpr(function)(*shapes)
    refuse_checks(jaxpr_of(traced))
    # JAX keeps its copy of a NumPy array for as long as a program does, and misses changes to it.
    if with_own_constants(traced) is not traced or not all(
        isinstance(a, jax.Array) and not isinstance(a, jax.core.Tracer) for a in traced.consts
    ):
        return None

    def program(constants: list[jax.Array], leaves: list[jax.Array]) -> list[jax.Array]:
        return jax.core.eval_jaxpr(jaxpr_of(traced), constants, *leaves)

    code = digest(jax.jit(program, keep_unused=True).lower(traced.consts, jax.tree.leaves(shapes)))
    values = b"".join(np.asarray(constant).tobytes() for constant in traced.consts)
    return code and hashlib.sha256(code + values).digest()
