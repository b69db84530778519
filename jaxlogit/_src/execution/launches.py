"""A plain call runs the program that `jit` would compile, but in several launches.

Python follows the loops and branches that hold the library's primitive, and compiles each stretch
between them when it first gets there. So a rare branch costs nothing until it is taken, Ctrl-C
works, and a stream can be read between two launches.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxprs_in_params
from jax.extend.core.primitives import cond_p, scan_p, while_p
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Sharding
from jax.tree_util import PyTreeDef

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.primitive import Body, Traced, call, call_p
from jaxlogit._src.execution.programs import PLAIN, SMALL, is_x64, traceable
from jaxlogit._src.execution.user_code import ClosesOverTracer, digest, holds_user_code

T = TypeVar("T")
Values = list[Any]
"""JAX's or NumPy's arrays."""
Stage = Callable[[Values, Sharding | None], Values]

_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None
"""JAX 0.10 still has XLA's older code generator for CPUs, which compiles in half the time."""


def launch(function: Callable[..., T], args: tuple[object, ...], home: Sharding | None) -> T:
    """`function(*args)`, for concrete arguments, on the device `home` or else the default one."""
    leaves, structure = jax.tree.flatten(args)
    # Each launch would copy a host array again. A small one is not worth a call of its own.
    leaves = [
        jax.device_put(a, home) if type(a) is np.ndarray and a.size > 2**14 else a for a in leaves
    ]
    types = tuple(map(jax.typeof, leaves))

    def trace() -> tuple[Stage, PyTreeDef]:
        def flat(*leaves: Array) -> T:
            return traceable(function)(*jax.tree.unflatten(structure, leaves))

        traced, shapes = jax.make_jaxpr(flat, return_shape=True)(*leaves)
        return _Program(traced), jax.tree.structure(shapes)

    with jax.disable_jit(False), jax.core.eval_context():
        key = function, structure, types, is_x64()
        program, results = trace() if holds_user_code(args) else PLAIN.kept(key, trace)
        return jax.tree.unflatten(results, program(leaves, home))


def between_launches(flag: Array) -> Array:
    """Return `flag`. A plain call comes back to Python in each turn of a loop that tests it."""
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
    if equation.primitive in (cond_p, scan_p, while_p):
        inner = jaxprs_in_params(equation.params)
        return any(_needs_python(each) for jaxpr in inner for each in jaxpr.eqns)
    return equation.primitive in (call_p, _python_p)


class _Program:
    """A jaxpr as a list of stages. Each is built when it is first reached."""

    def __init__(self, traced: ClosedJaxpr) -> None:
        if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
            raise ClosesOverTracer(
                "A function that you passed closes over a traced value, but this call runs on the "
                "host. Make it outside `jit`, `vmap` and `grad`."
            )
        jaxpr = traced.jaxpr
        # As arguments, closed-over arrays can change without a new program.
        self._constants = list(traced.consts)
        flat = _part(jaxpr, [*jaxpr.constvars, *jaxpr.invars], *_without_copies(jaxpr))
        jaxpr = dce_jaxpr(flat, True, instantiate=True)[0]
        self._inputs, self._outputs = jaxpr.invars, jaxpr.outvars
        groups: list[list[JaxprEqn]] = []
        for in_python, equations in groupby(jaxpr.eqns, _needs_python):
            stretch = list(equations)
            groups += [[each] for each in stretch] if in_python else [stretch]
        self._stages: list[tuple[Stage, Sequence[Var | Literal], Sequence[Var], list[Var]]] = []
        needed = _variables(jaxpr.outvars)
        for group in reversed(groups):
            made = dict.fromkeys(var for each in group for var in each.outvars)
            read = _variables([var for each in group for var in each.invars])
            done = [var for var in read if var not in needed and var not in made]
            if _needs_python(group[0]):
                inputs, outputs = group[0].invars, group[0].outvars
                stage = _in_python(group[0])
            else:
                inputs = [var for var in read if var not in made]
                outputs = [var for var in made if var in needed]
                stage = _Stretch(_part(jaxpr, inputs, outputs, group))
            self._stages.insert(0, (stage, inputs, outputs, done))
            needed |= read

    def __call__(self, values: Values, home: Sharding | None) -> Values:
        known = dict(zip(self._inputs, self._constants + values, strict=True))

        def read(atom: Any) -> Array | np.ndarray:
            return np.asarray(atom.val, atom.aval.dtype) if hasattr(atom, "val") else known[atom]

        for stage, inputs, outputs, done in self._stages:
            known.update(zip(outputs, stage([*map(read, inputs)], home), strict=True))
            for var in done:
                del known[var]
        return [*map(read, self._outputs)]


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


