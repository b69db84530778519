"""Every example in the README, the manual and the docstrings runs."""

import doctest
import inspect
import re
import typing
from pathlib import Path

import jax
import matplotlib.pyplot
import numpy as np
import pandas as pd
import pytest

import jaxlogit as jl
from jaxlogit import formula, metrics, plot, sklearn

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}
MODULES = jl, formula, metrics, plot, sklearn
DOCUMENTED = {
    f"{module.__name__}.{name}": (module, item)
    for module in MODULES
    for name in module.__all__
    if inspect.isfunction(item := getattr(module, name)) or ">>>" in (item.__doc__ or "")
}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    yield
    matplotlib.pyplot.close("all")


@pytest.mark.slow_except("README.md")
@pytest.mark.parametrize("page", EXAMPLES)
def test_page_runs_from_top_to_bottom(page):
    namespace = {"__name__": "example"}
    for number, block in enumerate(EXAMPLES[page], 1):
        exec(compile(block, f"{page}, example {number}", "exec"), namespace)
    assert len(namespace) > 2


@pytest.mark.slow
@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring_prints_what_it_says(name):
    module, documented = DOCUMENTED[name]
    names = {"jax": jax, "jnp": jax.numpy, "np": np, "pd": pd, "formula": formula}
    names |= {name: getattr(source, name) for source in (jl, module) for name in source.__all__}
    example = doctest.DocTestParser().get_doctest(documented.__doc__, names, name, None, 0)
    assert example.examples and doctest.DocTestRunner().run(example).failed == 0


FUNCTIONS = {name: item for name, (_, item) in DOCUMENTED.items() if inspect.isfunction(item)}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_argument_is_described_and_typed(name):
    section = inspect.getdoc(FUNCTIONS[name]).partition("Args:")[2]
    described = re.findall(r"\w+", " ".join(re.findall(r"(?m)^    (\S[\w, ]*):", section)))
    parameters = inspect.signature(FUNCTIONS[name]).parameters
    assert sorted(described) == sorted(parameters)
    hints = typing.get_type_hints(FUNCTIONS[name])
    untyped = {name for name in parameters if hints[name] is typing.Any}
    assert untyped <= {"init", "options"}  # any pytree, and the keywords of another function


def test_every_type_that_is_returned_is_exported():
    exported = [getattr(module, name) for module in MODULES for name in module.__all__]
    classes = [item for item in exported if inspect.isclass(item)]
    members = [
        getattr(member, "fget", member)
        for cls in classes
        if not issubclass(cls, (jl.Model, jl.Solver))  # the library calls these, not a user
        for name, member in inspect.getmembers(cls)
        if not name.startswith("_")
    ]
    returned = {
        part
        for function in [*FUNCTIONS.values(), *filter(inspect.isfunction, members)]
        for whole in [function.__annotations__.get("return")]
        for part in (whole, *typing.get_args(whole))
        if inspect.isclass(part) and part.__module__.startswith("jaxlogit")
    }
    assert jl.Result in returned and returned <= set(classes)


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [
        name for name in jl.__all__ if not re.search(rf"`(jaxlogit\.)?{name}\b", reference)
    ] == []


def test_links_between_pages_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("C*.md"), *(ROOT / "docs").rglob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
