"""The cases of each NumPy rule. Shapes cost compiling, and values do not, so there are few."""

from collections import defaultdict
from functools import partial
from itertools import cycle, product

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

FLOATS, SIGNED, UNSIGNED = ["f4", "f8"], ["i4", "i1", "i8"], ["u4", "u1", "u8"]
INTEGERS = SIGNED + UNSIGNED
NUMBERS = [*FLOATS, "i4", "i8", "u1"]
ORDERED = [*NUMBERS, "?"]
BITS = ["?", "i4", "u8"]
MODES = "clip", "fill", "promise_in_bounds"


def edges(dtype):
    """The values at which an operation is most likely to differ between libraries."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        sizes = [0, limits.tiny, 1e-10, 0.5, 1, 1.5, 2, 2.5, 3, 100, 2**31, limits.max, np.inf]
        return np.array([np.nan, *sizes, *[-size for size in sizes]], dtype)
    low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
    values = {low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, bits - 1, bits, bits + 1, high - 1, high}
    return np.array(sorted(value for value in values if value >= low), dtype)


def ordinary(rng, dtype, shape):
    if np.dtype(dtype).kind == "f":
        return rng.normal(0, 3, shape).astype(dtype)
    if np.dtype(dtype).kind == "b":
        return rng.integers(0, 2, shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def _mixed(rng, usual, rare, share):
    return np.where(rng.random(usual.shape) < share, rng.choice(rare, usual.shape), usual)


def of(dtype, *shape):
    """An argument is a function that draws an array."""
    return lambda rng: _mixed(rng, ordinary(rng, dtype, shape), edges(dtype), 0.5)


def terms(dtype, *shape):
    """Sums and products of these are exact in any order."""
    if np.dtype(dtype).kind != "f":
        return of(dtype, *shape)
    rare = np.array([np.nan, np.inf, -np.inf, 0], dtype)
    return lambda rng: _mixed(rng, (rng.integers(-40, 40, shape) / 8).astype(dtype), rare, 0.08)


def positive(dtype, *shape):
    """Sums of these do not cancel, so their errors can be counted in ulps."""
    return lambda rng: rng.uniform(0.1, 1, shape).astype(dtype)


def among(values, dtype, *shape):
    return lambda rng: rng.choice(np.array(values, dtype), shape)


def places(dtype, *shape):
    """Indices into short axes, so that many repeat and many are out of range."""
    # To fill, JAX first cuts an index to 32 bits, which can bring a huge one back into range.
    far = edges("i4" if dtype == "i8" else dtype).astype(dtype)
    return lambda rng: _mixed(rng, rng.integers(-1, 5, shape).astype(dtype), far, 0.2)


class Case:
    def __init__(self, function, *arguments, ulps=0, normwise=False, by_jax=False, x64=False):
        self.function, self.arguments = function, arguments
        self.ulps, self.normwise, self.by_jax = ulps, normwise, by_jax
        rng = np.random.default_rng(0)
        self.x64 = x64 or any(draw(rng).itemsize == 8 for draw in arguments)


CASES = defaultdict(list)
CELLWISE = defaultdict(list)
"""These cases are tables of scalars. One compiled table gives the answers for every shape."""


def case(name, function, *arguments, **options):
    CASES[name].append(Case(function, *arguments, **options))


def cellwise(name, function, dtypes, arity=1, extra=(), **options):
    """Every combination of edge values, and then some ordinary ones."""
    for dtype in dtypes:
        values = np.concatenate([edges(dtype), np.array(extra, dtype)])
        if arity == 3 and len(values) > 9:
            values = np.concatenate([values[:-1:3], values[-1:]])
        columns = [
            lambda rng, a=a: np.concatenate([a.ravel(), ordinary(rng, a.dtype, 40)])
            for a in np.meshgrid(*[values] * arity)
        ]
        CELLWISE[name].append(Case(function, *columns, **options))


def _arithmetic():
    for name in ["add", "sub", "mul"]:
        cellwise(name, getattr(lax, name), NUMBERS, 2)
    cellwise("add_any", primitives.add_jaxvals_p.bind, [*FLOATS, "i4"], 2)
    for name in ["div", "rem"]:
        cellwise(name, getattr(lax, name), FLOATS + INTEGERS, 2)
    for name in ["neg", "sign", "square"]:
        cellwise(name, getattr(lax, name), NUMBERS)
    cellwise("abs", lax.abs, FLOATS + SIGNED)
    for name in ["floor", "ceil", "is_finite"]:
        cellwise(name, getattr(lax, name), FLOATS)
    even = partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN)
    cellwise("round", even, FLOATS)
    case("round", lax.round, among([0.5, 1.5, -2.5], "f4", 4), by_jax=True)
    for name in ["exp", "expm1", "log", "sqrt", "rsqrt", "tanh", "logistic"]:
        cellwise(name, getattr(lax, name), FLOATS, ulps=0 if name == "sqrt" else 4)
    cellwise("log1p", lax.log1p, ["f4"], ulps=4)
    # In float64, JAX 0.10 is itself off by up to 120 ulps between -0.42 and -0.36.
    sound = np.concatenate([edges("f8"), np.linspace(-0.99, -0.42, 9), np.linspace(-0.3, 3, 30)])
    CELLWISE["log1p"].append(Case(lax.log1p, lambda rng: sound, ulps=4))
    cellwise("pow", lax.pow, FLOATS, 2, ulps=4)
    case("pow", lax.pow, positive("f4", 4), among([-2, 0, 3], "i4", 4), by_jax=True)
    for y in [0, 1, 2, 5]:
        cellwise("integer_pow", partial(primitives.integer_pow_p.bind, y=y), ["f4", "i4"], ulps=2)
    cellwise("integer_pow", partial(lax.integer_pow, y=-3), FLOATS, ulps=2)
    cellwise("integer_pow", partial(lax.integer_pow, y=6), ["u1"])
    case("mul", partial(lax.mul, out_dtype="i4"), of("i1", 6), of("i1", 6), by_jax=True)


def _comparisons_and_bits():
    for name in ["max", "min"]:
        cellwise(name, getattr(lax, name), ORDERED, 2)
    for name in ["eq", "ne", "lt", "le", "gt", "ge"]:
        cellwise(name, getattr(lax, name), ["f4", "i4", "u8", "?"], 2)
    for name in ["and", "or", "xor"]:
        cellwise(name, getattr(lax, f"bitwise_{name}"), BITS, 2)
    cellwise("not", lax.bitwise_not, BITS)
    for name in ["shift_left", "shift_right_logical", "shift_right_arithmetic"]:
        cellwise(name, getattr(lax, name), ["i4", "i1", "u4", "u8"], 2)
    cellwise("clamp", lax.clamp, NUMBERS, 3)
    for dtype, flags, shape in [
        ("f4", (2, 3), (2, 3)), ("i8", (), (3,)), ("?", (), ()), ("u1", (0,), (0,)),
    ]:  # fmt: skip
        case("select_n", lax.select_n, of("?", *flags), *[of(dtype, *shape)] * 2)
    case("select_n", lax.select_n, among([0, 1, 2], "i4", 5), *[of("f4", 5)] * 3, by_jax=True)


def _conversions():
    def convert(sources, target, **options):
        function = partial(lax.convert_element_type, new_dtype=target)
        cellwise("convert_element_type", function, sources, x64=target[-1] == "8", **options)

    limits = [127.5, 128, -128.5, -129, 255.5, 256, 2**31 - 1, 2**32 - 1, 2**32, 2**63, 2**64]
    for target in [*INTEGERS, "?"]:
        convert(FLOATS, target, extra=limits)
    convert(["f8", "i4", "u4", "u8", "?"], "f4")
    convert(["f4", "i8"], "f8")
    convert(["i8", "u4", "i1", "?"], "i4")
    convert(["i1"], "u8")
    convert(["i4"], "?")
    for source, target in [("f4", "u4"), ("i4", "f4"), ("i1", "u1"), ("f8", "i8")]:
        function = partial(lax.bitcast_convert_type, new_dtype=target)
        cellwise("bitcast_convert_type", function, [source])
    bytes_of = partial(lax.bitcast_convert_type, new_dtype="u1")
    case("bitcast_convert_type", bytes_of, of("i4", 3), by_jax=True)

    def narrow(exponent_bits, mantissa_bits):
        return lambda a: lax.reduce_precision(a, exponent_bits, mantissa_bits)

    single = np.finfo("f4")
    tiny, largest = float(single.tiny), float(single.max)
    halfway = [1 + 2**-24, 1 + 3 * 2**-24, largest + 2**103]
    halfway += [tiny * (1 - gap) for gap in [0, 2**-30, 2**-25, 2**-24, 0.5]]
    cellwise("reduce_precision", narrow(8, 23), ["f8"], extra=halfway)
    cellwise("reduce_precision", narrow(8, 23), ["f4"])
    cellwise("reduce_precision", narrow(11, 52), FLOATS)
    case("reduce_precision", narrow(5, 10), of("f4", 6), by_jax=True)


def _shapes():
    dtypes = cycle(["f4", "i4", "?", "f4", "u1"])

    def moves(name, function, *shapes, **options):
        dtype = next(dtypes)
        case(name, function, *[of(dtype, *shape) for shape in shapes], **options)

    for shape in [(2, 3), (), (0,)]:
        case("stop_gradient", lax.stop_gradient, of("f4", *shape))
        moves("copy", jnp.copy, shape)
        moves("optimization_barrier", lambda *a: lax.optimization_barrier(a), shape, (2,))
    for names in [("cpu", "default"), ("tpu", "default"), ("cuda", "cpu")]:
        branches = dict(zip(names, [lax.neg, lax.abs], strict=True))
        case("platform_index", partial(lax.platform_dependent, **branches), of("f4", 3))
    for shape, whole, axes in [
        ((), (2, 3), ()), ((3,), (1, 3, 1), (1,)), ((1, 3), (2, 4, 3), (0, 2)),
        ((3, 1), (3, 20, 30), (0, 2)), ((), (1100,), ()), ((1,), (0, 2), (0,)),
    ]:  # fmt: skip
        spread = partial(lax.broadcast_in_dim, shape=whole, broadcast_dimensions=axes)
        moves("broadcast_in_dim", spread, shape)
    for dtype, shape, axis in [
        ("i4", (5,), 0), ("f4", (2, 3, 4), 1), ("u1", (300,), 0), ("i4", (2, 0), 0),
        ("f8", (2, 3), 1),
    ]:  # fmt: skip
        case("iota", partial(lax.broadcasted_iota, dtype, shape, axis), x64=dtype == "f8")
    for old, new in [((2, 3, 4), (4, 6)), ((), (1, 1)), ((1,), ()), ((0, 3), (2, 0))]:
        moves("reshape", partial(lax.reshape, new_sizes=new), old)
    moves("reshape", lambda a: lax.reshape(a, (6,), (1, 0)), (2, 3), by_jax=True)
    for shape, axes in [((2, 1, 3, 1), (1,)), ((1, 1), (0, 1)), ((0, 1), (1,))]:
        moves("squeeze", partial(lax.squeeze, dimensions=axes), shape)
    for shape in [(2, 3, 4), (2, 0, 1)]:
        moves("transpose", partial(lax.transpose, permutation=(1, 2, 0)), shape)
        moves("rev", partial(lax.rev, dimensions=(2, 0)), shape)
    for bounds in [((1, 0), (3, 4)), ((0, 1), (4, 5), (3, 2)), ((2, 5), (2, 5))]:
        moves("slice", lambda a, bounds=bounds: lax.slice(a, *bounds), (4, 5))
    moves("slice", lambda a: lax.slice(a, (), ()), ())
    for shape, config in [
        ((2, 3), [(1, 2, 0), (0, 1, 2)]), ((0, 1), [(1, 1, 3), (0, 0, 2)]), ((), []),
    ]:  # fmt: skip
        moves("pad", partial(lax.pad, padding_config=config), shape, ())
    moves("pad", partial(lax.pad, padding_config=[(-1, 2, 1)]), (4,), (), by_jax=True)
    moves("concatenate", lambda *a: lax.concatenate(a, 1), (2, 1), (2, 0), (2, 3))
    moves("concatenate", lambda *a: lax.concatenate(a, 0), (2,), (3,))
    for shape, sizes, axis in [((2, 5), (2, 0, 3), 1), ((3,), (3, 0), 0), ((2, 0), (1, 1), 0)]:
        moves("split", partial(lax.split, sizes=sizes, axis=axis), shape)
    for shape, axis in [((2, 3), 1), ((), 0), ((0,), 1)]:
        moves("stack", lambda *a, axis=axis: lax.stack(a, axis), shape, shape)
    for shape, axis in [((2, 3, 2), 2), ((2,), 0), ((1, 0), 0)]:
        moves("unstack", partial(lax.unstack, axis=axis), shape)
    for shape, reps in [((2, 3), (2, 3)), ((2, 1), (1, 1)), ((3,), (0,)), ((), ())]:
        moves("tile", partial(lax.tile, reps=reps), shape)


def _reductions():
    layouts = [((3, 4), (1,)), ((2, 3, 2), (2, 0)), ((5,), (0,)), ((0, 2), (0,)), ((), ())]
    for name, dtypes in [("sum", NUMBERS), ("max", ORDERED), ("min", ORDERED)]:
        draw, reduce = terms if name == "sum" else of, getattr(lax, f"reduce_{name}")
        pairs = [*product(["f4"], layouts), *product(dtypes[1:], layouts[::3])]
        for dtype, (shape, axes) in pairs:
            case(f"reduce_{name}", partial(reduce, axes=axes), draw(dtype, *shape))
    case("reduce_sum", partial(lax.reduce_sum, axes=(0,)), positive("f4", 3000, 2), ulps=4)
    for name, usual in [("reduce_and", 1), ("reduce_or", 0)]:
        for shape, axes in layouts:
            flags = among([usual] * 4 + [1 - usual], "?", *shape)
            case(name, partial(getattr(lax, name), axes=axes), flags)
        case(name, partial(getattr(lax, name), axes=(0,)), of("i4", 2, 3), by_jax=True)
    ties = among([np.nan, -np.inf, -0.0, 0, 1, 1, np.inf], "f4", 6, 3)
    lines = [(ties, 1), (of("f8", 2, 4, 3), 1), (of("i4", 5), 0), (of("?", 3, 4), 0)]
    lines += [(of("u1", 2, 0), 0)]
    for name, (draw, axis) in product(["argmax", "argmin"], lines):
        case(name, partial(getattr(lax, name), axis=axis, index_dtype="i4"), draw)
    for name in ["cumsum", "cummax", "cummin"]:
        for dtype, shape, axis, reverse in [
            ("f4", (3, 5), 1, False), ("f8", (4, 2), 0, True), ("i1", (6,), 0, True),
            ("u4", (4,), 0, False), ("f4", (0, 2), 0, False),
        ]:  # fmt: skip
            draw = (terms if name == "cumsum" else of)(dtype, *shape)
            case(name, partial(getattr(lax, name), axis=axis, reverse=reverse), draw)
    case("cumsum", lax.cumsum, positive("f4", 16), ulps=4)
    for draw, axis in [*lines, (of("f4", 0), 0), (of("f4", 40), 0)]:
        case("sort", partial(lax.sort, dimension=axis), draw)
    for keys, axis in [(1, 0), (2, 1)]:
        arrays = ties, among([-1, 0, 1], "i4", 6, 3), of("f4", 6, 3)
        case("sort", lambda *a, k=keys, d=axis: lax.sort(a, d, num_keys=k), *arrays)


def _products():
    def dot(summed, batch=((), ()), **options):
        return partial(lax.dot_general, dimension_numbers=(summed, batch), **options)

    matrices = ((1,), (0,))
    for dtype in ORDERED:
        case("dot_general", dot(matrices), terms(dtype, 3, 4), terms(dtype, 4, 2))
    for function, left, right in [
        (dot(((0,), (0,))), (5,), (5,)),
        (dot(matrices, precision="highest"), (3, 4), (4,)),
        (dot(((), ())), (3,), (2, 2)),
        (dot(((), ())), (), ()),
        (dot(matrices), (3, 1), (1, 3)),
        (dot(matrices), (3, 0), (0, 2)),
        (dot(matrices), (0, 3), (3, 2)),
        (dot(((3, 0), (0, 2)), ((1,), (3,))), (2, 3, 4, 2), (2, 5, 2, 3)),
        (dot(((), ()), ((1, 0), (0, 1))), (2, 3), (3, 2, 2)),
    ]:
        case("dot_general", function, terms("f4", *left), terms("f4", *right))
    case("dot_general", dot(matrices), positive("f4", 8, 30), positive("f4", 30, 8), ulps=4)
    wider = dot(matrices, preferred_element_type="i4")
    case("dot_general", wider, of("i1", 2, 3), of("i1", 3, 2), by_jax=True)
    rounded = dot(matrices, precision=lax.DotAlgorithmPreset.F32_F32_F32)
    case("dot_general", rounded, terms("f4", 2, 3), terms("f4", 3, 2), by_jax=True)


def _factorizations():
    def dominant(dtype, *shape, spoilers=()):
        """These are not symmetric, so reading the wrong triangle shows."""

        def draw(rng):
            a = (rng.uniform(-1, 1, shape) + 2 * shape[-1] * np.eye(shape[-1])).astype(dtype)
            return _mixed(rng, a, np.array(spoilers, dtype), 0.1) if spoilers else a

        return draw

    close = {"ulps": 4, "normwise": True}
    factor = partial(lax.linalg.cholesky, symmetrize_input=False)
    for dtype, *shape in [("f4", 5, 5), ("f8", 2, 2, 3, 3), ("f4", 1, 1), ("f4", 0, 0)]:
        case("cholesky", factor, dominant(dtype, *shape), **close)
    case("cholesky", factor, dominant("f4", 30, 3, 3, spoilers=[0, -1, 9]), **close)

    def all_or_nothing(a):
        """Some builds of LAPACK give up at a NaN, and others keep the columns before it."""
        found = factor(a)
        return jnp.where(jnp.isnan(found).any((1, 2), keepdims=True), np.nan, found)

    # Builds also differ over a NaN below an infinite pivot, so the two are kept apart.
    failing = dominant("f4", 30, 3, 3, spoilers=[np.nan, -np.inf, 0])
    case("cholesky", all_or_nothing, failing, **close)
    pivots = dominant("f4", 3, 3), among([0, 0, np.inf], "f4", 3)
    case("cholesky", lambda a, more: factor(a + jnp.diag(more)), *pivots, **close)

    def solve(a, b, by_jax=False, **flags):
        function = partial(lax.linalg.triangular_solve, **{"left_side": True} | flags)
        case("triangular_solve", function, a, b, by_jax=by_jax, **close)

    for lower, transposed in product([False, True], repeat=2):
        solve(dominant("f4", 5, 5), positive("f4", 5, 3), lower=lower, transpose_a=transposed)
    solve(dominant("f8", 2, 3, 3), positive("f8", 2, 3, 1), transpose_a=True, conjugate_a=True)
    solve(dominant("f4", 1, 1), terms("f4", 1, 4))
    spoiled = dominant("f4", 30, 3, 3, spoilers=[np.nan, np.inf, -np.inf, 0, -1])
    solve(spoiled, terms("f4", 30, 3, 2), lower=True)
    solve(dominant("f4", 3, 3), positive("f4", 2, 3), left_side=False, by_jax=True)
    solve(dominant("f4", 3, 3), positive("f4", 3, 2), unit_diagonal=True, by_jax=True)
    solve(dominant("f4", 0, 0), positive("f4", 0, 2), by_jax=True)


def _windows():
    # Without `allow_negative_indices`, a negative start reaches the primitive as it is.
    def read(sizes, a, *starts):
        return lax.dynamic_slice(a, starts, sizes, allow_negative_indices=False)

    def write(a, window, *starts):
        return lax.dynamic_update_slice(a, window, starts, allow_negative_indices=False)

    for dtype, index, shape, sizes in [
        ("f4", "i4", (5, 4), (2, 3)), ("?", "u4", (5,), (1,)), ("f8", "i8", (4, 2), (2, 2)),
        ("i4", "i1", (100,), (3,)), ("f4", "i4", (3,), (0,)), ("f4", "i4", (), ()),
    ]:  # fmt: skip
        whole, starts = of(dtype, *shape), [places(index)] * len(shape)
        case("dynamic_slice", partial(read, sizes), whole, *starts)
        case("dynamic_update_slice", write, whole, of(dtype, *sizes), *starts)


def _lookups():
    """Each is an operand's shape, the indices', a window, the dimension numbers, and a result's."""
    return {
        "cells": ((4,), (9, 1), (1,), ((), (0,), (0,)), (9,)),
        "rows": ((4, 3), (6, 1), (1, 3), ((1,), (0,), (0,)), (6, 3)),
        "one column": ((3, 4), (1,), (3, 1), ((0,), (1,), (1,)), (3,)),
        "two axes": ((3, 2, 4), (2, 3, 2), (1, 2, 1), ((1,), (0, 2), (2, 0)), (2, 2, 3)),
        "kept axis": ((4, 2), (5, 1), (1, 2), ((0, 2), (), (0,)), (1, 5, 2)),
        "lanes": ((3, 4, 2), (2, 5, 3, 1), (1, 1, 1), ((), (1,), (1,), (0, 2), (2, 0)), (2, 5, 3)),
        "windows": ((5,), (3, 1), (2,), ((1,), (), (0,)), (3, 2)),
        "part of a row": ((4, 3), (5, 1), (1, 2), ((1,), (0,), (0,)), (5, 2)),
        "no indices": ((4,), (0, 1), (1,), ((), (0,), (0,)), (0,)),
    }


