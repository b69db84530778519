"""Draws a benchmark report's speed-ups in the compiled steady state, and in a first call."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator

from experiments.bench.records import PeerTime, fastest, scikit_learn
from experiments.common import new_figure

# These time a fresh process, or hold jaxlogit against itself.
NOT_SPEED_UPS = {
    *("startup", "many-shapes", "grid-search", "six-models", "six-formulas"),
    *("study-vmap", "study-jit", "study-grad", "study-jit-grad", "table-growth", "table-stream"),
    *("study-cv-by-hand", "study-bootstrap-by-hand"),
}

TITLES = {
    "table": "generated table",
    "table-large": "generated table",
    "embeddings": "generated embeddings, softmax",
    "embeddings-large": "generated embeddings, softmax",
    "mnist5k-softmax": "MNIST, softmax",
    "mnist5k-one-vs-all": "MNIST, one-vs-all",
    "letter": "letter, softmax",
    "covtype15k": "covertype, softmax",
    "narrow": "heavy tails, raw units",
    "narrow-tall": "heavy tails, raw units",
    "narrow-softmax": "heavy tails, raw units, softmax",
    "sales": "generated factors",
    "probe": "bfloat16 probe, softmax",
    "probe-path": "bfloat16 probe, {lanes:,} fits",
    "saheart-sized": "small generated table",
    "study-cv": "cross-validation, {lanes:,} fits",
    "study-jit-vmap": "jit of vmap, {lanes:,} fits",
    "study-sweep": "L2 path, {lanes:,} fits",
    "study-bootstrap": "bootstrap, {lanes:,} fits",
    "per-variable": "Wald tests, {lanes:,} fits",
    "wide-path": "L1 path, generated",
    "wider-path": "L1 path, generated",
    "wide-group-path": "group lasso path",
    "screening": "score tests",
    "leukemia-path": "L1 path, leukemia",
    "group-path": "group lasso path",
    "matched": "conditional logit",
    "text": "generated text, sparse",
    "reuters_r8": "Reuters R8, sparse softmax",
}

BLUE, ORANGE, GREY = "#1f5fa8", "#c4620a", "#666666"
TIMES = "\N{MULTIPLICATION SIGN}"
DOT: dict[str, Any] = {"marker": "o", "color": BLUE, "markersize": 7, "linestyle": ""}
RING: dict[str, Any] = DOT | {
    "color": ORANGE,
    "markersize": 11,
    "markerfacecolor": "none",
    "markeredgewidth": 1.6,
}
CROSS: dict[str, Any] = DOT | {"marker": "x", "color": GREY, "markersize": 6}


class Comparison(NamedTuple):
    """One line of the chart. A row that jaxlogit did not solve has no speed-ups."""

    label: str
    peer: str
    over_fastest: float | None
    over_scikit_learn: float | None
    first_call: float | None  # over the fastest of the peers' first calls


def comparisons(report: dict[str, Any]) -> list[Comparison]:
    """The rows that some peer solved, largest lead over the fastest peer first."""
    found = []
    for name, row in report["rows"].items():
        peers = [PeerTime(**peer) for peer in row["peers"]]
        best, first = fastest(peers), fastest(peers, by="first_call")
        if name in NOT_SPEED_UPS or best is None or first is None:
            continue
        title = TITLES.get(name, name).format(lanes=row["lanes"])
        shape = f" {TIMES} ".join(f"{size:,}" for size in row["shape"])
        sklearn = scikit_learn(peers)
        library = "scikit-learn" if best is sklearn else best.name.split()[0]
        speed_ups = (
            _speed_up(row, "compiled", best.seconds),
            _speed_up(row, "compiled", sklearn.seconds if sklearn else None),
            _speed_up(row, "first_call", first.first_call),
        )
        found.append(Comparison(f"{title} ({shape})", library, *speed_ups))
    return sorted(found, key=lambda line: -(line.over_fastest or 0))


def _speed_up(row: dict[str, Any], ours: str, theirs: float | None) -> float | None:
    return None if theirs is None or row["missed_lanes"] else theirs / row[ours]


def draw(lines: Sequence[Comparison], caption: str) -> Figure:
    figure = new_figure(10, 1.7 + 0.32 * len(lines))
    axes = figure.subplots()
    for height, line in enumerate(lines):
        _draw_line(axes, height, line)

    ratios = [ratio for line in lines for ratio in line[2:]]
    span = [1.0, *filter(None, ratios)]
    axes.set(xscale="log", xlim=(min(span) / 1.5, max(span) * 2.2), ylim=(len(lines) - 0.4, -0.6))
    axes.axvspan(axes.get_xlim()[0], 1, color="#f1f1f1", zorder=0)
    axes.axvline(1, color="black", linewidth=0.9, zorder=1)
    axes.xaxis.set_major_locator(LogLocator())
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(lambda ratio, _: f"{ratio:g}{TIMES}")
    axes.set_xlabel(f"the peer's time over jaxlogit's; below 1{TIMES}, jaxlogit is slower")
    axes.set_yticks(range(len(lines)), [line.label for line in lines])
    axes.grid(axis="y", color="#e2e2e2", linewidth=0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines[["left", "top", "right"]].set_visible(False)

    names = axes.secondary_yaxis("right")
    leads = [
        f"{_ratio(line.over_fastest)} {line.peer}" if line.over_fastest else "" for line in lines
    ]
    names.set_yticks(range(len(lines)), leads, color=BLUE)
    names.tick_params(length=0)
    names.spines["right"].set_visible(False)
    axes.annotate(
        "over the fastest",
        (1, 1),
        xycoords="axes fraction",
        xytext=(3.5, 4),
        textcoords="offset points",
        color=BLUE,
        weight="bold",
    )
    axes.legend(
        handles=[
            Line2D([], [], label="compiled, over the fastest peer", **DOT),
            Line2D([], [], label="over scikit-learn", **RING),
            Line2D([], [], label="first calls", **CROSS),
        ],
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        borderaxespad=0,
        ncols=3,
        handletextpad=0.1,
        columnspacing=1,
        frameon=False,
    )
    figure.suptitle(
        "jaxlogit's speed-up to the same accuracy, in the compiled steady state", weight="bold"
    )
    figure.supxlabel(caption, color=GREY, fontsize="small")
    return figure


def _draw_line(axes: Axes, height: int, line: Comparison) -> None:
    def write(text: str, ratio: float, color: str) -> None:
        axes.annotate(
            text,
            (ratio, height),
            xytext=(9, 0),
            textcoords="offset points",
            va="center",
            color=color,
            fontsize="small",
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.6, "alpha": 0.85},
        )

    if line.over_fastest is None:
        write("jaxlogit did not solve it", 1, GREY)
        return
    axes.plot(line.over_fastest, height, **DOT, zorder=3)
    if line.first_call is not None:
        axes.plot(line.first_call, height, **CROSS, zorder=4)
    if line.over_scikit_learn is not None:
        axes.plot(line.over_scikit_learn, height, **RING)
        write(_ratio(line.over_scikit_learn), line.over_scikit_learn, ORANGE)


def _ratio(ratio: float) -> str:
    digits = 0 if ratio >= 10 else 1 if ratio >= 1 else 2
    return f"{ratio:.{digits}f}{TIMES}"


def _caption(report: dict[str, Any]) -> str:
    machine = report["machine"]
    device = "" if machine["JAX device"] == "cpu" else f"{machine['JAX device']}; "
    return f"{device}{machine['CPU']}." + " Quick run, at reduced sizes." * report["quick"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.bench.chart", description=__doc__)
    parser.add_argument("report", type=Path, help="the JSON file that the benchmark wrote")
    parser.add_argument("picture", type=Path, help="the file to write, such as speed-ups.png")
    options = parser.parse_args(arguments)
    report = json.loads(options.report.read_text())
    lines = comparisons(report)
    if not lines:
        parser.error(f"{options.report} has no row with a peer's time")
    draw(lines, _caption(report)).savefig(options.picture, dpi=130)


if __name__ == "__main__":
    main()
