"""Average effects by variable: the frame is changed, and the formula is applied to it again."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from jaxlogit._src.host.inputs.warn import warn
from jaxlogit.formula import _frames, _syntax
from jaxlogit.formula._encoding import Encoding
from jaxlogit.formula._means import Means
from jaxlogit.formula._study import Study

_STEP = 1e-5
"""The step, relative to a variable's size. A float64 central difference then has nine digits."""
_STEEPER = 10
"""Between two rows, a smooth term is taken to be at most this much steeper than at any row."""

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
        along = _Along(partial(at, variable), values)
        low, high, step = along.around(values)
        if along.is_smooth(low, high, step):
            return change(low, high, per=step * shares[~np.isnan(values)].sum())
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


@dataclass(frozen=True)
class _Along:
    """The means as one variable changes, while the others keep each row's own values."""

    at: Callable[[np.ndarray], Means]
    values: np.ndarray
    """A missing value that the formula fills in is NaN here, and has no slope."""

    def around(self, centres: np.ndarray, steps: int = 1) -> tuple[Means, Means, np.ndarray]:
        """The means just below and above `centres`, and the distance between the two."""
        spread, bounds = np.nanstd(self.values), (np.nanmin(self.values), np.nanmax(self.values))
        # The step is also small relative to the value itself, as a logarithm needs, down to
        # 1e-4 of the spread, below which the difference would be mostly rounding. It stays within
        # the observed range, outside which a spline is undefined.
        size = np.clip(np.where(centres == 0, np.inf, np.abs(centres)), 1e-4 * spread, spread)
        low, high = (np.clip(centres + side * steps * _STEP * size, *bounds) for side in (-1, 1))
        return self.at(low), self.at(high), np.nan_to_num(high - low, nan=np.inf)

    def is_smooth(self, low: Means, high: Means, step: np.ndarray) -> bool:
        """Whether the design moves along the variable, and nowhere jumps. See `around`."""
        steepest = _steepest(low, high, step)
        # Over a step ten times as long, the difference quotient of a smooth term stays the same,
        # while that of a jump at a row falls tenfold. A factor of 2 tells them apart.
        if (
            not steepest.any()
            or not (steepest <= 2 * _steepest(*self.around(self.values, 10))).all()
        ):
            return False
        # A longer move may leave the domain of a term, and then shows nothing.
        has_step = is_too_steep = False
        with np.errstate(all="ignore"):
            with suppress(ValueError):
                has_step = self._has_step(high, steepest)
            with suppress(ValueError):
                is_too_steep = self._jumps_between_rows(high, step, steepest)
        return not (has_step or is_too_steep)

    def _has_step(self, here: Means, steepest: np.ndarray) -> bool:
        """Whether a column that has no slope at any row changes when the values are reversed."""
        order, turned = (
            np.argsort(self.values)[: np.isfinite(self.values).sum()],
            self.values.copy(),
        )
        turned[order] = self.values[order[::-1]]
        changes = np.abs(self.at(turned).design - here.design).max(axis=0) > 0
        return bool((changes & (steepest == 0) & here.design.any(axis=0)).any())

    def _jumps_between_rows(self, here: Means, step: np.ndarray, steepest: np.ndarray) -> bool:
        """Whether a column changes too much on the way from each row's value to the next."""
        distinct = np.unique(self.values[np.isfinite(self.values)])
        places = np.minimum(np.searchsorted(distinct, self.values) + 1, len(distinct) - 1)
        following = np.where(np.isnan(self.values), np.nan, distinct[places])
        low, high, own_step = self.around(following)
        distance = np.nan_to_num(following - self.values) + step + own_step
        limit = _STEEPER * np.maximum(steepest, _steepest(low, high, own_step))
        return bool((_steepest(here, high, distance) > limit).any())


def _steepest(low: Means, high: Means, step: np.ndarray) -> np.ndarray:
    """The largest difference quotient of each column of the design."""
    return (np.abs(high.design - low.design) / step[:, None]).max(axis=0)


def _in_order(encoding: Encoding) -> list[str]:
    """The variables, in the order in which the formula first reads them."""
    read = (_syntax.variables([e], encoding.dtypes, {}) for e in encoding.expressions.values())
    return list(dict.fromkeys(name for names in read for name in names if name in encoding.dtypes))
