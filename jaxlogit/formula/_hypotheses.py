"""Tests of several coefficients at once."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints
from scipy.special import chdtrc

import jaxlogit as jl
from jaxlogit.formula import _precision
from jaxlogit.formula._study import Study

_REDUNDANT = 1e-10
"""A combination of constraints with less than this share of their variance repeats the others.

So little is only the rounding of a float64 covariance.
"""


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
    # Names such as `a:b` and `C(g)[T.x]` would be read as arithmetic, so each gets an alias.
    known = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    text = re.sub(
        rf"`({known})`|(?<![\w.:])({known})(?![\w.:\[])",
        lambda m: f"_{places[m[1] or m[2]]}",
        hypothesis,
    )
    try:
        found = LinearConstraints.from_spec(text, [f"_{i}" for i in range(len(names))])
    except (FormulaicError, KeyError, RuntimeError, ValueError):
        raise ValueError(
            f"The hypothesis {hypothesis!r} must be linear equations, with commas between them, in "
            f"the names {names[:20]}{' and so on' if len(names) > 20 else ''}."
        ) from None  # a traceback would print formulaic's colours
    return np.asarray(found.constraint_matrix, float), np.asarray(found.constraint_values, float)


def wald_test(table: jl.Inference, matrix: np.ndarray, values: np.ndarray) -> WaldTest:
    classes = np.size(table.coef) // len(table.names)
    matrix, values = np.kron(matrix, np.eye(classes)), np.repeat(values, classes)
    used = matrix.any(axis=0)
    for flag, marked in [("aliased", table.aliased), ("separated", table.separated)]:
        if (unknown := used & np.ravel(marked)).any():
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


def drop_each(study: Study, table: jl.Inference) -> pd.DataFrame:
    if study.options.get("firth"):
        raise ValueError(
            "Firth's penalty changes with the columns, so refits cannot be compared. For each "
            "coefficient's penalized likelihood-ratio test, pass `intervals='profile'`."
        )
    encoding = study.recipe.encoding
    factors = {term: set(encoding.factors[term]) for term in encoding.terms}
    columns = np.array(encoding.columns, object)
    options = {k: v for k, v in study.options.items() if k not in ("intervals", "profiled", "init")}

    def refit(chosen: np.ndarray) -> jl.Inference:
        X, names = np.asarray(study.X)[:, chosen], columns[chosen].tolist()
        return _precision.in_float64(jl.infer, X, study.y, options | {"names": names})

    def by_wald(dropped: np.ndarray) -> dict[str, Any]:
        full, n_terms = table, len(table.names)
        if np.any(table.aliased):
            # With its columns last, a term keeps only what the other terms do not span.
            order = np.argsort(dropped, kind="stable")
            full, dropped = refit(order), dropped[order]
        tested = np.pad(dropped, (n_terms - len(dropped), 0))
        tested &= ~np.reshape(full.aliased, (n_terms, -1))[:, 0]
        if not tested.any():
            return {"df": 0}
        return wald_test(full, np.eye(n_terms)[tested], np.zeros(tested.sum()))._asdict()

    def by_refit(dropped: np.ndarray) -> dict[str, Any]:
        deviance, df = table.null_deviance, table.n_params
        if dropped.sum() < len(table.names):
            reduced = refit(~dropped)
            deviance, df = reduced.deviance, table.n_params - reduced.n_params
        fall = max(float(deviance - table.deviance), 0)
        aic, p = table.aic + fall - 2 * df, chdtrc(df, fall) if df else np.nan
        return {"df": df, "deviance": deviance, "aic": aic, "statistic": fall, "p": p}

    test = by_refit if table._labels.errors == "model-based" else by_wald
    rows = {"<none>": {"deviance": table.deviance, "aic": table.aic}}
    for term, own in encoding.terms.items():
        if not any(factors[term] < other for other in factors.values()):
            rows[term] = test(np.isin(columns, own))
    heading = ["df", "deviance", "aic", "statistic", "p"]
    frame = pd.DataFrame(list(rows.values()), pd.Index(rows, name="term"), heading, float)
    return frame.astype({"df": "Int64"})
