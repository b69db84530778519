"""Tables as text and as data frames, in float64 on the host."""

import html
import itertools
import math
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike

_NOTES = {
    "aliased": "aliased: a combination of earlier columns, so left out of the fit",
    "separated": "separated: no finite estimate exists",
}


class Labels(NamedTuple):
    """The static part of a table."""

    title: str
    errors: str
    terms: tuple[str, ...]
    classes: tuple[Hashable, ...]
    """The classes that have a column of estimates. A binary model has none."""
    maximum_likelihood: bool = True
    ratio: str | None = "odds_ratio"
    """The name of a coefficient's exponential, or None if that has no meaning."""
    profile: bool = False
    notes: tuple[str, ...] = ()
    profiled: tuple[int, ...] | None = None
    """The rows that have a profile, if not all do."""

    def methods(self) -> list[str]:
        """For each row, where its interval and its test come from, if the rows differ in that."""
        if self.profiled is None:
            return []
        return ["profile" if row in self.profiled else "wald" for row in range(len(self.terms))]


class Page(NamedTuple):
    """Text, in blocks whose first row is their heading."""

    title: str
    blocks: list[list[list[str]]]
    notes: list[str]


def _log_p(z: np.ndarray) -> np.ndarray:
    from scipy.special import log_ndtr  # here, to keep `import jaxlogit` quick

    return math.log(2) + log_ndtr(-np.abs(z))


def wald_columns(*arrays: ArrayLike) -> dict[str, np.ndarray]:
    coef, se, z, lower, upper = (np.asarray(array, np.float64) for array in arrays)
    return {"coef": coef, "se": se, "z": z, "p": np.exp(_log_p(z)), "lower": lower, "upper": upper}


def frame(labels: Labels, lanes: tuple[int, ...], columns: dict[str, np.ndarray]) -> Any:
    try:
        import pandas as pd
    except ImportError:
        raise ImportError("`to_frame` needs pandas: run `pip install pandas`.") from None
    axes: dict[str, Sequence[Hashable]] = {
        "lane" if len(lanes) == 1 else f"lane_{axis}": range(size)
        for axis, size in enumerate(lanes)
    }
    axes |= {"term": labels.terms} | ({"class": labels.classes} if labels.classes else {})
    index = pd.MultiIndex.from_product(list(axes.values()), names=list(axes))
    flat = {name: column.ravel() for name, column in columns.items()}
    if methods := labels.methods():
        flat["intervals"] = np.resize(np.repeat(methods, len(labels.classes) or 1), len(index))
    return pd.DataFrame(flat, index if len(axes) > 1 else index.get_level_values(0))


def _p_value(z: float) -> str:
    """Format the p-value of `z` from its logarithm, which does not underflow."""
    log10 = float(_log_p(np.asarray(z))) / math.log(10)
    if not -math.inf < log10 < -300:  # below that, float64 is about to underflow
        return f"{10**log10:.3g}"
    return f"{10 ** (log10 % 1):.3g}e{math.floor(log10)}"


def page(
    labels: Labels,
    columns: dict[str, np.ndarray],
    level: Array,
    flags: Mapping[str, Array | np.ndarray],
    footer: list[str],
) -> Page:
    flags = {name: np.asarray(flag) for name, flag in flags.items() if np.asarray(flag).any()}
    percent = f"{100 * float(level):.6g}%"
    headings = {
        "lower": f"[{percent}",
        "upper": "interval]",
        labels.ratio: str(labels.ratio).replace("_", " "),
    }
    headings |= {f"{labels.ratio}_{end}": headings[end] for end in ("lower", "upper")}

    def cells(place: tuple[int, ...]) -> list[str]:
        mark = next((name for name, flag in flags.items() if flag[place]), None)
        z = columns["z"][place]
        if mark and np.isnan(z):
            return [mark]
        special = {"z": f"{z:.2f}", "p": _p_value(z)}
        if mark:  # A profile gives an interval even where there is no estimate.
            special |= {"coef": mark, "se": "", str(labels.ratio): ""}
        return [
            special.get(name, f"{column[place]:.{5 if name in ('coef', 'se') else 4}g}")
            for name, column in columns.items()
        ]

    blocks = []
    for index, label in enumerate(labels.classes or [None]):
        corner, place = ("", ()) if label is None else (f"class {label}", (index,))
        heading = [corner, *(headings.get(name, name) for name in columns)]
        rows = [[term, *cells((row, *place))] for row, term in enumerate(labels.terms)]
        if methods := labels.methods():
            filled = (row + [""] * (len(heading) - len(row)) for row in rows)
            rows = [[*row, method] for row, method in zip(filled, methods, strict=True)]
            heading.append("intervals")
        blocks.append([heading, *rows])
    notes = [*labels.notes, *footer, *(_NOTES[name] for name in flags)]
    if labels.profiled is not None:
        notes.append("Beside a profile interval, z and p are by the likelihood ratio")
    elif labels.profile:
        notes.append("Intervals are by profile likelihood, and z and p by the likelihood ratio")
    return Page(f"{labels.title}, with {labels.errors} standard errors", blocks, notes)


def _one_line(text: str) -> str:
    """Escape unprintable characters, so a name cannot break the table or control a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _width(text: str) -> int:
    """The number of terminal cells that `text` takes up."""
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def as_text(page: Page) -> str:
    rows = [list(map(_one_line, row)) for block in page.blocks for row in [[], *block]]
    widths = [max(map(_width, column)) for column in itertools.zip_longest(*rows, fillvalue="")]

    def padded(at: int, cell: str) -> str:
        space = " " * (widths[at] - _width(cell))
        return space + cell if at else cell + space

    body = ["  ".join(itertools.starmap(padded, enumerate(row))) for row in rows]
    notes = ["", *map(_one_line, page.notes)] if page.notes else []
    return "\n".join([_one_line(page.title), *body, *notes])


def as_html(page: Page) -> str:
    def tag(name: str, text: str, side: str = "right") -> str:
        return f'<{name} style="text-align: {side}">{html.escape(_one_line(text))}</{name}>'

    rows = [
        tag("th", row[0], "left") + "".join(tag("td" if index else "th", cell) for cell in row[1:])
        for block in page.blocks
        for index, row in enumerate(block)
    ]
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    notes = "".join(tag("div", note, "left") for note in page.notes)
    # The classes keep a notebook from reading dollar signs as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore">{tag("p", page.title, "left")}'
        f"<table>{body}</table>{notes}</div>"
    )
