"""The likelihood-ratio test of nested fits."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.api.inference import sketch
from jaxlogit._src.api.inference.tables import Inference, Parts
from jaxlogit._src.execution.programs import SMALL
from jaxlogit._src.execution.running import is_concrete, run
from jaxlogit._src.numerics.arrays import epsilon
from jaxlogit._src.problem.results import Status

_FLAWS = (
    "A fit has not reached its optimum. Check each table's `result.status`.",
    "The fits are of different data: their `n_obs` differ. Fit both to the same rows and weights.",
    "`full` must have more parameters than `reduced`, not counting aliased ones. Pass the "
    "smaller model first.",
    "The fits are of different data: their labels or weights differ. Fit both to the same `y` and "
    "`weights`, in the same order.",
    "The models are not nested: the columns of `full` do not make up every column of `reduced` and "
    "any difference of their offsets. Fit both to the same rows in the same order, and give `full` "
    "every column of `reduced`; or compare their `aic`.",
    "`full` fits worse than `reduced`, so they are not nested. Give `full` every column of "
    "`reduced`, and the same `y`.",
)


class LikelihoodRatio(NamedTuple):
    """What `likelihood_ratio_test` returns."""

    statistic: Array
    df: Array
    p: Array


def likelihood_ratio_test(reduced: Inference, full: Inference) -> LikelihoodRatio:
    """Test the fall in deviance from `reduced` to `full` against a chi-square distribution.

    Both come from `infer` on the same rows, labels and weights. Each column of `reduced`, and any
    difference of the offsets, must be a combination of the columns of `full`. Any other pair
    raises; among lanes, which broadcast, or under a transformation, it gives NaN. Unlike a Wald
    test, this one has an answer for a column that separates.

    Args:
        reduced: The table of the smaller model, or what `formula.infer` returns.
        full: The larger model's. The degrees of freedom are `full.n_params - reduced.n_params`.

    >>> X, y = np.array([[0.0, 1], [1, 0], [2, 0], [3, 1], [1, 1], [2, 1]]), [0, 1, 0, 1, 1, 0]
    >>> int(likelihood_ratio_test(infer(X[:, :1], y), infer(X, y)).df)
    1
    """
    reduced, full = (getattr(model, "table", model) for model in (reduced, full))
    for name, table in [("reduced", reduced), ("full", full)]:
        if not isinstance(table, Inference):
            raise TypeError(f"`{name}` must come from `infer`, not be a {type(table).__name__}.")
        if not table._labels.maximum_likelihood:
            raise ValueError(
                f"`{name}` uses `firth`, `clusters` or sampling weights, under which the ratio "
                "is not chi-square. Use the table's Wald tests, or refit without them."
            )
    if reduced._sketch is None or full._sketch is None:
        raise ValueError(
            "A table that release 0.1 pickled holds nothing by which to check that the models are "
            "nested. Call `infer` again, or compare their `deviance` yourself."
        )
    kinds = [(table._labels.title, table._labels.classes) for table in (reduced, full)]
    if (
        kinds[0] != kinds[1]
        or reduced._sketch.outcomes.shape[-1] != full._sketch.outcomes.shape[-1]
    ):
        raise ValueError(
            "`reduced` and `full` have different classes or models. Use one `model` for both."
        )
    comparisons = run(sketch.compare, reduced._sketch, full._sketch, cache=SMALL)
    test, flaws = run(_test, _Figures.of(reduced), _Figures.of(full), *comparisons, cache=SMALL)
    if is_concrete(flaws) and flaws.ndim == 1 and np.any(flaws):
        raise ValueError(_FLAWS[int(np.argmax(flaws))])
    return test


class _Figures(NamedTuple):
    """What the test needs of a table. No shape depends on the columns, so it compiles only once."""

    deviance: Parts
    n_obs: Array
    n_params: Array
    status: Array

    @classmethod
    def of(cls, table: Inference) -> "_Figures":
        return cls(table._measures["deviance"], table.n_obs, table.n_params, table.result.status)


def _test(
    reduced: _Figures, full: _Figures, same_outcomes: Array, nested: Array
) -> tuple[LikelihoodRatio, Array]:
    """The test, and a flag for each of the `_FLAWS` that would make it invalid."""

    def unsolved(table: _Figures) -> Array:
        return (table.status != Status.CONVERGED.value) & (table.status != Status.SEPARATED.value)

    (larger, larger_rest), (smaller, smaller_rest) = reduced.deviance, full.deviance
    fall, df = (larger - smaller) + (larger_rest - smaller_rest), full.n_params - reduced.n_params
    # This allows for the rounding of two long sums, each taken at a rounded optimum.
    rounding = 100 * epsilon()
    flaws = jnp.stack(
        [
            unsolved(reduced) | unsolved(full),
            # The same weights, summed in another order, differ by a few roundings.
            jnp.abs(reduced.n_obs - full.n_obs) > 4 * epsilon() * full.n_obs,
            df <= 0,
            ~same_outcomes,
            ~nested,
            fall < -rounding * (1 + larger),
        ]
    )
    statistic = jnp.where(flaws.any(axis=0), jnp.nan, jnp.maximum(fall, 0))
    return LikelihoodRatio(
        statistic, df, lax.igammac(jnp.asarray(df / 2, statistic.dtype), statistic / 2)
    ), flaws
