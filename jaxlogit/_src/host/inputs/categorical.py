"""A design with factors, from codes or from a frame's categorical columns."""

import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby
from typing import Any, Literal, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit._src.aliases import AnyArray, Features, Frame, Numbers
from jaxlogit._src.execution.running import is_readable
from jaxlogit._src.host.inputs import conversion, frames
from jaxlogit._src.host.inputs.frames import Factor
from jaxlogit._src.host.inputs.labels import refuse_masked
from jaxlogit._src.limits import MAX_ENTRIES, check_size
from jaxlogit._src.numerics.matrices.factors import NO_LEVEL, FactorTable

_MAX_LEVELS = 2**28
"""The most levels of all factors together. A fit holds dozens of such vectors, indexed by int32."""


@jax.tree_util.register_pytree_node_class
class CategoricalMatrix(FactorTable):
    """An `X` of dense columns and then a 0/1 column for each level, which is never written out.

    It is a pytree of `dense` and `codes`, so it can be an argument under `jit` and `vmap`.

    Args:
        dense: `(rows, columns)` numbers, or None.
        codes: `(rows, factors)` integers, or `(rows,)` for one factor: each row's level, from 0.
            A code of -1 leaves all of that factor's columns 0, as for a reference level.
        levels: How many levels each factor has.

    >>> CategoricalMatrix([[0.5], [1.5]], [2, -1], levels=[3]).toarray().tolist()
    [[0.5, 0.0, 0.0, 1.0], [1.5, 0.0, 0.0, 0.0]]
    """

    def __init__(self, dense: Features | None, codes: Numbers, levels: Sequence[int]) -> None:
        frames.check_rows_aligned(dense=dense, codes=codes)
        levels = _level_counts(levels)
        indices = _checked_codes(codes, levels)
        rows = indices.shape[0]
        library = jnp if jax.export.is_symbolic_dim(rows) else np
        dense = library.zeros((rows, 0), np.float32) if dense is None else dense
        cells = conversion.numeric(dense, "dense")
        if cells.ndim != 2 or cells.shape[0] != rows:
            raise ValueError(
                f"`dense` must be (rows, columns), with the {rows} rows of `codes`, but its "
                f"shape is {cells.shape}. Use `dense.reshape(-1, 1)` for one column."
            )
        super().__init__(cast(jax.Array, cells), indices, levels, None, frames.row_index(dense))

    @classmethod
    def from_frame(
        cls,
        frame: Frame,
        *,
        columns: Sequence[str] | None = None,
        unseen: Literal["raise", "ignore"] = "raise",
    ) -> "CategoricalMatrix":
        """From a pandas or polars frame, whose categorical and text columns become factors.

        Numbers come first. A level's column is named like `city[Paris]`.

        Args:
            columns: For new rows, the training matrix's `columns`, or `params.feature_names`.
                The frame's columns and levels are then found by name.
            unseen: What a level does that is not among `columns`. "ignore" gives it no effect.
        """
        if unseen not in ("raise", "ignore"):
            raise ValueError(f"`unseen` must be 'raise' or 'ignore', not {unseen!r}.")
        labels = frames.column_labels(frame)
        if labels is None:
            raise TypeError(
                f"`frame` must be a pandas or polars DataFrame, not a {type(frame).__name__}. For "
                "arrays, use `CategoricalMatrix(dense, codes, levels)`."
            )
        _refuse_repeats([str(label) for label in labels])
        by_name = {str(label): label for label in labels}
        factors = {name: at for name, at in by_name.items() if frames.is_factor(frame[at])}
        numbers = [name for name in by_name if name not in factors]
        wanted: dict[str, list[str]] = {name: [] for name in factors}
        if columns is not None:
            numbers, wanted = _grouped([str(name) for name in columns], numbers, list(factors))
        if not wanted:
            raise ValueError(
                "`frame` has no categorical or text column. Pass it as `X` itself, or give columns "
                "of codes a categorical dtype."
            )
        dense = None
        if numbers:
            table = frame[[by_name[name] for name in numbers]]
            dense = conversion.numeric(table, "X", remedies=frames.FOR_FEATURES)
        parts = [
            _renumbered(frames.factor(frame[factors[name]]), name, known, unseen)
            for name, known in wanted.items()
        ]
        names = (*numbers, *(label for part in parts for label in part.labels))
        _refuse_repeats(names)
        made = cls(dense, np.stack([p.codes for p in parts], 1), [len(p.labels) for p in parts])
        return cls._of(made.dense, made.codes, made.levels, names, frames.row_index(frame))

    @classmethod
    def _of(cls, *fields: Any) -> "CategoricalMatrix":
        """Build one without checks, because JAX rebuilds a pytree around leaves of any kind."""
        made = object.__new__(cls)
        FactorTable.__init__(made, *fields)
        return made

    def tree_flatten(self) -> tuple[tuple[AnyArray, AnyArray], tuple[int, ...]]:
        return (self.dense, self.codes), self.levels

    @classmethod
    def tree_unflatten(
        cls, levels: tuple[int, ...], leaves: Iterable[object]
    ) -> "CategoricalMatrix":
        return cls._of(*leaves, levels)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "CategoricalMatrix":
        """Select rows by position, with a slice, a mask or an array of indices."""
        if isinstance(rows, tuple) or (not isinstance(rows, slice) and np.ndim(rows) != 1):
            raise IndexError("Select rows by a slice, a mask or a list, such as `X[[0]]`.")
        traced = isinstance(rows, jax.core.Tracer)
        rows = rows if traced or isinstance(rows, slice) else np.asarray(rows)
        library = jax.numpy.asarray if traced else lambda a: a
        dense, codes = (library(a)[rows] for a in (self.dense, self.codes))
        index = None if self.index is None or traced else self.index[rows]
        return self._of(dense, codes, self.levels, self.columns, index)

    def toarray(self) -> np.ndarray:
        """The matrix as a dense array, with a 0/1 column for every level."""
        remedy = "Take fewer rows, as `X[:1000].toarray()` does, or use the matrix as it is."
        check_size(math.prod(self.shape), MAX_ENTRIES, "cells to write out", remedy)
        return self.filled_in()

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "This takes no `CategoricalMatrix`. To write out its columns, pass `X.toarray()`."
        )

    def __repr__(self) -> str:
        return f"CategoricalMatrix(dense={np.shape(self.dense)}, levels={self.levels})"


