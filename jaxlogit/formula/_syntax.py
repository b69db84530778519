"""The text of a formula: its sides, its terms, and the names that its expressions read."""

import ast
import builtins
import keyword
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor, Term, Token
from formulaic.transforms import TRANSFORMS

_QUOTED = re.compile(r"""`([^`]*)`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
"""Matches a name in backticks, or a string literal, so that backticks inside one are skipped."""
_ALIAS = re.compile(r"_quoted_([0-9a-f]*)_")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_DOT = re.compile(r"(?:^|[\s+(:*])\.(?:$|[\s+\-):*])")


class Terms(NamedTuple):
    factors: dict[str, tuple[str, ...]]
    """Each term's factors, which as in formulaic are the operands of `:`. The intercept has "1"."""
    expressions: dict[str, str]
    """The Python source of each factor that is not a constant."""


def alias(name: str) -> str:
    """A Python name unique to this column. Those that formulaic makes can collide."""
    is_python = name.isidentifier() and not keyword.iskeyword(name)
    # Python would read the micro sign as the Greek letter.
    is_usable = is_python and unicodedata.is_normalized("NFKC", name)
    return name if is_usable else f"_quoted_{name.encode().hex()}_"


def unaliased(text: str, quote: str = "") -> str:
    return _ALIAS.sub(lambda m: quote + bytes.fromhex(m[1]).decode() + quote, text)


def as_python(text: str, columns: Collection[object] = ()) -> str:
    """Python source for a column's name, or for an expression that has names in backticks."""
    if text in columns:
        return alias(text)
    return _QUOTED.sub(lambda m: m[0] if m[1] is None else f" {alias(m[1])} ", text).strip()


def sides(formula: object) -> tuple[str, str]:
    """Split at `~`. Unlike in formulaic, the outcome may be any expression, as `visits > 0`."""
    pattern = r"\s*((?:`[^`]*`|[^`~])+?)\s*~(.*)"
    found = re.fullmatch(pattern, formula, re.S) if isinstance(formula, str) else None
    if not found or not found[1].strip():
        raise ValueError(f"`formula` must be text such as 'outcome ~ a + b', not {formula!r:.80}.")
    wrapped = re.fullmatch(r"`([^`]*)`|C\((\w+)\)|\{(.*)\}", found[1])
    return found[1] if not wrapped else next(filter(None, wrapped.groups())), found[2]


def terms(right: str, unused: Collection[object]) -> Terms:
    """Parse the right side of a formula, in which `.` stands for the `unused` columns."""
    if _DOT.search(right) and (numbered := [c for c in unused if not isinstance(c, str)]):
        raise ValueError(
            f"`.` cannot stand for the column {numbered[0]!r}, whose name is no text. Use "
            "`data.rename(columns=str)`."
        )
    if _has_bar(right):
        raise ValueError(
            "Random effects, such as `(1 | g)`, have no syntax here, and nor has any other `|` "
            "between terms. For an intercept of each group, add the term `C(g)`. For errors that "
            "allow for the groups, pass `clusters='g'` to `infer`. A logical or goes in `I(a | b)`."
        )
    # Each name is spelled as in the formula, so that `. - name` removes it.
    rest = [alias(c) if f"`{c}`" in right or c.isdigit() else c for c in map(str, unused)]
    try:
        parsed = Formula.from_spec(f"{as_python(right)} ", context={
            "__formulaic_variables_available__": rest, "__formulaic_variables_used_lhs__": [],
        })  # fmt: skip
    except (FormulaicError, SyntaxError) as error:
        # Not chained, since a traceback would print formulaic's colours.
        cause = unaliased(_COLOUR.sub("", str(error)), "`")
        raise ValueError(f"The formula cannot be read. {cause}") from None
    if not isinstance(parsed, SimpleFormula):
        raise ValueError("The formula must have one `~`, between the outcome and the terms.")
    found = Terms({}, {})
    for term in parsed:
        factors = [_as_written(factor) for factor in term.factors]
        found.factors[str(Term(factors))] = tuple(factor.expr for factor in factors)
        for factor, written in zip(term.factors, factors, strict=True):
            if factor.eval_method is Factor.EvalMethod.LOOKUP:
                found.expressions[written.expr] = alias(unaliased(factor.expr))
            elif factor.eval_method is Factor.EvalMethod.PYTHON:
                found.expressions[written.expr] = factor.expr
    return found


def _has_bar(right: str) -> bool:
    """Whether `|` is an operator of the formula, and not a part of a name or of Python code."""
    with suppress(FormulaicError):  # parsing reports it
        tokens = tokenize(as_python(right))
        return any(token.kind is Token.Kind.OPERATOR and "|" in token.token for token in tokens)
    return False


def _as_written(factor: Factor) -> Factor:
    # A column named 1 keeps its backticks, which tell it from the intercept.
    is_quoted = factor.eval_method is Factor.EvalMethod.PYTHON or factor.expr == alias("1")
    text = unaliased(factor.expr, "`" if is_quoted else "")
    return Factor(text, eval_method=factor.eval_method)


def tree(expression: str) -> ast.AST:
    try:
        return _Checked().visit(ast.parse(expression, mode="eval").body)
    except SyntaxError as error:
        raise ValueError(f"{unaliased(expression, '`')!r} cannot be read: {error.msg}.") from error


class _Checked(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.BinOp(op=ast.BitXor(), right=ast.Constant()):
                text = unaliased(ast.unparse(node), "`")
                raise ValueError(f"In {text!r}, `^` is Python's exclusive or. Write `**`.")
            case ast.Call(func=ast.Name("Q"), args=[ast.Constant(str(name))]):
                return ast.Name(alias(name), ast.Load())
        return self.generic_visit(node)


def names_in(node: ast.AST) -> set[str]:
    """The free variables of an expression, without the names of the functions that it calls."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Name(name):
            return {name}
        case ast.Call(func=ast.Name()):
            children = children[1:]
        case ast.Lambda(arguments, body):
            own = {part.arg for part in ast.walk(arguments) if isinstance(part, ast.arg)}
            return names_in(body) - own | names_in(arguments)
    names: set[str] = set().union(*map(names_in, children))
    for loop in reversed(getattr(node, "generators", [])):
        names = names - names_in(loop.target) | names_in(loop.iter)
    return names


def functions_in(node: ast.AST, methods: bool = True) -> set[str]:
    called = [part.func for part in ast.walk(node) if isinstance(part, ast.Call)]
    names = {function.id for function in called if isinstance(function, ast.Name)}
    return names | {f.attr for f in called if methods and isinstance(f, ast.Attribute)}


def variables(
    expressions: Iterable[str], columns: Collection[object], context: Mapping[str, object]
) -> list[str]:
    """The columns that the expressions read, and undefined names, which may be misspelt columns."""
    names = {unaliased(name) for text in expressions for name in names_in(tree(text))}
    outside = {*context, *TRANSFORMS, *vars(builtins)}
    return sorted(name for name in names if name in columns or name not in outside)


def bare_variable(expression: str) -> str | None:
    """The name `x` if the expression is just `x` or `C(x, ...)`, and otherwise None."""
    match tree(expression):
        case ast.Name(name) | ast.Call(func=ast.Name("C"), args=[ast.Name(name), *_]):
            return unaliased(name)
    return None


def has_default_contrasts(expression: str) -> bool:
    match tree(expression):
        case ast.Call(func=ast.Name("C"), args=[_], keywords=[]):
            return True
    return False
