"""What evaluating and compiling cost, in nominal seconds.

They are counted from shapes and never timed, so a script makes the same choices at every run.
"""

import math
from dataclasses import dataclass
from typing import Any

from jax.extend.core import JaxprEqn

EQUATION = 2e-6
"""Python's time for one equation, whatever the size of its arrays."""
COMPILING_AN_EQUATION, COMPILING_A_LAUNCH = 2e-3, 2e-2
"""XLA's time on a CPU is about this much for each equation, and this much more for each program."""
SHARE_BEFORE_A_CALL = 1 / 2
"""A call that is repeated may be repeated often, so it compiles at this share of the cost."""
CALLS_IN_PARTS = 3000
"""A fit's launches cost 3 ms, so this many fits lose the 10 s that compiling it whole takes."""
_LAUNCH = 3e-5
"""The time to call compiled code and wait for it."""

_MOST_BYTES = 2**26
"""XLA fuses most arrays away, and NumPy stores them all. Above 64 MB that would show in memory."""
_KEPT_CELLS = 2**12
"""The identity matrix of a small table, which is quicker to keep than to make again."""
_CELL = 5e-10
"""The time for each cell of the largest array that an equation reads or writes."""
_SLOWER_CELLS = {
    **dict.fromkeys(["select_n", "reduce_sum", "reduce_max", "reduce_min", "gather"], 2e-9),
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "logistic", "tanh", "pow", "cumsum"], 4e-9),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-max", "scatter-min"], 6e-9),
    "sort": 6e-8,
}
"""That time for the primitives that are slower."""
_PRODUCT = 3e-11
"""The time for each multiplication inside a matrix product or a factorization."""
_COLUMN = 4 * EQUATION
"""Python's time for each column of a factorization or a triangular solve."""
_VIEWS = {
    "broadcast_in_dim", "copy", "dynamic_slice", "iota", "optimization_barrier", "reshape", "rev",
    "slice", "split", "squeeze", "stop_gradient", "transpose", "unstack",
}  # fmt: skip
"""The primitives whose time does not grow with their arrays."""


@dataclass
class Budget:
    """How much may be spent on a slower way of running something, before it is compiled."""

    limit: float
    spent: float = 0.0

    def spend(self, cost: float) -> bool:
        """Count the `cost`, and return whether the total is still within the limit."""
        self.spent += cost
        return self.spent <= self.limit


def compiling(equations: int) -> float:
    return COMPILING_A_LAUNCH + COMPILING_AN_EQUATION * equations


def evaluating(equation: JaxprEqn) -> float:
    """The cost of an equation that has a NumPy rule."""
    name = equation.primitive.name
    if name in _VIEWS:
        return EQUATION
    inputs: list[Any] = [atom.aval for atom in equation.invars]
    output: Any = equation.outvars[0].aval
    if output.size * output.dtype.itemsize > _MOST_BYTES:
        return math.inf
    read = inputs[1:] if name == "gather" else inputs
    cells = max([output.size, *[a.size for a in read]])
    cost = EQUATION + cells * _SLOWER_CELLS.get(name, _CELL)
    if name == "dot_general":
        summed = equation.params["dimension_numbers"][0][0]
        return cost + _PRODUCT * output.size * math.prod(inputs[0].shape[a] for a in summed)
    if name in ("cholesky", "triangular_solve"):
        return cost + (_PRODUCT * output.size + _COLUMN) * inputs[0].shape[-1]
    return cost


def launching(cells: int) -> float:
    """The cost of an equation that is left to JAX, and has this many cells in its result."""
    return _LAUNCH + cells * _CELL


def is_worth_keeping(equation: JaxprEqn) -> bool:
    """Whether to store the result of an equation of constants. A large broadcast is only a view."""
    output: Any = equation.outvars[0].aval
    return output.size <= _KEPT_CELLS or equation.primitive.name == "broadcast_in_dim"
