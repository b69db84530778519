"""The evaluator, which runs a jaxpr in NumPy and so waits for no compiler.

An equation that it has no rule for is compiled alone, so a new JAX costs time and never an answer.
"""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.extend.core.primitives import scan_p

from jaxlogit._src.execution import costs, rules
from jaxlogit._src.execution.compiled import Compiled
from jaxlogit._src.execution.jaxprs import (
    Function,
    Step,
    Value,
    control_flow,
    in_turn,
    part,
    scanned,
    variables,
)

_CALLS = {
    "jit": "jaxpr name inline keep_unused donated_invars ctx_mesh compiler_options_kvs "
    "in_shardings out_shardings in_layouts out_layouts",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_vjp_call": "call_jaxpr fwd_jaxpr_thunk bwd out_trees num_consts symbolic_zeros",
    "custom_vmap_call": "call rule in_tree out_tree",
    "remat2": "jaxpr prevent_cse differentiated policy",
}
"""Primitives that only call their first parameter. The others do not change the values."""
_LOOPS_AND_BRANCHES = {
    "cond": "branches branches_platforms",
    "scan": "jaxpr length reverse unroll num_consts num_carry ft_in ft_out",
    "while": "cond_jaxpr cond_nconsts body_jaxpr body_nconsts",
}
_PARAMETERS = {name: set(known.split()) for name, known in (_CALLS | _LOOPS_AND_BRANCHES).items()}


class OverBudget(Exception):
    """An evaluation was about to cost more than it may. It has changed nothing."""


@dataclass
class Budget:
    limit: float
    spent: float = 0.0

    def spend(self, cost: float) -> None:
        self.spent += cost
        if self.spent > self.limit:
            raise OverBudget


_budget: ContextVar[Budget] = ContextVar("budget")


class Evaluator:
    """A jaxpr as a function of NumPy's arrays."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._types = [var.aval for var in jaxpr.invars]
        self._run = _metered(jaxpr)

    def __call__(self, values: Sequence[Value], budget: Budget) -> Sequence[Value]:
        arrays = [*map(_on_the_host, values, self._types)]
        outer = _budget.set(budget)
        try:
            # XLA reports no overflow either, and the algorithms rely on infinities and NaN.
            with np.errstate(all="ignore"):
                return self._run(*arrays)
        finally:
            _budget.reset(outer)


def _on_the_host(value: Value, like: Any) -> Value:
    """What NumPy cannot hold, such as a random key, stays as it is."""
    return np.asarray(value, like.dtype)[()] if rules.knows_dtype(like) else value


class _Priced(NamedTuple):
    function: Function
    cost: float
    """The cost that is known before it runs. A `while` or a branch adds its own as it goes."""


def _metered(traced: ClosedJaxpr | Jaxpr) -> Function:
    function, cost = _priced(traced)

    def run(*values: Value) -> Sequence[Value]:
        _budget.get().spend(cost)
        return function(*values)

    return run


def _priced(traced: ClosedJaxpr | Jaxpr) -> _Priced:
    jaxpr: Any = getattr(traced, "jaxpr", traced)
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    made = [var for equation in jaxpr.eqns for var in equation.outvars]
    if all(type(var.aval) is ShapedArray for var in made):
        steps, cost = _steps(jaxpr)
        function = in_turn(inputs, steps, jaxpr.outvars)
    else:
        # A mutable reference cannot pass from one launch to the next.
        function, cost = _by_jax(part(jaxpr, inputs, jaxpr.outvars, jaxpr.eqns))
    if not jaxpr.constvars:
        return _Priced(function, cost)
    types = [var.aval for var in jaxpr.constvars]
    constants = [*map(_on_the_host, traced.consts, types)]  # type: ignore[union-attr]
    return _Priced(lambda *values: function(*constants, *values), cost)


def _steps(jaxpr: Jaxpr) -> tuple[list[Step], float]:
    steps, total, needed = [], 0.0, variables(jaxpr.outvars)
    for equation in reversed(jaxpr.eqns):
        if equation.effects or any(var in needed for var in equation.outvars):
            needed |= variables(equation.invars)
            step, cost = _step(jaxpr, equation)
            steps.append(step)
            total += cost
    return steps[::-1], total


def _step(jaxpr: Jaxpr, equation: JaxprEqn) -> tuple[Step, float]:
    inputs, outputs = equation.invars, equation.outvars
    if (rule := rules.for_equation(equation)) is not None:
        written = outputs if equation.primitive.multiple_results else outputs[0]
        return Step(rule, inputs, written), costs.evaluating(equation)
    if (found := _of_inner_jaxprs(equation)) is None:
        inputs = [*variables(inputs)]
        found = _by_jax(part(jaxpr, inputs, outputs, [equation]))
    return Step(found.function, inputs, outputs), found.cost


def _of_inner_jaxprs(equation: JaxprEqn) -> _Priced | None:
    name, params = equation.primitive.name, equation.params
    if name not in _PARAMETERS or not params.keys() <= _PARAMETERS[name]:
        return None
    if name in _CALLS:
        # Each sampler of `jax.random` is a `jit` of a key. Only XLA's arithmetic gives its bits.
        draws = name == "jit" and any(map(rules.is_key, (atom.aval for atom in equation.invars)))
        return None if draws else _priced(params[_CALLS[name].split()[0]])
    if equation.primitive is not scan_p:
        return _Priced(control_flow(equation, _metered), costs.EQUATION)
    items, stacked = scanned(equation)
    if not all(map(rules.knows_dtype, items + stacked)):
        return None
    # Its length is known, so a long scan goes over its budget before it starts.
    body, length = _priced(params["jaxpr"]), params["length"]
    cost = length * (body.cost + costs.EQUATION) if length else 0.0
    return _Priced(control_flow(equation, lambda _: body.function), cost)


def _by_jax(jaxpr: Jaxpr) -> _Priced:
    compiled, types = Compiled(jaxpr), [var.aval for var in jaxpr.outvars]

    def run(*values: Value) -> Sequence[Value]:
        return [*map(_on_the_host, compiled(*values), types)]

    cells = max([math.prod(getattr(a, "shape", ())) for a in types], default=0)
    return _Priced(run, costs.launching(cells))
