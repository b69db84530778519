"""`fit_stream`. Most problems have five columns, so that their blocks share programs."""

import itertools
import warnings
import weakref

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import reference
import scipy.sparse
from fuzz.judge import judge

import jaxlogit as jl
from experiments.bench import workloads
from experiments.bench.reference import binary_gap
from jaxlogit._src.api.streaming.source import Source

MODELS = [jl.Binary(), jl.Linear(), jl.Softmax(3), jl.OneVsAll(3)]
BINARY = MODELS[0]


class Chunks:
    """Cuts arrays unevenly, with an empty chunk and a single row, and counts its passes."""

    def __init__(self, *arrays, sizes=(1, 0, 317, 1500, 40)):
        self.arrays, self.sizes, self.passes = arrays, sizes, 0

    def __call__(self):
        self.passes += 1
        start = 0
        for size in itertools.cycle(self.sizes):
            yield tuple(a if a is None else a[start : start + size] for a in self.arrays)
            start += size
            if start >= len(self.arrays[1]):
                return


def problem(model=BINARY, n=3000, d=5):
    """Sorted by label, in mixed units."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    scores = X[:, :5] @ rng.normal(size=(5, 3)) / 2 + rng.gumbel(size=(n, 3))
    y = {jl.Binary: scores.argmax(1) == 0, jl.Linear: scores[:, 0]}.get(
        type(model), scores.argmax(1)
    )
    X[:, :3] = X[:, :3] * [1000, 30, 0.01] + [0, 200, 0]
    order = np.argsort(y, kind="stable")
    return X[order].astype(np.float32), y[order] * 1.0


def assert_solved(result, X, y, **options):
    allowed = reference.allowed_gap(len(y), result.loss.dtype)
    allowed *= np.var(y) if isinstance(result.params.model, jl.Linear) else 1
    assert result.converged
    assert reference.true_gap(result.params, X, y, **options) <= allowed


@pytest.mark.slow_except("Binary()")
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_every_model_reaches_the_optimum(model):
    X, y = problem(model)
    weights = np.random.default_rng(1).integers(4, size=len(y))
    weights[1:318] = 0  # a whole chunk
    l2 = np.array([0, 1e-2, 1e-3, 0, 0.1])
    result = jl.fit_stream(Chunks(X, y, weights), model=model, l2=l2)
    assert_solved(result, X, y, l2=l2, weights=weights)
    loss = reference.objective(result.params, X, y, l2=l2, weights=weights)
    assert result.loss == pytest.approx(loss, rel=1e-6)


def test_x64_reaches_its_tighter_gap(x64):
    X, y = problem()
    result = jl.fit_stream(Chunks(X, y))
    assert result.params.coef.dtype == np.float64
    assert_solved(result, X, y)


def test_standardize_weighs_each_penalty_by_its_columns_variance():
    X, y = problem()
    result = jl.fit_stream(Chunks(X, y), l2=0.1, standardize=True)
    assert_solved(result, X, y, l2=0.1 * X.astype(float).var(axis=0))


@pytest.mark.slow_except("Binary()-*bounds*")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (BINARY, {"l1": 0.01, "bounds": (-0.1, 0.2)}),
        (MODELS[1], {"bounds": (-0.1, 0.2)}),
        (MODELS[2], {"l1": 0.01, "l2": 1e-3}),
        (MODELS[3], {"l1": 0.01}),
    ],
    ids=str,
)
def test_l1_and_bounds_take_few_passes(model, options):
    X, y = problem(model)
    chunks = Chunks(X, y)
    result = jl.fit_stream(chunks, model=model, **options)
    best = reference.box_optimum(X, y, model=model, **options)
    penalties = {name: options.get(name, 0) for name in ["l1", "l2"]}
    found, least = (reference.objective(p, X, y, **penalties) for p in (result.params, best))
    assert result.converged and chunks.passes <= 10
    assert abs(found - least) <= reference.allowed_gap(len(y))
    held = [
        np.isin(np.float32(p.coef), np.float32([0, *options.get("bounds", [])]))
        for p in (result.params, best)
    ]
    assert held[1].any()
    np.testing.assert_array_equal(*held)


@pytest.mark.parametrize(("model", "weighted"), [(BINARY, False), (MODELS[2], True)], ids=repr)
def test_an_offset_with_or_without_weights(model, weighted):
    (X, y), rng = problem(model), np.random.default_rng(1)
    weights = rng.integers(4, size=len(y)) if weighted else None
    offset = rng.normal(size=(len(y), *model.logit_shape)) + 2
    chunks = Chunks(X, y, weights, offset)
    result = jl.fit_stream(chunks, model=model, l2=1e-3)
    assert_solved(result, X, y, l2=1e-3, weights=weights, offset=offset)
    assert chunks.passes <= 10


def sparse_problem(model=BINARY):
    X, y = problem(model, d=30)
    return np.where(np.random.default_rng(1).random(X.shape) < 0.2, X, 0), y


@pytest.mark.slow_except("Binary()")
@pytest.mark.parametrize("model", [BINARY, MODELS[2]], ids=repr)
def test_sparse_chunks(model):
    X, y = sparse_problem(model)
    weights = np.arange(len(y)) % 3
    chunks = Chunks(scipy.sparse.csr_array(X), y, weights)
    result = jl.fit_stream(chunks, model=model, l2=0.01, standardize=True)
    variance = np.cov(X.T, aweights=weights, bias=True).diagonal()
    assert_solved(result, X, y, l2=0.01 * variance, weights=weights)
    assert chunks.passes <= 15


@pytest.mark.slow
def test_sparse_chunks_under_l1():
    X, y = sparse_problem()
    chunks = Chunks(scipy.sparse.csr_array(X), y)
    result, best = jl.fit_stream(chunks, l1=0.003), reference.box_optimum(X, y, l1=0.003)
    found, least = (reference.objective(p, X, y, l1=0.003) for p in (result.params, best))
    assert result.converged and abs(found - least) <= reference.allowed_gap(len(y))
    np.testing.assert_array_equal(result.params.coef == 0, best.coef == 0)
    assert chunks.passes <= 20


def test_a_reader_may_fill_one_buffer_with_every_chunk():
    X, y = problem()
    weights, offset = 1 + np.arange(len(y)) % 3, np.sin(np.arange(len(y)))
    arrays = [a.astype(np.float32) for a in (X, y, weights, offset)]
    buffers = [np.empty_like(a[:300]) for a in arrays]

    def chunks():
        for start in range(0, len(y), 300):
            for buffer, array in zip(buffers, arrays, strict=True):
                buffer[:] = array[start : start + 300]
            yield buffers
        for buffer in buffers:
            buffer[:] = np.nan

    assert_solved(jl.fit_stream(chunks), X, y, weights=weights, offset=offset)


@pytest.mark.slow
def test_many_parameters_without_an_intercept():
    X, y = problem(n=400, d=1100)
    result = jl.fit_stream(Chunks(X, y), l2=1.0, fit_intercept=False)
    assert result.params.intercept == 0
    assert_solved(result, X, y, l2=1.0, fit_intercept=False)


@pytest.mark.slow
@pytest.mark.parametrize("l2", [1e-5, 0.0])
def test_the_table_takes_at_most_ten_passes_from_a_mapped_file(tmp_path, l2):
    X, y = workloads.table(100_000)
    order = np.argsort(y, kind="stable")
    np.save(tmp_path / "X.npy", X[order])
    chunks = Chunks(np.load(tmp_path / "X.npy", mmap_mode="r"), y[order], sizes=(7001, 0, 30_000))
    result = jl.fit_stream(chunks, l2=l2)
    assert result.converged and chunks.passes <= 10
    gap = binary_gap(X, y, l2, np.asarray(result.params.to_vector()))
    assert gap <= reference.allowed_gap(len(y))


def test_parquet_row_groups(tmp_path):
    X, y = problem()
    table = pa.table(dict(zip("abcde", X.T, strict=True)) | {"label": y})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=700)

    def chunks():
        with pq.ParquetFile(tmp_path / "rows.parquet") as file:
            for group in range(file.num_row_groups):
                frame = file.read_row_group(group).to_pandas()
                yield frame.drop(columns="label"), frame["label"]

    assert_solved(jl.fit_stream(chunks), X, y)


def test_rows_may_be_shuffled_and_recut_each_pass_and_no_chunk_is_kept(caplog):
    X, y = problem()
    rng, given = np.random.default_rng(2), []

    def chunks():
        for rows in np.split(rng.permutation(len(y)), np.sort(rng.integers(len(y), size=20))):
            part = X[rows]
            given.append(weakref.ref(part))
            assert sum(chunk() is not None for chunk in given) <= 5
            yield part, y[rows]

    jl.fit_stream(Chunks(X, y))
    with jax.log_compiles():
        result = jl.fit_stream(chunks)
    assert "Compiling" not in caplog.text
    assert_solved(result, X, y)


@pytest.mark.slow_except("one_wild_cell")
@pytest.mark.parametrize("recipe", ["one_wild_cell", "newton_overshoot", "unscaled"])
def test_hard_cases(hard_cases, recipe):
    case = hard_cases[recipe]()
    X, y = np.pad(case["X"], ((0, 0), (0, 5 - case["X"].shape[1]))), case["y"]
    result = jl.fit_stream(Chunks(X, y), l2=case["l2"])
    assert_solved(result, X, y, l2=case["l2"])


@pytest.mark.slow
@pytest.mark.parametrize("model", [BINARY, jl.Softmax(3)], ids=repr)
def test_dummies_that_add_up_to_the_intercept(model):
    X, y = problem(model)
    X[:, 3] = X[:, 3] > 0
    X[:, 4] = 1 - X[:, 3]
    assert_solved(jl.fit_stream(Chunks(X, y), model=model), X, y)


@pytest.mark.slow
@pytest.mark.parametrize("model", [BINARY, *MODELS[2:]], ids=repr)
def test_a_rare_column_that_separates_is_named_until_one_row_contradicts_it(model):
    X, y = problem(model)
    X[:, 4] = np.arange(len(y)) >= len(y) - 6
    with pytest.warns(jl.SeparationWarning, match="along column 4, so"):
        result = jl.fit_stream(Chunks(X, y), model=model)
    assert result.status == jl.Status.SEPARATED and np.isfinite(result.params.to_vector()).all()
    X[np.unique(y, return_index=True)[1], 4] = 1
    assert_solved(jl.fit_stream(Chunks(X, y), model=model), X, y)


@pytest.mark.slow
def test_complete_separation_and_missing_classes():
    X, y = problem()
    with pytest.warns(jl.SeparationWarning, match="no finite optimum"):
        result = jl.fit_stream(Chunks(X, X[:, 3] > X[:, 4]))
    assert result.status == jl.Status.SEPARATED
    assert ((X @ result.params.coef + result.params.intercept > 0) == (X[:, 3] > X[:, 4])).all()
    for model in MODELS[2:]:
        with pytest.warns(jl.SeparationWarning, match="Class 2 has no rows"):
            assert jl.fit_stream(Chunks(X, y), model=model, l2=0.1).status == jl.Status.SEPARATED
    with pytest.raises(ValueError, match="one class only"):
        jl.fit_stream(Chunks(X, 0 * y))


@pytest.mark.slow
def test_a_sparse_column_with_a_large_mean_is_solved():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 5)) * (rng.random((600, 5)) < [1, 1, 0.2, 0.2, 0.2])
    y = X.sum(axis=1) / 2 + rng.logistic(size=600) > 0
    X = (X + np.array([3e3, 0, 0, 0, 0])).astype(np.float32)
    result = jl.fit_stream(Chunks(scipy.sparse.csr_array(X), y))
    assert judge(result, BINARY, X, y) == "solved"
    X[:, 0] += 1e6
    with warnings.catch_warnings(action="ignore"):
        result = jl.fit_stream(Chunks(scipy.sparse.csr_array(X), y))
    assert judge(result, BINARY, X, y) != "false"


@pytest.mark.slow
def test_sparse_rows_that_crowd_into_a_few_blocks():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 60)) * (
        rng.random((6000, 60)) < np.repeat([0.01, 1], [5000, 1000])[:, None]
    )
    y = X.sum(axis=1) / 4 + rng.logistic(size=6000) > 0
    result = jl.fit_stream(Chunks(scipy.sparse.csr_array(X), y), l2=1e-3)
    assert result.converged and reference.true_gap(
        result.params, X, y, l2=1e-3
    ) <= reference.allowed_gap(6000)


def test_max_iter_init_history_and_progress(capsys):
    X, y = problem()
    with pytest.warns(jl.ConvergenceWarning, match="Not solved after 1 iterations"):
        early = jl.fit_stream(Chunks(X, y), max_iter=1, history=True)
    assert early.status == jl.Status.MAX_ITER
    assert early.history[1] == pytest.approx(reference.objective(early.params, X, y), rel=1e-6)

    chunks = Chunks(X, y)
    result = jl.fit_stream(chunks, init=early.params, history=lambda p: p.coef, progress=True)
    assert_solved(result, X, y)
    ends = np.asarray(result.history)[[0, result.n_iter]]
    np.testing.assert_array_equal(ends, [early.params.coef, result.params.coef])
    shown = capsys.readouterr().err
    assert f"pass {chunks.passes}" in shown and "3000/3000" in shown and "loss=" in shown
    assert jl.fit_stream(chunks, tol=0, max_iter=9).n_iter == 9


def test_an_iterator_that_can_be_read_once_is_refused():
    once = Chunks(*problem())()
    with pytest.raises(TypeError, match=r"must be a function.*It is a generator"):
        jl.fit_stream(once)
    with pytest.raises(ValueError, match=r"Pass 2 differs.* 0 rows in place of 3,000"):
        jl.fit_stream(lambda: once)
    with pytest.raises(ValueError, match="gave no rows"):
        jl.fit_stream(lambda: once)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, y: [(X[1:], y[1:])], "2,999 rows in place of 3,000"),
        (lambda X, y: itertools.repeat((X, y)), "more than its 3,000 rows"),
        (lambda X, y: [(X, y[::-1])], "other values"),
        (lambda X, y: [(X[:, ::-1], y)], "other values"),
        (lambda X, y: [(-X, y)], "other values"),
        (lambda X, y: [(X * np.float32([-1, -1, 1, 1, 1]), y)], "other values"),
        (lambda X, y: [(X, y, 1 + y)], "other values"),
        (lambda X, y: [(np.where(X.max() == X, np.nan, X), y)], "other values"),
    ],
)
def test_a_source_that_changes_is_refused(change, message):
    X, y = problem()
    passes = iter([[(X, y)], [(X, y)], change(X, y)])
    with pytest.raises(ValueError, match=f"Pass 3 differs.*{message}"):
        jl.fit_stream(lambda: next(passes))


def with_cells(array, where, change):
    changed = array.copy()
    changed[where] = change(array[where])
    return changed


def next_float(values):
    return np.nextafter(values, np.inf)


CHANGES = {
    "two signs": (0, np.s_[:, :2], np.negative),
    "two signs in a row": (0, np.s_[7, :2], np.negative),
    "two signs in a column": (0, np.s_[7:9, 0], np.negative),
    "two cells swapped": (0, np.s_[7:9, 0], np.flip),
    "powers of two": (0, np.s_[:, :2], lambda cells: cells * [8, 0.5]),
    "last bit of X": (0, np.s_[7, 4], next_float),
    "last bit of y": (1, np.s_[7], next_float),
    "last bit of a weight": (2, np.s_[7], next_float),
    "last bit of an offset": (3, np.s_[7], next_float),
    "two offsets swapped": (3, np.s_[7:9], np.flip),
}


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, scipy.sparse.csr_array])
def test_the_checksum_notices_any_change_but_not_another_order(form, dtype):
    arrays = [
        np.random.default_rng(seed).random(shape).astype(dtype)
        for seed, shape in enumerate([(20, 5), 20, 20, 20])
    ]

    def read_twice(*second):
        passes = iter([[arrays], second])
        source = Source(lambda: [(form(X), *rest) for X, *rest in next(passes)], BINARY, None)
        return [sum(len(chunk.y) for chunk in source) for _ in range(2)]

    assert read_twice([a[:12:-1] for a in arrays], [a[:13] for a in arrays]) == [20, 20]
    changed = [[*arrays[:2], arrays[3], arrays[2]]]
    for field, where, change in CHANGES.values():
        changed.append([*arrays])
        changed[-1][field] = with_cells(arrays[field], where, change)
    for second in changed:
        with pytest.raises(ValueError, match="other values"):
            read_twice(second)


ONES, LABELS = np.ones((3, 2)), [0, 1, 0]


@pytest.mark.parametrize(
    ("chunk", "error", "message"),
    [
        (([[1, 2], [3, np.nan]], [0, 1]), ValueError, "`X` is NaN at row 1, column 'b'"),
        ((ONES, [0, 1, 7]), ValueError, "`y` is 7 at row 2"),
        ((ONES, LABELS, [1, -1, 1]), ValueError, "`weights` is -1 at row 1"),
        ((ONES, [0, 1]), ValueError, "`y` has 2 rows"),
        ((np.ones((3, 4)), LABELS), ValueError, r"`X` has shape \(4,\), but \(2,\)"),
        ((pd.DataFrame(ONES, columns=["b", "a"]), LABELS), ValueError, "columns of `X` are not"),
        ((scipy.sparse.csr_array(ONES), LABELS), ValueError, "`X` is sparse, but dense in"),
        ((ONES, LABELS, None, [0, 0, 0]), ValueError, "The offset is given, but absent in"),
        (ONES, TypeError, "must be a tuple"),
    ],
)
def test_a_bad_chunk_is_named(chunk, error, message):
    good = pd.DataFrame(ONES, columns=["a", "b"]), LABELS
    with pytest.raises(error, match=f"In chunk 2 .*{message}"):
        jl.fit_stream(lambda: [good, ([], []), chunk])


def test_bad_arguments_are_refused_before_a_whole_pass():
    def chunks():
        yield ONES, LABELS
        pytest.fail("it read on")

    with pytest.raises(ValueError, match="`l2` is -1"):
        jl.fit_stream(chunks, l2=-1)
    with pytest.raises(ValueError, match=r"`init\.coef` has shape"):
        jl.fit_stream(chunks, init=jl.Params(np.zeros(3), 0.0))
    with pytest.raises(TypeError, match="cannot run under `jit`"):
        jax.jit(lambda: jl.fit_stream(chunks))()
