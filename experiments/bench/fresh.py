"""Calls a function in a fresh process. The standard library only, so that a child starts bare."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

from experiments.bench.timing import time_once

T = TypeVar("T")

ROOT = Path(__file__).parents[2]
PROTOCOL = 4  # the peers' NumPy 1.26 cannot read NumPy 2's arrays under protocol 5
ENVIRONMENT = {
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "JAXLOGIT_COMPILE_MODE": "auto",  # what a user gets, whatever the parent was told
    # The parent may already hold most of an accelerator's memory.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # An installed package has its bytecode, which a checkout may lack.
    "PYTHONDONTWRITEBYTECODE": "",
}


def run(
    function: Callable[[], T],
    *,
    checkout: Path = ROOT,
    python: Path = Path(sys.executable),
    environment: Mapping[str, str] | None = None,
) -> tuple[float, T]:
    """The process's seconds from start to exit, and what `function` returned. Both must pickle.

    Only the `jaxlogit` package is taken from `checkout`.
    """
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange.pickle")
        exchange.write_bytes(pickle.dumps(function, PROTOCOL))
        command = [str(python), "-m", __name__, str(exchange), str(checkout.absolute())]
        variables = {**os.environ, **ENVIRONMENT, **(environment or {})}
        seconds, _ = time_once(partial(subprocess.check_call, command, cwd=ROOT, env=variables))
        return seconds, pickle.loads(exchange.read_bytes())


def _child(exchange: Path, checkout: Path) -> None:
    sys.path.insert(0, str(checkout))  # `experiments` is imported by now, and so stays ours
    result = pickle.loads(exchange.read_bytes())()
    if library := sys.modules.get("jaxlogit"):
        imported = Path(library.__path__[0])
        if imported.resolve() != (checkout / "jaxlogit").resolve():
            raise ImportError(f"jaxlogit came from {imported}, and not from {checkout}")
    exchange.write_bytes(pickle.dumps(result, PROTOCOL))


if __name__ == "__main__":
    _child(*map(Path, sys.argv[1:]))
