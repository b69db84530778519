"""Converting pandas and polars objects to NumPy arrays, with errors that name the column.

Neither library is imported here: a caller who holds a frame has imported it already.
"""

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn, Protocol, TypeGuard, get_args

import numpy as np

from jaxlogit._src.aliases import Frame
from jaxlogit._src.numerics.matrices.factors import FactorTable

if TYPE_CHECKING:
    import pandas as pd

Content = Literal["text", "categorical", "a date or time", "not real numbers", "array of strings"]
"""What an argument can hold in place of numbers. The first three are said of a frame's columns."""
Remedies = Mapping[Content, str]
"""Advice on what an argument holds, where there is better than to convert it to real numbers."""
_Refuse = Callable[[Any, Content], NoReturn]

_TO_DUMMIES = (
    "Pass `jaxlogit.CategoricalMatrix.from_frame(X)`, turn it into 0/1 columns with "
    "`pandas.get_dummies` or polars' `to_dummies`"
)
FOR_FEATURES: Remedies = {
    "text": f"{_TO_DUMMIES}, parse it if it holds numbers, or drop it.",
    "categorical": f"{_TO_DUMMIES}, or drop it.",
    "a date or time": "Turn it into a number, such as days since a recent date, or drop it.",
}
FOR_LABELS: Remedies = dict.fromkeys(
    get_args(Content),
    "Turn labels into class numbers with `codes, classes = jaxlogit.encode_labels(y)`.",
)
FOR_STRENGTHS: Remedies = {"array of strings": "'auto' is a grid, for `path` and `cross_validate`."}
_NUMBER_OBJECTS = ("boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty")
_TIME_OBJECTS = ("date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period")

Labels = tuple[Any, ...]


class _FrameWithColumns(Frame, Protocol):
    @property
    def columns(self) -> Sequence[Hashable]: ...


class LabelledMatrix(np.ndarray):
    """An array that stands for a frame, and has its labels for checks and messages."""

    index: "pd.Index | None" = None
    columns: Iterable[Hashable] = ()


def labelled(
    matrix: Any, columns: Iterable[Hashable] | None, index: "pd.Index | None" = None
) -> Any:
    if columns is None:
        return matrix
    view = matrix.view(LabelledMatrix)
    view.columns, view.index = columns, index
    return view


def _is(value: object, library: str, *types: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, t) for t in types))


def _is_pandas(value: object) -> TypeGuard["pd.DataFrame | pd.Series"]:
    return _is(value, "pandas", "DataFrame", "Series")


def unwrap(value: Any, name: str, may_miss: bool, remedies: Remedies | None) -> Any:
    """Convert a frame or series to an array of its columns' common dtype; pass others through."""
    refuse = partial(_refuse_type, name, remedies)
    if _is_pandas(value):
        array = _from_pandas(value, refuse)
    elif _is(value, "polars", "Series"):
        array = _polars_column(value, refuse)
    elif _is(value, "polars", "DataFrame"):
        columns = [_polars_column(column, refuse) for column in value.get_columns()]
        array = np.stack(columns).T if columns else np.zeros(value.shape)
    elif _is(value, "polars", "LazyFrame"):
        raise TypeError(f"`{name}` is a LazyFrame. Pass `{name}.collect()`.")
    else:
        return unchunked(value)
    if not may_miss and array.dtype.kind == "f" and np.isnan(array.min(initial=0)):
        _refuse_missing(value, name, np.isnan(array).reshape(len(array), -1))
    return array


def _from_pandas(value: "pd.DataFrame | pd.Series", refuse: _Refuse) -> np.ndarray:
    dtypes = [value.dtype] if value.ndim == 1 else value.dtypes.tolist()
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        # Left to itself, pandas makes objects of booleans that sit beside numbers.
        return value.to_numpy(np.result_type(bool, *set(dtypes)))
    if value.ndim == 1:
        return _pandas_column(value, refuse)
    return np.stack([_pandas_column(column, refuse) for _, column in value.items()]).T


