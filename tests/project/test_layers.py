"""Imports run one way, from each folder or file of the source to those listed before it."""

import re
from pathlib import Path

import jaxlogit as jl

LAYERS = """
    execution limits exporting pytrees numerics models penalties results aliases matrices problem
    curvature stopping solvers stages derivatives null_model inputs reports fitting prediction
    losses minimizing least_squares storage metrics sweeps inference streaming pickles
""".split()  # noqa: SIM905
RESTATE_A_PROBLEM = {"models/ordinal.py", "models/conditional.py"}


def test_each_layer_imports_only_those_before_it():
    source = Path(jl.__file__).parent / "_src"
    files = [file.relative_to(source) for file in source.rglob("[!_]*.py")]
    assert {Path(file.parts[0]).stem for file in files} == set(LAYERS)
    for file in files:
        own = "problem" if file.as_posix() in RESTATE_A_PROBLEM else Path(file.parts[0]).stem
        text = (source / file).read_text()
        imported = set(re.findall(r"from jaxlogit\._src(?:\.| import )(\w+)", text))
        assert imported <= set(LAYERS[: LAYERS.index(own) + 1]), file


def test_the_manual_has_every_public_member_of_the_classes_that_users_extend():
    manual = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    for base in (jl.Model, jl.Penalty, jl.Solver):
        members = [name for name in dir(base) if not name.startswith("_")]
        assert len(members) <= 15
        assert [name for name in members if not re.search(f"`{name}[`(]", manual)] == []
