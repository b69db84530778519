import datetime
from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import reference

import jaxlogit as jl
from jaxlogit import metrics
from jaxlogit._src.host.inputs import conversion

ROWS = 80
RNG = np.random.default_rng(0)
COLUMNS = {
    "age": RNG.integers(18, 80, ROWS),
    "dose": RNG.normal(size=ROWS).astype(np.float32),
    "smoker": RNG.random(ROWS) < 0.4,
}
X = np.column_stack(list(COLUMNS.values())).astype(float)
Y = RNG.logistic(size=ROWS) < X @ [0.03, 1.0, 0.7] - 1.5
PARAMS = jl.Params(np.array([0.03, 1.0, 0.7]), np.array(-1.5))
DAYS = [datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)]

FRAMES = {
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "nullable": lambda: pd.DataFrame(COLUMNS).convert_dtypes(),
    "arrow": lambda: pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda: pd.DataFrame(COLUMNS).astype(object),
    "sparse": lambda: pd.DataFrame({k: pd.arrays.SparseArray(v) for k, v in COLUMNS.items()}),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "int128": lambda: pl.DataFrame(COLUMNS).cast({"age": pl.Int128}),
}
libraries = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


def frame_with(column):
    library = pd if isinstance(column, pd.Series) else pl
    return library.DataFrame({"dose": [0.5, 1.5], "culprit": column})


@pytest.mark.parametrize("kind", FRAMES)
def test_a_frame_fits_as_its_numbers_do(kind, dtype):
    frame = FRAMES[kind]()
    y = pl.Series(Y) if isinstance(frame, pl.DataFrame) else pd.Series(Y, dtype="boolean")
    result = jl.fit(frame, y)
    np.testing.assert_array_equal(result.params.coef, jl.fit(X, Y).params.coef)
    assert reference.true_gap(result.params, X, Y) <= reference.allowed_gap(ROWS, dtype)
    np.testing.assert_array_equal(jl.logits(PARAMS, frame), jl.logits(PARAMS, X))


@libraries
def test_series_and_one_column_frames_go_wherever_vectors_do(library):
    frame, weights, offset = library.DataFrame(COLUMNS), np.arange(ROWS), np.linspace(0, 1, ROWS)
    arrays = {"weights": weights, "offset": offset, "l2": np.array([0.1, 0.2, 0.3])}
    series = {name: library.Series(values) for name, values in arrays.items()}
    found = jl.loss(PARAMS, frame, library.DataFrame({"y": Y}), **series)
    assert found == pytest.approx(reference.objective(PARAMS, X, Y, **arrays), rel=1e-6)
    assert metrics.accuracy_score(library.Series([0, 1, 2]), library.Series([0, 1, 1])) == 2 / 3
    np.testing.assert_array_equal(jl.polynomial_features(frame, 1), X)


def test_a_fit_closes_over_them_under_vmap():
    frame, y = pd.DataFrame(COLUMNS), pl.Series(Y)
    grid = np.array([0.01, 1.0])
    fits = jax.vmap(lambda l2: jl.fit(frame, y, l2=l2))(grid)
    for lane, l2 in enumerate(grid):
        assert reference.true_gap(fits[lane].params, X, Y, l2=l2) <= reference.allowed_gap(ROWS)


