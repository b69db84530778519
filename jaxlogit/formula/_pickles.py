"""A model's state as built-in containers, so that a pickle names no private class."""

import ast
import importlib
import re
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np
from formulaic import ModelSpec
from formulaic.parser.types import Factor

from jaxlogit.formula import _syntax
from jaxlogit.formula._encoding import Encoding
from jaxlogit.formula._evaluation import Scope
from jaxlogit.formula._outcome import Outcome
from jaxlogit.formula._study import Recipe, Study


@dataclass
class _Import:
    """A module cannot be pickled, so this takes its place. Unpickling it imports the module."""

    name: str

    def __reduce__(self) -> tuple[object, ...]:
        return importlib.import_module, (self.name,)


def flattened_recipe(recipe: Recipe) -> dict[str, object]:
    scope = recipe.encoding.scope
    context = {
        name: _Import(value.__name__) if isinstance(value, ModuleType) else value
        for name, value in scope.context.items()
    }
    encoding = vars(recipe.encoding) | {"scope": vars(scope) | {"context": context}}
    return vars(recipe) | {"encoding": encoding, "outcome": recipe.outcome._asdict()}


def flattened_study(study: Study) -> dict[str, object]:
    return vars(study) | {"recipe": flattened_recipe(study.recipe), "X": np.asarray(study.X)}


def restored_recipe(stored: dict[str, Any] | Recipe) -> Recipe:
    """Version 0.2 stored the objects themselves, and later versions store their fields."""
    if isinstance(stored, Recipe):
        return replace(stored, encoding=_from_specs(**vars(stored.encoding)))
    encoding = replace(Encoding(**stored["encoding"]), scope=Scope(**stored["encoding"]["scope"]))
    return replace(Recipe(**stored), encoding=encoding, outcome=Outcome(**stored["outcome"]))


def restored_study(stored: dict[str, Any] | Study) -> Study:
    fields = stored if isinstance(stored, dict) else vars(stored)
    return replace(Study(**fields), recipe=restored_recipe(fields["recipe"]))


def _from_specs(
    spec: ModelSpec, for_new_rows: ModelSpec, tied_to_rows: list[str], dtypes: dict[str, Any],
    levels: dict[str, list[Any]], indexed: dict[str, str], context: dict[str, object],
) -> Encoding:  # fmt: skip
    """Rebuild an encoding from formulaic's specs, which version 0.2 pickled.

    In `for_new_rows`, statistics such as `x.mean()` had been replaced by their training values.
    """
    factors = {str(term): tuple(factor.expr for factor in term.factors) for term in spec.terms}
    expressions, scope = {}, Scope(context)
    for term, portable in zip(spec.terms, for_new_rows.terms, strict=True):
        for factor, own in zip(term.factors, portable.factors, strict=True):
            if factor.eval_method is Factor.EvalMethod.LOOKUP:
                expressions[factor.expr] = _syntax.alias(factor.expr)
            elif factor.eval_method is Factor.EvalMethod.PYTHON:
                expressions[factor.expr] = _syntax.as_python(own.expr)
    parts = (part for text in expressions.values() for part in ast.walk(ast.parse(text)))
    for call in (ast.unparse(part) for part in parts if isinstance(part, ast.Call)):
        if (key := re.sub(r"_quoted_\w+", _formulaic_name, call)) in for_new_rows.transform_state:
            scope.states[call] = for_new_rows.transform_state[key]
    terms = {
        str(term): [spec.column_names[i] for i in at]
        for term, at in spec.term_indices.items()
        if term != "1"
    }
    known = {factor.expr: list(state.levels) for factor, state in spec.factor_contrasts.items()}
    for term, variable in indexed.items():
        factors[term], expressions[term] = (term,), _syntax.alias(variable)
        terms[term] = [f"{term}[T.{level}]" for level in levels[variable][1:]]
        known[term] = levels[variable]
    return Encoding(
        factors, expressions, terms, list(indexed), known, tied_to_rows, dtypes, levels, scope
    )


def _formulaic_name(alias: re.Match[str]) -> str:
    """The name that formulaic gives a quoted column, with an underscore for each symbol."""
    return re.sub(r"\W|^(?=\d)", "_", _syntax.unaliased(alias[0]))
