"""Every example in the README, the manual and the docstrings runs."""

import doctest
import inspect
import re
from pathlib import Path

import matplotlib
import pytest

import jaxlogit as jl

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}
DOCUMENTED = [name for name in jl.__all__ if ">>>" in (getattr(jl, name).__doc__ or "")]


@pytest.mark.parametrize("page", EXAMPLES)
def test_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    namespace = {"__name__": "example"}
    for number, block in enumerate(EXAMPLES[page], 1):
        exec(compile(block, f"{page}, example {number}", "exec"), namespace)
    assert len(namespace) > 2


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring_prints_what_it_says(name):
    documented = getattr(jl, name)
    names = vars(inspect.getmodule(inspect.unwrap(documented))) | vars(jl)
    example = doctest.DocTestParser().get_doctest(documented.__doc__, names, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [
        name for name in jl.__all__ if not re.search(rf"`(jaxlogit\.)?{name}\b", reference)
    ] == []


def test_links_between_pages_resolve():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
