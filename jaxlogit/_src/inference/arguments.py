"""The host's checks of the arguments that only inference takes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit._src.api.labels import encode_labels
from jaxlogit._src.execution.running import is_concrete
from jaxlogit._src.host import conversion, frames, naming
from jaxlogit._src.host.options import MAX_DENSE_PARAMETERS
from jaxlogit._src.host.warn import warn
from jaxlogit._src.inference.sandwich import Errors
from jaxlogit._src.problem.inputs import Inputs

KINDS = ("model", "HC0", "HC1", "HC3")


def check_problem(model: Any, X: Any) -> None:
    conversion.require_dense(X, "Inference", "Convert it, as with `X.toarray()`.")
    if "inference" not in model.supports:
        remedy = "Use Softmax(k), or Binary() on `y == c` for each class c."
        raise ValueError(
            f"Inference supports Binary() and Softmax(k), not {model}. "
            + (remedy if model.logit_shape else "For least squares, use statsmodels' OLS.")
        )
    size = X.shape[1] * (model.n_classes - 1)
    if size > MAX_DENSE_PARAMETERS:
        raise ValueError(
            f"A covariance matrix is dense, and is limited to {MAX_DENSE_PARAMETERS:,} "
            f"coefficients; this problem has {size:,}. Use fewer columns, or `jaxlogit.bootstrap`."
        )


def errors(inputs: Inputs, kind: Any, clusters: Any, weight_kind: Any) -> Errors:
    if not isinstance(kind, str) or kind not in KINDS:
        raise ValueError(
            f"`kind` must be one of {KINDS}, not {kind!r}. For cluster-robust errors, pass "
            "`clusters`."
        )
    if not isinstance(weight_kind, str) or weight_kind not in ("frequency", "sampling"):
        raise ValueError(
            "`weight_kind` must be 'frequency' (counts of rows or trials) or 'sampling' (survey "
            f"or propensity weights), not {weight_kind!r}."
        )
    sampling = weight_kind == "sampling"
    if clusters is None:
        if kind != "model" and not sampling:
            _warn_of_groups(inputs)
        return Errors(None, "HC0" if sampling and kind == "model" else kind, sampling)
    if kind == "HC3":
        raise ValueError("`kind='HC3'` does not combine with `clusters`. Use 'HC1' or 'HC0'.")
    return Errors(_cluster_codes(clusters, inputs), "HC1" if kind == "model" else kind, sampling)


def _warn_of_groups(inputs: Inputs) -> None:
    if inputs.weights is not None and is_concrete(inputs.y, inputs.weights):
        y, weights = np.asarray(inputs.y), np.asarray(inputs.weights)
        if np.any((y != np.round(y)).T & (weights > 1) & np.isfinite(y).T):
            warn(
                "`y` holds fractions, and frequency weights count each row as that many copies "
                "of its fraction. If the weights are numbers of trials, these robust errors are "
                "too small: pass `weight_kind='sampling'`, which makes each group one observation.",
                UserWarning,
            )


def _cluster_codes(clusters: Any, inputs: Inputs) -> Any:
    n = len(inputs.y)
    if np.shape(clusters) not in ((n,), (n, 1)):
        raise ValueError(
            f"`clusters` must be one label for each of the {n} rows of `X`, but its shape is "
            f"{np.shape(clusters)}."
        )
    if isinstance(clusters, jax.core.Tracer):
        if not jnp.issubdtype(clusters.dtype, jnp.integer):
            raise TypeError(
                f"Under a transformation `clusters` must hold integers, not {clusters.dtype}. "
                "Number them first with `codes, _ = jaxlogit.encode_labels(clusters)`."
            )
        return jnp.unique(clusters.ravel(), return_inverse=True, size=n)[1]
    try:
        codes = encode_labels(clusters)[0]
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("`y`", "`clusters`")) from None
    weighted = inputs.weights is not None and is_concrete(inputs.weights)
    if len(np.unique(codes[np.asarray(inputs.weights) > 0] if weighted else codes)) == 1:
        raise ValueError(
            "`clusters` has one cluster only, which says nothing of the variation between "
            "clusters. Cluster by a finer label, or leave `clusters=None`."
        )
    return codes


def warn_of_few_clusters(n_clusters: Any, n_params: Any) -> None:
    """The clusters' scores sum to zero, so they span one direction fewer than their number."""
    if (
        n_clusters is not None
        and is_concrete(n_clusters, n_params)
        and int(n_clusters) <= int(n_params)
    ):
        warn(
            f"There are only {n_clusters} clusters for {n_params} parameters, so the covariance "
            "is singular and the standard errors may be far too small. Cluster by a finer label, "
            "or use fewer columns.",
            UserWarning,
        )


def feature_names(names: Any, X: Any, d: int) -> list[str] | None:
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


def terms(names: list[str] | None, d: int, intercept: bool) -> tuple[str, ...]:
    return ("intercept",) * intercept + tuple(names or (f"x{index}" for index in range(d)))


def level(value: Any) -> Any:
    scalar = conversion.floating(value, "level")
    if scalar.ndim or (is_concrete(scalar) and not 0 < np.asarray(scalar) < 1):
        raise ValueError(f"`level` must be one number between 0 and 1, such as 0.95, not {value}.")
    return scalar
