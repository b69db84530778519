"""The table of rules, and the test of whether one applies."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxlogit._src.execution.jaxprs import Value

Type = ShapedArray
Types = Sequence[ShapedArray]
Kernel = Callable[..., Value] | None
"""What computes an equation from its inputs, which it must not change. None leaves it to JAX."""
F = TypeVar("F", bound=Callable[..., Kernel])

_DTYPES = frozenset(np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split())  # noqa: SIM905
_PLACEMENT = frozenset({"sharding", "out_sharding"})
"""These parameters say where a result is kept, and a plain call has one device."""


class Rule(NamedTuple):
    make: Callable[..., Kernel]
    read: frozenset[str]
    """The parameters that `make` takes."""
    known: frozenset[str]
    """Those, and the ones that it may ignore."""


RULES: dict[str, Rule] = {}


def rule(*names: str, ignores: str = "") -> Callable[[F], F]:
    """Register `make(input_types, output_type, *, parameters)` for the primitives of these names.

    It `ignores` the parameters that its types already show, or that cannot change a value.
    """

    def register(make: F) -> F:
        read = frozenset(inspect.getfullargspec(make).kwonlyargs)
        for name in names:
            RULES[name] = Rule(make, read, read.union(_PLACEMENT, ignores.split()))
        return make

    return register


def knows_dtype(aval: object) -> bool:
    return getattr(aval, "dtype", None) in _DTYPES


def is_key(aval: Any) -> bool:
    return not knows_dtype(aval) and jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)


def for_equation(equation: JaxprEqn) -> Kernel:
    """The equation's kernel, if a rule knows its primitive and all its parameters and dtypes."""
    found, params = RULES.get(equation.primitive.name), equation.params
    if found is None or not found.read <= params.keys() <= found.known:
        return None
    inputs, outputs = [a.aval for a in equation.invars], [a.aval for a in equation.outvars]
    if not (outputs and all(map(knows_dtype, inputs + outputs))):
        return None
    return found.make(inputs, outputs[0], **{name: params[name] for name in found.read})
