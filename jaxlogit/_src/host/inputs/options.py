"""Checks of the options that control a solver, which `fit` and `minimize` share."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeGuard

import jax
import numpy as np

from jaxlogit._src.aliases import PyTree, Transformation
from jaxlogit._src.execution.running import is_concrete, is_readable
from jaxlogit._src.host.inputs.conversion import floating, with_arrays
from jaxlogit._src.host.inputs.frames import Labels, row_index
from jaxlogit._src.host.inputs.naming import GivenNames
from jaxlogit._src.host.inputs.user_defined import require
from jaxlogit._src.problem.results import Names, Result
from jaxlogit._src.solving.solvers.base import Solver
from jaxlogit._src.solving.solvers.gradient_descent import GradientDescent
from jaxlogit._src.solving.solvers.optax_adapter import Optax, is_per_example

MAX_DENSE_PARAMETERS = 8192
"""A square matrix of this side takes 256 MiB in float32, and a factorization holds several."""
_DEFAULT_MAX_ITER = 2000
"""This is only a safeguard: the default solver needs tens of steps, and stalls long before it."""
_MOST_STEPS = 2**31 - 2
"""Steps are counted in 32 bits, and no fit comes near that."""


def count(value: Any, name: str, least: int) -> int:
    """Check for a static integer that is at least `least`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"`{name}` must be a Python integer, not {value!r}. It shapes the program, so under "
            "`jit` make it a static argument."
        ) from None
    if number < least:
        raise ValueError(f"`{name}` must be at least {least}, not {number}.")
    return number


def amount(value: object, name: str) -> Any:
    """Check for a finite scalar that is zero or more. A traced one has only its shape checked."""
    scalar = floating(value, name)
    if scalar.ndim:
        raise ValueError(f"`{name}` must be a scalar. To try several values, use `jax.vmap`.")
    if is_concrete(scalar) and not 0 <= np.asarray(scalar) < np.inf:
        raise ValueError(f"`{name}` is {scalar}. Use a finite value that is zero or more.")
    return scalar


def is_known_zero(scalar: object) -> bool:
    return is_readable(scalar) and bool(np.asarray(scalar) == 0)


def is_known_positive(values: object) -> bool:
    return is_readable(values) and bool((np.asarray(values) > 0).all())


def all_rows_count(weights: object) -> bool:
    return weights is None or is_known_positive(weights)


def intercept_penalty(value: object) -> Any:
    """The strength `intercept_l2`, or None if it is known to be 0.

    Only an unpenalized intercept can absorb a shift of the columns, so callers need to know.
    """
    strength = amount(value, "intercept_l2")
    return None if is_known_zero(strength) else strength


def _is_transformation(value: object) -> TypeGuard[Transformation]:
    return hasattr(value, "init") and hasattr(value, "update")


def refuse_per_example(solver: object) -> None:
    if is_per_example(solver):
        raise ValueError(
            "Only `jaxlogit.fit` takes a solver with `per_example=True`. This call would read the "
            "rows outside the clipping, or share one draw of noise among fits. Call `fit`, on "
            "columns that are coded by public figures, and with new keys for each fit."
        )


def as_solver(solver: object, takes_per_example: bool = False) -> Solver | None:
    if not takes_per_example:
        refuse_per_example(solver)
    if solver is None:
        return None
    if _is_transformation(solver):
        return Optax(solver)
    if not isinstance(solver, Solver):
        raise TypeError(
            "`solver` must be None, an instance such as `jaxlogit.Newton()` or "
            f"`jaxlogit.LBFGS()`, or an optax transformation, not {solver!r}."
        )
    if isinstance(solver, Optax):
        if not _is_transformation(solver.transformation):
            raise TypeError("`Optax` takes an optax transformation, such as `optax.adam(1e-2)`.")
        if solver.batch_size is not None:
            count(solver.batch_size, "batch_size", 1)
        if solver.key is not None:
            random_key(solver.key)
        elif solver.per_example and solver.batch_size is not None:
            raise ValueError(
                "Minibatches with `per_example=True` need a secret `key`, since anyone could "
                "repeat the default shuffle. Pass `Optax(..., key=key)`, apart from the noise's."
            )
        return solver
    if isinstance(solver, GradientDescent) and not callable(solver.learning_rate):
        return replace(solver, learning_rate=amount(solver.learning_rate, "learning_rate"))
    require(solver, Solver, "step")
    return solver if solver._is_built_in else with_arrays(solver)


