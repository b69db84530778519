"""Parameters on disk. docs/data.md specifies the format, which every later release must open."""

import math
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib import format as npy

from jaxlogit._src.aliases import AnyArray, Labels
from jaxlogit._src.execution.running import is_concrete
from jaxlogit._src.host.inputs import conversion, naming
from jaxlogit._src.host.inputs.labels import refuse_masked
from jaxlogit._src.numerics.arrays import native
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.models.cloglog import CLogLog
from jaxlogit._src.problem.models.conditional import Conditional
from jaxlogit._src.problem.models.logistic import Binary, Linear, Multiclass, OneVsAll, Softmax
from jaxlogit._src.problem.models.ordinal import Ordinal
from jaxlogit._src.problem.models.poisson import Poisson
from jaxlogit._src.problem.models.probit import Probit
from jaxlogit._src.problem.results import Names, Params, with_names

_VERSION_KEY = "jaxlogit_format"
# A file stores these words and no class names, so renaming a class cannot change the format.
_MODEL_NAMES: dict[Any, str] = {
    Binary: "binary",
    Linear: "linear",
    Softmax: "softmax",
    OneVsAll: "one_vs_all",
    Probit: "probit",
    CLogLog: "cloglog",
    Poisson: "poisson",
    Ordinal: "ordinal",
    Conditional: "conditional",
}
_VERSION = 3
_MAX_BYTES = 2**34
"""The most that a file's arrays may take: five times 1,000 resamples of a 1,000-class probe."""
_MULTILABEL = "multilabel"
_MEMBERS = ("model", "coef", "intercept", "classes", "feature_names", "has_offset")
# A ZIP archive ends in a record of 22 bytes, and a comment of less than 64 KiB.
_END_SIGNATURE, _END_SIZE, _MAX_COMMENT = b"PK\x05\x06", 22, 2**16
# zipfile and NumPy raise any of these for a damaged file, depending on which byte is wrong.
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def save(
    path: str | os.PathLike[str],
    params: Params,
    *,
    classes: Labels | None = None,
    feature_names: Labels | None = None,
) -> None:
    """Write `params`, batched or not, as one `.npz` archive at exactly `path`.

    The file appears whole or not at all, and holds no pickle.

    Args:
        path: No suffix is added, and a file that is there is replaced.
        params: Of any built-in model.
        classes: The label of each class, as `encode_labels` returns them. The default is
            `params.classes`.
        feature_names: The name of each column of X, such as `frame.columns`. The default is
            `params.feature_names`.

    >>> save("model.npz", Params.from_vector([-3.0, 1.5]), classes=["ham", "spam"])
    """
    checked, batch = conversion.parameters(params)
    feature_names = checked.feature_names if feature_names is None else feature_names
    if not is_concrete(params):
        raise TypeError("`params` is traced. Return it from the transformation, then save it.")
    refuse_masked(classes=classes, feature_names=feature_names)
    model = params.model
    name = _MODEL_NAMES.get(type(model))
    if name is None:
        placeholder = f"Softmax({model.logit_shape[0]})" if model.logit_shape else "Linear()"
        raise TypeError(
            f"{type(model).__name__} is your own model, and a file holds no code. Save "
            f"`dataclasses.replace(params, model={placeholder})`, and after `load`, put your model "
            "back in the same way."
        )
    name = _MULTILABEL if getattr(model, "multilabel", False) else name
    arrays = {
        _VERSION_KEY: np.array(_VERSION, np.int64),
        "model": np.array(name),
        "coef": _stored_floats(params.coef),
        "intercept": _stored_floats(params.intercept),
        "has_offset": np.array(bool(params.has_offset)),
    }
    if classes is None and checked.classes is not None:
        classes = _storable(checked.classes)
    if classes is not None:
        if not model._has_classes:
            raise ValueError(f"A {model} model has no classes. Leave `classes=None`.")
        arrays["classes"] = _stored_labels(classes, "classes", getattr(model, "k", 2))
        naming.check_order("classes", arrays["classes"], "params", checked.classes)
    if feature_names is not None:
        if isinstance(feature_names, str):
            raise TypeError("`feature_names` is one string. Pass a list, with a name a column.")
        names = [str(name) for name in cast(Any, feature_names)]
        d = arrays["coef"].shape[len(batch)]
        naming.check_order("feature_names", names, "params", checked.feature_names)
        arrays["feature_names"] = _stored_labels(names, "feature_names", d).astype(str)
    if (size := sum(array.nbytes for array in arrays.values())) > _MAX_BYTES:
        raise ValueError(
            f"`params` takes {size:,} bytes, and a file holds at most {_MAX_BYTES:,}. Save its "
            "lanes in several files."
        )
    _write_atomically(Path(os.path.realpath(path)), arrays)


