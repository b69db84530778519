"""The hand-over: a stretch of a plain call starts in NumPy, and is compiled once that pays."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from math import inf

import jax
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params
from jax.sharding import Sharding

from jaxlogit._src.execution import costs
from jaxlogit._src.execution.costs import Budget
from jaxlogit._src.execution.evaluator import Evaluator, OverBudget
from jaxlogit._src.execution.jaxprs import Value, for_a_cpu
from jaxlogit._src.execution.modes import Mode
from jaxlogit._src.execution.programs import PLAIN, Compiled


@dataclass(frozen=True)
class Call:
    """A plain call that is under way."""

    home: Sharding | None
    platform: str
    mode: Mode
    evaluated: set["Stretch"] = field(default_factory=set)
    """The stretches that this call has started in NumPy."""

    def placed(self, values: Sequence[Value]) -> Sequence[Value]:
        return values if self.home is None else jax.device_put(values, self.home)


current_call: ContextVar[Call] = ContextVar("current_call")


class Stretch:
    """Equations that one launch runs."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._jaxpr = jaxpr
        self._compiled = cache(partial(_compiled_for, jaxpr))

    def __call__(self, *values: Value) -> Sequence[Value]:
        call = current_call.get()
        if call.mode == "never":
            return self._evaluator(values, Budget(inf))
        if call.mode == "auto" and self._is_worth_evaluating(call):
            call.evaluated.add(self)
            # If the budget runs out, NumPy's work is dropped and compiled code starts again.
            with suppress(OverBudget):
                return self._evaluator(values, self._budget)
        return self._compiled(call.platform)(*call.placed(values))

    def _is_worth_evaluating(self, call: Call) -> bool:
        if self._jaxpr.effects:  # which must not happen twice
            return False
        if self in call.evaluated:
            return self._budget.spent < self._budget.limit
        return self._budget.spent < costs.SHARE_BEFORE_A_CALL * self._budget.limit

    @cached_property
    def _budget(self) -> Budget:
        """The count of the work that NumPy has done, whose limit is the cost of compiling.

        Stretches that look alike share it, so it outlasts a user's code being traced anew.
        """
        outline = _outline(self._jaxpr)
        return PLAIN.kept(hash(tuple(outline)), lambda: Budget(costs.compiling(len(outline))))

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._jaxpr)


def _compiled_for(jaxpr: Jaxpr, platform: str) -> Compiled:
    return Compiled(for_a_cpu(jaxpr) if platform == "cpu" else jaxpr)


def _outline(jaxpr: Jaxpr) -> list[Hashable]:
    """Each equation's primitive, input types and literals. It may only affect speed."""
    found: list[Hashable] = []
    for each in jaxpr.eqns:
        inputs = [str(a.val) if isinstance(a, Literal) else a.aval for a in each.invars]
        found.append((each.primitive.name, *inputs))
        for inner in jaxprs_in_params(each.params):
            found += _outline(inner)
    return found
