"""Conversion of users' columns to pandas series of one canonical form.

Such a series leaves out its missing values, and its index holds the positions of the other rows.
So integers stay exact and booleans stay booleans, whatever is missing.
"""

import difflib
import sys
from collections.abc import Hashable, Iterable, Sequence
from numbers import Real
from typing import Any, Protocol

import numpy as np
import pandas as pd

from jaxlogit._src.aliases import Frame
from jaxlogit._src.host.inputs.frames import declared_levels

TIME_REMEDY = "A time has no unit: make a column of numbers, as by `.dt.year` or `.dt.days`."
EXACT_IN_FLOAT64 = 2**53

Columns = dict[str, pd.Series]


class DataFrame(Frame, Protocol):
    """A pandas or polars frame."""

    @property
    def columns(self) -> Iterable[Hashable]: ...

    def __len__(self) -> int: ...


def column_names(data: DataFrame) -> list[Hashable]:
    polars = sys.modules.get("polars")
    if not isinstance(data, (pd.DataFrame, polars.DataFrame) if polars else pd.DataFrame):
        raise TypeError(
            f"`data` must be a pandas or polars DataFrame, not a {type(data).__name__}. Build one, "
            "or collect a lazy one."
        )
    return list(data.columns)


def select(data: DataFrame, names: Iterable[str]) -> Columns:
    known, columns = column_names(data), {}
    for name in dict.fromkeys(names):
        if known.count(name) > 1:
            raise ValueError(f"`data` has two columns named {name!r}. Rename one.")
        if name not in known:
            close = difflib.get_close_matches(name, map(str, known), 1)
            hint = f"Did you mean {close[0]!r}?" if close else "Add it, or correct the name."
            raise ValueError(f"`data` has no column {name!r}. {hint}")
        columns[name] = series(data[name]).rename(name)
    return columns


def series(values: object) -> pd.Series:
    """Convert any sequence with a value for each row to a `canonical` series."""
    polars = sys.modules.get("polars")
    if polars and isinstance(values, polars.Series):
        return canonical(_from_polars(values))
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(values, arrow.Array | arrow.ChunkedArray):
        values = pd.arrays.ArrowExtensionArray(values)
    # Left to itself, pandas makes floats of a list's integers if one is missing.
    column = pd.Series(values, dtype=object if isinstance(values, list | tuple) else None)
    return canonical(column.reset_index(drop=True))


def _from_polars(column: Any) -> pd.Series:
    """Convert by way of NumPy, since the conversions of polars and narwhals need pyarrow."""
    polars, dtype = sys.modules["polars"], column.dtype
    rows, column = np.flatnonzero(column.is_not_null().to_numpy()), column.drop_nulls()
    if dtype == polars.Enum:
        levels = pd.CategoricalDtype(dtype.categories.to_list(), ordered=True)
        return pd.Series(column.to_list(), rows, levels)
    values = pd.Series(column.to_numpy(), rows)
    zone = getattr(dtype, "time_zone", None)
    return values.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else values


def canonical(column: pd.Series) -> pd.Series:
    """Drop missing values, and convert to a dtype that does not depend on the column's storage."""
    column = column.dropna()
    if isinstance(column.dtype, pd.ArrowDtype):
        array, levels = sys.modules["pyarrow"].array(column), declared_levels(column)
        column = array.to_pandas(date_as_object=False).set_axis(column.index).dropna()
        # An unordered Arrow dictionary lists its values as they first occur, which is no order.
        if isinstance(column.dtype, pd.CategoricalDtype):
            column = column.astype(object) if levels is None else column.cat.set_categories(levels)
    holds = pd.api.types.infer_dtype(column)
    if holds == "decimal" and any(abs(v) > EXACT_IN_FLOAT64 for v in column):
        holds = "integer" if all(v == v.to_integral_value() for v in column) else holds
    if holds == "integer":
        wide = (np.iinfo(dtype) for dtype in (np.int64, np.uint64))
        low, high = (column.min(), column.max()) if len(column) else (0, 0)
        return column.astype(next((i.dtype for i in wide if i.min <= low <= high <= i.max), object))
    is_mixed = holds.startswith("mixed") and all(isinstance(v, Real | np.bool_) for v in column)
    if is_mixed or holds in ("floating", "decimal"):
        return column.astype(float)
    return column.astype({"boolean": bool, "string": object}.get(holds, column.dtype))


def padded(column: pd.Series, rows: pd.Index) -> pd.Series:
    """The column at `rows`, with NaN for missing values. Large integers stay exact."""
    if is_past_float64(column) and not rows.isin(column.index).all():
        column = column.astype(object)
    return column.reindex(rows)


def shared_rows(rows: pd.Index, columns: Iterable[pd.Series | pd.DataFrame]) -> pd.Index:
    """The subset of `rows` in which no column is missing."""
    for column in columns:
        if not rows.equals(column.index):
            rows = rows[rows.isin(column.index)]
    return rows


def is_past_float64(column: pd.Series) -> bool:
    return column.dtype.kind in "iu" and max(column.max(), -float(column.min())) > EXACT_IN_FLOAT64


def is_factor(column: pd.Series) -> bool:
    return column.dtype == object or isinstance(column.dtype, pd.CategoricalDtype)


def is_time(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column).startswith(("date", "time", "period"))


def levels_of(column: pd.Series) -> list[Any]:
    """The levels that occur, in the order that the dtype declares, or else sorted."""
    return column.astype("category").cat.remove_unused_categories().cat.categories.tolist()


def coded(
    name: str, column: pd.Series, levels: Sequence[Hashable], ordered: bool = False
) -> pd.Series:
    """The column as a categorical with exactly these levels. Any other value is an error."""
    # Looking levels up in a dictionary makes True, 1 and 1.0 the same level.
    places, (rows, seen) = {level: i for i, level in enumerate(levels)}, column.factorize()
    codes = np.array([places.get(level, -1) for level in seen], int)[rows]
    if (new := codes < 0).any():
        raise ValueError(
            f"{name!r} has the level {column[new].tolist()[0]!r}, which the fit did not see; "
            f"{new.sum()} rows have such a level. Drop them, or use one of "
            f"{levels[:10]}{' and so on' if len(levels) > 10 else ''}."
        )
    return pd.Series(pd.Categorical.from_codes(codes, levels, ordered), column.index)
