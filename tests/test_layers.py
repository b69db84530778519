"""Imports run one way, from each layer to those listed before it."""

import re
from pathlib import Path

import jaxlogit

LAYERS = [
    "execution", "basics", "design", "problem", "curvature", "stopping", "solvers", "optimum",
    "pieces", "host", "api", "metrics", "sweeps", "inference", "streaming",
]  # fmt: skip


def test_each_layer_imports_only_those_before_it():
    source = Path(jaxlogit.__file__).parent / "_src"
    files = list(source.glob("*/*.py"))
    assert {file.parent.name for file in files} == set(LAYERS)
    for file in files:
        imported = set(re.findall(r"from jaxlogit\._src\.(\w+)", file.read_text()))
        assert imported <= set(LAYERS[: LAYERS.index(file.parent.name) + 1]), file
