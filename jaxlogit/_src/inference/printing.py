"""Tables as text and as data frames, in float64 on the host."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogit._src.basics.types import Status
from jaxlogit._src.execution.running import is_concrete

_NOTES = {
    "aliased": "aliased: a combination of earlier columns, so left out of the fit",
    "separated": "separated: no finite estimate exists",
}


class Labels(NamedTuple):
    """The static part of a table."""

    title: str
    errors: str
    terms: tuple[str, ...]
    classes: tuple[int, ...]
    """Empty for a binary model."""
    maximum_likelihood: bool = True


def is_printable(tree: Any) -> bool:
    """Whether the leaves are numbers, and not tracers or whatever a `tree.map` left there."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda leaf: leaf is None)
    arrays = [isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in leaves]
    return arrays[0] and is_concrete(tree)


def _log_p(z: np.ndarray) -> np.ndarray:
    from scipy.special import log_ndtr  # here, to keep `import jaxlogit` quick

    return math.log(2) + log_ndtr(-np.abs(z))


def wald_columns(*arrays: Any) -> dict[str, np.ndarray]:
    coef, se, z, lower, upper = (np.asarray(array, np.float64) for array in arrays)
    return {"coef": coef, "se": se, "z": z, "p": np.exp(_log_p(z)), "lower": lower, "upper": upper}


def with_odds_ratios(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    sources = {"odds_ratio": "coef", "odds_ratio_lower": "lower", "odds_ratio_upper": "upper"}
    with np.errstate(over="ignore"):
        return columns | {name: np.exp(columns[source]) for name, source in sources.items()}


def frame(labels: Labels, lanes: tuple[int, ...], columns: dict[str, np.ndarray]) -> Any:
    try:
        import pandas as pd
    except ImportError:
        raise ImportError("`to_frame` needs pandas: run `pip install pandas`.") from None
    axes: dict[str, Any] = {
        "lane" if len(lanes) == 1 else f"lane_{axis}": range(size)
        for axis, size in enumerate(lanes)
    }
    axes |= {"term": labels.terms} | ({"class": labels.classes} if labels.classes else {})
    index = pd.MultiIndex.from_product(list(axes.values()), names=list(axes))
    flat = {name: column.ravel() for name, column in columns.items()}
    return pd.DataFrame(flat, index if len(axes) > 1 else index.get_level_values(0))


def status_note(status: int) -> list[str]:
    if status in (Status.CONVERGED, Status.SEPARATED):
        return []
    return [f"The fit ended as {Status(status).name}: do not rely on this table."]


def _p_value(z: float) -> str:
    """From its logarithm, which does not underflow."""
    log10 = float(_log_p(np.asarray(z))) / math.log(10)
    if not -math.inf < log10 < -300:
        return f"{10**log10:.3g}"
    return f"{10 ** (log10 % 1):.3g}e{math.floor(log10)}"


def table(
    labels: Labels,
    columns: dict[str, np.ndarray],
    level: Any,
    flags: dict[str, Any],
    footer: list[str],
) -> str:
    flags = {name: np.asarray(flag) for name, flag in flags.items() if np.any(flag)}
    percent = f"{100 * float(level):.6g}%"
    headings = {"lower": f"[{percent}", "upper": "interval]", "odds_ratio": "odds ratio"}
    headings |= {f"odds_ratio_{end}": headings[end] for end in ("lower", "upper")}

    def cells(place: tuple[int, ...]) -> list[str]:
        for name, flag in flags.items():
            if flag[place]:
                return [name]
        z = columns["z"][place]
        special = {"z": f"{z:.2f}", "p": _p_value(z)}
        return [
            special.get(name) or f"{column[place]:.{5 if name in ('coef', 'se') else 4}g}"
            for name, column in columns.items()
        ]

    rows: list[list[str]] = []
    for index, label in enumerate(labels.classes or [None]):
        corner, place = ("", ()) if label is None else (f"class {label}", (index,))
        rows += [[], [corner, *(headings.get(name, name) for name in columns)]]
        rows += [[term, *cells((row, *place))] for row, term in enumerate(labels.terms)]
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    body = [
        "  ".join(
            cell.rjust(widths[at]) if at else cell.ljust(widths[0]) for at, cell in enumerate(row)
        )
        for row in rows
    ]
    notes = [*footer, *(_NOTES[name] for name in flags)]
    head = f"{labels.title}, with {labels.errors} standard errors"
    return "\n".join([head, *body, *([""] if notes else []), *notes])
