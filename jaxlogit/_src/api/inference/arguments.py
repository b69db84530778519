"""Checks of the arguments that only inference takes, and its warnings."""

from collections.abc import Iterable, Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.aliases import ErrorKind, Features, Labels, Numbers, Table, WeightKind
from jaxlogit._src.api.inference.sandwich import Errors
from jaxlogit._src.api.sweeps.resampling import checked_weight_kind
from jaxlogit._src.execution.running import is_concrete, is_readable, primals
from jaxlogit._src.host.inputs import conversion, frames, naming
from jaxlogit._src.host.inputs.labels import group_numbers
from jaxlogit._src.host.inputs.options import MAX_DENSE_PARAMETERS
from jaxlogit._src.host.inputs.strata import cuts_a_stratum
from jaxlogit._src.host.inputs.warn import warn
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.models.conditional import Conditional
from jaxlogit._src.problem.results import ConvergenceWarning, Status

KINDS = get_args(ErrorKind)

_MAX_SCORES = 2**29
"""The most scores, one for each row and column, that are formed: two gigabytes in float32."""


def check_problem(model: Model, X: Table) -> None:
    if "inference" not in model._supports or model._has_own_logits:
        remedy = "Use Softmax(k), or Binary() on `y == c` for each class c."
        raise ValueError(
            f"Inference does not support {model}. "
            + (remedy if model.logit_shape else "For least squares, use statsmodels' OLS.")
        )
    check_size(model, X)
    if isinstance(model, Conditional):
        check_cells(X, "Inference with `strata` holds a number")


def check_size(model: Model, X: Table) -> None:
    size = X.shape[1] * len(model._identified_logits)
    if size > MAX_DENSE_PARAMETERS:
        raise ValueError(
            f"A covariance matrix is dense, and is limited to {MAX_DENSE_PARAMETERS:,} "
            f"coefficients; this problem has {size:,}. Use fewer columns, or `jaxlogit.bootstrap`."
        )


def check_cells(X: Table, what: str) -> None:
    cells = X.shape[0] * X.shape[1]
    if not isinstance(X, np.ndarray | jax.Array) and cells > _MAX_SCORES:
        raise ValueError(
            f"{what} for each row and column, which for a sparse or categorical `X` is limited to "
            f"{_MAX_SCORES:,}; this has {cells:,}. Use `jaxlogit.bootstrap`."
        )


def require_rows(model: Model, what: str, remedy: str) -> None:
    if "rows" not in model._supports:
        raise ValueError(f"{what} is not available for {model}. {remedy}")


def errors(
    model: Model,
    inputs: Inputs,
    kind: ErrorKind,
    clusters: Labels | tuple[Labels, Labels] | None,
    weight_kind: WeightKind | None,
) -> Errors:
    """Check the options for standard errors, and number the clusters."""
    if not isinstance(kind, str) or kind not in KINDS:
        raise ValueError(
            f"`kind` must be one of {KINDS}, not {kind!r}. For cluster-robust errors, pass "
            "`clusters`."
        )
    sampling = checked_weight_kind(weight_kind) == "sampling"
    if kind == "HC3":
        require_rows(model, "`kind='HC3'`", "Use 'HC1'.")
    robust, undefined = kind != "model" or clusters is not None, None
    if robust and weight_kind is None and inputs.weights is not None:
        undefined = _is_ambiguous(inputs)
    if clusters is None:
        return Errors(None, "HC0" if sampling and kind == "model" else kind, sampling, undefined)
    if kind == "HC3":
        raise ValueError("`kind='HC3'` does not combine with `clusters`. Use 'HC1' or 'HC0'.")
    ways = [_cluster_codes(way, inputs) for way in _ways(clusters, len(inputs.y))]
    library = np if is_concrete(ways) else jnp
    if len(ways) == 2:
        size = {} if library is np else {"size": len(inputs.y)}
        pairs = library.unique(library.stack(ways, 1), return_inverse=True, axis=0, **size)[1]
        ways.append(pairs.ravel().astype(np.int32))
    if (cut := cuts_a_stratum(model, ways[-1], inputs.weights, "clusters")) is not None:
        undefined = cut if undefined is None else undefined | cut
    check_cells(inputs.X, "Clustered errors hold a score")
    return Errors(library.stack(ways), "HC1" if kind == "model" else kind, sampling, undefined)


