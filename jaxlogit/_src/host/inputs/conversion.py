"""Converting users' arguments to arrays of a checked shape. Their values are checked later."""

from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit._src.aliases import AnyArray, Table
from jaxlogit._src.execution.alignment import aligned
from jaxlogit._src.execution.running import is_readable
from jaxlogit._src.host.inputs import frames, naming, rounding
from jaxlogit._src.host.inputs.frames import FOR_FEATURES, FOR_LABELS, FOR_STRENGTHS, Remedies
from jaxlogit._src.host.inputs.sparse_input import canonical, is_sparse, sparse_matrix
from jaxlogit._src.numerics.arrays import by_row, float_dtype, is_half, library_of, native
from jaxlogit._src.numerics.matrices.factors import FactorTable
from jaxlogit._src.numerics.matrices.sparse import SparseMatrix
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.models.logistic import Binary
from jaxlogit._src.problem.penalties.base import Penalty
from jaxlogit._src.problem.penalties.quadratic import Quadratic, SplitQuadratic
from jaxlogit._src.problem.results import Params, names_of, with_names

T = TypeVar("T")
CheckedMatrix: TypeAlias = AnyArray | SparseMatrix | FactorTable
"""An X as `matrix` returns it."""


def stored_cells(X: CheckedMatrix) -> AnyArray:
    """The real numbers that X stores. The codes of its factors are not among them."""
    if isinstance(X, SparseMatrix):
        return X.values
    return X.dense if isinstance(X, FactorTable) else X


def column_names(X: object) -> list[str] | None:
    labels = frames.column_labels(X)
    return None if labels is None else [str(label) for label in labels]


def numeric(
    given: object, name: str, may_miss: bool = False, remedies: Remedies | None = None
) -> Any:
    """Convert to a JAX or NumPy array of real numbers, keeping the dtype.

    A frame with a missing value is refused at once, unless `may_miss` is true. Callers set that
    when some rows may have zero weight, since those can hold anything.
    """
    value = frames.unwrap(given, name, may_miss, remedies)
    if isinstance(value, list | tuple) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)
    ):
        value = jnp.asarray(value)
    if np.ma.is_masked(value):
        value = value.astype(float).filled(np.nan)
    if not isinstance(value, jax.Array):
        try:
            value = native(np.asarray(value))
        except ValueError:
            raise ValueError(f"The rows of `{name}` differ in length: make them equal.") from None
        if value.dtype == object and not any(isinstance(cell, str) for cell in value.flat):
            with suppress(TypeError, ValueError):
                value = value.astype(np.float64)
    if value.dtype.kind in "biuf" or jnp.issubdtype(value.dtype, jnp.floating):
        return value
    is_text = value.dtype.kind == "U"
    remedy = frames.remedy_for("array of strings" if is_text else "not real numbers", remedies)
    raise TypeError(f"`{name}` must hold real numbers, but its dtype is {value.dtype}. {remedy}")


def floating(given: object, name: str, remedies: Remedies | None = None) -> Any:
    """Convert NumPy values straight to floats, so that 64-bit integers never wrap in JAX's 32."""
    value = numeric(given, name, remedies=remedies)
    if isinstance(value, jax.Array):
        return value
    with np.errstate(over="ignore"):
        return value if value.dtype == float_dtype() else aligned(value, float_dtype())


def matrix(X: object, *, features: int | None = None, weights: object = None) -> Any:
    """Convert X to `(rows, features)`. If `features` is given, a single row may be 1-D."""
    return centred_matrix(X, features, weights, centres=False).matrix


class Converted(NamedTuple):
    matrix: Any
    origin: np.ndarray | None
    """The means that were subtracted from the columns, if any."""
    exact: Any
    """The real columns before they were rounded: an array, SciPy's CSR, or None."""


def centred_matrix(X: object, features: int | None, weights: object, centres: bool) -> Converted:
    """Like `matrix`, but also returns how X was rounded.

    If `centres` is true, columns that would lose their variation in float32 are centred before they
    are rounded.
    """
    if isinstance(X, FactorTable):
        _check_width(X, features)
        if features is None:
            rounding.check_dense(X.dense, column_names(X))
        table = FactorTable(floating(X.dense, "X"), X.codes, X.levels, X.columns, X.index)
        return Converted(table, None, X.dense)
    dropping, origin = _if_dropping(weights), None
    given = exact = exact_matrix(X, features, dropping is not None)
    if isinstance(given, SparseMatrix):
        return Converted(given, None, None)
    if is_sparse(given):
        exact = canonical(given)
        return Converted(sparse_matrix(exact, to_be_fitted=features is None), None, exact)
    # `is_rounded` is tested first, because `_counted` may copy X.
    if features is None and rounding.is_rounded(given):
        origin = rounding.check_dense(_counted(given, dropping), column_names(X), centres)
    if origin is not None:
        with np.errstate(over="ignore"):
            rounded = np.empty(given.shape, np.float32)
            given = np.subtract(np.asarray(given), origin, out=rounded, dtype=np.float64)
    return Converted(given if is_half(given) else floating(given, "X"), origin, exact)


