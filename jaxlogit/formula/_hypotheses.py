"""Tests of several coefficients at once."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints
from scipy.special import chdtrc

import jaxlogit as jl
from jaxlogit.formula import _precision
from jaxlogit.formula._study import Study

_REDUNDANT = 1e-10
"""A combination of constraints with less than this share of their variance repeats the others."""


class WaldTest(NamedTuple):
    """What `FormulaInference.test` returns."""

    statistic: float
    """The Wald statistic, which is chi-square under the hypothesis."""
    df: int
    p: float
    estimate: np.ndarray
    """For each constraint, its left side less its right."""
    se: np.ndarray


def constraints(
    hypothesis: str, table: jl.Inference, terms: dict[str, list[str]]
) -> tuple[np.ndarray, np.ndarray]:
    """The hypothesis as `R` and `q` in `R @ coef = q`. `R` has a column for each row of `table`."""
    names = list(table.names)
    places = {"Intercept": 0} if names[:1] == ["intercept"] else {}
    places |= {name: index for index, name in enumerate(names)}
    if hypothesis.strip() in terms:
        rows = [places[column] for column in terms[hypothesis.strip()]]
        return np.eye(len(names))[rows], np.zeros(len(rows))
    # Names such as `a:b` and `C(g)[T.x]` would be read as arithmetic, so each gets a plain one.
    known = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    text = re.sub(
        rf"`({known})`|(?<![\w.:])({known})(?![\w.:\[])",
        lambda m: f"_{places[m[1] or m[2]]}",
        hypothesis,
    )
    try:
        found = LinearConstraints.from_spec(
            text, variable_names=[f"_{i}" for i in range(len(names))]
        )
    except (FormulaicError, KeyError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"The hypothesis {hypothesis!r} must be linear equations, with commas between them, in "
            f"the names {names[:20]}{' and so on' * (len(names) > 20)}."
        ) from error
    return np.asarray(found.constraint_matrix, float), np.asarray(found.constraint_values, float)


def wald_test(table: jl.Inference, matrix: np.ndarray, values: np.ndarray) -> WaldTest:
    classes = np.size(table.coef) // len(table.names)
    matrix, values = np.kron(matrix, np.eye(classes)), np.repeat(values, classes)
    used = matrix.any(axis=0)
    for flag in ("aliased", "separated"):
        if (unknown := used & np.ravel(getattr(table, flag))).any():
            raise ValueError(
                f"{table.names[unknown.argmax() // classes]!r} is {flag}, so it has no Wald test. "
                "Leave it out, or use `drop1`."
            )
    matrix = matrix[:, used]
    estimate = matrix @ np.ravel(table.coef)[used] - values
    covariance = np.asarray(table.covariance)[np.ix_(used, used)]
    se = _precision.standard_errors(matrix, covariance)
    covariance = matrix @ covariance @ matrix.T
    if not (len(se) and (se > 0).all()):
        raise ValueError("A constraint has no coefficient with a standard error in it. Remove it.")
    variances, axes = np.linalg.eigh(covariance / se / se[:, None])
    along, counts = axes.T @ (estimate / se), variances > _REDUNDANT
    # A redundant constraint must agree with the others, to 1e-4 of a standard error.
    if (np.abs(along[~counts]) > 1e-4 * (1 + np.abs(along).max())).any():
        raise ValueError(
            "The constraints contradict each other, or are more than the clusters can test. Drop "
            "some."
        )
    statistic, df = float(np.sum(along[counts] ** 2 / variances[counts])), int(counts.sum())
    return WaldTest(statistic, df, float(chdtrc(df, statistic)), estimate, se)


def drop_each(
    study: Study, table: jl.Inference, refit: Callable[[np.ndarray], jl.Inference]
) -> pd.DataFrame:
    if study.options.get("firth"):
        raise ValueError(
            "Firth's penalty changes with the columns, so refits cannot be compared. For each "
            "coefficient's penalized likelihood-ratio test, pass `intervals='profile'`."
        )
    encoding = study.recipe.encoding
    factors = {term: set(encoding.factors[term]) for term in encoding.terms}
    columns, names = np.array(encoding.columns, object), np.array(table.names, object)
    rows = {"<none>": [np.nan, table.deviance, table.aic, np.nan, np.nan]}
    for term, own in encoding.terms.items():
        if any(factors[term] < other for other in factors.values()):
            continue
        if table._labels.errors != "model-based":
            tested = np.pad(np.isin(columns, own), (len(names) - len(columns), 0))
            tested &= ~np.reshape(table.aliased, (len(names), -1))[:, 0]
            test = (
                wald_test(table, np.eye(len(names))[tested], np.zeros(tested.sum()))
                if tested.any()
                else None
            )
            rows[term] = (
                [test.df, np.nan, np.nan, test.statistic, test.p] if test else [0, *[np.nan] * 4]
            )
            continue
        kept = ~np.isin(columns, own)
        deviance, df = table.null_deviance, table.n_params
        if len(own) < len(names):
            reduced = refit(kept)
            deviance, df = reduced.deviance, table.n_params - reduced.n_params
        fall = max(float(deviance - table.deviance), 0)
        rows[term] = [
            df,
            deviance,
            table.aic + fall - 2 * df,
            fall,
            chdtrc(df, fall) if df else np.nan,
        ]
    values, index = np.array(list(rows.values()), float), pd.Index(rows, name="term")
    return pd.DataFrame(values, index, ["df", "deviance", "aic", "statistic", "p"]).astype(
        {"df": "Int64"}
    )
