"""`fit`, which checks its arguments, runs the solver and reports how it ended."""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Literal, cast

import numpy as np
from jax import Array

from jaxlogit._src.aliases import (
    Bounds,
    ClassWeight,
    Features,
    Labels,
    Numbers,
    PyTree,
    Reduction,
    Transformation,
)
from jaxlogit._src.execution import plan, running
from jaxlogit._src.execution.running import is_concrete, is_plain, platform_of, primals
from jaxlogit._src.host.inputs import (
    conversion,
    frames,
    naming,
    options,
    rounding,
    user_defined,
)
from jaxlogit._src.host.inputs.cancellation import check_differences
from jaxlogit._src.host.inputs.combinations import check_combination, check_per_example
from jaxlogit._src.host.inputs.jobs import Job
from jaxlogit._src.host.inputs.padding import first
from jaxlogit._src.host.inputs.strata import check_informative, stratified
from jaxlogit._src.host.reports import reporting, stalls
from jaxlogit._src.host.reports.progress import ProgressBar, require_tqdm
from jaxlogit._src.limits import MAX_ENTRIES, MAX_RECORDED_STEPS, check_size
from jaxlogit._src.numerics.arrays import float_dtype, integer
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.models.conditional import Conditional
from jaxlogit._src.problem.penalties.base import Penalty
from jaxlogit._src.problem.results import Params, Result, Status
from jaxlogit._src.solving.derivatives.implicit import with_derivatives
from jaxlogit._src.solving.derivatives.unrolling import with_unrolled_derivatives
from jaxlogit._src.solving.solvers.base import Solver
from jaxlogit._src.solving.solvers.optax_adapter import ANOTHER_KEY, is_per_example
from jaxlogit._src.solving.stages.solving import Causes, Controls, solve


def fit(
    X: Features,
    y: Numbers,
    *,
    model: Model | None = None,
    l2: Numbers = 0.0,
    l1: Numbers | None = None,
    intercept_l2: Numbers = 0.0,
    penalty: Penalty | None = None,
    reduction: Reduction = "mean",
    weights: Numbers | None = None,
    class_weight: ClassWeight | None = None,
    offset: Numbers | None = None,
    strata: Labels | None = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    bounds: Bounds | None = None,
    firth: bool = False,
    init: Params | Result | None = None,
    solver: Solver | Transformation | None = None,
    tol: Numbers | None = None,
    max_iter: int | None = None,
    derivative: Literal["implicit", "unrolled"] = "implicit",
    history: bool | Callable[[Params], PyTree] = False,
    progress: bool = False,
) -> Result:
    """Minimize the mean loss of a linear model, plus its penalties.

        J = sum(w * loss) / sum(w) + sum(l2 * coef**2) / 2 + sum(l1 * |coef|) + penalty.value(coef)

    It composes with `jit`, `vmap` and `grad`. Called on concrete arrays, it raises on bad input
    and warns if the problem was not solved; under a transformation, read `result.status`.

    Args:
        X: `(n, d)` features, in any units, with no column for the intercept.
        y: Labels, as `model` describes them.
        model: `Binary()` (the default), `Softmax(k)`, `OneVsAll(k)` or any other `Model`.
        l2, l1: Penalties on `coef`, each a scalar or one value a feature.
        intercept_l2: A scalar, which adds `sum(intercept_l2 * intercept**2) / 2`.
        penalty: A further one, such as a `GroupLasso`.
        reduction: Under "sum", J has `sum(w * loss)` in place of the mean, so `l2` is a prior's
            precision whatever the rows. If every parameter is penalized, `weights` may all be 0.
        weights: One a row. A weight of 2 equals a repeated row. A row of weight 0 is dropped, and
            may hold anything.
        class_weight: A factor on the weights of each class, or "balanced" for equal totals.
        offset: Added to the logits: `(n,)`, or `(n, k)` for `k` classes.
        strata: A label for each row, for the exact conditional logit. It has no intercept.
        fit_intercept: If false, the intercept is 0.
        standardize: Penalize as if every column had unit variance, as glmnet does. The
            parameters are still in the original units.
        bounds: `(lower, upper)` for `coef`, each None, a scalar or one value a feature.
        firth: Add Firth's bias reduction, `-log(det(information)) / (2 * sum(w))`, which keeps
            a binary fit finite on separated data.
        init: Where to start. From a `Result`, a solver with a learning rate also takes up its
            `solver_state`, and goes on as if it had never stopped.
        solver: A solver, or an optax transformation. None picks the fastest for the shape.
        tol: How far above its minimum the objective may end. The default is
            `min(1e-6, 0.005 / n)`, with 1e-10 for 1e-6 under x64; under "sum", times `sum(w)`.
            Zero runs exactly `max_iter` steps.
        max_iter: The most iterations. The default depends on the solver.
        derivative: "implicit" differentiates the optimum. "unrolled" differentiates the steps
            of `GradientDescent` or optax, and so also `init` and their rates.
        history: True records the objective at each iteration; a function records
            `history(params)`.
        progress: Show a progress bar, which needs tqdm.

    >>> result = fit([[0.0], [0.0], [0.0], [1.0], [1.0]], [0, 0, 1, 0, 1])
    >>> bool(result.converged), round(float(result.params.coef[0]), 3)
    (True, 0.693)
    """
    settings, inputs, controls = prepare(
        X, y, model=model, l2=l2, l1=l1, intercept_l2=intercept_l2, penalty=penalty,
        reduction=reduction, weights=weights, class_weight=class_weight, offset=offset,
        strata=strata, fit_intercept=fit_intercept, standardize=standardize, bounds=bounds,
        firth=firth, init=init, solver=solver, tol=tol, max_iter=max_iter, derivative=derivative,
        history=history, progress=progress, takes_per_example=True,
    )  # fmt: skip
    traced = not (is_concrete(settings, inputs) or settings.unrolled)
    if traced and is_plain(values := primals((settings, inputs, controls))):
        # Under an eager `grad`, only the derivative has to be traced.
        result, causes = _run_fit(*values)
        silent = replace(settings, history=False, length=0)
        result = running.run(with_derivatives, silent, result, causes, inputs, whole=True)
    else:
        result, causes = _run_fit(settings, inputs, controls)
    report(settings, inputs, controls, result, causes, conversion.column_names(X))
    return naming.attach(result, naming.of_data(X, y, offset, init))


