"""A plain call runs the program that `jit` would compile, but in several launches.

Python follows the loops and branches that hold the library's primitive, and runs each stretch
between them when it gets there. So a rare branch costs nothing until it is taken, Ctrl-C works, and
a stream can be read between two launches.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxprs_in_params
from jax.sharding import Sharding
from jax.tree_util import PyTreeDef

from jaxlogit._src.execution import costs
from jaxlogit._src.execution.alignment import aligned
from jaxlogit._src.execution.jax_internals import (
    jaxpr_of,
    outside_transformations,
    part,
    without_dead_code,
)
from jaxlogit._src.execution.jaxprs import (
    CONTROL_FLOW,
    Function,
    Step,
    Value,
    control_flow,
    in_turn,
    named,
    variables,
)
from jaxlogit._src.execution.modes import current_mode
from jaxlogit._src.execution.primitive import Body, call, call_p
from jaxlogit._src.execution.programs import LARGE, PLAIN, Static, traceable, without_collecting
from jaxlogit._src.execution.stretches import Call, Stretch, current_call
from jaxlogit._src.execution.user_code import ClosesOverTracer, holds_user_code, refuse_checks

T = TypeVar("T")

_SMALL = 2**14
"""A host array of up to this many cells is not worth a call of its own to move it."""


def launch(
    function: Callable[..., T], args: tuple[object, ...], home: Sharding | None, platform: str
) -> T:
    """`function(*args)`, for concrete arguments, on the device `home` or else the default one."""
    given, structure = jax.tree.flatten(args)
    leaves = [_placed(a, home, platform) if isinstance(a, np.ndarray) else a for a in given]
    types = tuple(map(jax.typeof, leaves))

    @without_collecting()
    def trace() -> tuple[Function, PyTreeDef]:
        traced, results = flat_jaxpr(function, structure, types)
        return _program(traced), results

    mode = current_mode() if platform == "cpu" else "always"
    outer = current_call.set(Call(home, platform, mode))
    try:
        with jax.disable_jit(False), outside_transformations():
            key = function, structure, types
            program, results = trace() if holds_user_code(args) else PLAIN.traced(key, trace)
            found = program(*leaves)
    finally:
        current_call.reset(outer)
    # On a CPU, a placed array can be a view of the caller's. If that is among the results, it is
    # returned as NumPy's, so that `on_device` copies it.
    views = {id(a) for a, own in zip(leaves, given, strict=True) if a is not own}
    return jax.tree.unflatten(results, [np.asarray(a) if id(a) in views else a for a in found])


def _placed(a: np.ndarray, home: Sharding | None, platform: str) -> Value:
    """Move a large host array to the device now, or each launch would copy it again."""
    if a.size <= _SMALL:
        # NumPy's sums would otherwise depend on the caller's layout.
        return np.asarray(a, order="C")
    return jax.device_put(aligned(a, a.dtype) if platform == "cpu" else a, home)


def flat_jaxpr(
    function: Callable[..., object], structure: PyTreeDef, types: Sequence[Hashable]
) -> tuple[ClosedJaxpr, PyTreeDef]:
    """`function` traced on the leaves of its arguments, and the structure of its results."""

    def flat(*leaves: Array) -> object:
        return traceable(function)(*jax.tree.unflatten(structure, leaves))

    traced, shapes = jax.make_jaxpr(flat, return_shape=True)(*types)
    refuse_checks(jaxpr_of(traced))
    return traced, jax.tree.structure(shapes)


def between_launches(flag: Array) -> Array:
    """Return `flag`. A plain call comes back to Python in each turn of a loop that reads it."""
    return call(_unchanged, flag, like=flag)


def _unchanged(_: object, flag: Array) -> Array:
    return flag


def from_python(function: Callable[[int], T], index: Array, like: T) -> T:
    """`function(index)`, called between two launches. Only a plain call can run this."""
    results, structure = jax.tree.flatten(like)
    types = tuple(ShapedArray(a.shape, a.dtype) for a in results)
    return jax.tree.unflatten(structure, _python_p.bind(index, function=function, types=types))


_python_p = Primitive("jaxlogit_python")
_python_p.multiple_results = True
_python_p.def_abstract_eval(lambda index, function, types: types)


def _needs_python(equation: JaxprEqn) -> bool:
    if equation.primitive in CONTROL_FLOW:
        inner = jaxprs_in_params(equation.params)
        return any(_needs_python(each) for jaxpr in inner for each in jaxpr.eqns)
    return equation.primitive in (call_p, _python_p)


def _program(traced: ClosedJaxpr) -> Function:
    """A jaxpr as stretches, with the equations that need Python between them."""
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise ClosesOverTracer(
            "A function that you passed closes over a traced value, but this call runs on the "
            "host. Make it outside `jit`, `vmap` and `grad`."
        )
    jaxpr = jaxpr_of(traced)
    # As arguments, closed-over arrays can change without a new program.
    flat = part(jaxpr, [*jaxpr.constvars, *jaxpr.invars], *_without_copies(jaxpr))
    jaxpr = without_dead_code(flat)
    # Going backwards shows which of a stretch's values are read later.
    steps, needed = [], variables(jaxpr.outvars)
    for group in reversed(_groups(jaxpr)):
        made = dict.fromkeys(var for each in group for var in each.outvars)
        read = variables(var for each in group for var in each.invars)
        if _needs_python(group[0]):
            (only,) = group
            steps.append(Step(_in_python(only), [*map(named, only.invars)], only.outvars))
        else:
            inputs = [var for var in read if var not in made]
            outputs = [var for var in made if var in needed]
            steps.append(Step(Stretch(part(jaxpr, inputs, outputs, group)), inputs, outputs))
        needed |= read
    run = in_turn(jaxpr.invars, steps[::-1], [*map(named, jaxpr.outvars)])
    return partial(run, *traced.consts)


def _groups(jaxpr: Jaxpr) -> list[list[JaxprEqn]]:
    """The equations in order: each that needs Python alone, and those between them together."""
    groups: list[list[JaxprEqn]] = []
    for in_python, equations in groupby(jaxpr.eqns, _needs_python):
        stretch = list(equations)
        groups += [[each] for each in stretch] if in_python else [stretch]
    return groups


def _without_copies(jaxpr: Jaxpr) -> tuple[list[Var | Literal], list[JaxprEqn]]:
    """A jaxpr's outputs and equations, without those that change nothing but would copy X."""
    same: dict[Var, Var | Literal] = {}

    def original(atoms: Sequence[Var | Literal]) -> list[Var | Literal]:
        return [atom if isinstance(atom, Literal) else same.get(atom, atom) for atom in atoms]

    equations = []
    for each in jaxpr.eqns:
        each = each.replace(invars=original(each.invars))
        name = each.primitive.name
        if name == "stop_gradient" or (
            name == "convert_element_type" and each.invars[0].aval == each.outvars[0].aval
        ):
            same[each.outvars[0]] = each.invars[0]
        else:
            equations.append(each)
    return original(jaxpr.outvars), equations