def _pandas_column(column: "pd.Series", refuse: _Refuse) -> np.ndarray:
    dtype = column.dtype
    if dtype.kind in "biuf":
        numpy_dtype = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
        if not column.hasnans:
            return column.to_numpy(numpy_dtype)
    elif dtype.name.startswith(("category", "dictionary")):
        refuse(column, "categorical")
    else:
        holds = sys.modules["pandas"].api.types.infer_dtype(column.dropna().astype(object))
        if dtype.kind in "mM" or holds in _TIME_OBJECTS:
            refuse(column, "a date or time")
        # A series that is one row of a frame may mix booleans and numbers, which is allowed.
        if holds not in _NUMBER_OBJECTS and not all(isinstance(c, Real | np.bool_) for c in column):
            is_text = any(isinstance(cell, str) for cell in column)
            refuse(column, "text" if is_text else "not real numbers")
    return column.astype(object).where(column.notna(), np.nan).to_numpy(np.float64)


def _polars_column(column: Any, refuse: _Refuse) -> np.ndarray:
    polars, dtype = sys.modules["polars"], column.dtype
    if dtype.is_temporal():
        refuse(column, "a date or time")
    if dtype in (polars.Categorical, polars.Enum):
        refuse(column, "categorical")
    if not (dtype.is_numeric() or dtype in (polars.Boolean, polars.Null)):
        refuse(column, "text" if dtype == polars.String else "not real numbers")
    beyond_numpy = dtype.is_decimal() or str(dtype).endswith("Int128") or column.has_nulls()
    return (column.cast(polars.Float64) if beyond_numpy else column).to_numpy()


class Factor(NamedTuple):
    codes: np.ndarray
    labels: list[Any]


def is_factor(column: Any) -> bool:
    """Whether a series is categorical, or holds only text."""
    if _is(column, "polars", "Series"):
        polars = sys.modules["polars"]
        return column.dtype in (polars.Categorical, polars.Enum, polars.String)
    if column.dtype.name.startswith(("category", "dictionary")):
        return True
    return sys.modules["pandas"].api.types.infer_dtype(column) == "string"


def only_column(value: Any) -> Any:
    """The column of a frame or Arrow table that has just one. Other values pass through."""
    if _is(value, "pyarrow", "Table", "RecordBatch") and value.num_columns == 1:
        return value[0]
    return value[value.columns[0]] if _is_frame(value) and value.shape[1] == 1 else value


def unchunked(value: Any) -> Any:
    """Join the chunks of an Arrow array, or NumPy would turn a dictionary's nulls into a level."""
    return value.combine_chunks() if _is(value, "pyarrow", "ChunkedArray") else value


def declared_levels(column: object) -> np.ndarray | None:
    """All levels of an ordered categorical, enum or Arrow dictionary, even unused; else None."""
    dtype: Any = getattr(column, "dtype", None)
    if _is(dtype, "polars", "Enum") or (_is(dtype, "pandas", "CategoricalDtype") and dtype.ordered):
        return dtype.categories.to_numpy()
    is_wrapped = _is(dtype, "pandas", "ArrowDtype")
    levels = _arrow_levels(sys.modules["pyarrow"].array(column) if is_wrapped else column)
    return None if levels is None else levels.to_numpy(zero_copy_only=False)


def _arrow_levels(array: Any) -> Any:
    """The levels of an ordered Arrow dictionary, or None.

    An unordered one lists its levels as the rows first meet them, so their order means nothing.
    """
    arrow_type: Any = getattr(array, "type", None)
    if not (_is(arrow_type, "pyarrow", "DictionaryType") and arrow_type.ordered and len(array)):
        return None
    # Each chunk has a dictionary of its own.
    dictionaries = [chunk.dictionary for chunk in getattr(array, "chunks", [array])]
    longest = max(dictionaries, key=len)
    for dictionary in dictionaries:
        remaining = iter(longest.to_pylist())
        if not all(level in remaining for level in dictionary.to_pylist()):
            raise ValueError(
                f"The chunks of an ordered Arrow column disagree: {dictionary.to_pylist()[:10]} "
                f"and {longest.to_pylist()[:10]}. Give every chunk the same levels."
            )
    return longest


