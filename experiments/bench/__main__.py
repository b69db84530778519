"""Times jaxlogit beside its peers, as time to "solved"; exits with 1 if jaxlogit misses a row."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from experiments.bench.records import MissingDataError, Settings
from experiments.bench.report import Report
from experiments.bench.rows import ROWS, default_rows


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
    add("--quick", action="store_true", help="small sizes, to check the benchmark itself")
    add("--no-peers", dest="peers", action="store_false", help="time jaxlogit alone")
    add(
        "--peers-python",
        type=lambda path: Path(path).absolute(),
        default=".venv-peers/bin/python",
        metavar="PATH",
        help="the interpreter that has glum, glmnet, adelie and skglm (default: %(default)s)",
    )
    add(
        "--output",
        type=Path,
        default=Path(__file__).parents[1] / "output",
        metavar="FOLDER",
        help="for the JSON report and the cached minima (default: experiments/output)",
    )
    options = vars(parser.parse_args(arguments))
    return options.pop("only"), Settings(**options)


def main(arguments: Sequence[str] | None = None) -> int:
    names, settings = parse(arguments)
    settings.output.mkdir(parents=True, exist_ok=True)
    # Trial runs keep clear of the file that holds real comparisons.
    suffix = "-quick" * settings.quick + "-no-peers" * (not settings.peers)
    file = settings.output / f"bench{suffix}.json"

    report = Report(settings.quick, {name: ROWS[name].target for name in names})
    for name in names:
        print(f"timing {name}", file=sys.stderr)
        try:
            report.rows[name] = ROWS[name].run(settings)
        except MissingDataError as reason:
            report.skipped[name] = str(reason)
        file.write_text(report.to_json())  # after each row, so an interrupted run keeps its rows
    print(report.to_markdown())
    return int(any(row.missed_lanes for row in report.rows.values()))


if __name__ == "__main__":
    # Peers and some rows run in processes of their own, which need the accelerator's memory too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    sys.exit(main())
