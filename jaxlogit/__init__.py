"""Fast, composable logistic regression in JAX.

The names here are public, and so are the modules `jaxlogit.formula`, `jaxlogit.metrics`,
`jaxlogit.plot` and `jaxlogit.sklearn`. Anything else may change.
"""

import importlib as _importlib
from types import ModuleType as _ModuleType

from jaxlogit import metrics
from jaxlogit._src.api import pickles as _pickles
from jaxlogit._src.api.features import polynomial_features
from jaxlogit._src.api.fitting import fit
from jaxlogit._src.api.inference.after_fit import (
    Diagnostics,
    covariance,
    diagnostics,
    marginal_effects,
)
from jaxlogit._src.api.inference.inferring import infer
from jaxlogit._src.api.inference.laplace import Laplace, laplace
from jaxlogit._src.api.inference.leave_one_out import loo_logits
from jaxlogit._src.api.inference.likelihood_ratio import LikelihoodRatio, likelihood_ratio_test
from jaxlogit._src.api.inference.screening import ScoreTest, score_test
from jaxlogit._src.api.inference.tables import Estimates, Inference
from jaxlogit._src.api.least_squares import normal_equation
from jaxlogit._src.api.losses import loss, nll
from jaxlogit._src.api.minimizing import minimize
from jaxlogit._src.api.placement import shard_rows
from jaxlogit._src.api.prediction import logits, predict, predict_log_proba, predict_proba
from jaxlogit._src.api.storage import load, load_metadata, save
from jaxlogit._src.api.streaming.fitting import fit_stream
from jaxlogit._src.api.sweeps.cross_validation import CrossValidation, cross_validate
from jaxlogit._src.api.sweeps.grids import l1_max
from jaxlogit._src.api.sweeps.paths import path
from jaxlogit._src.api.sweeps.resampling import bootstrap, bootstrap_weights
from jaxlogit._src.execution import boundary as _boundary
from jaxlogit._src.execution.modes import compile_mode
from jaxlogit._src.host.inputs.categorical import CategoricalMatrix
from jaxlogit._src.host.inputs.labels import encode_labels
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.models.cloglog import CLogLog
from jaxlogit._src.problem.models.conditional import Conditional
from jaxlogit._src.problem.models.links import logit, odds, sigmoid, softmax
from jaxlogit._src.problem.models.logistic import Binary, Linear, OneVsAll, Softmax
from jaxlogit._src.problem.models.ordinal import Ordinal
from jaxlogit._src.problem.models.poisson import Poisson
from jaxlogit._src.problem.models.probit import Probit
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.problem.penalties.base import Penalty
from jaxlogit._src.problem.penalties.group_lasso import GroupLasso
from jaxlogit._src.problem.penalties.quadratic import Quadratic
from jaxlogit._src.problem.results import (
    ConvergenceWarning,
    Params,
    Path,
    PrecisionWarning,
    Result,
    SeparationWarning,
    Status,
)
from jaxlogit._src.solving.curvature.base import Preconditioner
from jaxlogit._src.solving.solvers.base import Problem, Solver, Step
from jaxlogit._src.solving.solvers.bfgs import BFGS
from jaxlogit._src.solving.solvers.conjugate_gradient import ConjugateGradient
from jaxlogit._src.solving.solvers.gradient_descent import GradientDescent
from jaxlogit._src.solving.solvers.lbfgs import LBFGS
from jaxlogit._src.solving.solvers.newton import IRLS, Newton
from jaxlogit._src.solving.solvers.newton_cg import NewtonCG
from jaxlogit._src.solving.solvers.optax_adapter import Optax

__version__ = "0.4.0"

__all__ = [
    "BFGS",
    "IRLS",
    "LBFGS",
    "Binary",
    "CLogLog",
    "CategoricalMatrix",
    "Conditional",
    "ConjugateGradient",
    "ConvergenceWarning",
    "CrossValidation",
    "Diagnostics",
    "Estimates",
    "GradientDescent",
    "GroupLasso",
    "Inference",
    "Laplace",
    "LikelihoodRatio",
    "Linear",
    "Model",
    "Newton",
    "NewtonCG",
    "OneVsAll",
    "Optax",
    "Ordinal",
    "Params",
    "Path",
    "Penalty",
    "Point",
    "Poisson",
    "PrecisionWarning",
    "Preconditioner",
    "Probit",
    "Problem",
    "Quadratic",
    "Result",
    "ScoreTest",
    "SeparationWarning",
    "Softmax",
    "Solver",
    "Status",
    "Step",
    "bootstrap",
    "bootstrap_weights",
    "compile_mode",
    "covariance",
    "cross_validate",
    "diagnostics",
    "encode_labels",
    "fit",
    "fit_stream",
    "infer",
    "l1_max",
    "laplace",
    "likelihood_ratio_test",
    "load",
    "load_metadata",
    "logit",
    "logits",
    "loo_logits",
    "loss",
    "marginal_effects",
    "metrics",
    "minimize",
    "nll",
    "normal_equation",
    "odds",
    "path",
    "polynomial_features",
    "predict",
    "predict_log_proba",
    "predict_proba",
    "save",
    "score_test",
    "shard_rows",
    "sigmoid",
    "softmax",
]

_boundary.guard_exports(
    globals(),
    work_in_a_fork=(  # noqa: SIM905
        "compile_mode encode_labels load load_metadata logit odds save sigmoid softmax"
    ).split(),
)
_pickles.serve_former_modules(globals())


def __getattr__(name: str) -> _ModuleType:
    # These need packages that a fit does not, and take seconds to import.
    if name in ("formula", "plot", "sklearn"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
