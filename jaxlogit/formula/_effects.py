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
_HALVINGS, _REMAINING = 30, 1e-3
"""So many halvings leave a billionth of a move. A change that keeps a thousandth is a jump."""
_SPLIT = 0.49
"""A move is cut beside its middle, since a formula's pole is often half-way between two values."""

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
        low, high, step = along.around()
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

    def around(self, steps: int = 1) -> tuple[Means, Means, np.ndarray]:
        """The means just below and above the values, and the distance between the two."""
        values = self.values
        spread, bounds = np.nanstd(values), (np.nanmin(values), np.nanmax(values))
        # The step is also small relative to the value itself, as a logarithm needs, down to
        # 1e-4 of the spread, below which the difference would be mostly rounding. It stays within
        # the observed range, outside which a spline is undefined.
        size = np.clip(np.where(values == 0, np.inf, np.abs(values)), 1e-4 * spread, spread)
        low, high = (np.clip(values + side * steps * _STEP * size, *bounds) for side in (-1, 1))
        return self.at(low), self.at(high), np.nan_to_num(high - low, nan=np.inf)

    def is_smooth(self, low: Means, high: Means, step: np.ndarray) -> bool:
        """Whether the design moves along the variable, and nowhere jumps. See `around`."""
        steepest = _quotients(low, high, step).max(axis=0)
        # Over a step ten times as long, the difference quotient of a smooth term stays the same,
        # while that of a jump at a row falls tenfold. A factor of 2 tells them apart.
        longer = _quotients(*self.around(steps=10)).max(axis=0)
        if not (steepest.any() and (steepest <= 2 * longer).all()):
            return False
        # A jump between rows shows in a move to the next value. Only one row makes that move, and
        # in an interaction it may not count. With the values reversed, many rows cross the jump.
        order = np.argsort(self.values)[: np.isfinite(self.values).sum()]
        distinct = np.unique(self.values[order])
        following = distinct[np.searchsorted(distinct[:-2], self.values[order]) + 1]
        for targets in (following, self.values[order[::-1]]):
            ends = self.values.copy()
            ends[order] = targets
            # A move to an infinite cell is refused, and then shows nothing.
            with np.errstate(all="ignore"), suppress(ValueError):
                quotients = _quotients(high, self.at(ends), np.abs(ends - self.values) + step)
                suspects = np.fmax.reduce(quotients) > 2 * steepest
                if suspects.any() and self._keeps_changing(ends, suspects):
                    return False
        return True

    def _keeps_changing(self, ends: np.ndarray, columns: np.ndarray) -> bool:
        """Bisect each row's move to its `ends`, keeping the half in which `columns` change more."""
        starts = self.values
        first, last = (self.at(values).design[:, columns] for values in (starts, ends))
        scale = np.fmax.reduce(np.abs(last - first))

        def change(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return (np.abs(b - a) / scale).max(axis=1)

        for _ in range(_HALVINGS):
            middles = starts + _SPLIT * (ends - starts)
            middle = self.at(middles).design[:, columns]
            early = change(first, middle) > change(middle, last)
            starts, ends = np.where(early, starts, middles), np.where(early, middles, ends)
            first = np.where(early[:, None], first, middle)
            last = np.where(early[:, None], middle, last)
        return bool((change(first, last) > _REMAINING).any())


def _quotients(low: Means, high: Means, step: np.ndarray) -> np.ndarray:
    """The size of each cell's difference quotient. It is NaN where a term's domain was left."""
    return np.abs(high.design - low.design) / step[:, None]


def _in_order(encoding: Encoding) -> list[str]:
    """The variables, in the order in which the formula first reads them."""
    read = (_syntax.variables([e], encoding.dtypes, {}) for e in encoding.expressions.values())
    return list(dict.fromkeys(name for names in read for name in names if name in encoding.dtypes))
