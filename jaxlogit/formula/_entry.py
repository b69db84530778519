"""`infer`, `fit` and `cross_validate`, from a formula and a frame."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeGuard, TypeVar

import numpy as np
import pandas as pd

import jaxlogit as jl
from jaxlogit._src.aliases import Grid, Numbers
from jaxlogit._src.api.sweeps.grids import FACTOR_IS_IDLE
from jaxlogit._src.host.inputs.cancellation import LostDifference
from jaxlogit._src.host.inputs.warn import naming_references
from jaxlogit.formula._fitted import FormulaCrossValidation, FormulaFit
from jaxlogit.formula._frames import DataFrame
from jaxlogit.formula._inferred import FormulaInference
from jaxlogit.formula._precision import in_float64
from jaxlogit.formula._study import Study

T = TypeVar("T")


def _run(function: Callable[..., T], study: Study, options: dict[str, Any]) -> T:
    """Fit in JAX's own dtype, unless that would lose differences within a column."""
    with naming_references(study.recipe.encoding.references):
        if not study.needs_float64:
            with suppress(LostDifference):
                return function(study.X, study.y, **options)
        return in_float64(function, study.X, study.y, options)


def infer(
    formula: str, data: DataFrame, *, event: Hashable = None, **options: Any
) -> FormulaInference:
    """`jaxlogit.infer` by a formula, in float64. Rows with a missing term are dropped and counted.

    Args:
        formula: As formulaic reads it. The outcome may be any expression, such as `visits > 0`.
        data: A pandas or polars frame.
        event: Which of the outcome's two levels is the event. The default is the later.
        options: The keywords of `jaxlogit.infer`. `weights`, `offset`, `clusters` and `strata` may
            be the names of columns, or expressions in them.

    >>> import pandas as pd
    >>> data = pd.DataFrame({"ill": ["no", "yes"] * 2, "smokes": [0, 0, 1, 1], "n": [8, 2, 5, 5]})
    >>> model = infer("ill ~ smokes", data, weights="n")
    >>> model.to_frame().loc["smokes", "odds_ratio"].round(3).item()
    4.0
    """
    study = Study.of(formula, data, event, options, for_inference=True)
    with naming_references(study.recipe.encoding.references):
        # A covariance in the columns' own units would lose float32's digits to a column of years.
        table = in_float64(jl.infer, study.X, study.y, study.options)
    labels, outcome = table._labels._replace(notes=study.recipe.notes()), study.recipe.outcome
    if labels.classes:
        classes = tuple(outcome.classes or ())
        labels = labels._replace(title="Softmax regression", classes=classes[1:])
    if isinstance(outcome.model, jl.Ordinal):
        cuts = outcome.intercepts()
        labels = labels._replace(terms=(*cuts, *labels.terms[len(cuts) :]))
    return FormulaInference(study, replace(table, _labels=labels))


def fit(
    formula: str, data: DataFrame, *, event: Hashable = None, group_lasso: Numbers | None = None,
    **options: Any,
) -> FormulaFit:  # fmt: skip
    """`jaxlogit.fit` by a formula.

    A factor of 50 levels or more is held as one index a row, unless it is in an interaction.

    Args:
        formula, data, event: As in `infer`.
        group_lasso: The strength of a `GroupLasso` that keeps or drops each term whole.
        options: The keywords of `jaxlogit.fit`. `l2`, `l1` and `penalty_factor` may be dictionaries
            by term or by column. What they leave out has no `l2` or `l1`, and a factor of 1.
            A dictionary or series as `class_weight` goes by the outcome's levels.

    >>> import pandas as pd
    >>> data = pd.DataFrame({"ill": [False, True, False, True], "dose": [0.0, 1.0, 2.0, 3.0]})
    >>> fit("ill ~ dose", data, l2=0.1).predict(data)["mean"].round(2).tolist()
    [0.28, 0.42, 0.58, 0.72]
    """
    study = Study.of(formula, data, event, options)
    return FormulaFit(study.recipe, _run(jl.fit, study, _penalized(study, group_lasso)))


def cross_validate(
    formula: str, data: DataFrame, *, event: Hashable = None, group_lasso: Grid | None = None,
    **options: Any,
) -> FormulaCrossValidation:  # fmt: skip
    """`jaxlogit.cross_validate` by a formula.

    Levels, knots and scales come from all the rows.

    Args:
        formula, data, event: As in `infer`.
        group_lasso: As in `fit`, but a grid or "auto".
        options: The keywords of `jaxlogit.cross_validate`, read as in `fit`. `groups` and `folds`
            may name columns too.

    >>> import pandas as pd
    >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "b", "e"])
    >>> model = cross_validate("a + e > 0 ~ a + b", data, l1="auto", n_penalties=10)
    >>> (model.to_frame()["best_1se"] != 0).tolist()[1:]
    [True, False]
    """
    study = Study.of(formula, data, event, options)
    found = _run(jl.cross_validate, study, _penalized(study, group_lasso, grid=True))
    return FormulaCrossValidation(study.recipe, found.result, found)


def _penalized(study: Study, group_lasso: Grid | None, grid: bool = False) -> dict[str, Any]:
    options, terms = dict(study.options), study.recipe.encoding.terms
    for name in ("l2", "l1"):
        if _is_by_name(options.get(name)):
            values = _by_column(name, options[name], 0.0, terms)
            options[name] = values[None] if grid else values
    if _is_by_name(factor := options.get("penalty_factor")):
        options["penalty_factor"] = _by_column("penalty_factor", factor, 1.0, terms)
    if not grid and (factor := options.pop("penalty_factor", None)) is not None:
        given = options.keys() & {"l2", "l1"}
        has_other = group_lasso is not None or options.get("penalty") is not None
        if not given or (has_other and not any(np.any(options[name]) for name in given)):
            raise ValueError(FACTOR_IS_IDLE)
        options |= {name: options[name] * np.asarray(factor) for name in given}
    if group_lasso is not None:
        if options.get("penalty") is not None:
            raise ValueError("`group_lasso` is a `penalty`. Pass one of the two.")
        groups = np.repeat(np.arange(len(terms)), [len(columns) for columns in terms.values()])
        options["penalty"] = jl.GroupLasso(group_lasso, groups)
    return options


def _is_by_name(value: object) -> TypeGuard[Mapping[str, float] | pd.Series]:
    has_labels = isinstance(value, pd.Series) and value.index.inferred_type == "string"
    return has_labels or isinstance(value, Mapping)


def _by_column(
    name: str, by_name: Mapping[str, float] | pd.Series, default: float, terms: dict[str, list[str]]
) -> np.ndarray:
    given = dict(by_name.items())
    for key in given.keys() - terms.keys() - {c for columns in terms.values() for c in columns}:
        raise ValueError(
            f"`{name}` names {key!r}, which is no term or column. The terms are {list(terms)}."
        )
    return np.array(
        [given.get(c, given.get(t, default)) for t, columns in terms.items() for c in columns],
        float,
    )
