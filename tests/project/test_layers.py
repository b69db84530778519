"""Imports run one way, from each folder or file of the source to those listed before it."""

import re
from pathlib import Path

import jaxlogit as jl

SOURCE = Path(jl.__file__).parent / "_src"
# A folder that is listed by its own name stands for the files that are in none of its subfolders.
LAYERS = """
    aliases limits
    execution
    numerics numerics.matrices
    problem.penalties problem.models problem
    solving.curvature solving.stopping solving.solvers solving.stages solving.derivatives solving
    host.inputs host.reports
    api.metrics api api.sweeps api.inference api.streaming api.pickles
""".split()  # noqa: SIM905


def rank(module):
    return LAYERS.index(max((a for a in LAYERS if f"{module}.".startswith(f"{a}.")), key=len))


def test_each_layer_imports_only_those_before_it():
    for file in SOURCE.rglob("[!_]*.py"):
        module = ".".join(file.relative_to(SOURCE).with_suffix("").parts)
        for home, name in re.findall(
            r"from jaxlogit\._src\.(\S+) import \W*(\w+)", file.read_text()
        ):
            assert rank(f"{home}.{name}") <= rank(module), (module, home)


def test_few_places_outside_the_models_ask_what_kind_a_model_is():
    files = [file for file in SOURCE.parent.rglob("*.py") if file.parent.name != "models"]
    kinds = re.compile(r"\._(?:coupled|per_class|elementwise|has_classes)\b")
    assert sum(len(kinds.findall(file.read_text())) for file in files) <= 25


def test_the_manual_has_every_public_member_of_the_classes_that_users_extend():
    manual = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    for base in (jl.Model, jl.Penalty, jl.Solver):
        members = [name for name in dir(base) if not name.startswith("_")]
        assert len(members) <= 15
        assert [name for name in members if not re.search(f"`{name}[`(]", manual)] == []
