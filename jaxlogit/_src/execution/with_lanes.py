"""`xp` in a `vmap` on the host: NumPy on arrays with a hidden first axis, a *lane* for each fit."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlogit._src.execution import with_numpy
from jaxlogit._src.execution.namespace import xp

on_host = True
stop_gradient = with_numpy.stop_gradient

_ELEMENTWISE = {
    "abs", "class_mean", "clip", "exp", "isfinite", "isinf", "isnan", "log", "maximum", "minimum",
    "nan_to_num", "round", "rounded", "sign", "sqrt", "where", "zeros_like",
}  # fmt: skip


class Lanes:
    """It has the shape of one lane. Values with a row for each of X's may stay on the device."""

    __slots__ = ("values",)
    __array_ufunc__ = None  # so that NumPy's operators defer to these

    def __init__(self, values: Any) -> None:
        self.values = values

    shape = property(lambda self: self.values.shape[1:])
    ndim = property(lambda self: self.values.ndim - 1)
    size = property(lambda self: math.prod(self.shape))
    dtype = property(lambda self: self.values.dtype)
    T = property(lambda self: Lanes(self.values.transpose(0, *range(self.ndim, 0, -1))))

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        raise TypeError("Lanes may disagree: use `select` or `only_if`.")

    def __getitem__(self, index: Any) -> "Lanes":
        return Lanes(self.values[slice(None), *(index if isinstance(index, tuple) else [index])])

    def reshape(self, *shape: Any) -> "Lanes":
        shape = shape[0] if isinstance(shape[0], tuple) else shape
        return Lanes(self.values.reshape(len(self.values), *shape))

    def ravel(self) -> "Lanes":
        return self.reshape(self.size)

    def swapaxes(self, first: int, second: int) -> "Lanes":
        return Lanes(self.values.swapaxes(first + 1, second + 1))

    def astype(self, dtype: Any) -> "Lanes":
        return Lanes(self.values.astype(dtype))


def _aligned(operands: Any) -> list[Any]:
    aligned, rank = [], 0
    for a in operands:
        rank = max(rank, a.values.ndim - 1 if type(a) is Lanes else getattr(a, "ndim", 0))
    for a in operands:
        if type(a) is Lanes and (a := a.values).ndim <= rank:
            a = a[slice(None), *[None] * (rank + 1 - a.ndim)]
        aligned.append(a)
    return aligned


def _elementwise(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def lifted(*operands: Any) -> Any:
        if Lanes not in map(type, operands):
            return function(*operands)
        return Lanes(function(*_aligned(operands[::-1] if reflected else operands)))

    return lifted


def _reduction(name: str) -> Callable[..., Lanes]:
    def reduce(a: Lanes, axis: int | None = None, **options: Any) -> Lanes:
        axes = tuple(range(1, a.ndim + 1)) if axis is None else axis + (axis >= 0)
        return Lanes(getattr(a.values, name)(axis=axes, **options))

    return reduce


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or"):
    setattr(Lanes, f"__r{_name}__", _elementwise(getattr(operator, f"__{_name}__"), True))
    setattr(Lanes, f"__{_name}__", _elementwise(getattr(operator, f"__{_name}__")))
for _name in ("neg", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Lanes, f"__{_name}__", _elementwise(getattr(operator, _name)))
for _name in ("sum", "mean", "min", "max", "any", "all"):
    setattr(Lanes, _name, _reduction(_name))


def every_lane(a: Any) -> Any:
    """The values of `a` with a first axis of lanes, even if it is the same in all."""
    return a.values if type(a) is Lanes else np.broadcast_to(a, (len(xp.active), *np.shape(a)))


def _lane_by_lane(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if Lanes not in map(type, args):
        return function(*args, **options)
    each = [
        function(*(a.values[lane] if type(a) is Lanes else a for a in args), **options)
        for lane in range(len(xp.active))
    ]
    return jax.tree.map(lambda *parts: Lanes(np.stack(parts)), *each)


def __getattr__(name: str) -> Any:
    function = getattr(with_numpy, name)
    return _elementwise(function) if name in _ELEMENTWISE else partial(_lane_by_lane, function)


def _joining(function: Callable[..., Any]) -> Callable[..., Any]:
    def join(parts: Any, axis: int = 0) -> Any:
        if Lanes not in map(type, parts):
            return function(parts, axis)
        return Lanes(function([every_lane(part) for part in parts], axis + (axis >= 0)))

    return join


concatenate, stack = _joining(np.concatenate), _joining(np.stack)
_stacked_product = _elementwise(np.matmul)


def matmul(a: Any, b: Any) -> Any:
    if type(b) is not Lanes and b.ndim <= 2:
        return Lanes(a.values @ b) if type(a) is Lanes else a @ b
    if b.ndim == 1:
        return matmul(b, a.T) if type(a) is not Lanes else matmul(a, b[:, None])[..., 0]
    return _stacked_product(a[None], b)[..., 0, :] if a.ndim == 1 else _stacked_product(a, b)


def cross(a: Any, b: Any) -> Any:
    return matmul(a.T, b)


def rounded_product(vector: Any, other: Any) -> Any:
    if type(vector) is Lanes or type(other) is not Lanes:
        return _lane_by_lane(with_numpy.rounded_product, vector, other)
    found = with_numpy.rounded_product(vector, other.values.reshape(*other.values.shape[:2], -1))
    return [Lanes(a.reshape(len(a), *other.shape[1:])) for a in found]


def inner(a: Any, b: Any) -> Any:
    if Lanes not in (type(a), type(b)):
        return with_numpy.inner(a, b)
    return Lanes(np.einsum("...i,...i", *_aligned([a.ravel(), b.ravel()])))


def diagonal(a: Any) -> Any:
    return Lanes(np.diagonal(a.values, 0, 1, 2)) if type(a) is Lanes else np.diagonal(a)


def pick(a: Any, index: Any) -> Any:
    if type(a) is not Lanes:
        return Lanes(a[index.values]) if type(index) is Lanes else a[index]
    return _lane_by_lane(with_numpy.pick, a, index) if type(index) is Lanes else a[index]


def overwrite(a: Any, index: Any, value: Any) -> Lanes:
    """At a scalar index. Only active lanes are written, since the others' old `a` lives on."""
    a, lanes = a if type(a) is Lanes else Lanes(every_lane(a).copy()), np.flatnonzero(xp.active)
    a.values[lanes, every_lane(index)[lanes]] = every_lane(value)[lanes]
    return a


def moveaxis(a: Any, *axes: int) -> Any:
    if type(a) is not Lanes:
        return np.moveaxis(a, *axes)
    return Lanes(np.moveaxis(a.values, *(axis + (axis >= 0) for axis in axes)))
