"""Checks of the metrics' values, which run in the same program that computes the score."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.sharding import NamedSharding

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.api.metrics.arguments import Probabilities, lane_axes
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.programs import SMALL, Static
from jaxlogit._src.execution.running import home_of, is_concrete, is_plain, platform_of, run
from jaxlogit._src.host.inputs.padding import is_cheap
from jaxlogit._src.numerics.arrays import along_rows, lengthened


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Check:
    passed: Array
    row: Array
    value: Array
    message: str = field(metadata={"static": True})
    """A template that is filled in with the `row` and `value` of the first entry that fails."""


Scored = tuple[Array, list[Check]]
_MISSING = "Give a row whose label is missing, as in `shard_rows`' padding, a sample_weight of 0."


def require(holds: Array, values: Array, message: str) -> Check:
    first = jnp.argmin(holds.ravel())
    value = lax.stop_gradient(values).ravel()[first]
    return Check(holds.all(), first // (holds.size // len(holds)), value, message)


def _without_padding(values: Array, weights: Array) -> Array:
    """Replace NaN, or a label such as -100, in rows of no weight by the heaviest row's values."""
    usable = (jnp.isfinite(values) & (values >= 0)).reshape(len(values), -1).all(axis=1)
    return jnp.where(along_rows(usable | (weights != 0), values), values, values[weights.argmax()])


def _evaluate(how: Static, *arrays: PyTree) -> Scored:
    score_of, options, lanes = how.value
    arrays = jax.tree.map(lambda a: jnp.asarray(a, jax.dtypes.canonicalize_dtype(a.dtype)), arrays)
    true, predicted, weights, *rest = arrays

    def one_lane(predicted: Array | Probabilities) -> Scored:
        pair = true, predicted
        if weights is not None:
            pair = jax.tree.map(lambda a: _without_padding(a, weights), pair)
        score, checks = score_of(*pair, weights, *rest, **dict(options))
        passed = jnp.array([check.passed for check in checks]).all()
        if lanes:
            # An invalid fit predicts NaN, or the class -1. Only its own lane's score fails.
            values = jax.tree.leaves(predicted)[0]
            invalid = jnp.isnan(values).all() | ((values == -1).all() & (true != -1).all())
            passed &= ~invalid
            checks = [replace(check, passed=check.passed | invalid) for check in checks]
        failure = jnp.nan if jnp.issubdtype(score.dtype, jnp.floating) else -1
        return jnp.where(passed, score, failure), checks

    for _ in range(lanes):
        one_lane = jax.vmap(one_lane)
    return one_lane(predicted)


def _raise_first(checks: list[Check], remedy: str) -> None:
    for check in checks:
        if not isinstance(check.passed, Tracer) and not np.asarray(check.passed).all():
            lane = np.unravel_index(np.argmin(check.passed), check.passed.shape)
            row, value = (np.asarray(a)[lane].item() for a in (check.row, check.value))
            where = f"In lane {list(map(int, lane))}: " if lane else ""
            raise ValueError(where + check.message.format(row=row, value=value) + remedy)


def checked(score_of: Callable[..., Scored], *arrays: PyTree, **options: Hashable) -> Array:
    (true, predicted, weights, *rest), home = arrays, home_of(arrays)
    first = jax.tree.leaves(predicted)[0]
    lanes = lane_axes(true.shape, first.shape) or 0
    is_square = first.shape == true.shape * 2
    rows = plan.round_up(len(true), 2, 1024)
    holder = None if isinstance(first, np.ndarray) else platform_of(first)
    if (
        is_plain(arrays)
        and not isinstance(home, NamedSharding)
        and plan.is_padded(first.size, holder)
        and is_cheap(first.size, first.size // max(len(true), 1) * rows)
    ):
        # Padding with rows of no weight leaves few shapes to compile. The default weights are
        # integers, so that counts stay integers.
        weights = lengthened(np.ones(len(true), np.int32) if weights is None else weights, rows, 0)
        true = lengthened(true, rows)
        predicted = jax.tree.map(lambda a: lengthened(a, rows, axis=lanes), predicted)
    how = Static((score_of, tuple(options.items()), lanes))
    score, checks = run(_evaluate, how, true, predicted, weights, *rest, cache=SMALL)
    score = score if home is None or not is_concrete(score) else jax.device_put(score, home)
    _raise_first(checks, " For as many lanes as rows, use jax.vmap." if is_square else "")
    return score


def check_weights(weights: Array | None) -> list[Check]:
    if weights is None:
        return []
    return [
        require(
            jnp.isfinite(weights) & (weights >= 0),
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
        f"jaxlogit.predict gives. {_MISSING}"
    )
    return [
        require(jnp.isfinite(array) & (array == jnp.round(array)), array, name + problem)
        for name, array in labels.items()
        if jnp.issubdtype(array.dtype, jnp.floating)
    ]


def membership(true: Array, scores: Array) -> tuple[Array, Check]:
    """Whether each row is in the class of each of its scores."""
    k = 2 if true.shape == scores.shape else scores.shape[1]
    # A narrow type would wrap the number of classes.
    true = true.astype(jnp.promote_types(true.dtype, jnp.int32))
    check = require(
        (true >= 0) & (true <= k - 1) & (true == jnp.round(true)),
        true,
        f"y_true is {{value:g}} in row {{row}}, but predictions of shape {scores.shape} need whole "
        f"numbers from 0 to {k - 1}. Pass the labels first, numbered by jaxlogit.encode_labels. "
        + _MISSING,
    )
    return true == 1 if true.shape == scores.shape else true[:, None] == jnp.arange(k), check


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
    # The tolerance of 0.01 is wide enough for probabilities that were once held in bfloat16.
    return member, [known, in_range] + [
        require(jnp.abs(total - 1) <= 0.01, total, name + remedy)
        for name, total in [("y_true", member.sum(axis=1)), ("y_proba", proba.sum(axis=1))]
    ]
