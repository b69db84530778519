"""Walking a jaxpr in Python: its equations in turn, and its loops and branches.

A plain call's launches and the evaluator both run on this. They differ only in the function that
each makes of an equation.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from operator import is_, itemgetter
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.extend.core.primitives import cond_p, scan_p, while_p
from jax.lax import Precision, dot_general_p

from jaxlogit._src.execution.jax_internals import constants_of, jaxpr_of, part, scanned

AnyJaxpr = TypeVar("AnyJaxpr", Jaxpr, ClosedJaxpr)
Value = Any
"""An array of JAX's or of NumPy's, or a scalar."""
Function = Callable[..., Sequence[Value]]
"""Maps the values of a jaxpr's inputs to those of its outputs."""
Build = Callable[[ClosedJaxpr], Function]
Atom = Var | Literal

CONTROL_FLOW = (cond_p, scan_p, while_p)


class Constant(NamedTuple):
    value: Value


class Step(NamedTuple):
    """A function, and the names of the values that it reads and writes."""

    function: Callable[..., Value]
    inputs: Sequence[Hashable | Constant]
    outputs: Sequence[Hashable]
    is_bare: bool = False
    """Whether the function returns its one result, and no sequence."""


def named(atom: Any) -> Var | Constant:
    is_literal = isinstance(atom, Literal)
    return Constant(np.asarray(atom.val, atom.aval.dtype)[()]) if is_literal else atom


def variables(atoms: Iterable[Atom]) -> dict[Var, None]:
    """The variables among `atoms`, as an ordered set."""
    return dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal))