def _level_counts(levels: Sequence[int]) -> tuple[int, ...]:
    try:
        counts = tuple(map(operator.index, levels))
    except TypeError:
        raise TypeError(
            f"`levels` must list how many levels each factor has, as Python integers: {levels!r}."
        ) from None
    if not counts or min(counts) < 1 or sum(counts) > _MAX_LEVELS:
        raise ValueError(
            f"`levels` is {counts}. Give at least one factor, with at least one level each and at "
            f"most {_MAX_LEVELS:,} in all."
        )
    return counts


def _checked_codes(given: Numbers, levels: tuple[int, ...]) -> Any:
    """Convert codes to int32, and check their range unless they are traced.

    A traced code that is out of range counts as a missing cell.
    """
    refuse_masked(codes=given)
    codes = conversion.numeric(given, "codes")
    codes = codes[:, None] if codes.ndim == 1 else codes
    if codes.dtype.kind not in "biu":
        raise TypeError(f"`codes` must be integers, not {codes.dtype}. Use `codes.astype(int)`.")
    if codes.shape[1:] != (len(levels),):
        raise ValueError(
            f"`codes` must be (rows, {len(levels)}), with a column for each entry of `levels`, "
            f"not {codes.shape}. Use `numpy.column_stack` on the factors."
        )
    if is_readable(codes):
        values = np.asarray(codes)
        bad = (values < NO_LEVEL) | (values >= np.array(levels))
        if bad.any():
            row, factor = np.argwhere(bad)[0]
            raise ValueError(
                f"`codes` is {values[row, factor]} at row {row} of factor {factor}, which has "
                f"{levels[factor]} levels. Number them from 0, as `encode_labels` does."
            )
    return codes.astype(np.int32, copy=False)


def _refuse_repeats(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        name = Counter(names).most_common(1)[0][0]
        raise ValueError(f"Two columns would be named {name!r}. Rename a column or a level.")


def _grouped(
    columns: list[str], numbers: list[str], factors: list[str]
) -> tuple[list[str], dict[str, list[str]]]:
    """Split `columns` into the names of numeric columns, and those of each factor's levels."""
    known, longest_first = set(numbers), sorted(factors, key=len, reverse=True)
    width = next((i for i, name in enumerate(columns) if name not in known), len(columns))

    def owner(column: str) -> str:
        for factor in longest_first:
            if column.startswith(f"{factor}["):
                return factor
        raise ValueError(
            f"`frame` has nothing for the column {column!r}. Give it the training frame's columns, "
            "with numbers as numbers and factors as categories or text."
        )

    groups = [(factor, list(names)) for factor, names in groupby(columns[width:], owner)]
    if len(dict(groups)) < len(groups):
        raise ValueError("`columns` must keep each factor's levels together, as `X.columns` does.")
    return columns[:width], dict(groups)


def _renumbered(factor: Factor, name: str, known: list[str], unseen: str) -> Factor:
    """Label the levels by their column names, and renumber them to match `known` if given."""
    if not known:
        return Factor(factor.codes, [f"{name}[{label}]" for label in factor.labels])
    place = {column: index for index, column in enumerate(known)}

    def code(label: Hashable) -> int:
        # A column of whole numbers turns into floats wherever one of them was missing.
        spellings = [label]
        if isinstance(label, int | float) and label % 1 == 0:
            spellings += [int(label), float(label)]
        columns = (f"{name}[{spelling}]" for spelling in spellings)
        return next((place[column] for column in columns if column in place), NO_LEVEL)

    codes = np.array(list(map(code, factor.labels)), np.int32)[factor.codes]
    if unseen == "raise" and (new := codes == NO_LEVEL).any():
        raise ValueError(
            f"Column {name!r} has the level {factor.labels[factor.codes[new.argmax()]]!r} at row "
            f"{new.argmax()}, which is not among `columns`; {new.sum()} rows have such a level. "
            "Drop those rows, or pass `unseen='ignore'` to give such levels no effect."
        )
    return Factor(codes, known)
