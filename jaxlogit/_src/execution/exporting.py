"""The static parts of pytrees as text, so that `jax.export` can serialize them without pickle."""

import ast
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_USES: Counter[str] = Counter()


def register(
    kind: type, name: str, describe: Callable[[Any], object] = tuple,
    restore: Callable[[Any], object] = tuple,
) -> None:  # fmt: skip
    """Serialize the pytree `kind` under `name`. Exported programs hold that, so it must not change.

    `describe` turns its static part into tuples of literals, and `restore` turns them back.
    """
    # JAX takes each name once, and a class may be defined again, as in a notebook.
    _USES[name] += 1
    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=name if _USES[name] == 1 else f"{name} ({_USES[name]})",
        serialize_auxdata=lambda static: repr(_literal(describe(static), kind)).encode(),
        deserialize_auxdata=lambda text: restore(_value(ast.literal_eval(text.decode()))),
    )


def _literal(value: object, kind: type) -> object:
    """A value whose `repr` reads back exactly. NumPy's scalars keep their types."""
    if isinstance(value, tuple):
        return tuple(_literal(item, kind) for item in value)
    if isinstance(value, np.generic):
        array = np.array([value])
        return {"dtype": array.dtype.str, "bytes": array.tobytes()}
    if type(value) is float:  # infinity has no literal
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, str, bytes):
        return value
    raise TypeError(
        f"This {kind.__name__} holds {value!r:.80}, and only text, numbers, NumPy's dates and "
        "tuples of those can be serialized. Convert it, or close over what holds it."
    )


def _value(literal: Any) -> Any:
    match literal:
        case tuple():
            return tuple(map(_value, literal))
        case {"dtype": dtype, "bytes": data}:
            return np.frombuffer(data, dtype)[0]
        case {"float": text}:
            return float(text)
    return literal