def opened(traced: ClosedJaxpr) -> Jaxpr:
    """The jaxpr with its constants as its first inputs. It does not keep their values alive."""
    jaxpr = jaxpr_of(traced)
    return part(jaxpr, [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars, jaxpr.eqns)


def _rewritten(
    param: Any, constant: Callable[[Value], Value], setting: Callable[[JaxprEqn, str], object]
) -> Any:
    """A jaxpr with each `constant` and each `setting` of an equation replaced, at every depth.

    Whatever holds no change stays the same object, and so keeps its place in JAX's caches.
    """
    if isinstance(param, tuple):
        branches = tuple(_rewritten(each, constant, setting) for each in param)
        return param if all(map(is_, branches, param)) else branches
    if not isinstance(param, Jaxpr | ClosedJaxpr):
        return param

    def rewritten(equation: JaxprEqn) -> JaxprEqn:
        params = {
            name: _rewritten(setting(equation, name), constant, setting) for name in equation.params
        }
        is_same = all(map(is_, params.values(), equation.params.values()))
        return equation if is_same else equation.replace(params=params)

    jaxpr, given = jaxpr_of(param), constants_of(param)
    constants, equations = [*map(constant, given)], [*map(rewritten, jaxpr.eqns)]
    if all(map(is_, [*constants, *equations], [*given, *jaxpr.eqns])):
        return param
    jaxpr = jaxpr.replace(eqns=equations)
    return ClosedJaxpr(jaxpr, constants) if isinstance(param, ClosedJaxpr) else jaxpr


def with_own_constants(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """A jaxpr with copies of the NumPy arrays that any `jit` in it holds; itself if there are none.

    As long as JAX's float32 copy of an array lives, every later trace reuses it, even if the array
    has changed. So a program that is kept must not hold that copy.
    """
    return _rewritten(
        jaxpr,
        lambda a: a.copy() if isinstance(a, np.ndarray) else a,
        lambda equation, name: equation.params[name],
    )


def for_a_cpu(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """A jaxpr whose products do not ask for the highest precision, which a CPU gives anyway.

    In JAX 0.12, asking for it makes a CPU's matrix-vector products far slower.
    """

    def setting(equation: JaxprEqn, name: str) -> object:
        given = equation.params[name]
        is_precision = equation.primitive is dot_general_p and name == "precision"
        is_highest = is_precision and given == (Precision.HIGHEST,) * 2
        return (Precision.DEFAULT,) * 2 if is_highest else given

    return _rewritten(jaxpr, lambda a: a, setting)


def in_turn(
    inputs: Sequence[Hashable], steps: Sequence[Step], outputs: Sequence[Hashable | Constant]
) -> Function:
    """A function that takes the `steps` in turn, and lets go of each value after its last use.

    The values live in one list. Each name gets its place there now, so that a run looks nothing up.
    """
    places = {name: place for place, name in enumerate(inputs)}
    blank: list[Value] = [None] * len(inputs)
    # Each step has a list of the places that it is `done` with. This maps a place to that list.
    last_use: dict[int, list[int]] = {}

    def place_of(name: Hashable | Constant, done: list[int]) -> int:
        if isinstance(name, Constant):
            blank.append(name.value)
            return len(blank) - 1
        last_use[places[name]] = done
        return places[name]

    def reader(names: Sequence[Hashable], done: list[int]) -> Callable[[Value], Sequence[Value]]:
        found = [place_of(name, done) for name in names]
        if len(found) > 1:
            return itemgetter(*found)
        # Of a single index, `itemgetter` would return the bare value.
        return itemgetter(slice(found[0], found[0] + 1) if found else slice(0))

    linked = []
    for step in steps:
        done: list[int] = []
        read, first = reader(step.inputs, done), len(blank)
        for name in step.outputs:
            places[name], last_use[len(blank)] = len(blank), done
            blank.append(None)
        where = first if step.is_bare else slice(first, len(blank))
        linked.append((step.function, read, where, done))
    results = reader(outputs, [])
    for place, done in last_use.items():
        done.append(place)

    def run(*values: Value) -> Sequence[Value]:
        known = [*values, *blank[len(inputs) :]]
        for function, read, where, done in linked:
            known[where] = function(*read(known))
            for place in done:
                known[place] = None
        return results(known)

    return run


def control_flow(equation: JaxprEqn, build: Build) -> Function:
    """A loop or a branch, each of whose jaxprs is built when it is first reached."""

    def lazily(traced: ClosedJaxpr) -> Function:
        built = cache(lambda: build(traced))
        return lambda *values: built()(*values)

    params = equation.params
    if equation.primitive is cond_p:
        branches = [*map(lazily, params["branches"])]
        return lambda index, *values: branches[int(index)](*values)
    if equation.primitive is scan_p:
        return _scan(equation, lazily(params["jaxpr"]))
    return _while(equation, lazily(params["cond_jaxpr"]), lazily(params["body_jaxpr"]), build)


def _while(equation: JaxprEqn, test: Function, body: Function, build: Build) -> Function:
    """Its inputs are the test's constants, the body's, and the state. Each lane has a flag."""
    params = equation.params
    tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    flags, types = params["cond_jaxpr"].out_avals[0], params["body_jaxpr"].out_avals
    merge = cache(lambda: build(jax.make_jaxpr(_where)(flags, types, types)))

    def loop(*values: Value) -> Sequence[Value]:
        state: Sequence[Value] = values[fixed:]
        while count := np.count_nonzero(goes_on := np.asarray(test(*values[:tested], *state)[0])):
            after = body(*values[tested:fixed], *state)
            state = after if count == goes_on.size else merge()(goes_on, *after, *state)
        return state

    return loop


def _where(goes_on: Array, after: list[Array], before: list[Array]) -> list[Array]:
    """Lanes that have left a loop keep their state."""
    return [
        jnp.where(jnp.expand_dims(goes_on, range(goes_on.ndim, a.ndim)), a, b)
        for a, b in zip(after, before, strict=True)
    ]


def _scan(equation: JaxprEqn, body: Function) -> Function:
    """Its inputs are the constants, the state and the items; its results, the state and stacks."""
    item_types, stacked_types = scanned(equation)
    whole = len(equation.invars) - len(item_types)
    carried = len(equation.outvars) - len(stacked_types)
    steps = range(equation.params["length"])
    if equation.params["reverse"]:
        steps = steps[::-1]

    def scan(*values: Value) -> Sequence[Value]:
        constants, state = values[: whole - carried], values[whole - carried : whole]
        items = [*map(np.asarray, values[whole:])]
        stacked = [np.empty(a.shape, a.dtype) for a in stacked_types]
        for step in steps:
            found = body(*constants, *state, *[a[step] for a in items])
            state = tuple(found[:carried])
            for array, entry in zip(stacked, found[carried:], strict=True):
                array[step] = entry
        return [*state, *stacked]

    return scan
