"""`fit`: the checks of its arguments, and of how it ended."""

import math
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from jaxlogit._src.basics.models import Model
from jaxlogit._src.basics.types import Params, Result, Status
from jaxlogit._src.execution import running
from jaxlogit._src.execution.programs import LARGE
from jaxlogit._src.execution.running import is_concrete, is_plain, platform_of, primals
from jaxlogit._src.host import conversion, naming, options, reporting, stalls
from jaxlogit._src.host.combinations import check_combination
from jaxlogit._src.host.progress import ProgressBar, require_tqdm
from jaxlogit._src.optimum.implicit import with_derivatives
from jaxlogit._src.optimum.solving import Causes, Controls, solve
from jaxlogit._src.problem.inputs import Inputs, Settings

T = TypeVar("T")


def fit(
    X: Any,
    y: Any,
    *,
    model: Model | None = None,
    l2: Any = 0.0,
    l1: Any = None,
    weights: Any = None,
    offset: Any = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    bounds: Any = None,
    firth: bool = False,
    init: Params | None = None,
    solver: Any = None,
    tol: Any = None,
    max_iter: int | None = None,
    history: bool | Callable[[Params], Any] = False,
    progress: bool = False,
) -> Result:
    """Minimize `sum(w * nll_i) / sum(w) + sum(l2 * coef**2) / 2 + sum(l1 * |coef|)`.

    It composes with `jit`, `vmap` and `grad`. Called on concrete arrays, it raises on bad input
    and warns if the problem was not solved; under a transformation, read `result.status`.

    Args:
        X: `(n, d)` features, in any units, with no column for the intercept.
        y: Labels, as `model` describes them.
        model: `Binary()` (the default), `Softmax(k)`, `OneVsAll(k)` or `Linear()`.
        l2, l1: Penalties, each a scalar or one value a feature. The intercept has none.
        weights: One a row. A weight of 2 equals a repeated row, and 0 a dropped one.
        offset: Added to the logits: `(n,)`, or `(n, k)` for `k` classes.
        fit_intercept: If false, the intercept is 0.
        standardize: Penalize as if every column had unit variance, as glmnet does. The
            parameters are still in the original units.
        bounds: `(lower, upper)` for `coef`, each None, a scalar or one value a feature.
        firth: Add Firth's bias reduction, `-log(det(information)) / (2 * sum(w))`, which keeps
            a binary fit finite on separated data.
        init: Where to start.
        solver: A solver, or an optax transformation. None picks the fastest for the shape.
        tol: How far above its minimum the objective may end. The default is
            `min(1e-6, 0.005 / n)`, or 1e-10 under x64. Zero runs exactly `max_iter` steps.
        max_iter: The most iterations. The default depends on the solver.
        history: True records the objective at each iteration; a function records
            `history(params)`.
        progress: Show a progress bar, which needs tqdm.

    >>> result = fit([[0.0], [0.0], [0.0], [1.0], [1.0]], [0, 0, 1, 0, 1])
    >>> bool(result.converged), round(float(result.params.coef[0]), 3)
    (True, 0.693)
    """
    settings, inputs, controls = prepare(**locals())
    if not is_concrete(inputs) and is_plain(values := primals((inputs, controls))):
        # Under an eager `grad`, only the derivative has to be traced.
        result, causes = run(fit_once, settings, *values)
        result = LARGE.call(with_derivatives, replace(settings, history=False), result, inputs)
    else:
        result, causes = run(fit_once, settings, inputs, controls)
    report(settings, inputs, controls, result, causes, conversion.column_names(X))
    return naming.attach(result, naming.of_data(X, y))


