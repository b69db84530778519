"""What a run is told, and what it finds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from experiments.bench.peers import SKLEARN, SKLEARN_CV


@dataclass(frozen=True)
class Settings:
    output: Path
    data: Path | None = None
    peers_python: Path | None = None
    peers: bool = True
    passes: bool = True
    quick: bool = False
    baseline: Path | None = None
    baseline_only: bool = False

    @property
    def budget(self) -> float:
        """Seconds spent repeating a call whose time is reported."""
        return 0.1 if self.quick else 2.0

    @property
    def processes(self) -> int:
        """The most runs of a script whose time is reported. The first also fills the file cache."""
        return 1 if self.quick else 4


class MissingDataError(Exception):
    """A row's data set, or what judges it, is not at hand."""


@dataclass(frozen=True)
class PeerTime:
    """A peer's best time to solved with its configuration, or no time and the reason."""

    name: str
    seconds: float | None
    detail: str
    solved: bool = True  # if not, a time is for the record only
    set_up: float = 0.0  # the seconds before its first fit, in which it compiles if it must

    @property
    def first_call(self) -> float | None:
        return None if self.seconds is None else self.set_up + self.seconds


def fastest(peers: Iterable[PeerTime], by: str = "seconds") -> PeerTime | None:
    """The quickest of those that solved, by its best time or by its "first_call"."""
    solved = (peer for peer in peers if peer.seconds and peer.solved)
    return min(solved, key=attrgetter(by), default=None)


def scikit_learn(peers: Iterable[PeerTime]) -> PeerTime | None:
    """The quickest of scikit-learn's estimators that solved."""
    return fastest(peer for peer in peers if peer.name.startswith((SKLEARN.name, SKLEARN_CV.name)))


@dataclass(frozen=True)
class Limit:
    """A figure other than a time, and the most that it may be."""

    name: str
    value: float
    most: float


@dataclass(frozen=True)
class Measurement:
    """jaxlogit's figures on one row, in seconds, and its peers'.

    A row that times a whole script has only a first call, which is that script.
    """

    shape: tuple[int, ...]
    lanes: int
    missed_lanes: int
    worst_excess: float  # the worst lane's gap over the gap allowed
    first_call: float  # in a fresh process, from NumPy's arrays, under the mode "auto"
    second_call: float | None = None  # the next in that process
    compiled: float | None = None  # the best of several on resident arrays, under "always"
    from_numpy: float | None = None  # as `compiled`, but from NumPy's arrays
    bare_pass: float | None = None
    iterations: int | None = None
    passes: float | None = None
    peers: list[PeerTime] = field(default_factory=list)
    limits: list[Limit] = field(default_factory=list)


def judged(shape: tuple[int, ...], excess: Any, **figures: Any) -> Measurement:
    """`excess` is each lane's gap over the gap allowed, for one call or in a row for each."""
    worst = np.atleast_2d(excess).max(axis=0)
    return Measurement(shape, len(worst), int(np.sum(worst > 1)), float(worst.max()), **figures)


@dataclass(frozen=True)
class Ratio:
    """This checkout's seconds, the baseline's, their ratio and the most that it may be."""

    ours: float
    baseline: float
    value: float | None  # None where noise leaves the baseline no time to divide by
    most: float

    @classmethod
    def of(cls, ours: float, baseline: float, most: float) -> Ratio:
        return cls(ours, baseline, ours / baseline if baseline > 0 else None, most)


@dataclass(frozen=True)
class VersusBaseline:
    overhead: Ratio  # the first call less a compiled one
    compiled: Ratio
