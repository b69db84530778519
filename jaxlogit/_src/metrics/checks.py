"""Values are checked with the score: by NumPy if the rows are few, or else in one program."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer

from jaxlogit._src.basics.arrays import along_rows
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.programs import SMALL, Static
from jaxlogit._src.execution.running import run
from jaxlogit._src.metrics.arguments import Values


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Check:
    passed: Array
    row: Array
    value: Array
    message: str = field(metadata={"static": True})
    """A template for `row` and `value`, which are those of the first offender."""


Scored = tuple[Array, list[Check]]


def require(holds: Array, values: Array, message: str) -> Check:
    first = xp.argmin(holds.ravel())
    value = xp.stop_gradient(values).ravel()[first]
    return Check(holds.all(), first // (holds.size // len(holds)), value, message)


def _without_padding(values: Array, weights: Array) -> Array:
    """A row of no weight may hold NaN, or a label such as -100. It then copies the heaviest."""
    usable = (xp.isfinite(values) & (values >= 0)).reshape(len(values), -1).all(axis=1)
    return xp.where(along_rows(usable | (weights != 0), values), values, values[weights.argmax()])


def _evaluate(how: Static, *arrays: Any) -> Scored:
    score_of, options = how.value
    arrays = jax.tree.map(lambda a: xp.asarray(a, jax.dtypes.canonicalize_dtype(a.dtype)), arrays)
    if (weights := arrays[2]) is not None:
        arrays = (*(_without_padding(a, weights) for a in arrays[:2]), *arrays[2:])
    score, checks = score_of(*arrays, **dict(options))
    if xp.on_host:
        _raise_first(checks)
        return score, []
    passed = jnp.stack([check.passed for check in checks]).all() if checks else True
    failure = jnp.nan if jnp.issubdtype(score.dtype, jnp.floating) else -1
    return jnp.where(passed, score, failure), checks


def _raise_first(checks: list[Check]) -> None:
    for check in checks:
        if not isinstance(check.passed, Tracer) and not check.passed:
            raise ValueError(check.message.format(row=int(check.row), value=check.value.item()))


def checked(score_of: Callable[..., Scored], *arrays: Values | None, **options: Any) -> Array:
    cheap = all(plan.is_cheap_in_numpy(a.shape) for a in arrays if a is not None)
    how = Static((score_of, tuple(options.items())))
    score, checks = run(_evaluate, how, *arrays, host=cheap, cache=SMALL)
    _raise_first(checks)
    return score


def check_weights(weights: Array | None) -> list[Check]:
    if weights is None:
        return []
    return [
        require(
            xp.isfinite(weights) & (weights >= 0),
            weights,
            "sample_weight is {value:g} in row {row}. Weights must be finite and not negative.",
        ),
        require(
            (weights > 0).any(keepdims=True),
            weights,
            "sample_weight is 0 in every row. Give at least one row a positive weight.",
        ),
    ]


def check_whole(**labels: Array) -> list[Check]:
    problem = (
        " is {value:g} in row {row}, which is not a label. Pass whole numbers, such as "
        "jaxlogit.predict gives, and drop rows whose label is missing."
    )
    return [
        require(xp.isfinite(array) & (array == xp.round(array)), array, name + problem)
        for name, array in labels.items()
        if jnp.issubdtype(array.dtype, jnp.floating)
    ]


def membership(true: Array, scores: Array) -> tuple[Array, Check]:
    """Whether each row is in the class of each of its scores."""
    k = 2 if true.shape == scores.shape else scores.shape[1]
    # A narrow type would wrap the number of classes.
    true = true.astype(jnp.promote_types(true.dtype, jnp.int32))
    check = require(
        (true >= 0) & (true <= k - 1) & (true == xp.round(true)),
        true,
        f"y_true is {{value:g}} in row {{row}}, but predictions of shape {scores.shape} need whole "
        f"numbers from 0 to {k - 1}. Pass the labels first, numbered by jaxlogit.encode_labels.",
    )
    return true == 1 if true.shape == scores.shape else true[:, None] == xp.arange(k), check


def outcomes(true: Array, proba: Array) -> tuple[Array, list[Check]]:
    """`membership`, for scores that must be probabilities of exclusive classes."""
    member, known = membership(true, proba)
    in_range = require(
        (proba >= 0) & (proba <= 1),
        proba,
        "y_proba is {value:g} in row {row}, outside [0, 1]. Pass probabilities, such as "
        "jaxlogit.predict_proba gives.",
    )
    if proba.ndim == 1:
        return member, [known, in_range]
    remedy = " sums to {value:g} in row {row}, not to 1. Score multiple labels a column at a time."
    # Wide enough for probabilities that were once held in bfloat16.
    return member, [known, in_range] + [
        require(xp.abs(total - 1) <= 0.01, total, name + remedy)
        for name, total in [("y_true", member.sum(axis=1)), ("y_proba", proba.sum(axis=1))]
    ]
