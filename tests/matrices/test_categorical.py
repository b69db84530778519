"""A `CategoricalMatrix` gives what its one-hot columns give, without writing them out."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import reference
from fuzz.judge import judge
from problems import MODELS, name
from scipy.special import expit, logit

import jaxlogit as jl
from jaxlogit import CategoricalMatrix

LEVELS = (3, 12)
pytestmark = pytest.mark.usefixtures("kept_sparse")


def table(model=MODELS[0], n=600, width=2):
    """The matrix, its columns as pandas writes them out, and labels."""
    rng = np.random.default_rng(0)
    dense = (rng.normal(size=(n, width)) * [1, 30][:width] + [0, 500][:width]).astype(np.float32)
    codes = np.column_stack([rng.integers(-1, LEVELS[0], n), rng.integers(LEVELS[1], size=n)])
    dummies = [pd.get_dummies(column).drop(columns=-1, errors="ignore") for column in codes.T]
    full = np.hstack([dense, *dummies]).astype(np.float32)
    scores = (full - full.mean(0)) / full.std(0) @ rng.normal(size=(full.shape[1], 4)) / 4
    y = (scores + rng.gumbel(size=scores.shape))[:, : getattr(model, "k", 2)].argmax(axis=1)
    y = scores[:, 0] + rng.normal(size=n) if isinstance(model, jl.Linear) else y
    return CategoricalMatrix(dense if width else None, codes, LEVELS), full, y


@pytest.mark.slow_except("float32-Binary")
@pytest.mark.parametrize("model", MODELS, ids=name)
def test_a_fit_is_solved_and_predicts_as_the_one_hot_columns_do(model, dtype):
    X, full, y = table(model)
    np.testing.assert_array_equal(X.toarray(), full)
    params = jl.fit(X, y, model=model, l2=1e-3).params
    assert reference.true_gap(params, full, y, l2=1e-3) <= reference.allowed_gap(len(y))
    np.testing.assert_allclose(jl.logits(params, X), jl.logits(params, full), atol=1e-5)
    np.testing.assert_allclose(jl.nll(params, X, y), jl.nll(params, full, y), rtol=1e-5)


@pytest.mark.slow_except("*l1*")
@pytest.mark.parametrize(
    "options", [{}, {"l1": 1e-2}, {"l2": 1e-3, "bounds": (-0.1, 0.2)}], ids=str
)
def test_penalties_bounds_and_weights(options):
    X, full, y = table()
    options = options | {"weights": np.arange(len(y)) % 3}
    assert judge(jl.fit(X, y, **options), jl.Binary(), full, y, **options) == "solved"


@pytest.mark.slow
@pytest.mark.parametrize("width", [0, 2])
@pytest.mark.parametrize("options", [{"fit_intercept": False}, {"standardize": True}], ids=str)
def test_other_options_give_the_dense_fit(width, options):
    X, full, y = table(width=width)
    # Among the rows that count, one level is constant and the others are empty.
    options = options | {"l2": 1e-2, "weights": X.codes[:, 0] == 1}
    ours, dense = jl.fit(X, y, **options), jl.fit(full, y, **options)
    assert ours.converged and abs(ours.loss - dense.loss) < 1e-6
    np.testing.assert_allclose(ours.params.coef, dense.params.coef, atol=1e-2)


def test_a_small_table_is_filled_in(monkeypatch):
    monkeypatch.undo()
    X, full, y = table()
    np.testing.assert_array_equal(*(jl.fit(a, y, l2=1e-3).params.coef for a in (X, full)))


@pytest.mark.slow
def test_sweeps():
    X, full, y = table()
    sweeps = [
        lambda X: jl.path(X, y, l1=jl.l1_max(X, y) * np.array([0.5, 0.003])).loss,
        lambda X: jl.cross_validate(X, y, l2=[1e-1, 1e-3], folds=3).scores,
        lambda X: jl.bootstrap(jax.random.key(0), X, y, n_resamples=3, l2=1e-3).loss,
    ]
    for sweep, atol in zip(sweeps, [2e-6, 3e-4, 2e-6], strict=True):
        np.testing.assert_allclose(sweep(X), sweep(full), atol=atol)


@pytest.mark.core
def test_under_jit_and_vmap_a_code_out_of_range_is_invalid_input():
    X, full, y = table()
    codes = np.stack([X.codes] * 3)
    codes[1, 7, 0], codes[2, 7, 1] = 3, -2

    def fit(codes):
        return jl.fit(CategoricalMatrix(X.dense, codes, LEVELS), y, l2=1e-3)

    fits = jax.jit(jax.vmap(fit))(codes.astype(np.int8))
    assert judge(fits[0], jl.Binary(), full, y, l2=1e-3) == "solved"
    assert fits.status[1:].tolist() == [jl.Status.INVALID_INPUT] * 2
    p = jax.jit(jl.predict_proba)(fits[0].params, X[:5])
    np.testing.assert_allclose(p, jl.predict_proba(fits[0].params, full[:5]), atol=1e-5)


@pytest.mark.slow
def test_gradients_through_the_fit(x64):
    X, full, y = table()

    def held_out(build, dense, l2):
        X = build(dense)
        return jl.nll(jl.fit(X[:400], y[:400], l2=l2).params, X[400:], y[400:])

    builders = [
        lambda dense: CategoricalMatrix(dense, X.codes, LEVELS),
        lambda dense: jnp.hstack([dense, full[:, 2:]]),
    ]
    ours, dense = (jax.grad(held_out, (1, 2))(b, X.dense.astype(float), 1e-2) for b in builders)
    for found, expected in zip(ours, dense, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.optimized
def test_a_tall_table_sorted_by_level_and_label():
    counts = np.r_[700_000, 200_000, np.full(5000, 20)]
    cases = np.round(counts * np.random.default_rng(0).uniform(0.2, 0.8, len(counts)))
    codes = np.repeat(np.arange(len(counts)), counts)
    y = np.arange(len(codes)) - np.repeat(np.cumsum(counts) - counts, counts) < cases[codes]
    result = jl.fit(CategoricalMatrix(None, codes, [len(counts)]), y, fit_intercept=False)

    def loss(z):
        return np.sum(counts * np.logaddexp(0, z) - cases * z) / len(y)

    gap = loss(np.asarray(result.params.coef, float)) - loss(logit(cases / counts))
    assert result.converged and gap <= reference.allowed_gap(len(y))


@pytest.mark.slow
def test_a_jitted_fit_needs_memory_by_the_rows_and_not_by_the_levels():
    n = 1_000_000
    X = CategoricalMatrix(np.zeros((n, 10), np.float32), np.zeros((n, 3), int), (10, 300, 20_000))
    compiled = jax.jit(lambda X, y: jl.fit(X, y, l2=1e-5)).lower(X, np.zeros(n)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * (X.dense.nbytes + X.codes.nbytes)


def clinics(library, n=300):
    rng = np.random.default_rng(0)
    columns = {"clinic": rng.choice(["west", "east", "a[b]"], n), "age": rng.integers(20, 80, n)}
    frame = library.DataFrame(columns | {"dose": rng.choice(["low", "high"], n)})
    y = rng.random(n) < expit((columns["age"] - 50) / 20 + (columns["clinic"] == "west"))
    order = ["low", "none", "high"]
    if library is pl:
        return frame.cast({"dose": pl.Enum(order)}), y
    return frame.astype({"dose": pd.CategoricalDtype(order)}), y


COLUMNS = ["age", "clinic[a[b]]", "clinic[east]", "clinic[west]"]
COLUMNS += ["dose[low]", "dose[none]", "dose[high]"]


def in_arrow(frame):
    """As `read_parquet(dtype_backend="pyarrow")` gives it. `clinic` is in the order of its rows."""
    dose = frame["dose"].cat.as_ordered()
    columns = {"clinic": pa.array(frame["clinic"]).dictionary_encode(), "age": frame["age"]}
    return pa.table(columns | {"dose": dose}).to_pandas(types_mapper=pd.ArrowDtype)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.astype({"clinic": object}),
        lambda frame: frame.astype({"clinic": "string[pyarrow]", "age": "Int64"}),
        in_arrow,
        lambda _: clinics(pl)[0],
        lambda _: clinics(pl)[0].cast({"clinic": pl.Categorical}),
    ],
)
def test_frames_become_the_columns_of_get_dummies(convert):
    frame = clinics(pd)[0]
    X = CategoricalMatrix.from_frame(convert(frame))
    assert list(X.columns) == COLUMNS and X.levels == (3, 3)
    np.testing.assert_array_equal(X.toarray(), pd.get_dummies(frame).to_numpy(float))
    assert pickle.loads(pickle.dumps(X[::2])).columns == X.columns


@pytest.mark.parametrize("library", [pd, pl])
def test_new_rows_are_matched_to_a_saved_model_by_name(library, tmp_path):
    frame, y = clinics(library)
    jl.save(tmp_path / "model", jl.fit(CategoricalMatrix.from_frame(frame), y, l2=1e-3).params)
    params = jl.load(tmp_path / "model")
    assert params.feature_names == COLUMNS
    new = {"dose": ["high", "low"], "id": [1, 2], "clinic": ["west", "north"], "age": [30, 40]}
    new = library.DataFrame(new)
    with pytest.raises(ValueError, match=r"'clinic' has the level 'north' at row 1.*'ignore'"):
        CategoricalMatrix.from_frame(new, columns=params.feature_names)
    with pytest.raises(ValueError, match=r"from_frame\(frame, columns=params.feature_names\)"):
        jl.predict(params, CategoricalMatrix.from_frame(new))
    with pytest.raises(ValueError, match="nothing for the column 'age'"):
        CategoricalMatrix.from_frame(new[["dose", "clinic"]], columns=COLUMNS)
    X = CategoricalMatrix.from_frame(new, columns=params.feature_names, unseen="ignore")
    expected = jl.logits(params, [[30, 0, 0, 1, 0, 0, 1], [40, 0, 0, 0, 1, 0, 0]])
    np.testing.assert_allclose(jl.logits(params, X), expected, atol=1e-6)


@pytest.mark.parametrize("dtypes", [(int, float), (float, int)])
def test_a_whole_number_is_one_level_as_an_integer_or_a_float(dtypes):
    old, new = (pd.DataFrame({"site": pd.Categorical(np.array([10, 2], t))}) for t in dtypes)
    known = CategoricalMatrix.from_frame(old)
    found = CategoricalMatrix.from_frame(new, columns=known.columns, unseen="ignore")
    assert found.toarray().tolist() == [[0, 1], [1, 0]]


def test_messages_name_columns_and_levels():
    frame, y = clinics(pd)
    X = CategoricalMatrix.from_frame(frame)
    with pytest.warns(jl.SeparationWarning, match=r"clinic\[west\]"):
        jl.fit(X, y | (frame["clinic"] == "west"))
    with pytest.raises(ValueError, match="indexes of `X` and `y` differ"):
        jl.fit(X[::-1], pd.Series(y))
    with pytest.raises(ValueError, match=r"infinite.* at row 0, column 'age'"):
        jl.fit(CategoricalMatrix.from_frame(frame.assign(age=np.inf)), y)
    with pytest.raises(ValueError, match="cannot hold column 'age'"):
        jl.l1_max(CategoricalMatrix.from_frame(frame.assign(age=frame["age"] + 1.7e9)), y)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CategoricalMatrix(None, [0, 3], [3]), "is 3 at row 1 of factor 0"),
        (lambda: CategoricalMatrix(None, [0, 2**32], [3]), "is 4294967296 at row 1"),
        (lambda: CategoricalMatrix(None, [0.0, 1.5], [3]), "must be integers"),
        (lambda: CategoricalMatrix(None, [[0, 1]], [3]), r"must be \(rows, 1\)"),
        (lambda: CategoricalMatrix(None, np.ma.array([0, 1], mask=[0, 1]), [3]), "masked"),
        (lambda: CategoricalMatrix([[1.0]], [0, 1], [3]), "with the 2 rows of `codes`"),
        (lambda: CategoricalMatrix(None, [0], 3), "must list how many"),
        (lambda: CategoricalMatrix(None, [0], [2**40]), "at most 268,435,456"),
        (lambda: CategoricalMatrix.from_frame(np.eye(2)), "pandas or polars"),
        (lambda: CategoricalMatrix.from_frame(pd.DataFrame({"a": [1]})), "no categorical"),
        (lambda: CategoricalMatrix.from_frame(pd.DataFrame({"a": ["x", None]})), "'a', is missing"),
        (lambda: CategoricalMatrix.from_frame(pl.DataFrame({"a": ["x", None]})), "'a', is missing"),
        (
            lambda: CategoricalMatrix.from_frame(pd.DataFrame({"a": ["x"], "a[x]": 1})),
            "Two columns",
        ),
    ],
)
def test_bad_input_is_refused_by_name(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    "call",
    [
        jl.normal_equation,
        lambda X, y: jl.fit(X, y, firth=True),
        lambda X, y: jl.fit(X, y, solver=jl.IRLS()),
        lambda X, y: jl.fit_stream(lambda: [(X, y)]),
        lambda X, y: jl.polynomial_features(X, 2),
        lambda X, y: jl.loo_logits(jl.Params(np.zeros(X.shape[1]), 0.0), X, y),
    ],
)
def test_what_needs_the_columns_written_out_says_so(call):
    X, _, y = table()
    with pytest.raises(TypeError, match="CategoricalMatrix"):
        call(X, y)