def factor(column: Any) -> Factor:
    """Encode a column. Its levels are those that its dtype declares, or else its sorted values."""
    in_polars = _is(column, "polars", "Series")
    missing = (column.is_null() if in_polars else column.isna()).to_numpy()
    if missing.any():
        _refuse_missing(column, "X", missing[:, None])
    if not in_polars and column.dtype.name.startswith("dictionary"):
        import pyarrow.compute

        array = pyarrow.array(column)
        values, declared = array.cast(array.type.value_type), _arrow_levels(array)
        order = values.unique().sort() if declared is None else declared
        return Factor(np.array(pyarrow.compute.index_in(values, order)), order.to_pylist())
    if not in_polars:
        levels = column.astype("category").cat
        return Factor(levels.codes.to_numpy(np.int32), levels.categories.tolist())
    polars = sys.modules["polars"]
    if column.dtype != polars.Enum:
        column = column.cast(polars.String)
        column = column.cast(polars.Enum(column.unique().sort()))
    codes = column.to_physical().to_numpy().astype(np.int32)
    return Factor(codes, column.dtype.categories.to_list())


def _subject(name: str, column: Hashable) -> str:
    return f"`{name}`" if column in (None, "") else f"`{name}`, column {str(column)!r},"


def remedy_for(content: Content, remedies: Remedies | None) -> str:
    return (remedies or {}).get(content, "Convert it to real numbers first.")


def _refuse_type(name: str, remedies: Remedies | None, column: Any, content: Content) -> NoReturn:
    raise TypeError(
        f"{_subject(name, column.name)} is {content} (dtype {column.dtype}). "
        f"{remedy_for(content, remedies)}"
    )


def _refuse_missing(value: Any, name: str, missing: np.ndarray) -> NoReturn:
    row, position = map(int, np.unravel_index(missing.argmax(), missing.shape))
    column = value.columns[position] if _is_frame(value) else value.name
    index = row_index(value)
    label = "" if index is None or str(index[row]) == str(row) else f" (index {index[row]})"
    raise ValueError(
        f"{_subject(name, column)} is missing (NaN or null) at row {row}{label}; "
        f"{missing.any(axis=1).sum()} of {len(missing)} rows have a missing value. Drop those "
        "rows (`dropna`, `drop_nulls`), or fill in the values (`fillna`, `fill_null`)."
    )


def row_index(value: object) -> Any:
    if isinstance(value, LabelledMatrix | FactorTable):
        return value.index
    return value.index if _is_pandas(value) else None


def check_rows_aligned(**arguments: object) -> None:
    """Refuse indexes that differ: rows pair by position, but pandas users expect it by label."""
    indexes = {name: row_index(value) for name, value in arguments.items()}
    named = [(name, index) for name, index in indexes.items() if index is not None]
    for name, index in named[1:]:
        first, wanted = named[0]
        # A different number of rows is reported elsewhere, with a clearer message.
        if len(index) == len(wanted) and not index.equals(wanted):
            raise ValueError(
                f"The indexes of `{first}` and `{name}` differ, so their rows may not match. Pass "
                f"`{name}.loc[{first}.index]` to pair them by label, or `{name}.to_numpy()` to "
                "pair them by position."
            )


def column_labels(value: object) -> Labels | None:
    if isinstance(value, FactorTable):
        return value.columns
    if isinstance(value, LabelledMatrix) or _is_frame(value):
        return _as_labels(value.columns)
    return None


def axis_labels(value: object) -> tuple[Labels | None, ...]:
    """The labels of a frame's or series' index and columns, or None where they are 0, 1, 2..."""
    index = row_index(value)
    axes = None if index is None else _as_labels(index), column_labels(value)
    return tuple(None if a is None or are_positions(a) else a for a in axes)


def last_axis_labels(value: object) -> Labels | None:
    """The columns of a frame, or the index of a series that is one row of a frame."""
    return axis_labels(value)[0] if _is(value, "pandas", "Series") else column_labels(value)


def are_positions(labels: Labels) -> bool:
    return labels == tuple(range(len(labels)))


def describe_column(index: int, names: list[str] | None) -> str:
    return f"column {index}" if names is None else f"column {names[index]!r}"


def _is_frame(value: object) -> TypeGuard[_FrameWithColumns]:
    return _is(value, "pandas", "DataFrame") or _is(value, "polars", "DataFrame")


def _as_labels(index: Iterable[Hashable]) -> Labels:
    # Iterating over a pandas index is slower than its `tolist`.
    return tuple(index.tolist() if hasattr(index, "tolist") else index)
