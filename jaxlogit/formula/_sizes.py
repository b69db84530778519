"""The limits of a formula's design, which are checked before it is built."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import wraps
from itertools import combinations
from numbers import Integral
from typing import Any

from formulaic.transforms import TRANSFORMS

MAX_TERM_COLUMNS = 2**14
"""A term wider than this is an identifier taken for a factor, or was crossed with one."""
MAX_CELLS = 2**31
"""A design of this many cells takes 16 GiB in float64."""
_REMEDY = "If a factor identifies rows, leave it out, or pass it as `strata=` or `clusters=`."


def check(
    terms: Mapping[str, tuple[str, ...]], levels: Mapping[str, int], widths: Mapping[str, int],
    n_rows: int, max_columns: float = math.inf,
) -> None:  # fmt: skip
    """Raise if a term, or the whole design, would be too large.

    `levels` counts each categorical factor's levels, and `widths` each numerical one's columns.
    """
    sizes, blocks = {}, {}
    for term, factors in terms.items():
        categorical = [factor for factor in factors if levels.get(factor, 1) > 1]
        numerical = [factor for factor in factors if factor in widths]
        width = math.prod(widths[factor] for factor in numerical)
        sizes[term] = width * math.prod(levels[factor] for factor in categorical)
        if sizes[term] > MAX_TERM_COLUMNS:
            raise ValueError(
                f"The term {term!r} has {sizes[term]:,} levels or columns, and the limit is "
                f"{MAX_TERM_COLUMNS:,}. {_REMEDY}"
            )
        # A term spans a block of contrasts for each subset of its factors, and terms share blocks.
        for count in range(len(categorical) + 1):
            for subset in combinations(categorical, count):
                contrasts = math.prod(levels[factor] - 1 for factor in subset)
                blocks[frozenset([*numerical, *subset])] = width * contrasts
    columns = sum(blocks.values()) - (1 if "1" in terms else 0)  # the intercept does not count
    if columns > max_columns or n_rows * columns > MAX_CELLS:
        limit = f"{max_columns:,} columns" if columns > max_columns else f"{MAX_CELLS:,} cells"
        raise ValueError(
            f"The design has {n_rows:,} rows and {columns:,} columns, and the limit is {limit}. "
            f"Its widest term is {max(sizes, key=sizes.__getitem__)!r}. {_REMEDY}"
        )


def _limited(name: str) -> Callable[..., Any]:
    """Wrap a transform so that the number of columns asked of it is checked before it runs."""
    transform = TRANSFORMS[name]
    parameters = list(inspect.signature(transform).parameters)

    @wraps(transform)
    def call(*args: Any, **keywords: Any) -> object:
        given = dict(zip(parameters, args, strict=False)) | keywords
        for size in map(given.get, ("df", "degree", "levels")):
            size = len(size) if isinstance(size, range) else size
            if isinstance(size, Integral):
                check({name: (name,)}, {}, {name: int(size)}, len(given[parameters[0]]))
        return transform(*args, **keywords)

    return call


LIMITED_TRANSFORMS = {n: _limited(n) for n in ("C", "bs", "cc", "cr", "cs", "hashed", "poly")}
