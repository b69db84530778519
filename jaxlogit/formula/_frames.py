"""Frames as users hold them, as plain pandas; and expressions in their columns."""

import ast
import builtins
import difflib
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names
from formulaic.utils.layered_mapping import LayeredMapping
from formulaic.utils.stateful_transforms import stateful_eval

TIME_REMEDY = "A time has no unit: make a column of numbers, as by `.dt.year` or `.dt.days`."
_POWER = re.compile(r"\*\*|\b(?:pow|power|poly)\(")
_GROWTH = re.compile(rf"[*+]|\b(?:square|multiply|add|(?:cum)?(?:sum|prod))\(|{_POWER.pattern}")


def column_names(data: Any) -> list[Any]:
    polars = sys.modules.get("polars")
    if not isinstance(data, (pd.DataFrame, polars.DataFrame) if polars else pd.DataFrame):
        raise TypeError(
            f"`data` must be a pandas or polars DataFrame, not a {type(data).__name__}. Build one, "
            "or collect a lazy one."
        )
    return list(data.columns)


def select(data: Any, names: Collection[str]) -> pd.DataFrame:
    """These columns, under the frame's own index."""
    known = column_names(data)
    for name in names:
        if known.count(name) > 1:
            raise ValueError(f"`data` has two columns named {name!r}. Rename one.")
        if name not in known:
            close = difflib.get_close_matches(name, map(str, known), 1)
            hint = f"Did you mean {close[0]!r}?" if close else "Add it, or correct the name."
            raise ValueError(f"`data` has no column {name!r}. {hint}")
    if isinstance(data, pd.DataFrame):
        return data[list(names)]
    return pd.DataFrame({name: series(data[name]) for name in names}, pd.RangeIndex(len(data)))


def series(values: Any) -> pd.Series:
    """By way of NumPy, since polars' own conversion needs pyarrow."""
    polars = sys.modules.get("polars")
    if polars and isinstance(values, polars.Series):
        if values.dtype == polars.Enum:
            levels = values.dtype.categories.to_list()
            return pd.Series(pd.Categorical(values.to_list(), levels, ordered=True))
        values = values.to_numpy()
    return pd.Series(values)


def plain(column: pd.Series) -> pd.Series:
    """Without missing values, in a dtype that formulaic reads the same however it was stored."""
    if column.dtype.name.startswith("dictionary"):
        column = column.astype(object)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories()
    holds = pd.api.types.infer_dtype(column)
    # Narrow integers would wrap in a product or a power.
    is_past_int64 = holds == "integer" and len(column) and column.max() >= 2**63
    widest = {"boolean": bool, "integer": np.uint64 if is_past_int64 else int, "string": object}
    is_real = holds in ("floating", "decimal", "mixed-integer-float")
    return column.astype(float if is_real else widest.get(holds, column.dtype))


def without_overflow(frame: pd.DataFrame, formula: Any, names: Collection[str]) -> pd.DataFrame:
    """With floats for integers that could wrap. The rest may be levels, indices or bits."""
    integers = [name for name in names if frame[name].dtype.kind in "iu"]
    floats = [name for name in integers if _may_wrap(frame[name], formula)]
    return frame.astype(dict.fromkeys(floats, float)) if floats else frame


def _may_wrap(column: pd.Series, formula: Any) -> bool:
    computed, is_multiplied = [], False
    for term in formula:
        for factor in term.factors:
            is_python = factor.eval_method is Factor.EvalMethod.PYTHON
            if column.name in (names_in(factor.expr) if is_python else [factor.expr]):
                computed += [factor.expr] * is_python
                is_multiplied |= len(term.factors) > 1
    if any(text.startswith("C(") for text in computed):
        return False
    text, largest = " ".join(computed), max(int(column.max()), -int(column.min()))
    if largest <= 2**53 or not computed:  # past it, floats would merge values
        return largest >= 2**7 or bool(_POWER.search(text))  # below it, nine factors fit
    if is_multiplied or _GROWTH.search(text):
        raise ValueError(
            f"Column {column.name!r} has integers past 2**53, which may wrap in a sum or product, "
            "and are rounded as floats. Subtract an origin, or convert it with `astype(float)`."
        )
    return False


def is_factor(column: pd.Series) -> bool:
    return column.dtype == object or isinstance(column.dtype, pd.CategoricalDtype)


def is_time(column_or_dtype: Any) -> bool:
    dtype = getattr(column_or_dtype, "dtype", column_or_dtype)
    return dtype.kind in "mM" or isinstance(dtype, pd.PeriodDtype)


def levels_of(column: pd.Series) -> list[Any]:
    """In the order that the dtype declares, or else sorted."""
    return column.astype("category").cat.categories.tolist()


def variables(formula: Any, columns: Collection[Any], context: Mapping[str, Any]) -> list[str]:
    """The columns that it reads, and any name that is neither one of those nor in the `context`."""
    names: set[str] = set()
    for factor in (factor for term in formula for factor in term.factors):
        if factor.eval_method is Factor.EvalMethod.LOOKUP:
            names.add(factor.expr)
        elif factor.eval_method is Factor.EvalMethod.PYTHON:
            names |= names_in(factor.expr)
    outside = {*context, *TRANSFORMS, *vars(builtins)}
    return sorted(name for name in names if name in columns or name not in outside)


def syntax_tree(expression: str) -> ast.expr:
    """A name keeps its backticks, so that `ast.unparse` gives an expression of a formula again."""
    aliases: dict[str, str] = {}
    # Without a template, `a b` would be taken for a column a_b.
    python = sanitize_variable_names(expression, {}, aliases, template="_quoted_{}")
    tree = ast.parse(python, mode="eval").body
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in aliases:
            node.id = f"`{aliases[node.id]}`"
        match node:
            case ast.BinOp(op=ast.BitXor(), right=ast.Constant()):
                raise ValueError(f"In {expression!r}, `^` is Python's exclusive or. Write `**`.")
    return tree


def names_in(expression: str) -> set[str]:
    """formulaic's own `required_variables` misses the arguments of `scale`, `bs` and the like."""
    nodes = list(ast.walk(syntax_tree(expression)))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    names = [node for node in nodes if isinstance(node, ast.Name) and node not in called]
    local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    quoted = {match[2] for match in re.finditer(r"\bQ\((['\"])(.+?)\1\)", expression)}
    return quoted | {node.id.strip("`") for node in names if node.id not in local}


def expression_variables(
    text: str, columns: Collection[Any], context: Mapping[str, Any]
) -> list[str]:
    return [text] if text in columns else variables(Formula(f"{{{text}}}"), columns, context)


def evaluate(text: str, frame: pd.DataFrame, context: Mapping[str, Any]) -> pd.Series:
    """A column's name, or Python as it may stand in a formula."""
    if text in frame.columns:
        return frame[text]
    return pd.Series(value_of(text, frame, context), frame.index)


def quantity(text: str, frame: pd.DataFrame, context: Mapping[str, Any]) -> pd.Series:
    """As `evaluate`, for an amount. An identifier must not be rounded, and may as well wrap."""
    if text not in frame.columns and _GROWTH.search(text):
        read = expression_variables(text, frame.columns, context)
        frame = without_overflow(frame, Formula(f"{{{text}}}"), read)
    return evaluate(text, frame, context)


def value_of(expression: str, frame: pd.DataFrame, context: Mapping[str, Any]) -> Any:
    names = LayeredMapping(LayeredMapping(dict(frame.items()), name="data"), context, TRANSFORMS)
    return stateful_eval(expression, names, None, {}, None)
