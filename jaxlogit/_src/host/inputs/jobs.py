"""From a problem's checked arguments to the results of a traced function of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar, cast

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, Sharding

from jaxlogit._src.execution import plan, running
from jaxlogit._src.execution.user_code import holds_user_code
from jaxlogit._src.host.inputs import options, padding
from jaxlogit._src.numerics.arrays import float_dtype, lengthened
from jaxlogit._src.problem.inputs import Inputs, Settings
from jaxlogit._src.problem.penalties.group_lasso import GroupLasso
from jaxlogit._src.problem.results import Params
from jaxlogit._src.solving.stages.solving import Controls, Given, recorder_of
from jaxlogit._src.solving.stopping.convergence import default_tol

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """A problem that is ready to run. A plain call pads it, and `run` cuts the answer back."""

    settings: Settings
    inputs: Inputs
    controls: Controls
    own_shape: tuple[int, int] | None = None
    """The shape of the user's X, if it has been padded."""
    home: Sharding | None = None
    """Where a padded job's results belong."""

    @classmethod
    def of(
        cls, settings: Settings, inputs: Inputs, controls: Controls, *more: object, fits: int = 1,
        has_grid: bool = False, pads: bool = True,
    ) -> Self:  # fmt: skip
        """Record in `settings` what the concrete values show, and pad the inputs of a plain call.

        `more` holds the other arguments of the function that will run. `fits` and `has_grid` are as
        in `padding.padded`.
        """
        if settings.history:
            _check_histories(settings, inputs, max(fits, len(inputs.l2) if has_grid else 1))
        settings = replace(settings, sound_rows=options.all_rows_count(inputs.weights))
        is_plain = settings.mesh is None and running.is_plain(settings, inputs, controls, more)
        # With every coefficient penalized, the tests for separation and for aliased lanes need not
        # be traced. A plain call of one fit traces only the stages that it reaches anyway.
        if not is_plain or fits > 1:
            settings = with_known_penalties(settings, inputs)
        if not is_plain:
            return cls(settings, inputs, controls)
        inputs = inputs if settings.own_units else inputs._replace(X=padding.filled_in(inputs.X))
        # A user's code could see the padded sizes, or close over a traced value.
        has_user_code = holds_user_code((settings, controls.solver, more))
        is_on_a_mesh = isinstance(running.home_of((controls, more)), NamedSharding)
        if not pads or has_user_code or is_on_a_mesh or not padding.can_pad(settings.model, inputs):
            return cls(settings, inputs, controls)
        padded = padding.padded(settings.model, inputs, fits, has_grid)
        home = running.home_of((inputs, controls, more))
        controls = controls._replace(init=padding.padded_params(controls.init, padded))
        return cls(settings, padded, controls, inputs.X.shape, home)

    def with_defaults(self) -> Self:
        """Fill in the `init` and `tol` of a padded fit, so that giving one traces nothing anew."""
        solver, init, tol, *_ = self.controls
        if self.own_shape is None or solver is not None:
            return self
        given = Given(*cast(list[Array], [np.bool_(init is not None), np.bool_(tol is not None)]))
        if init is None:
            # NaN is a placeholder, which the solver replaces by its default start.
            model = self.settings.model
            shapes = (self.inputs.X.shape[1], *model.logit_shape), model.intercept_shape
            coef, intercept = (cast(Array, np.full(s, np.nan, float_dtype())) for s in shapes)
            init = Params(coef, intercept, model._reported)
        if tol is None:
            tol = default_tol(np.asarray(self.own_shape[0], float_dtype()))
        return replace(
            self, controls=Controls(None, init, np.asarray(tol, float_dtype()), None, given)
        )

    def with_longer_grid(self) -> Self:
        """Pad a grid of penalties to a `count`, with repeats of its first."""
        if self.own_shape is None:
            return self
        inputs, size = self.inputs, len(self.inputs.l2)
        l2, l1 = (lengthened(grid, self.count(size)) for grid in (inputs.l2, inputs.l1))
        return replace(self, inputs=inputs._replace(l2=l2, l1=l1))

    def count(self, fits: int) -> int:
        """The number of `fits` after padding. A progress bar counts them, so it allows none."""
        if self.own_shape is None or self.settings.progress:
            return fits
        return plan.padded_count(fits, *self.inputs.X.shape)

    def by_row(self, a: Any, value: float | None = None, axis: int = 0) -> Any:
        """Pad an array that has an entry for each row, as `lengthened` does."""
        return a if self.own_shape is None else lengthened(a, self.inputs.X.shape[0], value, axis)

    @property
    def spare_columns(self) -> int:
        return 0 if self.own_shape is None else self.inputs.X.shape[1] - self.own_shape[1]

    def run(
        self, function: Callable[..., T], *more: object, cut: Callable[[T], T] | None = None
    ) -> T:
        """`function(settings, inputs, controls, *more)`.

        If the job is padded, every `Params` loses the spare columns, and `cut` removes the rest.
        """
        arguments = self.settings, self.inputs, self.controls, *more
        if (mesh := self.settings.mesh) is not None:
            return running.run(function, *running.movable(arguments, mesh), whole=True)
        if self.own_shape is None:
            return running.run(function, *arguments)
        found = running.launched(function, arguments, running.home_of(arguments))
        found = padding.unpadded_params(found, self.own_shape[1])
        return running.on_device(cut(found) if cut else found, self.home)


def with_known_penalties(settings: Settings, inputs: Inputs) -> Settings:
    """Record whether every feature is known to be penalized, which spares a test for separation."""
    strengths = [a for a in (inputs.l2, inputs.l1) if a is not None]
    if type(inputs.penalty) is GroupLasso:
        strengths.append(inputs.penalty.strength)
    return replace(settings, penalizes_all=any(map(options.is_known_positive, strengths)))


def _check_histories(settings: Settings, inputs: Inputs, fits: int) -> None:
    """Refuse histories that are too large together. Each search checks only its own."""
    model, recorder = settings.model, recorder_of(settings)
    shapes = (inputs.X.shape[1], *model.logit_shape), model.intercept_shape
    coef, intercept = (cast(Array, jax.ShapeDtypeStruct(s, float_dtype())) for s in shapes)
    if model._class_axis:  # each class records its own objective, or its parameters
        recorder.check_room(coef if callable(settings.history) else intercept, fits)
    if fits > 1 and callable(settings.history):
        params = Params(coef, intercept, model._reported)
        recorder.check_room(jax.eval_shape(lambda params: recorder.apply(params), params), fits)
    recorder.check_room(np.zeros(()), fits)
