"""Models from a formula and a pandas or polars frame. They remember their columns.

This module needs formulaic and pandas: `pip install formulaic pandas`.
"""

try:
    import formulaic  # noqa: F401
except ImportError as error:
    raise ImportError("jaxlogit.formula needs formulaic: pip install formulaic pandas") from error

from jaxlogit._src.execution import boundary as _boundary
from jaxlogit.formula._entry import cross_validate, fit, infer
from jaxlogit.formula._fitted import FormulaCrossValidation, FormulaFit
from jaxlogit.formula._hypotheses import WaldTest
from jaxlogit.formula._inferred import FormulaInference

__all__ = [
    "FormulaCrossValidation",
    "FormulaFit",
    "FormulaInference",
    "WaldTest",
    "cross_validate",
    "fit",
    "infer",
]

_boundary.guard_exports(globals(), work_in_a_fork=[])
