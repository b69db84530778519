"""Pickles of releases 0.1 and 0.2 name the private modules that their classes were in."""

import sys
from types import ModuleType

from jaxlogit._src.api.inference.printing import Labels
from jaxlogit._src.api.inference.sketch import Sketch
from jaxlogit._src.host.inputs.frames import Factor, LabelledMatrix
from jaxlogit._src.problem.models.conditional import Strata
from jaxlogit._src.problem.results import Names

_FORMER_MODULES = """
    models types
    api.categorical
    basics basics.models basics.types
    host.frames
    inference inference.after_fit inference.likelihood_ratio inference.printing inference.sketch
    inference.tables
    pieces pieces.cloglog pieces.conditional pieces.group_lasso pieces.ordinal pieces.poisson
    pieces.probit pieces.quadratic
    solvers solvers.bfgs solvers.conjugate_gradient solvers.gradient_descent solvers.lbfgs
    solvers.newton solvers.newton_cg solvers.optax_adapter
    sweeps sweeps.cross_validation
""".split()  # noqa: SIM905
_PRIVATE_CLASSES = Factor, LabelledMatrix, Labels, Names, Sketch, Strata


def serve_former_modules(public: dict[str, object]) -> None:
    """Each of them becomes one module that has every class that can be in such a pickle."""
    former = ModuleType(__name__)
    vars(former).update({name: item for name, item in public.items() if isinstance(item, type)})
    vars(former).update({kind.__name__: kind for kind in _PRIVATE_CLASSES}, __path__=[])
    sys.modules.update({f"jaxlogit._src.{name}": former for name in _FORMER_MODULES})
