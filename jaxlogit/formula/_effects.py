"""Average effects by variable: the frame is changed, and the formula is applied to it again."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit._src.host.warn import warn
from jaxlogit.formula import _frames
from jaxlogit.formula._means import Means
from jaxlogit.formula._study import Study

_STEP = 1e-5
"""Of a variable's size. In float64, a central difference then has about nine digits."""

Effect = tuple[np.ndarray, np.ndarray]
"""For each mean, and its gradient in the coefficients."""


def by_variable(
    study: Study,
    means: Callable[[pd.DataFrame], Means],
    is_estimable: Callable[[np.ndarray], np.ndarray],
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The rows' names, their effects and the gradients of those."""
    frame, encoding, weights = study.frame, study.recipe.encoding, study.options.get("weights")
    shares = np.ones(len(frame)) if weights is None else np.asarray(weights, float)
    shares, found = shares / shares.sum(), {}

    def at(variable: str, values: Any) -> Means:
        return means(frame.assign(**{variable: values}))

    def change(low: Means, high: Means, per: Any = 1.0) -> Effect:
        known = is_estimable(((shares / per) @ (high.design - low.design))[None]).all()
        effect = (shares / per) @ (high.values - low.values) * (1 if known else np.nan)
        return effect, high.gradient(weights=shares / per) - low.gradient(weights=shares / per)

    def unknown(why: str) -> Effect:
        warn(why, UserWarning)
        effect, gradient = change(*[means(frame)] * 2)
        return effect * np.nan, gradient * np.nan

    def slope(variable: str) -> Effect:
        values = frame[variable].to_numpy(float)
        # Small beside the value itself too, for a logarithm; and within the range of a spline.
        size = np.clip(
            np.where(values == 0, np.inf, np.abs(values)), 1e-4 * values.std(), values.std()
        )
        ends = [
            np.clip(values + steps * _STEP * size, values.min(), values.max())
            for steps in (-1, 1, -10, 10)
        ]
        # Over ten times the step a slope stays the same, and a jump's quotient falls tenfold.
        low, high, lower, higher = (at(variable, end) for end in ends)
        near = (high.design - low.design) / (ends[1] - ends[0])[:, None]
        far = (higher.design - lower.design) / (ends[3] - ends[2])[:, None]
        if near.any() and (np.abs(near).max(axis=0) <= 2 * np.abs(far).max(axis=0)).all():
            return change(low, high, ends[1] - ends[0])
        return unknown(
            f"The formula jumps along {variable!r}, so it has no average slope, and its effect is "
            "NaN. Make the indicator or the bands a column of their own."
        )

    for variable in sorted(encoding.variables, key=lambda name: _place(name, study)):
        column = frame[variable]
        if variable in encoding.levels:
            reference, *others = encoding.levels[variable]
            low = at(variable, pd.Series(reference, frame.index))
            for level in others:
                name = (
                    variable
                    if column.dtype == bool or (reference, others) == (0, [1])
                    else f"{variable}[T.{level}]"
                )
                found[name] = change(low, at(variable, pd.Series(level, frame.index)))
        elif _frames.is_time(column):
            found[variable] = unknown(f"The effect of {variable!r} is NaN. {_frames.TIME_REMEDY}")
        elif column.isin([0, 1]).all():
            found[variable] = change(*(at(variable, column.dtype.type(value)) for value in (0, 1)))
        elif column.nunique() > 1:
            found[variable] = slope(variable)
    if not found:
        raise ValueError(
            "The formula has no variable that varies, so there is no effect to average."
        )
    effects, gradients = map(np.stack, zip(*found.values(), strict=True))
    return list(found), effects, gradients


def _place(variable: str, study: Study) -> int:
    """That of its first column."""
    return min(study.recipe.encoding.spec.variable_indices.get(variable, [0]) or [0])
