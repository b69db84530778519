"""Checks of users' models, penalties and solvers.

Their methods are traced on dummy shapes before a fit, so that an error can name the method at
fault.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit._src.execution.programs import traceable
from jaxlogit._src.execution.pytrees import Pytree
from jaxlogit._src.execution.user_code import fingerprint
from jaxlogit._src.host.inputs.conversion import numeric, with_arrays
from jaxlogit._src.host.inputs.frames import FOR_LABELS
from jaxlogit._src.numerics.arrays import as_float, float_dtype
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.models.several_logits import SeveralLogits
from jaxlogit._src.problem.penalties.base import Penalty

P = TypeVar("P", bound=Pytree)
_Calls: TypeAlias = dict[str, tuple[jax.ShapeDtypeStruct, ...]]
"""The names of some methods, each with the shapes of its arguments."""

_ROWS = 13
"""The rows of the dummy arguments: an odd count, which a user's field is unlikely to match."""


def require(instance: object, base: type, *methods: str) -> None:
    for method in methods:
        if getattr(type(instance), method) is getattr(base, method):
            names = getattr(base, method).__code__
            arguments = ", ".join(names.co_varnames[: names.co_argcount])
            raise TypeError(
                f"{type(instance).__name__} has no `{method}`. Define `{method}({arguments})`."
            )


def checked_model(model: Model, y: Any) -> Model:
    if model._is_built_in:
        return model
    require(model, Model, "loss", "mean")
    # The fitted `Params` will hold these fields.
    model = jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, model)
    model = with_several_logits(model, y)
    if isinstance(model, SeveralLogits):
        return _checked_logits(model, np.shape(y)[1:])
    if not model.convex and (model.intercept_shape or not model._elementwise):
        raise TypeError(
            f"{type(model).__name__} gives its own `loss` or `mean` to a model that cannot take "
            "one. Derive it from `Model`, `Binary` or `Softmax`."
        )
    if model.intercept_shape:
        return model
    rows, wanted = jax.ShapeDtypeStruct((_ROWS,), float_dtype()), "one value for each row"
    calls: _Calls = {"loss": (rows, rows), "mean": (rows,), "valid_labels": (rows,)}
    for method, args in calls.items():
        _check_method(model, method, args, rows.shape, wanted)
    return _pinned(model, Model, calls)


def with_several_logits(model: Model, y: object) -> Model:
    """Wrap a user's model that has a field `k` in `SeveralLogits`, which is what solvers see."""
    if not model._has_own_logits:
        return model
    if model.logit_shape[0] < 2:
        raise ValueError(
            f"{model} has a field `k`, which is its number of logits a row and must be at least "
            "2. For one logit, give that field another name."
        )
    labels = numeric(y, "y", may_miss=True, remedies=FOR_LABELS)
    whole_labels = labels.dtype.kind in "biu" and labels.shape[1:] != model.logit_shape
    return SeveralLogits(model, whole_labels)


def _checked_logits(model: SeveralLogits, label_shape: tuple[int, ...]) -> SeveralLogits:
    z = jax.ShapeDtypeStruct((_ROWS, *model.logit_shape), float_dtype())
    dtype = jax.dtypes.canonicalize_dtype(int if model.whole_labels else float)
    y = jax.ShapeDtypeStruct(z.shape if label_shape == model.logit_shape else (_ROWS,), dtype)
    calls: _Calls = {"loss": (z, jax.eval_shape(model.own._targets, y))}
    if type(model.own).valid_labels is not Model.valid_labels:
        calls["valid_labels"] = (y,)
    for method, args in calls.items():
        _check_method(model.own, method, args, (_ROWS,), "one value for each row")
    _check_method(model.own, "mean", (z,), None, "")
    return replace(model, own=_pinned(model.own, Model, calls | {"mean": (z,)}))


def checked_penalty(penalty: object, shape: tuple[int, ...]) -> Penalty | None:
    """Check a penalty against coefficients of this `shape`, and convert its fields to arrays."""
    if penalty is None:
        return None
    if not isinstance(penalty, Penalty):
        raise TypeError(
            "`penalty` must be an instance of a `jaxlogit.Penalty`, such as `GroupLasso(strength, "
            f"groups)`, not {penalty!r:.60}. The ridge and the lasso are `l2=` and `l1=`."
        )
    if isinstance(getattr(penalty, "strength", None), str):
        raise ValueError("A `strength` of 'auto' is a grid. Use `path` or `cross_validate`.")
    penalty.check(shape[0])
    penalty = with_arrays(penalty)
    if penalty._is_built_in:
        return penalty
    require(penalty, Penalty, "value")
    coef, blocks = jax.ShapeDtypeStruct(shape, float_dtype()), penalty.blocks()
    _check_method(penalty, "value", (coef,), (), "one number")
    if blocks is not None and jnp.shape(blocks) != shape[:1]:
        raise TypeError(f"`{type(penalty).__name__}.blocks` must return {shape[0]} block numbers.")
    calls: _Calls = {"value": (coef,)}
    if not penalty.smooth:
        steps = () if blocks is None else shape[:1] + (1,) * (len(shape) - 1)
        calls["prox"] = coef, jax.ShapeDtypeStruct(steps, float_dtype())
        _check_method(penalty, "prox", calls["prox"], shape, "an array like `coef`")
    return _pinned(penalty, Penalty, calls)


