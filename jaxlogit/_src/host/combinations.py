"""Arguments that are fine alone and not supported together."""

from typing import Any

from jaxlogit._src.basics.models import Model
from jaxlogit._src.design.sharded import shard_count
from jaxlogit._src.host import conversion
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.solvers.base import Solver

_MAX_FIRTH_FEATURES = 2048
"""Each evaluation factors, and differentiates, a matrix of this size."""


def check_combination(model: Model, inputs: Inputs, solver: Solver | None, firth: bool) -> None:
    smooth = inputs.l1 is None and inputs.lower is None
    if solver is not None:
        _check_solver(solver, inputs.X, smooth)
    if not firth:
        return
    conversion.require_dense(inputs.X, "`firth=True`", "Use `l2`.")
    if "firth" not in model.supports:
        raise ValueError(f"`firth=True` is for Binary() fits. For {model}, use `l2`.")
    if not smooth or getattr(solver, "batch_size", None) is not None:
        raise ValueError(
            "`firth=True` does not combine with `l1`, `bounds` or minibatches. Use it alone or "
            "with `l2`, under `solver=None`."
        )
    if inputs.X.shape[1] > _MAX_FIRTH_FEATURES:
        raise ValueError(
            f"`firth=True` is limited to {_MAX_FIRTH_FEATURES:,} features, and `X` has "
            f"{inputs.X.shape[1]:,}. Use `l2`."
        )


def _check_solver(solver: Solver, X: Any, smooth: bool) -> None:
    remedy = "Use `solver=None`, `LBFGS()` or `NewtonCG()`."
    if "smooth" in solver.needs and not smooth:
        raise ValueError(
            f"{type(solver).__name__} needs a smooth objective, so it cannot take `l1` or "
            "`bounds`. Leave `solver=None`, which can."
        )
    if "dense X" in solver.needs:
        conversion.require_dense(X, solver.name, remedy)
    if "one device" in solver.needs and shard_count(X) > 1:
        raise ValueError(f"{solver.name} would gather a sharded `X` onto every device. {remedy}")
