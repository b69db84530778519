"""`fit`: the host's checks around one compiled program."""

import math
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxlogit._src.basics.models import Binary, Model, OneVsAll, Softmax, class_shape
from jaxlogit._src.basics.types import Params, Result, Status
from jaxlogit._src.design.sharded import program
from jaxlogit._src.host import closures, conversion, options, reporting
from jaxlogit._src.host.combinations import check_combination
from jaxlogit._src.host.progress import ProgressBar, require_tqdm
from jaxlogit._src.optimum.implicit import with_derivatives
from jaxlogit._src.optimum.solving import Clues, Controls, Settings, solve
from jaxlogit._src.problem.inputs import Inputs, floats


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
    result, clues = run(compiled_fit, settings, inputs, controls)
    if reporting.is_concrete(result.status) and int(result.status) != Status.CONVERGED:
        report(settings, inputs, controls, result, clues, conversion.column_names(X))
    return result


def prepare(X: Any, y: Any, **keywords: Any) -> tuple[Settings, Inputs, Controls]:
    """`fit`'s arguments, checked as far as their shapes and types go."""
    defaults = fit.__kwdefaults__ or {}
    for name in keywords.keys() - defaults.keys():
        raise TypeError(f"There is no keyword `{name}`. Those of `fit` are {list(defaults)}.")
    given = SimpleNamespace(**defaults | keywords)
    model, intercept = conversion.check_model(given.model), bool(given.fit_intercept)
    numbers = {name: getattr(given, name) for name in ("weights", "offset", "l2", "l1", "bounds")}
    inputs = conversion.gather(model, conversion.matrix(X), y, **numbers)
    d = inputs.X.shape[1]
    if d == 0 and not intercept:
        raise ValueError("`X` has no columns and `fit_intercept` is false: nothing can be fitted.")
    classes = class_shape(model) if isinstance(model, Softmax) else ()
    solver = options.as_solver(given.solver, (d + intercept) * math.prod(classes))
    if given.progress:
        require_tqdm()
    check_combination(model, inputs, solver, bool(given.firth))
    settings = Settings(
        model,
        intercept,
        options.iteration_limit(given.max_iter, solver),
        bool(given.standardize),
        bool(given.firth),
        options.history_option(given.history),
        bool(given.progress),
    )
    tol = None if given.tol is None else options.amount(given.tol, "tol")
    return settings, inputs, Controls(solver, _starting_point(given.init, model, d), tol)


def _starting_point(init: Any, model: Model, d: int) -> Params | None:
    if init is None:
        return None
    init, shape = conversion.parameters(init, "init")[0], (d, *class_shape(model))
    if init.coef.shape != shape:
        raise ValueError(
            f"`init.coef` has shape {init.coef.shape}, but this problem needs {shape}. "
            "Start from a fit of the same columns and classes, or leave `init=None`."
        )
    return Params(init.coef, init.intercept, model)


@program
def compiled_fit(settings: Settings, inputs: Inputs, controls: Controls) -> tuple[Result, Clues]:
    inputs, controls = inputs.as_floats(), controls._replace(init=floats(controls.init))
    bar = ProgressBar(None, "step") if settings.progress else None
    penalized = inputs.standardized() if settings.standardize else inputs
    result, clues = solve(settings, penalized, controls, bar.show if bar else None)
    if bar:
        bar.close(result.n_iter)
    return with_derivatives(settings, result, inputs), clues


def run(
    compiled: Any,
    settings: Settings,
    inputs: Inputs,
    controls: Controls,
    *more: Any,
    user_code: Callable[[], Any] | None = None,
) -> Any:
    """Call `compiled`, for the user's functions as they are now. `user_code` calls any others."""
    solver_code = controls.solver.user_code() if controls.solver else None
    history = settings.history if callable(settings.history) else None

    def zeros(model: Model) -> Params:
        classes = class_shape(model)
        return Params(jnp.zeros((inputs.X.shape[1], *classes)), jnp.zeros(classes), model)

    def all_user_code() -> Any:
        model = settings.model
        return (
            solver_code and solver_code(zeros(Binary() if isinstance(model, OneVsAll) else model)),
            history and history(zeros(model)),
            user_code and user_code(),
        )

    if solver_code or history or user_code:
        settings = replace(settings, fingerprint=closures.fingerprint(all_user_code))
    return closures.call(compiled, settings, inputs, controls, *more)


def report(
    settings: Settings,
    inputs: Inputs,
    controls: Controls,
    result: Result,
    clues: Clues,
    names: list[str] | None,
) -> None:
    """Raise or warn for one concrete fit that did not converge."""
    # Under an eager `grad` the inputs are tracers, but their values can still be read.
    status, inputs = int(result.status), lax.stop_gradient(inputs)
    if status == Status.INVALID_INPUT:
        reporting.raise_invalid(settings.model, inputs, names)
    elif status == Status.SEPARATED:
        reporting.warn_of_separation(
            settings.model, inputs, clues.separating, settings.intercept, names
        )
    elif controls.tol is None or controls.tol > 0 or status == Status.DIVERGED:
        has_rate = controls.solver is not None and controls.solver.has_learning_rate
        reporting.warn_unless_converged(result, clues.rose, "the gap to the optimum", has_rate)