def _if_dropping(given: object) -> AnyArray | None:
    """The weights as an array if any of them may be 0, and otherwise None.

    A JAX array is returned unread, because reading it would wait for its computation.
    """
    if given is None:
        return None
    weights = numeric(given, "weights")
    return weights if isinstance(weights, jax.Array) or not weights.all() else None


def _counted(rows: object, dropping: AnyArray | None) -> Any:
    """Drop the rows of zero weight, if `rows` is a NumPy array and the weights can be read."""
    if not (isinstance(rows, np.ndarray) and dropping is not None and is_readable(dropping)):
        return rows
    counts = np.asarray(dropping) != 0
    return rows[by_row(counts)] if counts.ndim in (1, 2) and len(counts) == len(rows) else rows


def exact_matrix(X: object, features: int | None = None, may_miss: bool = False) -> Any:
    given: Any = X if is_sparse(X) else numeric(X, "X", may_miss, FOR_FEATURES)
    if features is not None and given.shape == (features,) and not is_sparse(given):
        return given
    if given.ndim == 1:
        raise ValueError(
            f"`X` must be (rows, features), but its shape is {given.shape}. Use "
            "`X.reshape(-1, 1)` for one feature, or `X.reshape(1, -1)` for one row."
        )
    if given.ndim != 2:
        raise ValueError(
            f"`X` must be (rows, features), but its shape is {given.shape}. Flatten each row "
            "with `X.reshape(len(X), -1)`, or map over data sets with `jax.vmap`."
        )
    _check_width(given, features)
    return given


def _check_width(X: Table, features: int | None) -> None:
    if features is not None and X.shape[1] != features:
        raise ValueError(
            f"`X` has {X.shape[1]} columns, but the parameters are for {features}. "
            "Pass the columns of the fit, in the same order, with none for the intercept."
        )


def require_dense(X: object, what: str, remedy: str) -> None:
    if is_sparse(X) or isinstance(X, FactorTable):
        kind = "sparse" if is_sparse(X) else "a `CategoricalMatrix`"
        raise TypeError(f"{what} needs a dense `X`, and this one is {kind}. {remedy}")


def per_row(value: object, name: str, n: int, *shapes: tuple[int, ...]) -> Any:
    return floating(with_rows(numeric(value, name), name, n, *shapes), name)


def exact_labels(y: object, n: int, classes: tuple[int, ...], may_miss: bool) -> Any:
    """`y` with a label or a row of labels for each row, in its own dtype."""
    array, hint = numeric(y, "y", may_miss, FOR_LABELS), ""
    if array.ndim == 2 and not classes:
        hint = " For several classes, pass `model=Softmax(k)` or `OneVsAll(k)`."
    return with_rows(array, "y", n, (), classes, hint=hint)


def exact_offset(offset: object, n: int, classes: tuple[int, ...], may_miss: bool = False) -> Any:
    """The offset with a value for each row, in its own dtype. A scalar applies to every row."""
    array = numeric(offset, "offset", may_miss)
    if array.ndim == 0:
        library = jnp if jax.export.is_symbolic_dim(n) else library_of(array)
        return library.full((n, *classes), array)
    return with_rows(array, "offset", n, classes)


def with_rows(array: AnyArray, name: str, n: int, *shapes: tuple[int, ...], hint: str = "") -> Any:
    """Check for `n` rows of one of `shapes`. One column counts as a vector."""
    if () in shapes and array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim and array.shape[0] != n:
        raise ValueError(f"`{name}` has {len(array)} rows, but `X` has {n}: give one for each row.")
    if array.ndim == 0 or array.shape[1:] not in shapes:
        wanted = " or ".join(str((n, *shape)) for shape in dict.fromkeys(shapes))
        raise ValueError(f"`{name}` must have shape {wanted}, not {array.shape}.{hint}")
    return array


def per_feature(
    value: object,
    name: str,
    d: int,
    classes: tuple[int, ...] = (),
    remedies: Remedies | None = None,
) -> Any:
    """Check for None, a scalar, a value for each feature, or one for each feature and class."""
    if value is None:
        return None
    array = floating(value, name, remedies)
    if array.shape not in ((), (d,), (d, *classes)):
        shapes = " or ".join(map(str, dict.fromkeys([(d,), (d, *classes)])))
        raise ValueError(
            f"`{name}` must be a scalar or one value a feature, shape {shapes}, not {array.shape}. "
            "To try several values, use `jaxlogit.path` or `jax.vmap`."
        )
    return array


