"""`fit_stream`: a first pass that checks the data, and then the solver of `fit`."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain

import numpy as np

from jaxlogit._src.aliases import Bounds, Numbers, PyTree, Reduction
from jaxlogit._src.api.fitting import prepare, report
from jaxlogit._src.api.streaming.blocks import reading
from jaxlogit._src.api.streaming.objective import Stream
from jaxlogit._src.api.streaming.source import Source
from jaxlogit._src.api.streaming.statistics import gather_statistics
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.execution.running import is_plain, launched, on_device
from jaxlogit._src.host.inputs import conversion, frames, naming, rounding
from jaxlogit._src.host.inputs.cancellation import check_differences
from jaxlogit._src.host.inputs.jobs import Job
from jaxlogit._src.host.inputs.sparse_input import is_sparse, sparse_matrix
from jaxlogit._src.host.inputs.warn import offering
from jaxlogit._src.host.reports import diagnosis
from jaxlogit._src.host.reports.progress import new_bar, show_loss
from jaxlogit._src.problem.inputs import Inputs, Settings, floats
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.penalties.base import Penalty
from jaxlogit._src.problem.results import Params, Result
from jaxlogit._src.solving.stages.solving import Causes, Controls, solve


@offering("l2", "tol", "x64")
def fit_stream(
    chunks: Callable[[], Iterable[Sequence[Numbers | None]]],
    *,
    model: Model | None = None,
    l2: Numbers = 0.0,
    l1: Numbers | None = None,
    penalty: Penalty | None = None,
    reduction: Reduction = "mean",
    fit_intercept: bool = True,
    standardize: bool = False,
    bounds: Bounds | None = None,
    init: Params | None = None,
    tol: Numbers | None = None,
    max_iter: int | None = None,
    history: bool | Callable[[Params], PyTree] = False,
    progress: bool = False,
) -> Result:
    """`fit`, for data that is read in chunks: the same optimum, in memory that does not grow.

    It is a loop on the host, so it does not compose with `jit`, `vmap` or `grad`. It raises on bad
    input and warns if the problem was not solved.

    Args:
        chunks: A function that yields `(X, y)`, `(X, y, weights)` or `(X, y, weights, offset)`,
            where `X` is always dense or always sparse, and `weights` may be None. It is called
            once a pass and must give the same rows each time, in any order and cut anywhere.
        model, l2, l1, penalty, reduction, fit_intercept, standardize, bounds: As in `fit`.
        init, tol, max_iter, history: As in `fit`.
        progress: Show a bar over the rows of each pass, which needs tqdm.

    >>> def chunks():
    ...     yield [[0.0], [0.0], [1.0]], [0, 0, 0]
    ...     yield [[0.0], [1.0]], [1, 1]
    >>> result = fit_stream(chunks)
    >>> bool(result.converged), round(float(result.params.coef[0]), 3)
    (True, 0.693)
    """
    if not is_plain(model, l2, l1, penalty, bounds, init, tol):
        raise TypeError(
            "`fit_stream` reads data on the host, so it cannot run under `jit`, `vmap` or `grad`. "
            "Call it in a Python loop, or use `fit`."
        )
    model = conversion.check_model(model)
    if model._has_own_logits:
        raise ValueError(
            f"`fit_stream` cannot fit {model}, a loss of your own with several logits. Use `fit`."
        )
    with new_bar(None, "row") if progress else nullcontext() as bar, np.errstate(all="ignore"):
        source = Source(chunks, model, bar)
        first_pass = source.with_originals()
        first = next(first_pass, None)
        if first is None:
            raise ValueError(
                "`chunks()` gave no rows of positive weight: there is nothing to fit. If it "
                "returns an iterator that has been used up, make a new one on each call."
            )

        # The arguments are checked on one row, so that an error need not wait hours for a pass.
        row = first[0].take([0])
        settings, inputs, controls = prepare(
            frames.labelled(row.X, source.labels.features),
            frames.labelled(row.y, source.labels.classes),
            model=model, l2=l2, l1=l1, penalty=penalty, reduction=reduction,
            fit_intercept=fit_intercept, standardize=standardize, bounds=bounds, init=init,
            tol=tol, max_iter=max_iter, history=history,
        )  # fmt: skip
        diagnosis.check_values(model, inputs)

        found = gather_statistics(chain([first], first_pass), model, settings.standardize)
        del first
        sample = found.sample
        if is_sparse(sample.X):
            rounding.check_sparse(sample.X)
        else:
            rounding.check_dense(sample.X, source.names)
        rounding.check_rows(model, sample.y, sample.offset)
        in_sample = inputs._replace(y=sample.y, weights=None, offset=sample.offset, origin=None)
        weight = float(found.summary.weight)
        divisor = weight if settings.summed else 1.0
        check_differences(sample.X, model, in_sample, settings.standardize, source.names, divisor)
        found = found._replace(sample=sample.rounded())
        # Errors and warnings need only each class's total weight, so one row stands for a class.
        shares = model._class_shares(found.summary.labels)
        by_class = Inputs(found.ranges, np.arange(len(shares)), shares, None, 0.0)
        if settings.intercept:
            diagnosis.check_two_classes(model, by_class)

        settings = Job.of(settings, inputs, controls, pads=False).settings
        stream = Stream.of(settings, inputs, found, source.n_rows)
        tick = None if bar is None else partial(show_loss, bar)
        with reading(lambda: stream.blocks.of(source, weight)):
            arguments = settings, inputs._replace(X=None), controls, stream, Static(tick)
            result, causes = on_device(launched(_solve, arguments, None), None)
    rows = inputs._replace(**found.sample._asdict())
    rows = rows._replace(X=sparse_matrix(rows.X)) if is_sparse(rows.X) else rows
    report(settings, by_class, controls, result, causes, source.names, rows)
    return naming.attach(result, source.labels._replace(has_offset=row.offset is not None))


def _solve(
    settings: Settings, given: Inputs, controls: Controls, stream: Stream, tick: Static
) -> tuple[Result, Causes]:
    return solve(settings, stream.objective(settings, floats(given)), controls, tick.value)
