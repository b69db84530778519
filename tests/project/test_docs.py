"""Every example in the README, the manual and the docstrings runs, and prints what is shown."""

import doctest
import inspect
import re
import typing
from decimal import Decimal
from pathlib import Path

import jax
import matplotlib.pyplot
import numpy as np
import pandas as pd
import pytest

import jaxlogit as jl
from jaxlogit import formula, metrics, plot, sklearn

ROOT = Path(__file__).parents[2]
# An example, and the fence titled "Output" that follows it, if there is one.
EXAMPLE = re.compile(r'(?ms)^```python\n(.*?)^```\n(?:\n```text title="Output"\n(.*?)^```)?')
PAGES = {
    page.name: page.read_text()
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
EXAMPLES = {name: blocks for name, text in PAGES.items() if (blocks := EXAMPLE.findall(text))}
NUMBER = re.compile(r"(-?\d+\.?\d*(?:e[-+]\d+)?)")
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


def agree(shown, printed):
    """Whether two outputs differ only by spacing and by what rounding can change."""

    def split(text):
        parts = NUMBER.split(re.sub(r"after \d+ iterations", "after some iterations", text))
        return ["".join(words.split()) for words in parts[::2]], [*map(Decimal, parts[1::2])]

    def close(a, b):
        place = min(a.as_tuple().exponent, b.as_tuple().exponent)
        # Two solved fits differ a little, and a gap may be anything up to the default `tol`.
        slack = max(Decimal(2).scaleb(place), abs(a) / 1000, Decimal("1e-6"))
        return a == b or (place < 0 and abs(a - b) <= slack)  # whole numbers are counts

    (words, numbers), (printed_words, printed_numbers) = split(shown), split(printed)
    return words == printed_words and all(map(close, numbers, printed_numbers))


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("CONVERGED after 9 iterations: loss 0.102998, gap 4e-10, 30  not zero", True),
        ("CONVERGED after 8 iterations: loss 0.103997, gap 2.1e-07, 30 not zero", False),
        ("CONVERGED after 8 iterations: loss 0.102997, gap 2.1e-05, 30 not zero", False),
        ("CONVERGED after 8 iterations: loss 0.102997, gap 2.1e-07, 29 not zero", False),
        ("STALLED after 8 iterations: loss 0.102997, gap 2.1e-07, 30 not zero", False),
        ("", False),
    ],
)
def test_outputs_may_differ_only_by_rounding(printed, expected):
    shown = "CONVERGED after 8 iterations: loss 0.102997, gap 2.1e-07, 30 not zero"
    assert agree(shown, printed) == expected


def test_every_output_follows_an_example_and_the_readme_opens_with_one():
    for name, text in PAGES.items():
        checked = [shown for _, shown in EXAMPLES.get(name, []) if shown]
        assert len(checked) == text.count('title="Output"'), name
    assert "CONVERGED" in EXAMPLES["README.md"][0][1]


@pytest.mark.slow_except("README.md")
@pytest.mark.parametrize("page", EXAMPLES)
def test_page_runs_from_top_to_bottom_and_prints_what_it_shows(page, capsys):
    namespace = {"__name__": "example"}
    for number, (block, shown) in enumerate(EXAMPLES[page], 1):
        exec(compile(block, f"{page}, example {number}", "exec"), namespace)
        printed = capsys.readouterr().out
        assert not shown or agree(shown, printed), f"{page}, example {number} prints\n{printed}"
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