def _in_python(equation: JaxprEqn) -> Function:
    params, primitive = equation.params, equation.primitive
    if primitive is _python_p:
        return lambda index: jax.tree.leaves(params["function"](int(index)))
    if primitive is call_p:
        return _Call(params["body"], tuple(var.aval for var in equation.invars))
    return control_flow(equation, _program)


@dataclass
class _Call:
    """A use of the library's primitive, which is traced when a plain call first reaches it."""

    body: Body
    types: tuple[Hashable, ...]
    program: Function | None = None

    def __call__(self, *values: Value) -> Sequence[Value]:
        if self.body.function is _unchanged:
            return values
        if self._is_worth_one_launch():
            return LARGE.call(_whole, Static(self.body), current_call.get().placed(values))
        with self.body.scope():
            if self.program is None and self.body.has_user_code:
                self.program = self._trace()
            elif self.program is None:
                self.program = PLAIN.traced((self.body, self.types), self._trace)
            return self.program(*values)

    @without_collecting()
    def _trace(self) -> Function:
        return _program(jax.make_jaxpr(self.body.__call__)(*self.types))

    def _is_worth_one_launch(self) -> bool:
        """Whether to compile every stage at once, as `jit` does, and save the launches between."""
        body, mode = self.body, current_call.get().mode
        # Lanes can make a launch too long for Ctrl-C, and a user's code is traced for each call.
        if not body.is_repeated or body.maps or body.has_user_code:
            return False
        if mode == "auto":
            calls = LARGE.kept((body, self.types), lambda: costs.Budget(costs.CALLS_IN_PARTS))
            return not calls.spend(1)
        return mode == "always"


def _whole(body: Static[Body], values: Sequence[Array]) -> list[Array]:
    return call_p.bind(*values, body=body.value)
