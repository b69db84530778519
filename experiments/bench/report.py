"""A run as Markdown and as JSON."""

from __future__ import annotations

import json
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path

import jax

from experiments.bench.records import (
    Limit,
    Measurement,
    Ratio,
    VersusBaseline,
    fastest,
    scikit_learn,
)

COLUMNS = (
    *("row", "X", "compiled", "from NumPy", "iterations", "passes", "bare pass"),
    *("fastest peer", "peer's time", "speed-up", "speed-up from NumPy", "over scikit-learn"),
    *("target", "verdict"),
)
FIRST_COLUMNS = (
    *("row", "first call", "second call", "compiled"),
    *("peer with the fastest first call", "peer's first call", "first-call speed-up"),
)
SCRIPT_COLUMNS = (
    *("row", "X", "whole script", "iterations"),
    *("fastest peer", "peer's time", "speed-up", "target", "verdict"),
)
PEER_COLUMNS = ("row", "peer", "best time", "first call", "best configuration")
BASELINE_COLUMNS = (
    "row",
    *("first call less compiled", "baseline's", "ratio", "at most", "verdict"),
    *("compiled", "baseline's", "ratio", "at most", "verdict"),
)


def describe_machine() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "CPU": f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores",
        "JAX device": jax.devices()[0].device_kind,
        "system": f"{platform.system()} {platform.machine()}",
        "Python": platform.python_version(),
        **{name: version(name) for name in ("jax", "jaxlib", "numpy", "scipy")},
    }


@dataclass
class Report:
    quick: bool
    targets: dict[str, float | None]
    machine: dict[str, str] = field(default_factory=describe_machine)
    rows: dict[str, Measurement] = field(default_factory=dict)
    versus_baseline: dict[str, VersusBaseline] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def to_markdown(self) -> str:
        peers = [
            (name, peer.name, *map(_duration, (peer.seconds, peer.first_call)), peer.detail)
            for name, row in self.rows.items()
            for peer in row.peers
        ]
        limits = [
            (name, limit.name, _figure(limit.value), _figure(limit.most), _verdict(limit))
            for name, row in self.rows.items()
            for limit in row.limits
        ]
        versus = [
            (name, *_ratio_cells(row.overhead), *_ratio_cells(row.compiled))
            for name, row in self.versus_baseline.items()
        ]
        calls = [name for name, row in self.rows.items() if row.compiled is not None]
        scripts = [name for name in self.rows if name not in calls]
        sections = [
            "Quick run: the sizes are reduced, so the targets do not apply." if self.quick else "",
            self._rows_table(COLUMNS, calls),
            self._rows_table(FIRST_COLUMNS, calls),
            self._rows_table(SCRIPT_COLUMNS, scripts),
            _table(PEER_COLUMNS, peers) if peers else "",
            _table(("row", "figure", "value", "at most", "verdict"), limits) if limits else "",
            _table(BASELINE_COLUMNS, versus) if versus else "",
            "\n".join(f"- {name}: skipped, {reason}" for name, reason in self.skipped.items()),
            "; ".join(f"{name}: {value}" for name, value in self.machine.items()),
        ]
        return "\n\n".join(filter(None, sections))

    def _rows_table(self, columns: tuple[str, ...], names: list[str]) -> str:
        return _table(columns, map(itemgetter(*columns), map(self._cells, names))) if names else ""

    def _cells(self, name: str) -> dict[str, str]:
        row, target = self.rows[name], self.targets[name]
        ours = row.first_call if row.compiled is None else row.compiled
        best = fastest(row.peers)
        # A yardstick of jaxlogit's own is timed only once compiled.
        first = fastest((peer for peer in row.peers if peer.name != "jaxlogit"), by="first_call")
        first_seconds, first_name = (first.first_call, first.name) if first else (None, "-")
        sklearn = scikit_learn(row.peers)
        peer_seconds, peer_name = (best.seconds, best.name) if best else (None, "-")

        def speed_up(theirs: float | None, seconds: float | None) -> str:
            if row.missed_lanes or theirs is None or seconds is None:
                return "-"
            return f"{theirs / seconds:.3g}x"

        if row.missed_lanes:
            verdict = (
                f"MISS: {row.missed_lanes} of {row.lanes} unsolved, "
                f"up to {row.worst_excess:.3g}x the gap allowed"
            )
        elif peer_seconds is None or target is None or self.quick:
            verdict = "solved"
        else:
            verdict = "solved, " + ("met" if peer_seconds / ours >= target else "short")
        return {
            "row": name,
            "X": " x ".join(f"{size:,}" for size in row.shape),
            "first call": _duration(row.first_call),
            "whole script": _duration(row.first_call),
            "second call": _duration(row.second_call),
            "compiled": _duration(row.compiled),
            "from NumPy": _duration(row.from_numpy),
            "iterations": "-" if row.iterations is None else str(row.iterations),
            "passes": "-" if row.passes is None else f"{row.passes:.0f}",
            "bare pass": _duration(row.bare_pass),
            "fastest peer": peer_name,
            "peer's time": _duration(peer_seconds),
            "speed-up": speed_up(peer_seconds, ours),
            "speed-up from NumPy": speed_up(peer_seconds, row.from_numpy),
            "over scikit-learn": speed_up(sklearn.seconds if sklearn else None, ours),
            "peer with the fastest first call": first_name,
            "peer's first call": _duration(first_seconds),
            "first-call speed-up": speed_up(first_seconds, row.first_call),
            "target": "-" if target is None else f"{target:.2g}x",
            "verdict": verdict,
        }


def _ratio_cells(ratio: Ratio) -> list[str]:
    times = map(_duration, (ratio.ours, ratio.baseline))
    return [*times, _figure(ratio.value), _figure(ratio.most), _verdict(ratio)]


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _verdict(limit: Limit | Ratio) -> str:
    if limit.value is None:
        return "-"
    return "met" if limit.value <= limit.most else "over"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def _table(header: tuple[str, ...], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