def load(path: str | os.PathLike[str]) -> Params:
    """The `Params` that `save` wrote, bit for bit.

    The leaves are JAX arrays, except that float64 ones stay NumPy arrays unless x64 is enabled.

    Args:
        path: A file of any release. One that is damaged, foreign or newer raises `ValueError`.

    >>> save("model.npz", Params.from_vector([-3.0, 1.5]))
    >>> load("model.npz").coef.tolist()
    [1.5]
    """
    params, arrays = _read(path)
    features, classes = (_as_labels(arrays.get(key)) for key in ("feature_names", "classes"))
    names = Names(features, classes, bool(arrays.get("has_offset", False)))
    return with_names(jax.tree.map(_to_jax_if_exact, params), names)


def load_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The keywords given to `save`: `classes`, an array, and `feature_names`, a list.

    One that was not saved is None.

    Args:
        path: As in `load`.

    >>> save("model.npz", Params.from_vector([-3.0, 1.5]), feature_names=["dose"])
    >>> load_metadata("model.npz")["feature_names"]
    ['dose']
    """
    arrays = _read(path)[1]
    names = arrays["feature_names"].tolist() if "feature_names" in arrays else None
    return {"classes": arrays.get("classes"), "feature_names": names}


def _as_labels(array: np.ndarray | None) -> tuple[Hashable, ...] | None:
    """Convert labels to Python values. Dates stay NumPy's, because Python's would lose the unit."""
    if array is None:
        return None
    return tuple(array if array.dtype.kind in "Mm" else array.tolist())


def _is_numpy_float(array: np.ndarray) -> bool:
    return array.dtype in (np.float16, np.float32, np.float64)


def _stored_floats(leaf: AnyArray) -> np.ndarray:
    array = np.asarray(conversion.numeric(leaf, "params"))
    if _is_numpy_float(array):
        return array
    # The .npy format has no bfloat16 or float8, but float32 holds all their values.
    return array.astype(np.float32 if array.itemsize <= 2 else np.float64)


def _storable(labels: list[Hashable]) -> np.ndarray:
    """Convert a frame's labels to an array, or to text if a file cannot hold their type."""
    try:
        return _stored_labels(labels, "classes", len(labels))
    except (TypeError, ValueError):
        return np.array([str(label) for label in labels])


def _stored_labels(labels: Labels, name: str, count: int) -> np.ndarray:
    given = np.asarray(labels, object if isinstance(labels, list | tuple) else None)
    if given.shape != (count,):
        raise ValueError(f"`{name}` has shape {given.shape}, but `params` needs {count} of them.")
    stored = np.array(given.tolist()) if given.dtype.kind in "OT" else given
    # NumPy silently turns mixed types into text, which the comparison catches.
    if stored.dtype.kind not in "biufUSMm" or not (stored.astype(given.dtype) == given).all():
        raise TypeError(
            f"`{name}` must be all text, all numbers, all booleans or all NumPy dates, with none "
            "missing, to be stored without pickle. Convert each with `str`."
        )
    return stored


def _write_atomically(target: Path, arrays: dict[str, Any]) -> None:
    # A rename is atomic only within one file system, so the draft lies beside its target.
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            if target.is_file():
                shutil.copymode(target, draft)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from error
    finally:
        draft.unlink(missing_ok=True)