def check_solver_size(solver: Solver | None, n_parameters: int) -> None:
    holds_hessian = solver is not None and "few parameters" in solver.needs
    if holds_hessian and n_parameters > MAX_DENSE_PARAMETERS:
        raise ValueError(
            f"{type(solver).__name__} holds a dense Hessian, and is limited to "
            f"{MAX_DENSE_PARAMETERS:,} parameters; this problem has {n_parameters:,}. "
            "Use `solver=None`, `LBFGS()` or `NewtonCG()`."
        )


def start_of(init: PyTree, solver: Solver | None) -> tuple[PyTree, PyTree]:
    """Split `init` into the solver's last parameters, and its state if `solver` can resume one."""
    if not isinstance(init, Result):
        return init, None
    params, state = init.params, init.solver_state
    if state is None or solver is None or not solver.has_learning_rate:
        return params, None
    if (common := state.get("common")) is not None:
        coef, intercept = params.coef + common.coef, params.intercept + common.intercept
        params = replace(params, coef=coef, intercept=intercept)
    return params, state["solver"]


def iteration_limit(max_iter: object, solver: Solver | None) -> int:
    if max_iter is not None:
        return min(count(max_iter, "max_iter", 0), _MOST_STEPS)
    return _DEFAULT_MAX_ITER if solver is None else solver.default_max_iter


def is_unrolled(derivative: object) -> bool:
    if derivative not in ("implicit", "unrolled"):
        raise ValueError(f"`derivative` must be 'implicit' or 'unrolled', not {derivative!r}.")
    return derivative == "unrolled"


def is_summed(reduction: object) -> bool:
    if not isinstance(reduction, str) or reduction not in ("mean", "sum"):
        raise ValueError(f"`reduction` must be 'mean' or 'sum', not {reduction!r:.40}.")
    return reduction == "sum"


def class_factors(class_weight: Any, model: Any, classes: Labels | None = None) -> Any:
    """A weight for each class, or None if `class_weight` is None or "balanced".

    A dictionary or a series is matched by label: to the names in `classes`, or else to class
    numbers.
    """
    if class_weight is None:
        return None
    if not model._has_classes:
        raise ValueError(f"`class_weight` is for classes, and {model} has none. Use `weights`.")
    if isinstance(class_weight, str) and class_weight == "balanced":
        return None
    k = model.n_classes
    if (index := row_index(class_weight)) is not None:
        if not index.is_unique:
            raise ValueError("The index of `class_weight` repeats a class. List each once.")
        class_weight = class_weight.to_dict()
    for labels in (classes or (), range(k)):
        if isinstance(class_weight, Mapping) and labels and class_weight.keys() <= set(labels):
            class_weight = [class_weight.get(label, 1.0) for label in labels]
    unusable = isinstance(class_weight, str | Mapping)
    factors = None if unusable else floating(class_weight, "class_weight")
    if factors is None or factors.shape != (k,) or not model._has_one_class_a_row:
        raise ValueError(
            "`class_weight` must be 'balanced', or for exclusive classes a factor for each of 0 "
            f"to {k - 1}: a list, or a dictionary or series with those labels; not "
            f"{class_weight!r:.200}."
        )
    if is_concrete(factors) and not ((np.asarray(factors) >= 0) & np.isfinite(factors)).all():
        raise ValueError(f"`class_weight` is {factors}. Use finite factors that are zero or more.")
    return factors


def history_option(history: object, names: Names | None = None) -> bool | Callable[..., PyTree]:
    if callable(history):
        return GivenNames(history, names) if names and any(names) else history
    if history not in (None, False, True):
        raise TypeError(f"`history` must be True, False or a function, not {history!r}.")
    return bool(history)


def random_key(key: object) -> jax.Array:
    if not isinstance(key, jax.Array):
        raise TypeError(f"`key` must be a JAX key, such as `jax.random.key(0)`, not {key!r:.40}.")
    return key