def check_keywords(names: Iterable[str]) -> None:
    """Refuse a keyword that `fit` lacks, for an entry point that passes its `**options` on."""
    parameters = inspect.signature(fit).parameters.values()
    known = [one.name for one in parameters if one.kind is one.KEYWORD_ONLY]
    for name in names:
        if name not in known:
            raise TypeError(f"There is no keyword `{name}`. Those of `fit` are {known}.")


def prepare(
    X: Features,
    y: Numbers,
    *,
    model: Model | None = None,
    l2: Numbers = 0.0,
    l1: Numbers | None = None,
    intercept_l2: Numbers = 0.0,
    penalty: Penalty | None = None,
    reduction: Reduction = "mean",
    weights: Numbers | None = None,
    class_weight: ClassWeight | None = None,
    offset: Numbers | None = None,
    strata: Labels | None = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    bounds: Bounds | None = None,
    firth: bool = False,
    init: Params | Result | None = None,
    solver: Solver | Transformation | None = None,
    tol: Numbers | None = None,
    max_iter: int | None = None,
    derivative: Literal["implicit", "unrolled"] = "implicit",
    history: bool | Callable[[Params], PyTree] = False,
    progress: bool = False,
    at: Params | None = None,
    takes_per_example: bool = False,
) -> tuple[Settings, Inputs, Controls]:
    """Check the shapes, types and names of `fit`'s arguments, and convert them to arrays.

    Functions that start from a finished fit pass its parameters as `at`, so that the data's column
    names and offset are checked against them. Only `fit` itself `takes_per_example` solvers.
    """
    # The model, the solver and the start.
    model = user_defined.checked_model(conversion.check_model(model), y)
    intercept = bool(fit_intercept) and strata is None
    solver = options.as_solver(solver, takes_per_example)
    own_units = solver is not None and solver.has_learning_rate
    start, state = options.start_of(init, solver)
    start = None if start is None else conversion.parameters(start, "init")[0]
    naming.check_columns(at or start, X, "params" if at else "init")
    naming.check_penalties(X, penalty, at or start)
    naming.require_offset(at, offset)

    # The data and the penalties.
    intercept_ridge = options.intercept_penalty(intercept_l2) if intercept else None
    centres = intercept and not own_units and intercept_ridge is None
    matrix, origin, exact = conversion.centred_matrix(X, None, weights, centres)
    n, d = matrix.shape
    shape = (d, *model.logit_shape)
    check_size(model._n_parameters(d), MAX_ENTRIES, "parameters", "Use fewer columns or classes.")
    penalty = user_defined.checked_penalty(penalty, shape)
    inputs = conversion.gather(
        model, X, matrix, y, weights=weights, offset=offset, strata=strata, l2=l2, l1=l1,
        bounds=bounds, penalty=penalty, params=at or start,
    )  # fmt: skip
    model = stratified(model, strata, n, inputs.y, inputs.weights)
    if isinstance(model, Conditional):
        check_informative(model, inputs.y)
    inputs = inputs._replace(
        class_weight=options.class_factors(class_weight, model, frames.column_labels(y)),
        intercept_l2=intercept_ridge,
        origin=cast(Array | None, origin),
    )
    if d == 0 and not intercept:
        raise ValueError("`X` has no columns and `fit_intercept` is false: nothing can be fitted.")

    # The search.
    tolerance = None if tol is None else options.amount(tol, "tol")
    if is_per_example(solver):
        tolerance = check_per_example(standardize, class_weight, tolerance)
    if progress:
        require_tqdm()
    platform = platform_of(inputs)
    widens = user_defined.take_float64(model, penalty, shape, inputs.y.shape)
    max_iter = options.iteration_limit(max_iter, solver)
    history = options.history_option(history, naming.of_data(X, y, offset, start))
    unrolled = options.is_unrolled(derivative)
    if unrolled:
        check_size(max_iter, MAX_RECORDED_STEPS, "steps to differentiate", "Lower `max_iter`.")
    takes_every_step = solver is not None and options.is_known_zero(tolerance)
    fixed_steps = takes_every_step and max_iter <= plan.MOST_STEPS
    settings = Settings(
        model,
        intercept,
        platform,
        integer(max_iter),
        bool(standardize),
        bool(firth),
        history,
        bool(progress),
        own_units=own_units,
        unrolled=unrolled,
        balanced=isinstance(class_weight, str),
        summed=options.is_summed(reduction),
        wide=float_dtype() == np.float64 or (plan.has_float64(platform) and widens),
        fixed_steps=fixed_steps,
        length=max_iter if history or unrolled or fixed_steps else 0,
    )

    # Whether they all go together.
    check_combination(settings, inputs, solver)
    options.check_solver_size(solver, _parameters_per_search(settings, inputs))
    if not is_per_example(solver):
        divisor = _total_weight(inputs) if settings.summed else 1.0
        columns = conversion.column_names(X)
        check_differences(exact, model, inputs, settings.standardize, columns, divisor)
    return settings, inputs, Controls(solver, _starting_point(start, model, d), tolerance, state)


