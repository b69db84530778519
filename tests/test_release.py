"""A program written against a release still runs. tests/test_storage.py opens its files."""

import importlib
import inspect
import json
import sys
from functools import reduce
from importlib.metadata import version
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parent / "fixtures"
MODULES = ["jaxlogit", "jaxlogit.metrics", "jaxlogit.plot", "jaxlogit.sklearn", "jaxlogit.formula"]


def parameters(item):
    """Each one's name, kind and default, which is None if it is required."""
    own = getattr(item, "__module__", None) or ""
    if not callable(item) or not own.startswith("jaxlogit"):
        return None
    if inspect.isclass(item) and issubclass(item, Warning | int):
        return None
    return [
        [name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for name, p in inspect.signature(item).parameters.items()
    ]


def public_surface(modules):
    surface = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            item, key = getattr(module, name), f"{module.__name__}:{name}"
            surface[key] = parameters(item)
            own = [c for c in getattr(item, "__mro__", ()) if c.__module__.startswith("jaxlogit")]
            for member in sorted({member for c in own for member in vars(c)}):
                if not member.startswith("_"):
                    surface[f"{key}.{member}"] = parameters(inspect.getattr_static(item, member))
    return surface


@pytest.mark.parametrize("release", sorted(FIXTURES.glob("api_*.json")), ids=lambda file: file.stem)
def test_released_names_and_signatures_hold(release):
    for key, old in json.loads(release.read_text()).items():
        module, name = key.split(":")
        item = reduce(inspect.getattr_static, name.split("."), importlib.import_module(module))
        if old is None:
            continue
        new = parameters(item)
        now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
        if any(name.startswith("_") for name, _, _ in old):  # a table that only the library makes
            assert {name for name, _, _ in old if not name.startswith("_")} <= set(now), key
            continue
        for place, (name, kind, default) in enumerate(old):
            if name not in now:  # then **options must take it
                assert kind == "KEYWORD_ONLY" and new[-1][1] == "VAR_KEYWORD", (key, name)
                continue
            if kind != "KEYWORD_ONLY" and kind != "VAR_KEYWORD":
                assert now[name][:2] == (place, kind), (key, name)
            assert default is None or now[name][2] == default, (key, name)
        required = {name for name, kind, default in new if not default and "VAR" not in kind}
        assert required <= {name for name, _, default in old if not default}, key


def test_the_version_is_the_packages_and_heads_the_changelog():
    import jaxlogit

    headings = (FIXTURES.parents[1] / "CHANGELOG.md").read_text().split("\n## ")
    assert jaxlogit.__version__ == version("jaxlogit") == headings[1].split()[0]


if __name__ == "__main__":
    surface = public_surface(sys.argv[1:] or MODULES)
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in surface.items()]
    print("{", ",\n".join(lines), "}", sep="\n")