def _ways(clusters: Any, n: int) -> list[Any]:
    """Split `clusters` into one or two vectors. Two may come as a pair or as two columns."""
    if isinstance(clusters, tuple | list) and len(clusters) == 2 and np.shape(clusters[0]) == (n,):
        frames.check_rows_aligned(**{f"clusters[{i}]": way for i, way in enumerate(clusters)})
        return list(clusters)
    if np.shape(clusters) != (n, 2):
        return [clusters]
    if frames.column_labels(clusters):
        return [clusters[name] for name in clusters.columns]
    return list((np.asarray(clusters) if isinstance(clusters, list) else clusters).T)


def is_profile(intervals: str, errors: Errors) -> bool:
    if intervals not in ("wald", "profile"):
        raise ValueError(f"`intervals` must be 'wald' or 'profile', not {intervals!r}.")
    if intervals == "profile" and errors.kind != "model":
        raise ValueError(
            "`intervals='profile'` trusts the likelihood, so it does not combine with robust "
            "errors, `clusters` or sampling weights. Use one or the other."
        )
    return intervals == "profile"


def profiled_columns(
    profiled: object, profiles: bool, names: Sequence[str], X: Features
) -> np.ndarray | None:
    """The sorted positions of the columns that `profiled` names or numbers; None for every row."""
    if profiled is None:
        return None
    if not profiles:
        raise ValueError("`profiled` picks the columns for `intervals='profile'`. Pass that too.")
    if not is_concrete(profiled):
        raise TypeError(
            "`profiled` labels the table, so it cannot be traced. Put the column in a fixed place."
        )
    is_several = isinstance(profiled, Iterable) and getattr(profiled, "ndim", 1) > 0
    given = list(profiled) if is_several and not isinstance(profiled, str) else [profiled]  # type: ignore[call-overload]
    if not given:
        raise ValueError("`profiled` is empty. Name a column, or leave `intervals='wald'`.")
    labels = frames.column_labels(X) or ()
    return np.unique([_position(column, names, labels) for column in given]).astype(np.int32)


def _position(column: Any, names: Sequence[str], labels: frames.Labels) -> int:
    is_number = np.ndim(column) == 0 and np.asarray(column).dtype.kind in "iu"
    if is_number and int(column) in labels and labels.index(int(column)) != column:
        raise ValueError(
            f"In `profiled`, {column} is a position, but also the label of another column of `X`. "
            f"Pass names as text, such as '{column}'."
        )
    if is_number and 0 <= column < len(names):
        return int(column)
    if not is_number and names.count(str(column)) == 1:
        return names.index(str(column))
    raise ValueError(
        f"`profiled` holds {column!r:.60}, which is not one column of `X`. Give numbers from 0 to "
        f"{len(names) - 1}, or names that occur once among {list(names[:8])}"
        f"{' and the rest' if len(names) > 8 else ''}."
    )


def _is_ambiguous(inputs: Inputs) -> Array | None:
    """Check whether weights on a fractional `y` could mean either trials or repeats of the row.

    Concrete data raises if they could, and gives None if not. Traced data gives a flag.
    """
    y, weights = primals((inputs.y, inputs.weights))
    if known := is_readable(y, weights):
        y, weights = np.asarray(y), np.asarray(weights)
    counted = weights > 0
    ambiguous = ((y.round() < y) | (y.round() > y)).T & counted
    ambiguous = ambiguous.any() & (counted & (weights != 1)).any()
    if known and ambiguous:
        raise ValueError(
            "Robust errors of a fractional `y` with `weights` have two meanings, so they need "
            "`weight_kind`. Pass 'sampling' if each row is one observation, such as a share of "
            "trials or a rate; or 'frequency' if it stands for that many rows with the same `y`. "
            "To make each trial an observation, give successes and failures a row each."
        )
    return None if known else ambiguous