def check_model(model: object) -> Model:
    if model is None:
        return Binary()
    if not isinstance(model, Model):
        raise TypeError(
            "`model` must be Binary(), Softmax(k), OneVsAll(k), Linear() or an instance of another "
            f"`jaxlogit.Model`, not {model!r}."
        )
    return model if model._is_built_in else with_arrays(model)


def with_arrays(instance: T) -> T:
    """Convert the traced fields of a model, a penalty or a solver to arrays of floats."""
    if type(instance) is Quadratic:
        return cast(T, _split(cast(Quadratic, instance)))
    return jax.tree.map(lambda leaf: floating(leaf, type(instance).__name__), instance)


def _split(penalty: Quadratic) -> SplitQuadratic:
    """A spline's penalty has eigenvalues below the rounding of float32, so all digits are kept."""
    exact = numeric(penalty.matrix, "Quadratic")
    matrix = floating(exact, "Quadratic")
    is_single = exact.dtype.itemsize <= 4
    resolution = np.asarray(np.finfo(np.float32 if is_single else np.float64).eps, float_dtype())
    if isinstance(exact, jax.Array):
        return SplitQuadratic(matrix, np.zeros(matrix.shape, float_dtype()), resolution)
    with np.errstate(invalid="ignore"):
        return SplitQuadratic(matrix, (exact - matrix).astype(matrix.dtype), resolution)


def gather(
    model: Model,
    X: object,
    matrix: CheckedMatrix,
    y: object,
    *,
    weights: object = None,
    offset: object = None,
    strata: object = None,
    l2: object = None,
    l1: object = None,
    bounds: object = None,
    penalty: Penalty | None = None,
    params: Params | None = None,
) -> Inputs:
    """Check and collect the arrays of one problem. `matrix` is the converted form of `X`.

    The labels of frames and series are checked against each other, and the names in `params`.
    """
    (n, d), classes, dropping = matrix.shape, model.logit_shape, _if_dropping(weights)
    own, may_miss = model._class_axis, dropping is not None
    if n == 0:
        raise ValueError("`X` has no rows: there is nothing to fit or score.")
    frames.check_rows_aligned(X=X, y=y, weights=weights, offset=offset, strata=strata)
    naming.check_per_class(names_of(params).classes, y=y, offset=offset, weights=weights)
    lower, upper = (None, None) if bounds is None else _sides(bounds)
    by_feature = {"l2": 0.0 if l2 is None else l2, "l1": l1, "bounds[0]": lower, "bounds[1]": upper}
    l2, l1, lower, upper = naming.in_order_of_features(X, params, by_feature)
    l2 = per_feature(l2, "l2", d, own, FOR_STRENGTHS)
    l1 = per_feature(l1, "l1", d, own, FOR_STRENGTHS)
    lower, upper = per_feature(lower, "bounds[0]", d, own), per_feature(upper, "bounds[1]", d, own)
    y = exact_labels(y, n, classes, may_miss)
    if offset is not None:
        offset = exact_offset(offset, n, classes, may_miss)
    rounding.check_rows(model, _counted(y, dropping), _counted(offset, dropping))
    weights = None if weights is None else per_row(weights, "weights", n, (), own)
    offset = None if offset is None else floating(offset, "offset")
    return Inputs(matrix, floating(y, "y"), weights, offset, l2, l1, lower, upper, penalty)


def _sides(bounds: object) -> tuple[object, object]:
    scipy_style = isinstance(bounds, list) and all(isinstance(side, tuple) for side in bounds)
    if not isinstance(bounds, tuple | list) or len(bounds) != 2 or scipy_style:
        raise TypeError(
            "`bounds` must be one pair `(lower, upper)`, not a pair for each feature. Each "
            "side is None, a scalar or one value a feature."
        )
    lower, upper = bounds
    return -np.inf if lower is None else lower, np.inf if upper is None else upper


def parameters(params: object, name: str = "params") -> tuple[Params, tuple[int, ...]]:
    """Check `params`, and return it with arrays as leaves, and the shape of its batch axes."""
    if not isinstance(params, Params):
        hint = "Pass `result.params`." if hasattr(params, "params") else "See `Params.from_vector`."
        raise TypeError(f"`{name}` must be a Params, not a {type(params).__name__}. {hint}")
    model = check_model(params.model)
    coef = floating(params.coef, f"{name}.coef")
    intercept = floating(params.intercept, f"{name}.intercept")
    classes = model.logit_shape
    depth = coef.ndim - 1 - len(classes)
    batch = coef.shape[: max(depth, 0)]
    if (
        depth < 0
        or coef.shape[depth + 1 :] != classes
        or intercept.shape != batch + model.intercept_shape
    ):
        raise ValueError(
            f"`{name}` has coef {coef.shape} and intercept {intercept.shape}, but {model} needs "
            + (f"(d, {classes[0]})" if classes else "(d,)")
            + f" and {model.intercept_shape}, after any batch axes that both share."
        )
    return with_names(Params(coef, intercept, model), naming.of_parameters(params, depth)), batch
