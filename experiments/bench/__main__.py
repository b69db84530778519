"""Times jaxlogit beside its peers, as time to "solved"; exits with 1 if jaxlogit misses a row."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import jax

from experiments.bench import baseline
from experiments.bench.records import MissingDataError, Settings
from experiments.bench.report import Report
from experiments.bench.rows import ROWS, SHORT_ROWS, default_rows


def parse(arguments: Sequence[str] | None) -> tuple[list[str], Settings]:
    parser = argparse.ArgumentParser(prog="python -m experiments.bench", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="FOLDER", help="the real sets: NAME.npz, with X and y")
    add(
        "--only",
        nargs="+",
        choices=ROWS,
        default=default_rows(jax.default_backend()),
        metavar="NAME",
        help="%(choices)s (default: all, less the rows for accelerators on a CPU)",
    )
    add(
        "--short",
        dest="only",
        action="store_const",
        const=SHORT_ROWS,
        default=argparse.SUPPRESS,
        help="a set of rows that takes ten minutes on two cores",
    )
    add("--quick", action="store_true", help="small sizes, to check the benchmark itself")
    add("--no-peers", dest="peers", action="store_false", help="time jaxlogit alone")
    add("--no-passes", dest="passes", action="store_false", help="counting them compiles again")
    add(
        "--peers-python",
        type=lambda path: Path(path).absolute(),
        default=".venv-peers/bin/python",
        metavar="PATH",
        help="the interpreter that has glum, glmnet, adelie and skglm (default: %(default)s)",
    )
    add(
        "--baseline",
        type=Path,
        metavar="FOLDER",
        help="a checkout of another revision of jaxlogit, to compare first and compiled calls with",
    )
    add(
        "--baseline-only",
        action="store_true",
        help="run only that comparison: no peers, and no answer is judged",
    )
    add(
        "--output",
        type=Path,
        default=Path(__file__).parents[1] / "output",
        metavar="FOLDER",
        help="for the JSON report and the cached minima (default: experiments/output)",
    )
    options = vars(parser.parse_args(arguments))
    names, settings = options.pop("only"), Settings(**options)
    if settings.baseline and not (settings.baseline / "jaxlogit" / "__init__.py").is_file():
        parser.error(f"--baseline: {settings.baseline} holds no jaxlogit package")
    if settings.baseline_only:
        if settings.baseline is None:
            parser.error("--baseline-only needs --baseline")
        names = [name for name in names if ROWS[name].recipe]
        if not names:
            parser.error("--baseline-only: none of these rows is compared with a baseline")
    return names, settings


def run_row(name: str, settings: Settings, report: Report) -> None:
    row = ROWS[name]
    if not settings.baseline_only:
        report.rows[name] = row.run(settings)
    if settings.baseline and row.recipe:
        report.versus_baseline[name] = baseline.compare(
            row.recipe(settings), settings.baseline, settings.budget, transformed=row.transformed
        )


def main(arguments: Sequence[str] | None = None) -> int:
    names, settings = parse(arguments)
    settings.output.mkdir(parents=True, exist_ok=True)
    # Trial runs keep clear of the file that holds real comparisons.
    suffix = "-quick" * settings.quick + "-no-peers" * (not settings.peers)
    suffix += "-baseline-only" * settings.baseline_only
    file = settings.output / f"bench{suffix}.json"

    report = Report(settings.quick, {name: ROWS[name].target for name in names})
    for name in names:
        print(f"{time.strftime('%X')} timing {name}", file=sys.stderr)
        try:
            run_row(name, settings, report)
        except MissingDataError as reason:
            report.skipped[name] = str(reason)
        file.write_text(report.to_json())  # after each row, so an interrupted run keeps its rows
    print(report.to_markdown())
    return int(any(row.missed_lanes for row in report.rows.values()))


if __name__ == "__main__":
    # Peers and some rows run in processes of their own, which need the accelerator's memory too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    sys.exit(main())
