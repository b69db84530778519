"""Turning `strata`, a label for each row, into the conditional logit model."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.aliases import AnyArray
from jaxlogit._src.execution.running import is_concrete, is_readable, primals
from jaxlogit._src.host.inputs.labels import group_numbers
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.models.conditional import Conditional, Strata
from jaxlogit._src.problem.models.logistic import Binary


def stratified(
    model: Model, strata: object, n: int, y: AnyArray | None = None, weights: AnyArray | None = None
) -> Model:
    """The conditional logit for `strata`, or `model` without any. `y` and `weights` are arrays."""
    if strata is None:
        return model
    if type(model) not in (Binary, Conditional):
        raise ValueError(
            f"`strata` gives the conditional logit, which is binary. Drop `model={model}`."
        )
    if not is_concrete(strata):
        raise TypeError(
            "`strata` sets the shapes of the program, so it cannot be traced. Close over it. For "
            "strata that differ by lane, give all one layout, and pad with rows of weight zero."
        )
    codes, (y, weights) = group_numbers(strata, "strata", n)[0], primals((y, weights))
    if weights is not None and is_readable(weights):
        _check_weights(codes, np.asarray(weights))
    cases = np.asarray(y) == 1 if y is not None and is_readable(y) else None
    return Conditional(Strata.of(codes, cases))


def _check_weights(codes: np.ndarray, weights: np.ndarray) -> None:
    largest = np.zeros(codes.max() + 1, weights.dtype)
    np.maximum.at(largest, codes, weights)
    if (uneven := (weights > 0) & (weights < largest[codes])).any():
        raise ValueError(
            f"`weights` is {weights[uneven.argmax()]:g} at row {uneven.argmax()}, but more in "
            "another row of its stratum. A weight repeats a whole stratum: give its rows the "
            "same, or 0 to drop one."
        )


def cuts_a_stratum(
    model: Model, labels: AnyArray | None, weights: AnyArray | None, name: str
) -> Array | None:
    """Whether `labels` differ within a stratum, among the rows that have weight.

    Values that can be read raise if they do, and give None if not. Traced ones give a flag.
    """
    if labels is None or not isinstance(model, Conditional):
        return None
    given = primals((model.strata.of_row, labels, 1 if weights is None else weights))
    xp = np if is_readable(given) else jnp
    strata, labels, weights = map(xp.asarray, given)
    strata = xp.where(weights > 0, strata, -1)
    rows = xp.argsort(strata)
    strata, labels = strata[rows], labels[rows]
    cut = (strata[1:] == strata[:-1]) & (strata[1:] >= 0) & (labels[1:] != labels[:-1])
    if xp is jnp:
        return cut.any()
    if cut.any():
        first, second = sorted(rows[cut.argmax() :][:2])
        raise ValueError(
            f"`{name}` cuts through a stratum: it parts row {first} from row {second}, and a row "
            "means nothing without the rest of its stratum. Give all its rows one label."
        )
    return None


def invalid_if_cut(model: Model, inputs: Inputs, labels: AnyArray | None, name: str) -> Inputs:
    """The `inputs`, which make every fit invalid if traced `labels` cut through a stratum."""
    cut = cuts_a_stratum(model, labels, inputs.weights, name)
    return inputs if cut is None else inputs._replace(l2=jnp.where(cut, np.nan, inputs.l2))


def check_informative(model: Conditional, y: AnyArray) -> None:
    if is_readable(y) and np.isin(y, (0, 1)).all():
        share = np.bincount(model.strata.of_row, np.asarray(y)) / np.bincount(model.strata.of_row)
        if not ((share > 0) & (share < 1)).any():
            raise ValueError(
                "No stratum has both a case and a control, so there is nothing to compare. Check "
                "that `strata` labels the matched sets, and not the rows."
            )
