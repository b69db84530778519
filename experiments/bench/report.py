"""A run as Markdown and as JSON."""

from __future__ import annotations

import json
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

import jax

from experiments.bench.records import (
    Limit,
    Measurement,
    PeerTime,
    Ratio,
    VersusBaseline,
    fastest,
    scikit_learn,
)

COLUMNS = (
    *("row", "X", "warm", "from NumPy", "first call", "iterations", "passes", "bare pass"),
    *("fastest peer", "peer's time", "speed-up", "speed-up from NumPy", "over scikit-learn"),
    *("target", "verdict"),
)
PEER_COLUMNS = ("row", "peer", "warm", "first call", "best configuration")
BASELINE_COLUMNS = (
    "row",
    *("first call less warm", "baseline's", "ratio", "at most", "verdict"),
    *("warm", "baseline's", "ratio", "at most", "verdict"),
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
            (name, *_ratio_cells(row.overhead), *_ratio_cells(row.warm))
            for name, row in self.versus_baseline.items()
        ]
        sections = [
            "Quick run: the sizes are reduced, so the targets do not apply." if self.quick else "",
            _table(COLUMNS, map(self._cells, self.rows)) if self.rows else "",
            _table(PEER_COLUMNS, peers) if peers else "",
            _table(("row", "figure", "value", "at most", "verdict"), limits) if limits else "",
            _table(BASELINE_COLUMNS, versus) if versus else "",
            "\n".join(f"- {name}: skipped, {reason}" for name, reason in self.skipped.items()),
            "; ".join(f"{name}: {value}" for name, value in self.machine.items()),
        ]
        return "\n\n".join(filter(None, sections))

    def _cells(self, name: str) -> list[str]:
        row, target = self.rows[name], self.targets[name]
        best = fastest(row.peers)
        peer_seconds, peer_name = (best.seconds, best.name) if best else (None, "-")

        def speed_up(peer: PeerTime | None, seconds: float | None) -> str:
            if row.missed_lanes or peer is None or peer.seconds is None or seconds is None:
                return "-"
            return f"{peer.seconds / seconds:.3g}x"

        if row.missed_lanes:
            verdict = (
                f"MISS: {row.missed_lanes} of {row.lanes} unsolved, "
                f"up to {row.worst_excess:.3g}x the gap allowed"
            )
        elif peer_seconds is None or target is None or self.quick:
            verdict = "solved"
        else:
            verdict = "solved, " + ("met" if peer_seconds / row.seconds >= target else "short")
        return [
            name,
            " x ".join(f"{size:,}" for size in row.shape),
            *map(_duration, (row.seconds, row.from_numpy, row.first_call)),
            "-" if row.iterations is None else str(row.iterations),
            "-" if row.passes is None else f"{row.passes:.0f}",
            _duration(row.bare_pass),
            peer_name,
            _duration(peer_seconds),
            speed_up(best, row.seconds),
            speed_up(best, row.from_numpy),
            speed_up(scikit_learn(row.peers), row.seconds),
            "-" if target is None else f"{target:.2g}x",
            verdict,
        ]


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
