"""What the experiments share: their command line, and how they save a picture."""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

OUTPUT = Path(__file__).parent / "output"


def takes_course(main: Callable[..., object]) -> bool:
    return "course" in inspect.signature(main).parameters


def command_line(main: Callable[..., object]) -> None:
    """Call an experiment's `main` with the options that it takes."""
    parser = argparse.ArgumentParser(description=inspect.getdoc(inspect.getmodule(main)))
    parser.add_argument("--quick", action="store_true", help="run a smaller form")
    parser.add_argument(
        "--out", type=Path, default=OUTPUT, metavar="FOLDER", help="default: experiments/output"
    )
    if takes_course(main):
        parser.add_argument(
            "--course",
            type=_course_folder,
            metavar="FOLDER",
            help="use ex2data1.txt and ex2data2.txt of Andrew Ng's course, not simulated rows",
        )
    main(**vars(parser.parse_args()))


def _course_folder(text: str) -> Path:
    for name in ("ex2data1.txt", "ex2data2.txt"):
        if not (Path(text) / name).is_file():
            raise argparse.ArgumentTypeError(f"{text} holds no {name}")
    return Path(text)


def new_figure(width: float, height: float) -> Figure:
    """A figure outside pyplot, so that it needs no display and no closing."""
    return Figure(figsize=(width, height), layout="constrained")


def save(figure: Figure, out: Path, name: str) -> None:
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / f"{name}.png", dpi=85)
    print(f"saved {out / name}.png")
