"""Arguments that are fine alone and not supported together."""

from typing import Any

from jaxlogit._src.basics.models import Binary, Model
from jaxlogit._src.design.sharded import shard_count
from jaxlogit._src.host import conversion
from jaxlogit._src.problem.inputs import Inputs

_MAX_FIRTH_FEATURES = 2048


def check_combination(model: Model, inputs: Inputs, solver: Any, firth: bool) -> None:
    if solver is not None and not _is_smooth(inputs):
        raise ValueError(
            f"{type(solver).__name__} needs a smooth objective, so it cannot take `l1` or "
            "`bounds`. Leave `solver=None`, which can."
        )
    _check_storage(inputs.X, solver, firth)
    if firth:
        _check_firth(model, inputs, solver)


def _is_smooth(inputs: Inputs) -> bool:
    return inputs.l1 is None and inputs.lower is None


def _check_storage(X: Any, solver: Any, firth: bool) -> None:
    """Refuse what would make a sparse X dense, or gather a sharded one."""
    name = "Minibatching" if getattr(solver, "batch_size", None) else type(solver).__name__
    remedy = "Use `solver=None`, `LBFGS()` or `NewtonCG()`."
    factorization = solver.hessian if solver else "none"
    if firth:
        conversion.require_dense(X, "`firth=True`", "Use `l2`.")
    if name == "Minibatching" or factorization != "none":
        conversion.require_dense(X, name, remedy)
    if (name == "Minibatching" or factorization == "qr") and shard_count(X) > 1:
        raise ValueError(f"{name} would gather a sharded `X` onto every device. {remedy}")


def _check_firth(model: Model, inputs: Inputs, solver: Any) -> None:
    if not isinstance(model, Binary):
        raise ValueError(f"`firth=True` is for Binary() fits. For {model}, use `l2`.")
    if not _is_smooth(inputs) or getattr(solver, "batch_size", None) is not None:
        raise ValueError(
            "`firth=True` does not combine with `l1`, `bounds` or minibatches. Use it alone or "
            "with `l2`, under `solver=None`."
        )
    if inputs.X.shape[1] > _MAX_FIRTH_FEATURES:
        raise ValueError(
            f"`firth=True` is limited to {_MAX_FIRTH_FEATURES:,} features, and `X` has "
            f"{inputs.X.shape[1]:,}. Use `l2`."
        )