def _cluster_codes(clusters: Any, inputs: Inputs) -> Any:
    n = len(inputs.y)
    if np.shape(clusters) not in ((n,), (n, 1)):
        raise ValueError(
            f"`clusters` must be one label for each of the {n} rows of `X`, or two, but its shape "
            f"is {np.shape(clusters)}."
        )
    if isinstance(clusters, jax.core.Tracer):
        if not jnp.issubdtype(clusters.dtype, jnp.integer):
            raise TypeError(
                f"Under a transformation `clusters` must hold integers, not {clusters.dtype}. "
                "Number them first with `codes, _ = jaxlogit.encode_labels(clusters)`."
            )
        return group_numbers(clusters.ravel(), "clusters", n)[0]
    codes = group_numbers(clusters, "clusters", n)[0]
    weighted = inputs.weights is not None and is_concrete(inputs.weights)
    if len(np.unique(codes[np.asarray(inputs.weights) > 0] if weighted else codes)) == 1:
        raise ValueError(
            "`clusters` has one cluster only, which says nothing of the variation between "
            "clusters. Cluster by a finer label, or leave `clusters=None`."
        )
    return codes


def warn_of_few_clusters(n_clusters: Array | None, n_params: Array) -> None:
    """The clusters' scores sum to zero, so they span one direction fewer than their number."""
    if n_clusters is None or not is_concrete(n_clusters, n_params):
        return
    if int(n_clusters) <= int(n_params):
        warn(
            f"There are only {n_clusters} clusters for {n_params} parameters, so the covariance "
            "is singular and the standard errors may be far too small. Cluster by a finer label, "
            "or use fewer columns.",
            UserWarning,
        )


def warn_of_gaps(table: dict[str, Any], errors: Errors) -> None:
    """Warn of any NaN in the table that neither aliasing nor separation explains."""
    status, se = table["result"].status, table["se"]
    if not is_readable(se, table["lower"]) or int(status) > Status.CONVERGED:
        return
    unexplained = ~np.asarray(table["aliased"]) & ~np.asarray(table["separated"])
    if errors.two_way and np.isnan(se)[unexplained].any():
        warn(
            "A two-way clustered variance is negative, so its standard error is NaN. That happens "
            "with few clusters: use the way that has fewer, alone.",
            UserWarning,
        )
    ends = np.isnan(table["lower"]) | np.isnan(table["upper"]) | np.isnan(table["p"])
    if errors.kind == "model" and ends[unexplained & np.isfinite(se)].any():
        warn("A profile of the likelihood could not be followed, and is NaN.", ConvergenceWarning)


def feature_names(names: Sequence[str] | None, X: Features, d: int) -> list[str] | None:
    if names is None:
        return conversion.column_names(X)
    listed = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(listed) != d:
        raise ValueError(
            f"`names` has {len(listed)} entries, but `X` has {d} columns. Give one for each "
            "column, and none for the intercept."
        )
    naming.check_order("names", listed, "X", frames.column_labels(X))
    return listed


def terms(names: list[str] | None, d: int, intercept: bool, cuts: int = 0) -> tuple[str, ...]:
    """The names of the table's rows: the intercept or the ordinal cuts, then the features."""
    features = tuple(names or (f"x{index}" for index in range(d)))
    if cuts:
        return *(f"cut {j}|{j + 1}" for j in range(cuts)), *features
    return ("intercept", *features) if intercept else features


def level(value: Numbers) -> Array:
    scalar = conversion.floating(value, "level")
    if scalar.ndim or (is_concrete(scalar) and not 0 < np.asarray(scalar) < 1):
        raise ValueError(f"`level` must be one number between 0 and 1, such as 0.95, not {value}.")
    return scalar