def take_float64(
    model: Model, penalty: Penalty | None, shape: tuple[int, ...], y_shape: tuple[int, ...] = ()
) -> bool:
    """Whether the model's loss and the penalty can be evaluated in float64."""

    def evaluate(model: Model, penalty: Penalty | None) -> list[jax.Array]:
        coef, found = jnp.zeros(shape), []
        if isinstance(model, SeveralLogits) or not (model._is_built_in or model.intercept_shape):
            z, y = (jnp.zeros((_ROWS, *own[1:])) for own in (shape, y_shape))
            found += [model.loss(z, y), model.slope(z, y)]
        if penalty is not None and not penalty._is_built_in:
            step = jnp.ones(() if penalty.blocks() is None else shape[:1] + (1,) * (len(shape) - 1))
            slope = jax.grad(penalty.value)(coef) if penalty.smooth else penalty.prox(coef, step)
            found += [slope, as_float(penalty.value(coef))]
        return found

    return _runs_in_float64(evaluate, model, penalty)


def mean_takes_float64(model: Model) -> bool:
    shape = _ROWS, *model.intercept_shape
    return _runs_in_float64(lambda model: [model.mean(jnp.zeros(shape))], model)


def _runs_in_float64(function: Callable[..., list[jax.Array]], *instances: Pytree | None) -> bool:
    """Some users' code does not, such as a callback or a convolution with weights in float32."""
    if all(instance is None or instance._is_built_in for instance in instances):
        return True

    def of_floats(*instances: Pytree | None) -> list[jax.Array]:
        return function(*jax.tree.map(as_float, instances))

    # JAX keeps one copy of a NumPy array for both precisions, so code that closes over one must
    # stay in one precision. Such an array is the same object in two traces, unlike one that the
    # code makes as it runs.
    one, other = (jax.make_jaxpr(traceable(of_floats))(*instances).consts for _ in range(2))
    if any(a is b and not isinstance(a, jax.Array) for a, b in zip(one, other, strict=False)):
        return False
    with suppress(Exception), jax.enable_x64(True):
        found = jax.eval_shape(traceable(of_floats), *instances)
        return all(a.dtype == np.float64 for a in found)
    return False


def _pinned(instance: P, base: type, calls: _Calls) -> P:
    """Tag `instance` with a fingerprint of its code, so that later fits can reuse a program.

    The fingerprint covers only the methods in `calls`. If the user has overridden any other,
    `instance` is returned untagged.
    """
    for name in dir(base):
        code = getattr(type(instance), name)
        module = getattr(getattr(code, "fget", code), "__module__", "jaxlogit")
        if not (name in calls or name.startswith("_") or module.split(".")[0] == "jaxlogit"):
            return instance

    def everything(instance: P, calls: _Calls) -> object:
        # The gradient is traced too, so that the fingerprint covers a custom derivative.
        name, (first, *rest) = next(iter(calls.items()))
        slope = jax.grad(lambda a: jnp.sum(getattr(instance, name)(a, *rest), dtype=a.dtype))(first)
        return slope, [getattr(instance, name)(*args) for name, args in calls.items()]

    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, float_dtype()), instance)
    return instance._pinned(fingerprint(traceable(everything), shapes, OrderedDict(calls)))


def _check_method(
    instance: Pytree,
    method: str,
    args: tuple[jax.ShapeDtypeStruct, ...],
    shape: tuple[int, ...] | None,
    what: str,
) -> None:
    name, given = f"`{type(instance).__name__}.{method}`", [a.shape for a in args]
    try:
        found = jax.eval_shape(
            traceable(lambda instance, *args: getattr(instance, method)(*args)), instance, *args
        )
    except Exception as error:
        raise TypeError(
            f"{name} failed on traced arguments of the shapes {given} and the dtypes "
            f"{[a.dtype.name for a in args]}: {error!r}. Write it in `jax.numpy`, with no `if` on "
            "an array or on a field that holds a float, and with no field that has a value for "
            "each row."
        ) from error
    if shape is not None and (found := getattr(found, "shape", found)) != shape:
        raise TypeError(
            f"{name} must return {what}, of shape {shape}. For arguments of the shapes {given} it "
            f"returned {found}."
        )
