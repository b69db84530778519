"""A fit to files that are read in chunks. Pages of a mapped file would count as resident."""

from __future__ import annotations

import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from experiments.bench.timing import time_once

CHUNK_ROWS = 100_000


def with_jaxlogit(
    folder: Path, features: int, l2: float
) -> tuple[np.ndarray, int, float, int, int]:
    """The parameters, iterations, seconds, passes and peak resident bytes."""
    import jaxlogit as jl

    passes = 0

    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        nonlocal passes
        passes += 1
        with open(folder / "X", "rb") as X, open(folder / "y", "rb") as y:
            while len(labels := np.fromfile(y, np.int32, CHUNK_ROWS)):
                cells = np.fromfile(X, np.float32, len(labels) * features)
                yield cells.reshape(-1, features), labels

    seconds, result = time_once(lambda: jl.fit_stream(chunks, l2=l2))
    peak = _peak_bytes()
    return np.array(result.params.to_vector(), float), int(result.n_iter), seconds, passes, peak


def _peak_bytes() -> int:
    if sys.platform == "linux":  # where ru_maxrss starts from the parent's peak
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
