import dataclasses
import datetime
import io
import os
import pickle
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxlogit as jl

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODELS = [jl.Binary(), jl.Linear(), jl.Softmax(3), jl.OneVsAll(3), jl.OneVsAll(3, multilabel=True)]


def counting_params(model=MODELS[0], batch=(), dtype=np.float32):
    """Sevenths and thirds, which fill every bit."""
    classes = (model.k,) if hasattr(model, "k") else ()
    coef, intercept = np.ones((*batch, 2, *classes)), np.ones((*batch, *classes))
    coef, intercept = (a.cumsum().reshape(a.shape) for a in (coef, intercept))
    return jl.Params(np.asarray(coef / 7, dtype), np.asarray(-intercept / 3, dtype), model)


def assert_same_bits(loaded, saved):
    assert loaded.model == saved.model
    for found, wanted in zip(jax.tree.leaves(loaded), jax.tree.leaves(saved), strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert np.asarray(found).tobytes() == np.asarray(wanted).tobytes()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)], ids=str)
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_round_trip_is_bit_exact(path, model, batch, dtype):
    params = jax.tree.map(jnp.asarray, counting_params(model, batch, dtype))
    jl.save(path, params)
    loaded = jl.load(path)
    assert_same_bits(loaded, params)
    assert isinstance(loaded.coef, jax.Array)
    assert jl.load_metadata(path) == {"classes": None, "feature_names": None}


def test_special_values_survive(path):
    params = jl.Params(np.float32([-0.0, np.nan, np.inf, 1e-45]), np.float32(-0.0))
    jl.save(path, params)
    assert_same_bits(jl.load(path), params)


def test_float64_keeps_its_bits_without_x64(path):
    params = counting_params(dtype=np.float64)
    jl.save(path, params)
    loaded = jl.load(path)
    jl.save(path, loaded)
    assert_same_bits(jl.load(path), params)
    np.testing.assert_allclose(jl.logits(loaded, [[7.0, 7.0]]), [3 - 1 / 3], rtol=1e-6)


def test_bfloat16_is_widened_exactly(path):
    params = counting_params(dtype=jnp.bfloat16)
    jl.save(path, params)
    assert_same_bits(jl.load(path), jax.tree.map(lambda a: a.astype(np.float32), params))


@pytest.mark.parametrize(
    ("name", "params", "classes", "feature_names"),
    [
        ("binary", counting_params(), ["no", "sí"], ["age", "größe"]),
        ("linear", counting_params(jl.Linear(), dtype=np.float64), None, None),
        ("softmax", counting_params(jl.Softmax(3), (4,)), [-1, 5, 2**40], None),
        ("one_vs_all", counting_params(MODELS[3]), None, None),
        ("multilabel", counting_params(MODELS[4]), None, None),
    ],
)
def test_version_1_files_open(name, params, classes, feature_names):
    """Users hold files like these, so they are never written again."""
    file = FIXTURES / f"v1_{name}.npz"
    assert_same_bits(jl.load(file), params)
    metadata = jl.load_metadata(file)
    assert np.asarray(metadata["classes"]).tolist() == classes
    assert metadata["feature_names"] == feature_names


@pytest.mark.parametrize(
    ("model", "intercept"),
    [
        (jl.Probit(), 1.5),
        (jl.CLogLog(), 1.5),
        (jl.Poisson(), 1.5),
        (jl.Ordinal(4), [-1, 0, 3]),
        (jl.Conditional(), 0),
    ],
)
def test_version_2_files_open(model, intercept):
    params = jl.load(FIXTURES / f"v2_{type(model).__name__.lower()}.npz")
    assert (params.model, params.intercept.tolist()) == (model, intercept)
    assert params.coef.tolist() == [0.5, -2] and list(params.feature_names) == ["age", "dose"]


