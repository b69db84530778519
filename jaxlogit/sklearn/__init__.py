"""scikit-learn's two logistic-regression estimators, fitted by jaxlogit.

This module needs scikit-learn: `pip install --upgrade scikit-learn`.
"""

try:
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        "jaxlogit.sklearn needs scikit-learn: pip install --upgrade scikit-learn"
    ) from error

from jaxlogit._src.execution import boundary as _boundary
from jaxlogit.sklearn._cross_validated import LogisticRegressionCV
from jaxlogit.sklearn._single import LogisticRegression

__all__ = ["LogisticRegression", "LogisticRegressionCV"]

_boundary.guard_exports(globals(), work_in_a_fork=[])
