"""Users' own models, penalties and solvers, and the built-in penalties made the same way."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from fuzz.judge import judge
from numpy.testing import assert_allclose
from problems import D, K, N, simulate
from scipy.special import expit, softmax
from sklearn.datasets import load_breast_cancer

import jaxlogit as jl

X, y = simulate()
GROUPS = np.array(["a", "b", "a", "c", "c"])
CHAIN = np.diff(np.eye(D), axis=0).T @ np.diff(np.eye(D), axis=0)


@dataclass(frozen=True)
class Focal(jl.Model):
    gamma: float

    def loss(self, z, y):
        margin = (2 * y - 1) * z
        return jax.nn.sigmoid(-margin) ** self.gamma * jax.nn.softplus(-margin)

    def mean(self, z):
        return jax.nn.sigmoid(z * (1 + self.gamma))


@dataclass(frozen=True)
class Robust(jl.Model):
    kind: str

    def loss(self, z, y):
        return jnp.log1p((z - y) ** 2) if self.kind == "cauchy" else optax.huber_loss(z, y)

    def mean(self, z):
        return z


@dataclass(frozen=True)
class Switched(Robust):
    convex: bool = True


@pytest.mark.parametrize("options", [{}, {"l1": 0.01}])
def test_an_instance_can_say_that_its_loss_is_not_convex(options):
    far = X @ np.arange(D) + 20
    found, wanted = (
        jl.fit(X, far, model=model, **options)
        for model in (Switched("cauchy", False), Robust("cauchy"))
    )
    assert found.converged
    assert_allclose(found.params.coef, wanted.params.coef, atol=1e-3)


@dataclass(frozen=True)
class Lasso(jl.Penalty):
    strength: float

    def value(self, coef):
        return self.strength * jnp.abs(coef).sum()

    def prox(self, coef, step):
        return jnp.sign(coef) * jnp.maximum(jnp.abs(coef) - step * self.strength, 0)


@dataclass(frozen=True)
class Ridge(jl.Penalty):
    strength: float

    def value(self, coef):
        return self.strength * jnp.sum(coef**2) / 2


@dataclass(frozen=True)
class Positive(jl.Penalty):
    def value(self, coef):
        return jnp.where((coef >= 0).all(), 0.0, jnp.inf)

    def prox(self, coef, step):
        return jnp.maximum(coef, 0)


@dataclass(frozen=True)
class HeavyBall(jl.Solver):
    rate: float

    def init(self, problem, point):
        return jnp.zeros_like(point.theta)

    def step(self, problem, point, state, preconditioner):
        velocity = 0.3 * state - self.rate * preconditioner.solve(point.gradient)
        return jl.Step(problem.evaluate(point.theta + velocity), velocity)


def focal_objective(theta, gamma, l2=0.0):
    margin = (2 * y - 1) * (X @ theta[1:] + theta[0])
    return (
        np.mean(expit(-margin) ** gamma * np.logaddexp(0, -margin)) + l2 * theta[1:] @ theta[1:] / 2
    )


def least(objective, *args, start=None):
    start = np.zeros(D + 1) if start is None else start
    return scipy.optimize.minimize(
        objective, start, args, "BFGS", "3-point", options={"gtol": 1e-10}
    )


def gap(result, objective, *args):
    theta = np.asarray(result.params.to_vector(), float)
    return objective(theta, *args) - least(objective, *args, start=theta).fun


@pytest.mark.slow
def test_a_focal_loss_is_solved_in_every_layout(dtype, kept_sparse):
    options = {"model": Focal(2), "l2": 0.01}
    fits = [
        jl.fit(X, y, **options),
        jl.fit(scipy.sparse.csr_array(X), y, **options),
        jl.fit_stream(lambda: [(X[:70], y[:70]), (X[70:], y[70:])], **options),
    ]
    for result in fits:
        assert result.converged and result.params.model == Focal(2)
        assert gap(result, focal_objective, 2, 0.01) < (1e-6 if dtype == np.float32 else 1e-10)


def test_a_models_field_is_mapped_and_differentiated():
    def first(gamma):
        result = jl.fit(X, y, model=Focal(gamma))
        return result.params.coef[0], result

    gammas = jnp.array([0.5, 3.0])
    slopes, fits = jax.jit(jax.vmap(jax.grad(first, has_aux=True)))(gammas)
    assert fits.converged.all()
    low, high = (least(focal_objective, gamma).x[1] for gamma in (2.99, 3.01))
    assert_allclose(slopes[1], (high - low) / 0.02, rtol=5e-3)
    assert_allclose(
        jax.grad(lambda model: jl.fit(X, y, model=model).params.coef[0])(Focal(3.0)).gamma,
        slopes[1],
        rtol=2e-3,
    )
    expected = expit(jl.logits(fits.params, X) * (1 + gammas[:, None]))
    assert_allclose(jl.predict_proba(fits.params, X), expected, atol=1e-6)
    assert_allclose(jl.nll(fits.params, X, y), fits.loss, rtol=1e-5)


@pytest.mark.slow
def test_a_model_works_in_sweeps_in_inference_and_under_optax():
    cv = jl.cross_validate(X, y, model=Focal(2.0), l1=[0.1, 0.001], metric="roc_auc")
    assert cv.fits.converged.all() and cv.best == 1 and cv.scores[1].mean() > 0.6
    table, best = jl.infer(X, y, model=Focal(2.0)), least(focal_objective, 2).x
    assert_allclose(table.coef, best, atol=1e-5)
    steps = 1e-4 * np.eye(D + 1)
    hessian = [
        [
            sum(a * b * focal_objective(best + a * u + b * v, 2) for a in (1, -1) for b in (1, -1))
            for u in steps
        ]
        for v in steps
    ]
    assert_allclose(table.covariance, np.linalg.inv(hessian) * 4e-8 / N, rtol=1e-3, atol=1e-6)
    by_optax = jl.fit(X, y, model=Focal(2.0), solver=optax.adamw(0.02, weight_decay=0))
    assert by_optax.params.model == Focal(2.0) and gap(by_optax, focal_objective, 2) < 1e-6


@pytest.mark.slow
def test_a_new_loss_inherits_nothing_that_only_holds_for_the_old():
    class Smoothed(jl.Binary):
        def loss(self, z, y):
            return 7 * jax.nn.softplus(z) - 7 * (0.1 + 0.8 * y) * z

    table, expected = jl.infer(X, y, model=Smoothed()), jl.infer(X, 0.1 + 0.8 * y)
    assert_allclose([table.coef, table.se * 7**0.5], [expected.coef, expected.se], atol=1e-5)
    assert (jl.predict(table.result.params, X) == jl.predict(expected.result.params, X)).all()
    assert jl.fit([[0.0], [1.0]], [0, 1], model=Smoothed()).converged


def test_a_loss_that_is_not_convex_leaves_a_maximum():
    # By symmetry the start has no gradient, and every row curves down there.
    X, y = np.tile([[-1.0], [1.0]], (20, 1)), np.repeat([-4.0, 4.0], 20)
    result = jl.fit(X, y, model=Robust("cauchy"))
    assert result.converged and abs(jl.predict(result.params, X)).min() > 3
    stuck = jax.jit(
        lambda: jl.fit(X, y, model=Robust("cauchy"), solver=jl.GradientDescent(0.1), max_iter=5)
    )()
    assert not stuck.converged


def test_a_loss_without_curvature_at_the_start_is_solved():
    far = 500 + 30 * X[:, 0] + np.random.default_rng(0).standard_t(2, N)

    def objective(theta):
        size = abs(X @ theta[1:] + theta[0] - far)
        return np.where(size < 1, size**2 / 2, size - 0.5).mean()

    result = jl.fit(X, far, model=Robust("huber"))
    assert result.converged and gap(result, objective) < 1e-6


def test_separation_follows_from_the_loss():
    with pytest.warns(jl.SeparationWarning, match="column 5"):
        jl.fit(np.c_[X, y * (np.arange(N) < 30)], y, model=Focal(2.0))


def test_what_a_piece_closes_over_counts_as_it_is_now():
    factor = np.ones(D)

    class Weighted(jl.Penalty):
        def value(self, coef):
            return jnp.sum(factor * coef**2) / 2

    for value in (1.0, 0.01):
        factor[:] = value
        assert judge(jl.fit(X, y, penalty=Weighted()), jl.Binary(), X, y, l2=value) == "solved"


def test_new_values_of_a_field_compile_nothing(compilations):
    jl.fit(X, y, model=Focal(1.0), penalty=Ridge(0.1))
    with compilations() as seen:
        jl.fit(X, y, model=Focal(1.1), penalty=Ridge(0.11))
    assert not seen


@pytest.mark.slow_except("*-Binary*")
@pytest.mark.parametrize("model", [jl.Binary(), jl.Softmax(K), jl.OneVsAll(K)], ids=str)
@pytest.mark.parametrize(
    ("penalty", "same"),
    [(Ridge(0.02), {"l2": 0.02}), (Lasso(0.02), {"l1": 0.02}), (Positive(), {"bounds": (0, None)})],
    ids=["ridge", "lasso", "positive"],
)
def test_a_penalty_equals_the_keyword_that_it_imitates(model, penalty, same):
    X, y = simulate(model)
    own, built_in = (
        jl.fit(X, y, model=model, standardize=True, **how) for how in ({"penalty": penalty}, same)
    )
    assert own.converged and abs(own.loss - built_in.loss) < 2e-6
    assert_allclose(
        jl.predict_proba(own.params, X), jl.predict_proba(built_in.params, X), atol=3e-3
    )
    assert (
        isinstance(model, jl.Softmax)
        or ((own.params.coef == 0) == (built_in.params.coef == 0)).all()
    )


@pytest.mark.slow
def test_a_prox_copes_with_raw_units():
    X, y = load_breast_cancer(return_X_y=True)
    for penalty in (Lasso(0.01), jl.GroupLasso(0.01, np.arange(30))):
        assert judge(jl.fit(X, y, penalty=penalty), jl.Binary(), X, y, l1=0.01) == "solved"


def test_a_wrong_prox_does_not_converge():
    class Halved(Lasso):
        def prox(self, coef, step):
            return super().prox(coef, step / 2)

    with pytest.warns(jl.ConvergenceWarning):
        jl.fit(X, y, penalty=Halved(0.03))


@pytest.mark.slow
def test_penalties_work_in_sweeps_and_streams(kept_sparse):
    cv = jl.cross_validate(X, y, penalty=[Lasso(0.001), Lasso(0.1), Lasso(0.03)])
    same = jl.cross_validate(X, y, l1=[0.001, 0.1, 0.03])
    assert_allclose(cv.scores, same.scores, atol=1e-3)
    assert (cv.best, cv.best_1se) == (same.best, same.best_1se)
    for result in (
        jl.fit_stream(lambda: [(X[:70], y[:70]), (X[70:], y[70:])], penalty=Lasso(0.03)),
        jl.fit(scipy.sparse.csr_array(X), y, penalty=Lasso(0.03)),
    ):
        assert judge(result, jl.Binary(), X, y, l1=0.03) == "solved"
        assert_allclose(jl.loss(result.params, X, y, penalty=Lasso(0.03)), result.loss, rtol=1e-6)


@pytest.mark.slow_except("float32-Binary()")
@pytest.mark.parametrize("model", [jl.Binary(), jl.Softmax(K), jl.OneVsAll(K)], ids=str)
def test_the_group_lasso_meets_its_optimality_conditions_along_a_path(model, dtype):
    X, y = simulate(model)
    fits = jl.path(X, y, model=model, penalty=jl.GroupLasso("auto", GROUPS), n_penalties=12)
    target, kept = np.eye(K)[y] if model.logit_shape else y, []
    for strength, coef, intercept in zip(
        fits.grid, fits.params.coef, fits.params.intercept, strict=True
    ):
        z = X @ np.asarray(coef, float) + np.asarray(intercept)
        gradient = (
            X.T @ ((softmax(z, axis=1) if isinstance(model, jl.Softmax) else expit(z)) - target) / N
        )
        for members in (label == GROUPS for label in "abc"):
            size, reach = np.linalg.norm(coef[members]), strength * members.sum() ** 0.5
            if size:
                assert_allclose(gradient[members], -reach * coef[members] / size, atol=1e-4)
            else:
                assert np.linalg.norm(gradient[members]) <= reach + 1e-5
        kept.append(np.count_nonzero(coef))
    assert kept[0] == 0 < kept[1] and kept[-1] == coef.size


@pytest.mark.slow
def test_a_wide_sparse_group_lasso_has_zeros_within_groups():
    X, y = simulate(n=60, d=300)
    options = {"penalty": jl.GroupLasso(0.03, np.arange(300) // 5), "l1": 0.02}
    result = jl.fit(X, y, **options)
    assert judge(result, jl.Binary(), X, y, **options) == "solved"
    counts = np.count_nonzero(result.params.coef.reshape(-1, 5), axis=1)
    assert (counts == 0).any() and ((counts > 0) & (counts < 5)).any()


@pytest.mark.slow_except("*Binary*")
@pytest.mark.parametrize("model", [jl.Binary(), jl.Softmax(K)], ids=str)
@pytest.mark.parametrize("strength", [1e-3, 10.0])
def test_a_quadratic_penalty_reaches_the_float64_optimum(model, strength):
    X, y = simulate(model)
    for more in ({}, {"l1": 0.01}):
        options = {"penalty": jl.Quadratic(strength * CHAIN), **more}
        assert judge(jl.fit(X, y, model=model, **options), model, X, y, **options) == "solved"


def test_data_can_separate_where_a_quadratic_penalty_is_flat():
    with pytest.warns(jl.SeparationWarning):
        jl.fit(X, X.sum(axis=1) > 1, penalty=jl.Quadratic(CHAIN))
    assert jl.fit(X, X[:, 0] > 0, penalty=jl.Quadratic(1e-3 * CHAIN)).converged


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [Lasso, lambda s: jl.GroupLasso(s, GROUPS), lambda s: jl.Quadratic(s * CHAIN)],
    ids=["own", "groups", "quadratic"],
)
def test_a_penaltys_field_is_mapped_and_differentiated(make):
    def score(strength):
        result = jl.fit(X[:160], y[:160], penalty=make(strength))
        return jl.nll(result.params, X[160:], y[160:]), result.converged

    slopes, converged = jax.jit(jax.vmap(jax.grad(score, has_aux=True)))(jnp.array([0.005, 0.04]))
    assert converged.all()
    with jax.enable_x64(True):
        expected = [float(score(at + 1e-4)[0] - score(at - 1e-4)[0]) / 2e-4 for at in (0.005, 0.04)]
    assert_allclose(slopes, expected, rtol=5e-3)


def test_a_solver_fits_minimizes_and_is_mapped():
    assert judge(jl.fit(X, y, solver=HeavyBall(0.7)), jl.Binary(), X, y) == "solved"
    fits = jax.vmap(lambda rate: jl.fit(X, y, solver=HeavyBall(rate), max_iter=60))(
        jnp.array([0.7, 1e-4])
    )
    assert fits.status.tolist() == [jl.Status.CONVERGED, jl.Status.MAX_ITER]
    assert_allclose(
        jl.minimize(lambda x: (x - 3) ** 2, 0.0, solver=HeavyBall(0.2)).params, 3, atol=1e-4
    )


def piece(base, **methods):
    return type("Mine", (base,), methods)()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": piece(jl.Model, mean=Robust.mean)}, "Mine has no `loss`"),
        ({"model": piece(jl.Model, loss=jl.Linear.loss)}, "Mine has no `mean`"),
        (
            {"model": piece(jl.Linear, loss=lambda _, z, y: jnp.sum(z - y))},
            "`Mine.loss` must return one value for each row",
        ),
        ({"model": piece(jl.Linear, mean=lambda _, z: np.exp(z))}, "`Mine.mean` failed"),
        ({"model": type("Mine", (jl.OneVsAll,), {"loss": jl.Linear.loss})(2)}, "cannot take one"),
        ({"model": Focal}, "instance"),
        ({"penalty": piece(jl.Penalty)}, "Mine has no `value`"),
        (
            {"penalty": piece(jl.Penalty, value=lambda _, coef: coef**2)},
            "`Mine.value` must return one number",
        ),
        (
            {"penalty": piece(Positive, prox=lambda _, coef, step: coef[1:])},
            "`Mine.prox` must return an array like",
        ),
        (
            {"penalty": piece(jl.Penalty, value=lambda _, coef: jnp.linalg.norm(coef))},
            "needs a `prox`",
        ),
        ({"penalty": "l1"}, "`l2=` and `l1=`"),
        ({"penalty": Lasso(0.1), "l1": 0.1}, "does not combine with `l1`"),
        ({"penalty": Lasso(0.1), "solver": jl.LBFGS()}, "smooth"),
        ({"penalty": jl.GroupLasso(0.1, [0, 1])}, "2 labels"),
        ({"penalty": jl.GroupLasso(-0.1, GROUPS)}, "zero or more"),
        ({"penalty": jl.Quadratic(-CHAIN)}, "negative eigenvalue"),
        ({"solver": piece(jl.Solver)}, "Mine has no `step`"),
        (
            {"solver": piece(jl.Solver, step=lambda _, problem, point, *rest: point.theta)},
            "`Mine.step` must return `Step",
        ),
        (
            {
                "solver": piece(
                    jl.Solver, step=lambda _, problem, point, *rest: jl.Step(point, point.theta)
                )
            },
            "`Mine.init`",
        ),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jl.fit(X, y, **options)


def test_saving_an_own_model_is_refused_with_a_way_round(tmp_path):
    params = jl.fit(X, y, model=Focal(2.0)).params
    with pytest.raises(TypeError, match="holds no code"):
        jl.save(tmp_path / "own.npz", params)
    jl.save(tmp_path / "own.npz", replace(params, model=jl.Linear()))
    again = replace(jl.load(tmp_path / "own.npz"), model=Focal(2.0))
    assert (jl.predict(again, X) == jl.predict(params, X)).all()


def test_a_penalty_in_a_series_or_frame_is_checked_against_the_columns():
    @dataclass(frozen=True)
    class Towards(jl.Penalty):
        centre: jax.Array

        def value(self, coef):
            return jnp.sum((coef - self.centre) ** 2)

    names = list("pqrst")
    table, params = pd.DataFrame(X, columns=names), jl.Params(np.ones(D), 0.0)
    for make, given in [
        (lambda groups: jl.GroupLasso(0.05, groups), pd.Series(GROUPS, names)),
        (jl.Quadratic, pd.DataFrame(CHAIN, names, names)),
        (Towards, pd.Series(np.linspace(0, 1, D), names)),
    ]:
        found = jl.fit(table, y, penalty=make(given)).params.coef
        assert_allclose(found, jl.fit(X, y, penalty=make(given.to_numpy())).params.coef)
        turned = make(given.iloc[(slice(None, None, -1),) * given.ndim])
        for use in (jl.fit, jl.path, partial(jl.loss, params)):
            with pytest.raises(ValueError, match="names of `X` in another order"):
                use(table, y, penalty=turned)
    with pytest.raises(ValueError, match="another order"):
        jl.cross_validate(table, y, penalty=jl.GroupLasso("auto", pd.Series(GROUPS, names[::-1])))


@pytest.mark.slow
def test_a_stall_at_a_kink_names_the_method():
    @dataclass(frozen=True)
    class Absolute(jl.Model):
        def loss(self, z, y):
            return jnp.abs(z - y)

        def mean(self, z):
            return z

    @dataclass(frozen=True)
    class Bare(jl.Penalty):
        def value(self, coef):
            return 0.05 * jnp.abs(coef).sum()

    with pytest.warns(jl.ConvergenceWarning, match=r"`Absolute\.loss` has a kink"):
        jl.fit(X[:, 1:], X[:, 0], model=Absolute())
    for fit in (jl.fit, jl.path):
        with pytest.warns(jl.ConvergenceWarning, match=r"`Bare\.value` has a kink.*`prox`"):
            fit(X, y, penalty=Bare())


@pytest.mark.slow
def test_a_stalled_fit_copes_with_numpy_constants():
    factors, unit = np.linspace(1, 2, D), np.ones(1)
    holder = jax.jit(lambda a: a * factors * unit)
    holder(jnp.ones(D))

    class Uneven(jl.Penalty):
        def value(self, coef):
            return 1e-20 * jnp.sum(factors * coef**2)

    class Scaled(Focal):
        def loss(self, z, y):
            return super().loss(z * unit, y)

    far_out = (X + 3e6).astype(np.float32)
    grouped = jl.GroupLasso(1e-12, GROUPS)
    for options in [{"penalty": Uneven()}, {"model": Scaled(0.0)}, {"penalty": grouped}]:
        with pytest.warns(jl.ConvergenceWarning):
            assert jl.fit(far_out, y, **options).status == jl.Status.STALLED


def test_changed_integers_flags_and_lists_count():
    class Ridge(jl.Penalty):
        def __init__(self):
            self.tenths, self.doubles, self.factors = 1, False, [np.ones(D, int)]

        def value(self, coef):
            strength = self.tenths / 10 * (2 if self.doubles else 1) * self.factors[0]
            return jnp.sum(strength * coef**2) / 2

    def assert_fits_as(l2):
        found = jl.fit(X, y, penalty=penalty).params.coef
        assert_allclose(found, jl.fit(X, y, l2=l2).params.coef, atol=1e-4)

    penalty = Ridge()
    assert_fits_as(0.1)
    penalty.tenths, penalty.doubles = 2, True
    assert_fits_as(0.4)
    penalty.factors[0][0] = 0
    assert_fits_as([0] + [0.4] * (D - 1))


def test_a_fitted_model_is_a_copy_that_can_be_changed_too():
    @dataclass
    class Tempered(jl.Model):
        t: int

        def loss(self, z, y):
            return jax.nn.softplus(self.t * z) - y * self.t * z

        def mean(self, z):
            return jax.nn.sigmoid(self.t * z)

    model = Tempered(1)
    params = jl.fit(X, y, model=model).params
    z = X @ params.coef + params.intercept
    model.t = 2
    assert_allclose(jl.fit(X, y, model=model).params.coef, params.coef / 2, atol=1e-3)
    assert_allclose(jl.predict_proba(params, X), expit(z), atol=1e-5)
    params.model.t = 3
    assert_allclose(jl.predict_proba(params, X), expit(3 * z), atol=1e-5)