def test_numpy_alone_reads_the_documented_members(path):
    jl.save(path, counting_params(), classes=["no", "sí"], feature_names=["age", "größe"])
    with np.load(path) as written, np.load(FIXTURES / "v1_binary.npz") as kept:
        assert (written["jaxlogit_format"], written["model"]) == (3, "binary")
        assert sorted(written) == sorted([*kept, "has_offset"]) and not written["has_offset"]
        for name in set(kept) - {"jaxlogit_format"}:
            np.testing.assert_array_equal(written[name], kept[name], strict=True)


@pytest.mark.parametrize(
    "classes",
    [
        [False, True],
        [-1, 2**62 + 1],
        [0.1, 2.5],
        [b"a", b"b"],
        np.array(["ham", "spam"], object),
        np.array(["ham", "spam"], "T"),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[D]"),
        pd.Index(["ham", "spam"]),
        pl.Series(["ham", "spam"]),
    ],
)
def test_labels_come_back(path, classes):
    jl.save(path, counting_params(), classes=classes, feature_names=pd.Index(["a", 7]))
    metadata = jl.load_metadata(path)
    wanted = np.asarray(classes).tolist()
    assert [(type(c), c) for c in metadata["classes"].tolist()] == [(type(c), c) for c in wanted]
    assert metadata["feature_names"] == ["a", "7"]
    jl.save(path, jax.device_get(jl.load(path)))
    np.testing.assert_array_equal(
        jl.load_metadata(path)["classes"], metadata["classes"], strict=True
    )


@pytest.mark.parametrize("classes", [["a", 1], [("a", 1), ("a", 2)]], ids=str)
def test_a_frames_labels_that_a_file_cannot_hold_become_text(path, classes):
    jl.save(path, dataclasses.replace(counting_params(), classes=classes))
    assert jl.load(path).classes == list(map(str, classes))


def test_version_3_files_open():
    params = jl.load(FIXTURES / "v3_binary.npz")
    assert_same_bits(params, counting_params())
    assert (params.feature_names, params.classes) == (["age", "größe"], ["no", "sí"])
    assert params.has_offset and not jl.load(FIXTURES / "v1_binary.npz").has_offset


@pytest.mark.parametrize("member", ["jaxlogit_format", "coef", "classes"])
@pytest.mark.parametrize("dtype", ["<f4", "<U0"])
def test_a_header_that_claims_a_huge_array_allocates_nothing(path, member, dtype):
    header = io.BytesIO()
    claim = {"descr": dtype, "fortran_order": False, "shape": (10**13,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(FIXTURES / "v3_binary.npz") as good, zipfile.ZipFile(path, "w") as bad:
        for name in good.namelist():
            bad.writestr(name, header.getvalue() if name == f"{member}.npy" else good.read(name))
    with pytest.raises(ValueError, match="claims the shape"):
        jl.load(path)


def test_parameters_too_large_to_load_are_not_saved(path):
    coef = np.broadcast_to(np.float32(0), (2**20, 2**13))
    with pytest.raises(ValueError, match="at most 17,179,869,184"):
        jl.save(path, jl.Params(coef, coef[:, 0]))
    assert not path.exists()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"classes": ["a", "b", "c"]}, ValueError, "needs 2"),
        ({"classes": ["a", 1]}, TypeError, "all text"),
        ({"classes": ["a", None]}, TypeError, "none missing"),
        ({"classes": [datetime.date(2020, 1, day) for day in (1, 2)]}, TypeError, "pickle"),
        ({"classes": np.ma.masked_equal([0, -9], -9)}, ValueError, "masked"),
        ({"feature_names": ["a"]}, ValueError, "needs 2"),
        ({"feature_names": "ab"}, TypeError, "one string"),
    ],
)
def test_bad_metadata_writes_nothing(path, keywords, error, message):
    with pytest.raises(error, match=message):
        jl.save(path, counting_params(), **keywords)
    assert not list(path.parent.iterdir())


def test_bad_parameters_are_refused(path):
    with pytest.raises(ValueError, match="intercept"):
        jl.save(path, jl.Params(np.ones(2), np.ones(2)))
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda params: jl.save(path, params))(counting_params())
    with pytest.raises(ValueError, match="no classes"):
        jl.save(path, counting_params(jl.Linear()), classes=[0, 1])


