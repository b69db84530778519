"""Each way of fitting gives its fits, with the weights and the penalty of each."""

import warnings
from collections import Counter
from functools import cache
from unittest import mock

import jax
import numpy as np
import scipy.sparse

import jaxlogit as jl
from fuzz.cases import draw
from fuzz.judge import judge

MODES = "never", "always"
_FOLDS = _RESAMPLES = 4


def _weights(case):
    return np.ones(len(case.y), np.float32) if case.weights is None else case.weights


def _fit(case, X=None):
    options = case.options(case.strengths[0])
    result = jl.fit(
        case.X if X is None else X, case.y, model=case.model, weights=case.weights, **options
    )
    return [(result, case.weights, case.strengths[0])]


def _sparse(case):
    # A table this small would be filled in.
    with mock.patch("jaxlogit._src.execution.plan.fills_in", return_value=False):
        return _fit(case, scipy.sparse.csr_array(case.X))


def _stream(case):
    parts = [np.array_split(a, 3) for a in (case.X, case.y, _weights(case))]
    options = case.options(case.strengths[0])
    result = jl.fit_stream(lambda: zip(*parts, strict=True), model=case.model, **options)
    return [(result, case.weights, case.strengths[0])]


def _path(case):
    options = case.options(case.strengths)
    fits = _in_numpy(jl.path(case.X, case.y, model=case.model, weights=case.weights, **options))
    return [(fits[i], case.weights, strength) for i, strength in enumerate(case.strengths)]


def _folds(case):
    units = np.arange(len(case.y)) if case.strata is None else case.strata
    folds, grid = units % _FOLDS, case.strengths[:2]
    options = {"model": case.model, "weights": case.weights, **case.options(grid)}
    fits = _in_numpy(jl.cross_validate(case.X, case.y, folds=folds, **options).fits)
    return [
        (fits[i, fold], _weights(case) * (folds != fold), strength)
        for i, strength in enumerate(grid)
        for fold in range(_FOLDS)
    ]


def _bootstrap(case):
    key, strength = jax.random.key(case.seed), case.strengths[0]
    options = {"model": case.model, "weights": case.weights, **case.options(strength)}
    options |= {"n_resamples": _RESAMPLES, "weight_kind": "sampling"}
    fits = _in_numpy(jl.bootstrap(key, case.X, case.y, **options))
    counts = np.asarray(
        jl.bootstrap_weights(key, len(case.y), n_resamples=_RESAMPLES, clusters=case.strata)
    )
    return [(fits[i], _weights(case) * row, strength) for i, row in enumerate(counts)]


@cache
def _mapped(model, bounds, strata):
    def one(X, y, weights, penalties):
        return jl.fit(X, y, model=model, weights=weights, bounds=bounds, strata=strata, **penalties)

    return jax.jit(jax.vmap(one, (None, None, None, 0)))


def _vmap(case):
    options = case.options(case.strengths)
    strata = tuple(options.pop("strata", ())) or None
    fit = _mapped(case.model, options.pop("bounds", None), strata)
    if "penalty" in options:
        options["penalty"] = jax.tree.map(lambda *leaves: np.stack(leaves), *options["penalty"])
    fits = _in_numpy(fit(case.X, case.y, _weights(case), options))
    return [(fits[i], case.weights, strength) for i, strength in enumerate(case.strengths)]


def _in_numpy(fits):
    return jax.tree.map(np.asarray, fits)


_WAYS = {
    "fit": _fit, "sparse": _sparse, "stream": _stream, "path": _path, "folds": _folds,
    "bootstrap": _bootstrap, "vmap": _vmap,
}  # fmt: skip


def fits_of(case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _WAYS[case.way](case)


def _outcome(case, result, weights, strength):
    options = {"weights": weights, **case.options(strength, exact=True)}
    found = judge(result, case.model, case.X, case.y, **options)
    if found == "false" and case.X.dtype != result.loss.dtype:
        # Beside huge coefficients, the rounded X that was fitted is another problem.
        return judge(result, case.model, case.X.astype(result.loss.dtype), case.y, **options)
    return found


def outcomes(case):
    with jax.enable_x64(case.x64):
        return [_outcome(case, *fit) for fit in fits_of(case)]


def tally_seed(modes, seed):
    """The outcomes of a plain call under each mode, or else those of the traced one."""
    case, found = draw(seed), {}
    if case.way == "vmap":
        return case, {"jit": Counter(outcomes(case))}
    for mode in modes:
        with jl.compile_mode(mode):
            found[mode] = Counter(outcomes(case))
    return case, found