def _variables(atoms: Sequence[Var | Literal]) -> dict[Var, None]:
    """The variables among `atoms`, as an ordered set."""
    return dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal))


def _part(
    whole: Jaxpr, inputs: Any, outputs: Sequence[Var | Literal], equations: list[JaxprEqn]
) -> Jaxpr:
    effects = frozenset().union(*(each.effects for each in equations))
    return Jaxpr((), inputs, outputs, equations, effects, whole.debug_info.with_unknown_names())


class _Stretch:
    """Equations that one launch runs."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        def stretch(*values: Array) -> list[Array]:
            # A weak type would make the next stretch compile twice.
            found = jax.core.eval_jaxpr(jaxpr, (), *values)
            return [lax.convert_element_type(a, a.dtype) if _is_weak(a) else a for a in found]

        largest = max((getattr(var.aval, "size", 0) for var in jaxpr.invars), default=0)
        options = None if plan.needs_quick_code(largest) else _OPTIONS
        self._jitted = jax.jit(stretch, keep_unused=True, compiler_options=options)
        self._results = tuple(var.aval for var in jaxpr.outvars)
        self._is_new = True

    def __call__(self, values: Values, home: Sharding | None) -> Values:
        values = values if home is None else jax.device_put(values, home)
        if self._is_new:
            # Programs that differ in a detail, or were traced anew, have most stretches in common.
            self._is_new = False
            if code := digest(self._jitted.lower(*values)):
                key = code, *map(jax.typeof, values), self._results, is_x64()
                self._jitted = PLAIN.kept(key, lambda: self._jitted)
        return PLAIN.counted(self._jitted, *values)


def _is_weak(a: Array) -> bool:
    return jax.typeof(a).weak_type


def _in_python(equation: JaxprEqn) -> Stage:
    params, primitive = equation.params, equation.primitive
    if primitive is _python_p:
        return lambda values, _: jax.tree.leaves(params["function"](int(values[0])))
    if primitive is call_p:
        return _Call(params["body"], tuple(var.aval for var in equation.invars))
    if primitive is cond_p:
        branches = [_Program(branch) for branch in params["branches"]]
        return lambda values, home: branches[int(values[0])](values[1:], home)
    if primitive is while_p:
        test, body = _Program(params["cond_jaxpr"]), _Program(params["body_jaxpr"])
        return partial(_while, test, body, params["cond_nconsts"], params["body_nconsts"])
    return partial(_scan, _Program(params["jaxpr"]), equation)


@dataclass
class _Call:
    body: Body
    types: tuple[Hashable, ...]
    program: Stage | None = None

    def __call__(self, values: Values, home: Sharding | None) -> Values:
        if self.body.function is _unchanged:
            return values
        with self.body.scope():
            if self.program is None:
                own = isinstance(self.body.function, Traced)

                def trace() -> Stage:
                    return _Program(jax.make_jaxpr(self.body.__call__)(*self.types))

                self.program = trace() if own else PLAIN.kept((self.body, self.types), trace)
            return self.program(values, home)


def _while(
    test: Stage, body: Stage, tested: int, used: int, values: Values, home: Sharding | None
) -> Values:
    state = values[tested + used :]
    while (goes_on := np.asarray(test(values[:tested] + state, home)[0])).any():
        after = body(values[tested : tested + used] + state, home)
        state = after if goes_on.all() else SMALL.call(_where, goes_on, after, state)
    return state


def _where(goes_on: Array, after: list[Array], before: list[Array]) -> list[Array]:
    """Lanes that have left a loop keep their state."""
    return [jnp.where(goes_on.T, a.T, b.T).T for a, b in zip(after, before, strict=True)]


def _scan(body: Stage, equation: JaxprEqn, values: Values, home: Sharding | None) -> Values:
    # Versions of JAX name the counts differently, but what is scanned over has one axis more.
    def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    jaxpr, steps = equation.params["jaxpr"].jaxpr, range(equation.params["length"])
    whole = unscanned(equation.invars, jaxpr.invars)
    carried = unscanned(equation.outvars, jaxpr.outvars)
    constants, state = values[: whole - carried], values[whole - carried : whole]
    items = jax.device_get(values[whole:])
    stacked = [
        np.empty(a.aval.shape, a.aval.dtype) for a in cast(list[Any], equation.outvars)[carried:]
    ]
    for step in reversed(steps) if equation.params["reverse"] else steps:
        found = body(constants + state + [a[step] for a in items], home)
        state = found[:carried]
        for array, part in zip(stacked, found[carried:], strict=True):
            array[step] = part
    return state + stacked
