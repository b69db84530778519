"""Equations as one launch of compiled code."""

from collections.abc import Sequence

import jax
from jax import Array, lax
from jax.extend.core import Jaxpr

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.jax_internals import QUICK_TO_COMPILE
from jaxlogit._src.execution.jaxprs import Value, with_own_constants
from jaxlogit._src.execution.programs import PLAIN
from jaxlogit._src.execution.user_code import digest


class Compiled:
    """A jaxpr that is compiled when it is first called."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        jaxpr = with_own_constants(jaxpr)

        def stretch(*values: Array) -> list[Array]:
            # A weak type would make the next stretch compile twice.
            found = jax.core.eval_jaxpr(jaxpr, (), *values)
            return [lax.convert_element_type(a, a.dtype) if _is_weak(a) else a for a in found]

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


def _is_weak(a: Array) -> bool:
    return jax.typeof(a).weak_type
