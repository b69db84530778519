"""Refusing arguments that are valid alone but not supported together."""

from jax import Array

from jaxlogit._src.host.inputs import conversion, options
from jaxlogit._src.host.inputs.warn import offered
from jaxlogit._src.numerics.arrays import real
from jaxlogit._src.numerics.matrices.sharded import shard_count
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.models.base import Model, n_cuts
from jaxlogit._src.problem.penalties.base import Penalty
from jaxlogit._src.solving.solvers.base import Solver
from jaxlogit._src.solving.solvers.gradient_descent import GradientDescent
from jaxlogit._src.solving.solvers.optax_adapter import Optax, is_per_example

_MAX_FIRTH_FEATURES = 2048
"""Each evaluation of Firth's penalty factors and differentiates a square matrix of this side."""


def is_accepted(settings: Settings, inputs: Inputs, solver: Solver | None) -> bool:
    """Whether these arguments go together, so that a message may advise them."""
    try:
        check_combination(settings, inputs, solver)
    except (TypeError, ValueError):
        return False
    return True


def check_combination(settings: Settings, inputs: Inputs, solver: Solver | None) -> None:
    model, firth, penalty = settings.model, settings.firth, inputs.penalty
    smooth = inputs.l1 is None and inputs.lower is None and (penalty is None or penalty.smooth)
    if n_cuts(model) and not settings.intercept:
        raise ValueError(f"The cuts of {model} are its intercepts. Leave `fit_intercept=True`.")
    if n_cuts(model) and inputs.intercept_l2 is not None:
        raise ValueError(f"`intercept_l2` does not apply to the cuts of {model}. Leave it at 0.")
    if penalty is not None:
        _check_penalty(settings, inputs, penalty)
    if is_per_example(solver):
        _check_classes_alike(settings, inputs, "`per_example=True`", ", with new keys")
    if solver is not None:
        _check_solver(solver, model, inputs, smooth)
    if settings.unrolled and not isinstance(solver, GradientDescent | Optax):
        takes_one = is_accepted(settings, inputs, GradientDescent(1.0))
        other = ", or pass `solver=GradientDescent(rate)`" if takes_one else ""
        raise ValueError(
            "`derivative='unrolled'` follows the steps of gradient descent or of optax. Leave it "
            f"'implicit'{other}."
        )
    if not firth:
        return
    remedy = "Drop `firth`" + "".join(offered(l2=", and use `l2`")) + "."
    conversion.require_dense(inputs.X, "`firth=True`", remedy)
    if "firth" not in model._supports:
        raise ValueError(f"`firth=True` is for Binary() fits, not {model}. {remedy}")
    if not smooth or (isinstance(solver, Optax) and "rows" in solver.needs):
        raise ValueError(
            "`firth=True` does not combine with `l1`, `bounds` or minibatches. Use it without "
            "those, under `solver=None`."
        )
    if inputs.X.shape[1] > _MAX_FIRTH_FEATURES:
        raise ValueError(
            f"`firth=True` is limited to {_MAX_FIRTH_FEATURES:,} features, and `X` has "
            f"{inputs.X.shape[1]:,}. {remedy}"
        )


def _check_penalty(settings: Settings, inputs: Inputs, penalty: Penalty) -> None:
    name = type(penalty).__name__
    if settings.firth:
        raise ValueError("`firth=True` does not combine with `penalty`. Use it alone or with `l2`.")
    adds_l1 = inputs.l1 is not None and not penalty.follows_l1
    if not penalty.smooth and (adds_l1 or inputs.lower is not None):
        raise ValueError(
            f"{name} has a prox, which does not combine with `{'l1' if adds_l1 else 'bounds'}`: "
            "the prox of a sum does not follow from its parts'. Write one `Penalty` for both."
        )
    _check_classes_alike(settings, inputs, name)


def _check_classes_alike(settings: Settings, inputs: Inputs, name: str, how: str = "") -> None:
    may_vary = inputs.weights, inputs.l2, inputs.l1, inputs.lower, inputs.upper
    by_class = [a for a in may_vary if a is not None and a.ndim == 2]
    if settings.model._class_axis and (by_class or settings.balanced):
        raise ValueError(
            f"{name} ties the classes of {settings.model} together, so weights, `l2`, `l1` and "
            f"`bounds` cannot differ by class. Call `fit` on each class{how}."
        )


def _check_solver(solver: Solver, model: Model, inputs: Inputs, smooth: bool) -> None:
    X, remedy = inputs.X, "Use `solver=None`, `LBFGS()` or `NewtonCG()`."
    if "smooth" in solver.needs and not smooth:
        raise ValueError(
            f"{type(solver).__name__} needs a smooth objective, so it cannot take `l1` or "
            "`bounds`, or a penalty with a prox. Leave `solver=None`, which can."
        )
    lacks_rows = "rows" in solver.needs and "rows" not in model._supports
    lacks_rows |= solver.hessian == "qr" and not model._has_row_hessians
    if lacks_rows or (solver.has_learning_rate and "rates" not in model._supports):
        raise ValueError(f"{solver.name} cannot fit {model}. {remedy}")
    if "no penalty" in solver.needs and inputs.penalty is not None:
        raise ValueError(f"{solver.name} takes no `penalty`. {remedy}")
    if "dense X" in solver.needs:
        conversion.require_dense(X, solver.name, remedy)
    if "one device" in solver.needs and shard_count(X) > 1:
        raise ValueError(f"{solver.name} would gather a sharded `X` onto every device. {remedy}")


def check_per_example(standardize: bool, class_weight: object, tol: Array | None) -> Array:
    """Refuse options that let the data bypass the per-example transformation; return `tol=0`.

    The rows may affect such a fit only through that transformation, or any privacy that it provides
    would be lost.
    """
    stops_early = tol is not None and not options.is_known_zero(tol)
    for given, name, remedy in [
        (stops_early, "`tol` that is traced or above 0", "It runs exactly `max_iter` epochs."),
        (standardize, "`standardize`", "Scale the columns by figures that are public."),
        (class_weight is not None, "`class_weight`", "Pass `weights`, if those are public."),
    ]:
        if given:
            raise ValueError(
                f"`per_example=True` takes no {name}, through which the rows' "
                f"values would influence the parameters. {remedy}"
            )
    return real(0)