def test_writes_exactly_the_path_given(tmp_path):
    jl.save(str(tmp_path / "weights"), counting_params())
    assert os.listdir(tmp_path) == ["weights"]
    with pytest.raises(FileNotFoundError, match="weights"):
        jl.save(tmp_path / "absent" / "weights", counting_params())
    with pytest.raises(FileNotFoundError):
        jl.load(tmp_path / "absent")


def test_overwriting_keeps_a_link_and_the_permissions(path):
    path.touch(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    jl.save(link, counting_params())
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert_same_bits(jl.load(path), counting_params())


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_an_interrupted_write_leaves_the_old_file(path, monkeypatch, error):
    def write_half(file, **arrays):
        file.write(b"PK")
        raise error

    jl.save(path, counting_params())
    monkeypatch.setattr(np, "savez", write_half)
    with pytest.raises(type(error)):
        jl.save(path, counting_params(jl.Linear()))
    assert_same_bits(jl.load(path), counting_params())
    assert list(path.parent.iterdir()) == [path]


def test_truncation_is_reported_at_any_length(path):
    whole = (FIXTURES / "v1_binary.npz").read_bytes()
    for length in [*range(0, len(whole), 13), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"model\.npz.* truncated"):
            jl.load(path)


def test_a_wrong_byte_never_changes_the_parameters(path):
    whole = (FIXTURES / "v1_linear.npz").read_bytes()
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 0x11
        path.write_bytes(damaged)
        try:
            loaded = jl.load(path)
        except ValueError as error:
            assert "model.npz" in str(error)
        else:
            assert_same_bits(loaded, counting_params(jl.Linear(), dtype=np.float64))


def test_a_flipped_bit_in_the_directory_loses_no_member(path):
    """The members themselves have checksums."""
    whole = (FIXTURES / "v1_binary.npz").read_bytes()
    for bit in range(8 * whole.index(b"PK\x01\x02"), 8 * len(whole)):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            metadata = jl.load_metadata(path)
        except ValueError:
            continue
        assert metadata["classes"].tolist() == ["no", "sí"]
        assert metadata["feature_names"] == ["age", "größe"]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: np.savez(file, coef=np.ones(2)), "not written by"),
        (lambda file: np.savez(file, jaxlogit_format="1"), "not written by"),
        (lambda file: np.save(file, np.ones(2)), "not an .npz"),
        (lambda file: pickle.dump({"coef": 1}, file), "not an .npz"),
        (lambda file: np.savez(file, jaxlogit_format=4, coef=[None]), "version 4.*Upgrade"),
    ],
)
def test_foreign_and_newer_files(path, write, message):
    with open(path, "wb") as file:
        write(file)
    for read in (jl.load, jl.load_metadata):
        with pytest.raises(ValueError, match=message):
            read(path)


def rewritten(path, **changes):
    with np.load(FIXTURES / "v1_binary.npz") as archive:
        np.savez_compressed(path, **(dict(archive) | changes))
    return path


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "tobit"},
        {"model": "softmax"},
        {"coef": np.array(["a", "b"])},
        {"coef": np.array([1.0, 2.0], object)},
        {"intercept": np.ones(3)},
        {"classes": [1, 2, 3]},
    ],
    ids=str,
)
def test_members_that_break_the_format(path, changes):
    with pytest.raises(ValueError, match="damaged"):
        jl.load(rewritten(path, **changes))


def test_byte_order_compression_and_unknown_members_are_accepted(path):
    params = counting_params()
    rewritten(path, coef=params.coef.astype(">f4"), note="from a later release")
    assert_same_bits(jl.load(path), params)


def test_an_unknown_object_member_is_ignored_and_not_unpickled(path, monkeypatch):
    rewritten(path, notes=np.array([{"by": "another program"}]))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README", "no array at all")
        archive.comment = b"a comment"
    for name in ("load", "loads"):
        monkeypatch.setattr(pickle, name, lambda *_, **__: pytest.fail("unpickled"))
    assert_same_bits(jl.load(path), counting_params())
    assert jl.load_metadata(path)["feature_names"] == ["age", "größe"]
