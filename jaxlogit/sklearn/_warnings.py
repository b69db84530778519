"""The estimators' warnings, which a filter on either library's class catches."""

from sklearn import exceptions

import jaxlogit as jl


class ConvergenceWarning(jl.ConvergenceWarning, exceptions.ConvergenceWarning):
    """A fit ended without reaching the optimum."""


class SeparationWarning(jl.SeparationWarning, ConvergenceWarning):
    """The data is separated, so no finite optimum exists."""


OF_BOTH_LIBRARIES: dict[type[Warning], type[Warning]] = {
    jl.ConvergenceWarning: ConvergenceWarning,
    jl.SeparationWarning: SeparationWarning,
}