def _gathers_and_scatters():
    lookups, rare = _lookups(), ["windows", "part of a row", "no indices"]

    def gather(lookup, mode, dtype="f4", index="i4", by_jax=False, **options):
        shape, indices, window, dims, _ = lookups[lookup]
        dims = lax.GatherDimensionNumbers(*dims)
        function = partial(
            lax.gather, dimension_numbers=dims, slice_sizes=window, mode=mode, **options
        )
        case("gather", function, of(dtype, *shape), places(index, *indices), by_jax=by_jax)

    def scatter(name, lookup, mode, dtype="f4", index="i4", by_jax=False):
        shape, indices, _, dims, updates = lookups[lookup]
        dims = lax.ScatterDimensionNumbers(*dims)
        function = partial(getattr(lax, name.replace("-", "_")), dimension_numbers=dims, mode=mode)
        arrays = terms(dtype, *shape), places(index, *indices), terms(dtype, *updates)
        case(name, function, *arrays, by_jax=by_jax)

    for lookup in lookups:
        for mode in ["fill"] if lookup in rare else MODES:
            gather(lookup, mode, by_jax=lookup in rare)
        for mode in ["fill"] if lookup in rare else MODES[:2]:
            scatter("scatter-add", lookup, mode, by_jax=lookup in rare)
    for dtype, index in [("?", "u1"), ("i4", "u4"), ("u1", "i1"), ("f8", "i8")]:
        for mode in MODES[:2]:
            gather("cells", mode, dtype, index)
            scatter("scatter" if dtype == "?" else "scatter-add", "cells", mode, dtype, index)
    gather("rows", "fill", fill_value=7)
    gather("cells", "fill", "u1", fill_value=-1)
    gather("cells", "clip", index="u8", by_jax=True)
    scatter("scatter-add", "rows", "promise_in_bounds")
    for name in ["scatter", "scatter-max", "scatter-min"]:
        for lookup, mode in zip(["rows", "lanes", "two axes"], MODES, strict=True):
            scatter(name, lookup, mode)
        scatter(name, "cells", "fill", "?")
        scatter(name, "one column", "clip", "i8")
    case(
        "scatter", lambda a, at: a.at[at].apply(lax.neg), of("f4", 4), places("i4", 3), by_jax=True
    )

    def read(a, at):
        return a.at[at].get(mode="fill")

    def add(a, at, new):
        return a.at[at].add(new)

    # An axis of None is not mapped, which gives other dimension numbers.
    for outer, inner in [((0, 0), (0, 0)), ((None, 0), (1, 0)), ((0, None), (None, 1))]:
        shapes = [[4, 2], [5]]
        for size, axes in [(3, inner), (2, outer)]:
            for shape, axis in zip(shapes, axes, strict=True):
                if axis is not None:
                    shape.insert(axis, size)
        arrays = terms("f4", *shapes[0]), places("i4", *shapes[1])
        case("gather", jax.vmap(jax.vmap(read, inner), outer), *arrays)
        mapped = jax.vmap(jax.vmap(add, (*inner, 0)), (*outer, 0))
        case("scatter-add", mapped, *arrays, terms("f4", 2, 3, 5, 2))
    picked = jax.vmap(lax.dynamic_index_in_dim)
    case("gather", picked, of("f4", 3, 4), places("i4", 3))
    case("gather", picked, of("f4", 3, 4, 2), places("i4", 3))


_arithmetic()
_comparisons_and_bits()
_conversions()
_shapes()
_reductions()
_products()
_factorizations()
_windows()
_gathers_and_scatters()