@libraries
def test_closed_over_under_jit(library):
    frame, y = library.DataFrame(COLUMNS), library.Series(Y)
    logits, nll = jax.jit(lambda p: (jl.logits(p, frame), jl.nll(p, frame, y)))(PARAMS)
    np.testing.assert_allclose(logits, X @ PARAMS.coef - 1.5, atol=1e-6)
    assert nll == pytest.approx(reference.objective(PARAMS, X, Y), rel=1e-6)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([Decimal("1.25"), Decimal("2.50")]),
        pd.Series([Decimal("1.25"), Decimal("2.50")], dtype=pd.ArrowDtype(pa.decimal128(5, 2))),
        pl.Series([Decimal("1.25"), Decimal("2.50")]),
    ],
)
def test_decimals_are_numbers(column):
    assert conversion.matrix(frame_with(column)).tolist() == [[0.5, 1.25], [1.5, 2.5]]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pd.Series(["1", "2"]), "is text.*get_dummies"),
        (pd.Series([1.0, "?"]), "is text"),
        (pd.Series(["a", None], dtype=pd.ArrowDtype(pa.string())), "is text"),
        (pd.Series([1, 2], dtype="category"), "is categorical.*get_dummies"),
        (pd.Series(DAYS), "is a date.*days since"),
        (pd.Series(pd.to_datetime(DAYS, utc=True)), "is a date"),
        (pd.Series(pd.to_timedelta([1, 2], "s")), "is a date or time"),
        (pd.Series(pd.period_range("2024", periods=2, freq="M")), "is a date"),
        (pd.Series([1j, 2j]), "is not real numbers"),
        (pd.Series([[1], [2]]), "is not real numbers"),
        (pl.Series(["1", "2"]), "is text.*to_dummies"),
        (pl.Series(["a", "b"], dtype=pl.Categorical), "is categorical"),
        (pl.Series(["a", "b"], dtype=pl.Enum(["a", "b"])), "is categorical"),
        (pl.Series(DAYS), "is a date"),
        (pl.Series([[1], [2]]), "is not real numbers"),
    ],
)
def test_a_column_that_is_not_numbers_is_refused_by_name(column, message):
    with pytest.raises(TypeError, match=f"(?s)`X`, column 'culprit', {message}"):
        jl.fit(frame_with(column), [0, 1])
    with pytest.raises(TypeError, match=r"(?s)`y`.*encode_labels"):
        jl.fit([[0.0], [1.0]], column)


@pytest.mark.parametrize(
    "column",
    [
        *(pd.Series([1, None], dtype=t) for t in ["float", "Int64", "boolean", "double[pyarrow]"]),
        pd.Series([True, None]),
        pd.Series([1.0, pd.NA]),
        *(pl.Series([value, None]) for value in [1, 1.0, True]),
        pl.Series([1.0, np.nan]),
    ],
)
def test_a_missing_value_is_refused_by_name(column):
    with pytest.raises(ValueError, match=r"'culprit', is missing.* row 1; 1 of 2.*Drop"):
        jl.fit(frame_with(column), [0, 1])
    with pytest.raises(ValueError, match=r"`weights` is missing.* row 1"):
        jl.fit([[0.0], [1.0]], [0, 1], weights=column)


def test_a_missing_value_is_placed_by_its_index_too():
    with pytest.raises(ValueError, match=r"row 1 \(index bob\)"):
        jl.fit(pd.DataFrame({"age": [30, np.nan]}, index=["ann", "bob"]), [0, 1])


def test_a_lazy_frame_is_refused():
    with pytest.raises(TypeError, match=r"X\.collect\(\)"):
        jl.fit(pl.LazyFrame(COLUMNS), Y)


@libraries
def test_column_names_reach_the_fit_s_own_messages(library):
    with pytest.warns(jl.SeparationWarning, match="'leak'"):
        jl.fit(library.DataFrame({"age": X[:, 0], "dose": X[:, 1], "leak": Y}), Y)
    with pytest.raises(ValueError, match=r"infinite.*column 'dose'"):
        jl.fit(library.DataFrame(COLUMNS | {"dose": np.full(ROWS, np.inf)}), Y)


@pytest.mark.parametrize(
    "build", [pd.DataFrame, pl.DataFrame, lambda c: pd.DataFrame(c).convert_dtypes()]
)
def test_64_bit_integers_never_wrap(build):
    millis = 1_700_000_000_000 + 1000 * np.arange(ROWS)
    huge = np.linspace(0, 1.5e19, ROWS).astype(np.uint64)
    frame = build({"millis": millis, "huge": huge, "flag": Y})
    exact = np.column_stack([millis.astype(float), huge.astype(float), Y])
    with pytest.raises(ValueError, match="cannot hold column 'millis'"):
        jl.fit(frame, Y)
    np.testing.assert_array_equal(conversion.matrix(frame, features=3), exact.astype(np.float32))
    with jax.enable_x64(True):
        np.testing.assert_array_equal(conversion.matrix(frame), exact)


