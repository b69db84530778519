"""Average effects by variable: the frame is changed, and the formula is applied to it again."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from jaxlogit._src.host.inputs.warn import warn
from jaxlogit.formula import _frames, _syntax
from jaxlogit.formula._encoding import Encoding
from jaxlogit.formula._means import Means
from jaxlogit.formula._study import Study

_STEP = 1e-5
"""The step, relative to a variable's size. A float64 central difference then has nine digits."""

Effect = tuple[np.ndarray, np.ndarray]
"""The effect on each mean, and the gradient of that effect in the coefficients."""


def by_variable(
    study: Study,
    means: Callable[[pd.DataFrame], Means],
    is_estimable: Callable[[np.ndarray], np.ndarray],
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The names of the effects, their values, and their gradients in the coefficients."""
    frame, encoding, weights = study.frame, study.recipe.encoding, study.options.get("weights")
    shares = np.ones(len(frame)) if weights is None else np.asarray(weights, float)
    shares, found = shares / shares.sum(), {}

    def at(variable: str, values: pd.Series | np.ndarray | np.generic) -> Means:
        return means(frame.assign(**{variable: values}))

    def change(low: Means, high: Means, *, per: float | np.ndarray = 1.0) -> Effect:
        known = is_estimable(((shares / per) @ (high.design - low.design))[None]).all()
        effect = (shares / per) @ (high.values - low.values) * (1 if known else np.nan)
        return effect, high.gradient(weights=shares / per) - low.gradient(weights=shares / per)

    def unknown(why: str) -> Effect:
        warn(why, UserWarning)
        effect, gradient = change(*[means(frame)] * 2)
        return effect * np.nan, gradient * np.nan

    def slope(variable: str) -> Effect:
        values = frame[variable].to_numpy(float, na_value=np.nan)
        has = ~np.isnan(values)  # a missing value that the formula fills in has no slope
        spread, bounds = values[has].std(), (values[has].min(), values[has].max())
        # The step is also small relative to the value itself, as a logarithm needs, down to
        # 1e-4 of the spread, below which the difference would be mostly rounding. It stays within
        # the observed range, outside which a spline is undefined.
        size = np.clip(np.where(values == 0, np.inf, np.abs(values)), 1e-4 * spread, spread)
        ends = [np.clip(values + steps * _STEP * size, *bounds) for steps in (-1, 1, -10, 10)]
        step, stride = (np.where(has, ends[i + 1] - ends[i], np.inf) for i in (0, 2))
        # A step ten times as long detects jumps: the difference quotient of a smooth term stays
        # the same, while that of a jump falls tenfold. A factor of 2 tells them apart.
        low, high, lower, higher = (at(variable, end) for end in ends)
        near = (high.design - low.design) / step[:, None]
        far = (higher.design - lower.design) / stride[:, None]
        if near.any() and (np.abs(near).max(axis=0) <= 2 * np.abs(far).max(axis=0)).all():
            return change(low, high, per=step * shares[has].sum())
        return unknown(
            f"The formula jumps along {variable!r}, so it has no average slope, and its effect is "
            "NaN. Make the indicator or the bands a column of their own."
        )

    for variable in _in_order(encoding):
        column = _frames.series(frame[variable])
        if variable in encoding.levels:
            reference, *others = encoding.levels[variable]
            low = at(variable, pd.Series(reference, frame.index))
            is_flag = column.dtype == bool or (reference, others) == (0, [1])
            for level in others:
                name = variable if is_flag else f"{variable}[T.{level}]"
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


def _in_order(encoding: Encoding) -> list[str]:
    """The variables, in the order in which the formula first reads them."""
    read = (_syntax.variables([e], encoding.dtypes, {}) for e in encoding.expressions.values())
    return list(dict.fromkeys(name for names in read for name in names if name in encoding.dtypes))
