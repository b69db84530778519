"""Pickles of releases 0.1 and 0.2 name the private modules that their classes were in."""

import sys
from types import ModuleType

from jaxlogit._src import models
from jaxlogit._src.inputs.frames import Factor, LabelledMatrix
from jaxlogit._src.models.conditional import Strata
from jaxlogit._src.results import Names

_FORMER_MODULES = """
    types
    api api.categorical
    basics basics.models basics.types
    host host.frames
    pieces pieces.cloglog pieces.conditional pieces.group_lasso pieces.ordinal pieces.poisson
    pieces.probit pieces.quadratic
""".split()  # noqa: SIM905


def serve_former_modules(public: dict[str, object]) -> None:
    """Each of them becomes one module that has every class that can be in such a pickle."""
    classes = {name: item for name, item in public.items() if isinstance(item, type)}
    former = ModuleType(__name__)
    private = {each.__name__: each for each in (Factor, LabelledMatrix, Names, Strata)}
    vars(former).update(classes | private, __path__=[])
    sys.modules.update({f"jaxlogit._src.{name}": former for name in _FORMER_MODULES})
    # This folder has the name of a module of release 0.1.
    vars(models).update(classes)