@pytest.mark.parametrize("name", ["y", "weights", "offset"])
@pytest.mark.parametrize(
    "call",
    [jl.fit, jl.path, jl.cross_validate, lambda X, **rest: jl.nll(PARAMS, X, **rest)],
    ids=["fit", "path", "cross_validate", "nll"],
)
def test_indexes_that_disagree_are_refused(call, name):
    arguments = {"y": Y, name: pd.Series(Y)[::-1]}
    with pytest.raises(ValueError, match=rf"`X` and `{name}` differ.*{name}\.loc\[X\.index\]"):
        call(pd.DataFrame(COLUMNS), **arguments)


def test_series_are_checked_against_each_other_and_the_remedy_works():
    frame, y = pd.DataFrame(COLUMNS)[::-1], pd.Series(Y)
    with pytest.raises(ValueError, match="`y` and `weights` differ"):
        jl.fit(X, y, weights=frame["age"])
    for call in (jl.fit, lambda *data, **rest: jl.nll(PARAMS, *data, **rest)):
        with pytest.raises(ValueError, match="`offset` and `strata` differ"):
            call(X, Y, offset=frame["dose"], strata=pd.Series(np.arange(ROWS) // 4))
    with pytest.raises(ValueError, match="79 rows"):
        jl.fit(frame, y[1:])
    assert reference.true_gap(jl.fit(frame, y.loc[frame.index]).params, X, Y) <= 1e-6


def test_a_series_of_penalties_follows_the_columns():
    frame, l2 = pd.DataFrame(COLUMNS), pd.Series({"smoker": 1.0, "dose": 0.1, "age": 0.0})
    wanted = reference.objective(PARAMS, X, Y, l2=np.array([0.0, 0.1, 1.0]))
    assert jl.loss(PARAMS, frame, Y, l2=l2) == pytest.approx(wanted, rel=1e-6)
    assert jl.loss(PARAMS, frame, Y, l1=l2) == jl.loss(PARAMS, frame, Y, l1=[0.0, 0.1, 1.0])


def test_shard_rows_refuses_rows_out_of_step_and_masked_cells():
    mesh, frame = jax.make_mesh((1,), ("rows",)), pd.DataFrame(COLUMNS)
    with pytest.raises(ValueError, match=r"`X` and `others\[1\]` differ"):
        jl.shard_rows(mesh, frame, Y, frame["age"], frame["dose"][::-1])
    with pytest.raises(ValueError, match=r"`y` and `others\[0\]` differ"):
        jl.shard_rows(mesh, X, pd.Series(Y), frame["dose"][::-1])
    table, vector = np.ma.array(X), np.ma.array(X[:, 0])
    np.testing.assert_array_equal(jl.shard_rows(mesh, table, Y, vector)[2], X[:, 0])
    table[3, 1] = vector[3] = np.ma.masked
    for *arrays, weights in [
        (table, Y, None),
        (X, vector, None),
        (X, Y, table, None),
        (X, Y, vector),
    ]:
        with pytest.raises(ValueError, match="at row 3, which is masked"):
            jl.shard_rows(mesh, *arrays, weights=weights)


def test_big_endian_parameters_and_arguments():
    coef = np.array([1, 2], ">f4")
    assert jl.Params(coef, np.array(3, ">f4")).to_vector().tolist() == [3, 1, 2]
    found = jl.minimize(lambda t, a: ((t - a) ** 2).sum(), np.zeros(2), args=(coef,))
    np.testing.assert_allclose(found.params, [1, 2], atol=1e-5)
