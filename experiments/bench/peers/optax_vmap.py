"""The optax loop as a user's own `jit(vmap(...))`, whose first call is set beside jaxlogit's."""

from experiments.bench.peers.optax_loop import prepare
from experiments.bench.problem import Problem

__all__ = ["DTYPES", "prepare", "solvers"]

DTYPES = ("float32",)


def solvers(problem: Problem) -> list[str]:
    return ["lbfgs under vmap"]