def prepare(
    X: Any, y: Any, at: Params | None = None, **keywords: Any
) -> tuple[Settings, Inputs, Controls]:
    """`fit`'s arguments, checked as far as shapes, types and names go. `at` is a finished fit."""
    defaults = fit.__kwdefaults__ or {}
    for name in keywords.keys() - defaults.keys():
        raise TypeError(f"There is no keyword `{name}`. Those of `fit` are {list(defaults)}.")
    given = SimpleNamespace(**defaults | keywords)
    model, intercept = conversion.check_model(given.model), bool(given.fit_intercept)
    numbers = {name: getattr(given, name) for name in ("weights", "offset", "l2", "l1", "bounds")}
    init = None if given.init is None else conversion.parameters(given.init, "init")[0]
    naming.check_columns(at or init, X, "params" if at else "init")
    inputs = conversion.gather(model, conversion.matrix(X), y, params=at or init, **numbers)
    d = inputs.X.shape[1]
    if d == 0 and not intercept:
        raise ValueError("`X` has no columns and `fit_intercept` is false: nothing can be fitted.")
    classes = model.logit_shape if model.coupled else ()
    solver = options.as_solver(given.solver, (d + intercept) * math.prod(classes))
    if given.progress:
        require_tqdm()
    check_combination(model, inputs, solver, bool(given.firth))
    settings = Settings(
        model,
        intercept,
        platform_of(inputs),
        options.iteration_limit(given.max_iter, solver),
        bool(given.standardize),
        bool(given.firth),
        options.history_option(given.history, naming.of_data(X, y)),
        bool(given.progress),
        own_units=solver is not None and solver.has_learning_rate,
    )
    tol = None if given.tol is None else options.amount(given.tol, "tol")
    return settings, inputs, Controls(solver, _starting_point(init, model, d), tol)


def _starting_point(init: Params | None, model: Model, d: int) -> Params | None:
    if init is None:
        return None
    shape = (d, *model.logit_shape)
    if init.coef.shape != shape:
        raise ValueError(
            f"`init.coef` has shape {init.coef.shape}, but this problem needs {shape}. "
            "Start from a fit of the same columns and classes, or leave `init=None`."
        )
    return Params(init.coef, init.intercept, model)


def fit_once(settings: Settings, inputs: Inputs, controls: Controls) -> tuple[Result, Causes]:
    bar = ProgressBar(None, "step") if settings.progress else None
    staged = inputs.staged(settings)
    result, causes = solve(
        settings, staged.objective(settings), controls, bar.show if bar else None
    )
    if bar:
        bar.close(result.n_iter)
    return with_derivatives(settings, result, inputs if settings.own_units else staged), causes


def run(
    function: Callable[..., T], settings: Settings, inputs: Inputs, controls: Controls, *more: Any
) -> T:
    """`function(settings, inputs, controls, *more)`, by whichever way of running can serve."""
    args = as_it_stands(settings, inputs), inputs, controls, *more
    if settings.mesh is None:
        return running.run(function, *args)
    return running.run(function, *running.movable(args, settings.mesh), host=False)


def as_it_stands(settings: Settings, inputs: Inputs) -> Settings:
    """For the penalties as they are now."""
    strengths = [a for a in (inputs.l2, inputs.l1) if a is not None and running.is_readable(a)]
    penalizes_all = any((np.asarray(a) > 0).all() for a in strengths)
    return replace(settings, penalizes_all=penalizes_all)


def report(
    settings: Settings,
    inputs: Inputs,
    controls: Controls,
    result: Result,
    causes: Causes,
    names: list[str] | None,
    sample: Any = None,
) -> None:
    """Raise or warn for one fit that is known not to have converged.

    A stream gives a `sample` of its rows, and the columns' ranges as `inputs.X`.
    """
    if not is_concrete(result.status) or (status := int(result.status)) == Status.CONVERGED:
        return
    inputs, result = primals((inputs, result))
    if status == Status.INVALID_INPUT:
        reporting.raise_invalid(settings.model, inputs, names)
    elif status == Status.SEPARATED:
        reporting.warn_of_separation(
            settings.model, inputs, causes.separating, settings.intercept, names
        )
    elif controls.tol is None or controls.tol > 0 or status == Status.DIVERGED:
        measure, cause = "the gap to the optimum", ""
        if status == Status.STALLED:
            rows, ranges = (inputs, None) if sample is None else (sample, inputs.X)
            cause = stalls.explain(rows.X, rows.weights, result.params.coef, names, ranges)
        reporting.warn_unless_converged(result, causes.rose, measure, settings.own_units, cause)