def _read(path: str | os.PathLike[str]) -> tuple[Params, dict[str, np.ndarray]]:
    shown = repr(os.fspath(path))
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_whole(file, archive)
                version = _version(_arrays(archive, [_VERSION_KEY]))
                arrays = _arrays(archive, _MEMBERS) if version in range(1, _VERSION + 1) else {}
        except _UNREADABLE as error:
            raise ValueError(
                f"{shown} is truncated, damaged or not an .npz archive ({error}). Copy it again, "
                "or write it anew with `jaxlogit.save`."
            ) from error
    if version is None:
        raise ValueError(
            f"{shown} was not written by `jaxlogit.save`: it has no format version. Read its "
            "arrays with `numpy.load`, and build `Params(coef, intercept)` from them."
        )
    if version > _VERSION:
        raise ValueError(
            f"{shown} has format version {version}, newer than the {_VERSION} that this release "
            "reads. Upgrade jaxlogit."
        )
    try:
        return _parameters(arrays), arrays
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"{shown} is damaged: it does not hold a model's parameters ({error!r}). Write it "
            "anew with `jaxlogit.save`."
        ) from error


def _check_whole(file: BinaryIO, archive: zipfile.ZipFile) -> None:
    # The extra megabyte leaves room for the members' headers.
    if (size := sum(member.file_size for member in archive.infolist())) > _MAX_BYTES + 2**20:
        raise ValueError(f"it claims {size:,} bytes, and the limit is {_MAX_BYTES:,}")
    # NumPy stops reading where an array's header says, which can be short of the checksum.
    if damaged := archive.testzip():
        raise ValueError(f"{damaged} fails its checksum")
    # The directory has no checksum, and one wrong length in it hides the entries that follow.
    # The end record counts them, which zipfile does not check.
    file.seek(max(file.seek(0, os.SEEK_END) - _END_SIZE - _MAX_COMMENT, 0))
    tail = file.read()
    end = tail.rindex(_END_SIGNATURE, 0, len(tail) - _END_SIZE + len(_END_SIGNATURE))
    listed, counted = len(archive.infolist()), int.from_bytes(tail[end + 10 : end + 12], "little")
    if listed != counted:
        raise ValueError(f"its directory lists {listed} of {counted} members")


def _arrays(archive: zipfile.ZipFile, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Read the arrays with these `names`, skipping any that the archive lacks."""
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    return {name: _array(archive, members[name]) for name in names if name in members}


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        # NumPy would allocate whatever size the header claims.
        is_first = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if math.prod(shape) * max(dtype.itemsize, 1) > member.file_size:
            raise ValueError(f"{member.filename} claims the shape {shape}, but is too short")
        file.seek(0)
        return native(npy.read_array(file, allow_pickle=False))


def _version(arrays: dict[str, np.ndarray]) -> int | None:
    version = arrays.get(_VERSION_KEY, np.array(None))
    return int(version) if version.shape == () and version.dtype.kind in "iu" else None


def _parameters(arrays: dict[str, Any]) -> Params:
    name, coef, intercept = str(arrays["model"]), arrays["coef"], arrays["intercept"]
    if not (_is_numpy_float(coef) and _is_numpy_float(intercept)):
        raise TypeError(f"the dtypes are {coef.dtype} and {intercept.dtype}")
    model: Model
    if name == _MULTILABEL:
        model = OneVsAll(coef.shape[-1], multilabel=True)
    else:
        kind = {word: kind for kind, word in _MODEL_NAMES.items()}[name]
        if kind is Ordinal:  # which has one cut fewer than classes
            model = Ordinal(intercept.shape[-1] + 1)
        else:
            model = kind(intercept.shape[-1]) if issubclass(kind, Multiclass) else kind()
    params = Params(coef, intercept, model)
    batch = conversion.parameters(params)[1]
    lengths = {
        "classes": (getattr(model, "k", 2),),
        "feature_names": (coef.shape[len(batch)],),
        "has_offset": (),
    }
    for key, shape in lengths.items():
        if key in arrays and arrays[key].shape != shape:
            raise ValueError(f"{key} has shape {arrays[key].shape}, not {shape}")
    return params


def _to_jax_if_exact(array: np.ndarray) -> AnyArray:
    return (
        jnp.asarray(array) if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype else array
    )
