"""Run every experiment in turn."""

import importlib
from pathlib import Path

from experiments.common import OUTPUT, command_line, takes_course

# Modules of this package, each with a `main(out, quick)` that may also take `course`.
EXPERIMENTS = [
    "why_not_linear",
    "odds_and_sigmoids",
    "boundaries",
    "solver_race",
    "digits",
    "rate_grid",
    "feature_penalties",
    "evidence",
    "influence",
    "gene_selection",
    "forward_selection",
    "layer_probes",
    "few_shot",
    "coverage",
    "firth_bias",
]


def main(out: Path = OUTPUT, quick: bool = False, course: Path | None = None) -> None:
    for name in EXPERIMENTS:
        print(f"\n== {name} ==")
        run = importlib.import_module(f"experiments.{name}").main
        run(out=out, quick=quick, **({"course": course} if takes_course(run) else {}))


if __name__ == "__main__":
    command_line(main)
