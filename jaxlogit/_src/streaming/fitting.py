"""`fit_stream`: the host's checks around a search that reads the data once a step."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit._src.api.fitting import prepare, report
from jaxlogit._src.basics.models import Linear, Model
from jaxlogit._src.basics.types import Params, Result
from jaxlogit._src.host import conversion, diagnosis, frames
from jaxlogit._src.host.progress import new_bar
from jaxlogit._src.host.reporting import is_concrete
from jaxlogit._src.problem.inputs import floats
from jaxlogit._src.streaming.solving import solve_stream
from jaxlogit._src.streaming.source import Source
from jaxlogit._src.streaming.survey import survey


def fit_stream(
    chunks: Callable[[], Iterable[Any]],
    *,
    model: Model | None = None,
    l2: Any = 0.0,
    fit_intercept: bool = True,
    standardize: bool = False,
    init: Params | None = None,
    tol: Any = None,
    max_iter: int | None = None,
    history: bool | Callable[[Params], Any] = False,
    progress: bool = False,
) -> Result:
    """`fit`, for data that is read in chunks: the same optimum, in memory that does not grow.

    It is a loop on the host, so it does not compose with `jit`, `vmap` or `grad`. It raises on bad
    input and warns if the problem was not solved.

    Args:
        chunks: A function that yields `(X, y)` or `(X, y, weights)`, with a dense `X`. It is
            called once a pass and must give the same rows each time, in any order and cut anywhere.
        model, l2, fit_intercept, standardize, init, tol, max_iter, history: As in `fit`.
        progress: Show a bar over the rows of each pass, which needs tqdm.

    >>> def chunks():
    ...     yield [[0.0], [0.0], [1.0]], [0, 0, 0]
    ...     yield [[0.0], [1.0]], [1, 1]
    >>> result = fit_stream(chunks)
    >>> bool(result.converged), round(float(result.params.coef[0]), 3)
    (True, 0.693)
    """
    # Under `jit`, even a sum of constants is traced.
    if not is_concrete(l2, init, tol, jnp.add(0, 0)):
        raise TypeError(
            "`fit_stream` reads data on the host, so it cannot run under `jit`, `vmap` or `grad`. "
            "Call it in a Python loop, or use `fit`."
        )
    model = conversion.check_model(model)
    with new_bar(None, "row") if progress else nullcontext() as bar:
        source = Source(chunks, model, bar)
        first_pass = source.with_originals()
        first = next(first_pass, None)
        if first is None:
            raise ValueError(
                "`chunks()` gave no rows of positive weight: there is nothing to fit. If it "
                "returns an iterator that has been used up, make a new one on each call."
            )

        def with_names(X: np.ndarray) -> np.ndarray:
            return X if source.names is None else frames.labelled(X, source.names)

        # A wrong argument is refused on one row, before a pass that may take hours.
        row = first[0].take([0])
        settings, inputs, controls = prepare(
            with_names(row.X),
            row.y,
            model=model,
            l2=l2,
            fit_intercept=fit_intercept,
            standardize=standardize,
            init=init,
            tol=tol,
            max_iter=max_iter,
            history=history,
        )
        diagnosis.check_values(model, inputs)

        found = survey(chain([first], first_pass), model, settings.standardize)
        del first
        sample = found.sample._replace(X=np.asarray(conversion.matrix(with_names(found.sample.X))))
        found = found._replace(sample=sample)
        if settings.intercept and not isinstance(model, Linear):
            diagnosis.check_two_classes(model, found.labels)

        def tick(_: jax.Array, loss: jax.Array) -> None:
            if bar is not None:
                bar.set_postfix(loss=float(loss))

        controls = controls._replace(init=floats(controls.init))
        with jax.disable_jit():
            result, clues = solve_stream(settings, source, found, inputs.l2, controls, tick)
    if not result.converged:
        report(
            settings, found.labels._replace(X=found.ranges), controls, result, clues, source.names
        )
    return result
