"""The evaluator, which runs a jaxpr in NumPy and so waits for no compiler.

An equation that it has no rule for is compiled alone, so a new JAX costs time and never an answer.
"""

import math
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from jax.extend.core.primitives import scan_p
from threadpoolctl import ThreadpoolController

from jaxlogit._src.execution import costs, rules
from jaxlogit._src.execution.costs import Budget
from jaxlogit._src.execution.jax_internals import (
    CALLEES,
    constants_of,
    is_known_call_or_loop,
    jaxpr_of,
    part,
    scanned,
)
from jaxlogit._src.execution.jaxprs import (
    CONTROL_FLOW,
    Atom,
    Constant,
    Function,
    Step,
    Value,
    control_flow,
    in_turn,
    named,
    variables,
)
from jaxlogit._src.execution.programs import Compiled, without_collecting


class OverBudget(Exception):
    """An evaluation was about to cost more than it may. It has changed nothing."""


_budget: ContextVar[Budget] = ContextVar("budget")


class Evaluator:
    """A jaxpr as a function of NumPy's arrays."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._types = [var.aval for var in jaxpr.invars]
        with np.errstate(all="ignore"):
            self._run = _metered(jaxpr)

    def __call__(self, values: Sequence[Value], budget: Budget) -> Sequence[Value]:
        outer = _budget.set(budget)
        try:
            # XLA reports no overflow either, and the algorithms rely on infinities and NaN.
            with np.errstate(all="ignore"), _one_blas_thread():
                return self._run(*map(_on_the_host, values, self._types))
        finally:
            _budget.reset(outer)


def _on_the_host(value: Value, like: Any) -> Value:
    """What NumPy cannot hold, such as a random key, stays as it is."""
    return np.asarray(value, like.dtype)[()] if rules.knows_dtype(like) else value


class _Priced(NamedTuple):
    function: Function
    cost: float
    """The cost that is known before it runs. A `while` or a branch adds its own as it goes."""


@without_collecting()
def _metered(traced: ClosedJaxpr | Jaxpr) -> Function:
    """The jaxpr as a function that pays from the present budget before it runs."""
    function, cost = _priced(traced)

    def run(*values: Value) -> Sequence[Value]:
        if not _budget.get().spend(cost):
            raise OverBudget
        return function(*values)

    return run


def _priced(traced: ClosedJaxpr | Jaxpr) -> _Priced:
    recipe, inputs = _Recipe(), [object() for _ in jaxpr_of(traced).invars]
    outputs = recipe.add(traced, inputs)
    return _Priced(in_turn(inputs, recipe.steps, outputs), recipe.cost)


@dataclass
class _Recipe:
    """The steps of a jaxpr, with its calls inlined and its small constants folded."""

    steps: list[Step] = field(default_factory=list)
    cost: float = 0.0

    def add(self, traced: ClosedJaxpr | Jaxpr, arguments: Sequence[Hashable]) -> list[Hashable]:
        """Add a call of `traced`, and return the names of its results."""
        jaxpr = jaxpr_of(traced)
        inputs, types = [*jaxpr.constvars, *jaxpr.invars], [var.aval for var in jaxpr.constvars]
        constants = map(Constant, map(_on_the_host, constants_of(traced), types))
        arguments = [*constants, *arguments]
        if any(type(var.aval) is not ShapedArray for each in jaxpr.eqns for var in each.outvars):
            # A mutable reference cannot pass from one launch to the next.
            whole = _by_jax(part(jaxpr, inputs, jaxpr.outvars, jaxpr.eqns))
            return self._append(whole, arguments, len(jaxpr.outvars))
        names = dict(zip(inputs, arguments, strict=True))

        def read(atoms: Iterable[Atom]) -> list[Hashable]:
            return [names[atom] if isinstance(atom, Var) else named(atom) for atom in atoms]

        for equation in _needed(jaxpr):
            if (found := self._add_equation(equation, read(equation.invars))) is None:
                own = [*variables(equation.invars)]
                alone = _by_jax(part(jaxpr, own, equation.outvars, [equation]))
                found = self._append(alone, read(own), len(equation.outvars))
            names.update(zip(equation.outvars, found, strict=True))
        return read(jaxpr.outvars)

    def _add_equation(self, equation: JaxprEqn, inputs: list[Hashable]) -> list[Hashable] | None:
        """The names of its results, or None if it has to be left to JAX."""
        name, params, count = equation.primitive.name, equation.params, len(equation.outvars)
        if (kernel := rules.for_equation(equation)) is not None:
            is_bare, cost = not equation.primitive.multiple_results, costs.evaluating(equation)
            values = [each.value for each in inputs if isinstance(each, Constant)]
            if is_bare and len(values) == len(inputs) and costs.is_worth_keeping(equation):
                return [Constant(kernel(*values))]
            return self._append(_Priced(kernel, cost), inputs, count, is_bare)
        if not is_known_call_or_loop(equation):
            return None
        if equation.primitive in CONTROL_FLOW:
            loop = _loop_or_branch(equation)
            return None if loop is None else self._append(loop, inputs, count)
        if name == "jit" and any(rules.is_key(atom.aval) for atom in equation.invars):
            # Each sampler of `jax.random` is a `jit` of a key, and only XLA gives its exact bits.
            return None
        return self.add(params[CALLEES[name]], inputs)

    def _append(
        self, priced: _Priced, inputs: Sequence[Hashable], count: int, is_bare: bool = False
    ) -> list[Hashable]:
        outputs: list[Hashable] = [object() for _ in range(count)]
        self.steps.append(Step(priced.function, inputs, outputs, is_bare))
        self.cost += priced.cost
        return outputs


def _needed(jaxpr: Jaxpr) -> list[JaxprEqn]:
    found, read = [], variables(jaxpr.outvars)
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not read.keys().isdisjoint(equation.outvars):
            read |= variables(equation.invars)
            found.append(equation)
    return found[::-1]


def _loop_or_branch(equation: JaxprEqn) -> _Priced | None:
    if equation.primitive is not scan_p:
        return _Priced(control_flow(equation, _metered), costs.EQUATION)
    items, stacked = scanned(equation)
    if not all(map(rules.knows_dtype, items + stacked)):
        return None
    # Its length is known, so a long scan goes over its budget before it starts.
    body, length = _priced(equation.params["jaxpr"]), equation.params["length"]
    cost = length * (body.cost + costs.EQUATION) if length else 0.0
    return _Priced(control_flow(equation, lambda _: body.function), cost)


def _by_jax(jaxpr: Jaxpr) -> _Priced:
    """Equations that NumPy cannot run, as one call of compiled code."""
    compiled, types = Compiled(jaxpr), [var.aval for var in jaxpr.outvars]

    def run(*values: Value) -> Sequence[Value]:
        return [*map(_on_the_host, compiled(*values), types)]

    cells = max([math.prod(getattr(a, "shape", ())) for a in types], default=0)
    return _Priced(run, costs.launching(cells))


_blas_lock = threading.Lock()
_blas_limit = ExitStack()
_blas_users: set[object] = set()


@cache
def _blas_libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """A BLAS's threads wait for one another by spinning, which is slow beside any busy process.

    Work that needs more cores is soon compiled. The setting is the whole process's, so the first
    user sets it and the last restores it.
    """
    user = object()
    try:
        with _blas_lock:
            if not _blas_users:
                _blas_limit.enter_context(_blas_libraries().limit(limits=1))
            _blas_users.add(user)
        yield
    finally:
        with _blas_lock:
            _blas_users.discard(user)
            if not _blas_users:
                _blas_limit.close()