def _parameters_per_search(settings: Settings, inputs: Inputs) -> int:
    """One-vs-all solves each class on its own, unless a `penalty` ties them together."""
    model = settings.model if inputs.penalty else settings.model._one_class
    return settings.width(inputs.X.shape[1]) * math.prod(model.logit_shape)


def _total_weight(inputs: Inputs) -> float:
    """Roughly the total weight. Weights that cannot be read count as 1 each."""
    if inputs.weights is None or not running.is_readable(inputs.weights):
        return inputs.X.shape[0]
    return float(np.asarray(inputs.weights, float).sum(axis=0).max()) or 1.0


def _starting_point(init: Params | None, model: Model, d: int) -> Params | None:
    if init is None:
        return None
    shape = (d, *model.logit_shape)
    if init.coef.shape != shape or init.intercept.shape != model.intercept_shape:
        raise ValueError(
            f"`init.coef` has shape {init.coef.shape}, but this problem needs {shape}. "
            "Start from a fit of the same columns and classes, or leave `init=None`."
        )
    return Params(init.coef, init.intercept, model._reported)


def fit_once(settings: Settings, inputs: Inputs, controls: Controls) -> tuple[Result, Causes]:
    bar = ProgressBar(None, "step") if settings.progress else None
    staged = inputs.staged(settings)
    result, causes = solve(
        settings, staged.objective(settings), controls, bar.show if bar else None
    )
    if bar:
        bar.close(result.n_iter)
    if settings.unrolled:
        return with_unrolled_derivatives(settings, result, causes, staged, controls), causes
    inputs = inputs if settings.own_units else staged
    return with_derivatives(settings, result, causes, inputs), causes


def _run_fit(settings: Settings, inputs: Inputs, controls: Controls) -> tuple[Result, Causes]:
    def cut(found: tuple[Result, Causes]) -> tuple[Result, Causes]:
        separating = first(found[1].separating, inputs.X.shape[1])
        return found[0], found[1]._replace(separating=separating)

    return Job.of(settings, inputs, controls).with_defaults().run(fit_once, cut=cut)


def report(
    settings: Settings,
    inputs: Inputs,
    controls: Controls,
    result: Result,
    causes: Causes,
    names: list[str] | None,
    sample: Inputs | None = None,
) -> None:
    """Raise or warn if a single fit is known not to have converged.

    A streamed fit has no X in memory. It passes a `sample` of its rows, and the ranges of its
    columns as `inputs.X`.
    """
    if not is_concrete(result.status) or (status := int(result.status)) == Status.CONVERGED:
        return
    settings, inputs, result = primals((settings, inputs, result))
    if status == Status.INVALID_INPUT:
        solver, start, _, state, _ = primals(controls)
        if is_per_example(solver) and start and state and not solver.can_resume(start, state):
            raise ValueError(ANOTHER_KEY)
        reporting.raise_invalid(settings.model, inputs, names)
    elif status == Status.SEPARATED:
        reporting.warn_of_separation(
            settings, inputs, result.params, causes.separating, names, controls.solver, sample
        )
    elif controls.tol is None or controls.tol != 0 or status == Status.DIVERGED:
        measure, cause = "the gap to the optimum", ""
        if status == Status.STALLED:
            if inputs.origin is not None and controls.tol is None:
                rounding.refuse_centred(inputs.origin, names)
            cause = stalls.explain(settings.model, inputs, result.params.coef, names, sample)
        needs_solver = settings.unrolled or is_per_example(controls.solver)
        reporting.warn_unless_converged(
            result, causes.rose, measure, settings.own_units, cause, needs_solver
        )
