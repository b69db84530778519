"""The left side of a formula, as the labels that a model takes."""

from collections.abc import Hashable, Mapping
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import jaxlogit as jl
from jaxlogit._src.host.inputs.conversion import check_model
from jaxlogit.formula import _frames


class Outcome(NamedTuple):
    name: str
    model: jl.Model
    classes: list[Any] | None
    """The level that each class number stands for. Of two, the second is the event."""

    def intercepts(self) -> list[str]:
        if isinstance(self.model, jl.Ordinal):
            return [f"cut {low}|{high}" for low, high in pairwise(self.classes or [])]
        return ["intercept"]

    def class_factors(self, by_level: Mapping[Hashable, float]) -> list[float]:
        classes = self.classes or [0, 1]
        for level in by_level.keys() - classes:
            raise ValueError(
                f"`class_weight` names {level!r}, which is no level of {self.name!r}. Use "
                f"{classes[:10]}."
            )
        return [by_level.get(level, 1.0) for level in classes]

    def describe(self) -> str:
        if self.classes is None:
            return f"Outcome {self.name}"
        if isinstance(self.model, jl.Ordinal):
            return f"Outcome {self.name}, in the order {' < '.join(map(str, self.classes))}"
        if self.model.logit_shape:
            against = f", against {self.classes[0]}" if self.model._coupled else ""
            return f"Outcome {self.name}, with {len(self.classes)} classes{against}"
        return f"Outcome {self.name}: the event is {self.classes[1]}, against {self.classes[0]}"


def encode(
    name: str, column: pd.Series, model: jl.Model | None, event: Hashable
) -> tuple[Outcome, np.ndarray]:
    given, model = model, check_model(model)
    is_factor, k = _frames.is_factor(column), getattr(model, "k", 2) if model.intercept_shape else 2
    # Integers are classes to a user's model with several logits too, as they are in `fit`.
    is_class = model._has_classes or (model.logit_shape and column.dtype.kind in "biu")
    needs_levels = is_factor or event is not None
    if needs_levels and not model._has_probabilities:
        raise TypeError(f"{model} takes an outcome of numbers, with no `event`. Convert {name!r}.")
    if not (model._has_probabilities and (is_class or needs_levels)):
        return Outcome(name, model, None), column.to_numpy(float)
    levels = [False, True] if column.dtype == bool else _frames.levels_of(column)
    if not is_factor and column.dtype != bool:
        if column.isin(range(k)).all():
            levels = list(range(k))
        elif k == 2 and event is None and column.between(0, 1).all():
            return Outcome(name, model, None), column.to_numpy(float)
    if given is None and is_factor and len(levels) > 2:
        model, k = jl.Softmax(len(levels)), len(levels)
    if len(levels) != k:
        remedy = "Include rows of another."
        if len(levels) > 1:
            remedy = (
                f"Pass `model=Softmax({len(levels)})`, `Ordinal({len(levels)})` or `Poisson()`, or "
                f"make it binary, as in `{name} == {levels[-1]!r} ~ ...`."
            )
        raise ValueError(
            f"The outcome {name!r} has {len(levels)} distinct values, such as {levels[:5]}, but "
            f"{model} takes {k}. {remedy}"
        )
    if isinstance(model, jl.Ordinal) and is_factor and not _has_order(column, levels):
        raise TypeError(
            f"The levels of the outcome {name!r} have no order. Make it an ordered categorical, "
            "with its levels from lowest to highest, or a polars `Enum`."
        )
    if event is not None:
        if k != 2 or event not in levels:
            raise ValueError(
                f"`event` is {event!r}. It picks one of two levels, and these are {levels[:10]}."
            )
        levels = sorted(levels, key=lambda level: level == event)
    return Outcome(name, model, levels), _frames.coded(name, column, levels).cat.codes.to_numpy(int)


def _has_order(column: pd.Series, levels: list[Any]) -> bool:
    are_rising = all(isinstance(level, Real) for level in levels) and levels == sorted(levels)
    return are_rising or bool(getattr(column.dtype, "ordered", False))
