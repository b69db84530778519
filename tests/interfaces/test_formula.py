"""Formulas, against statsmodels' own on the data that it ships."""

import pickle
import re
import traceback
from functools import partial

import jax
import matplotlib
import numpy as np
import optax
import pandas as pd
import polars
import pytest
import scipy.stats
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxlogit as jl
from jaxlogit import formula, plot

matplotlib.use("agg")

FAIR = sm.datasets.fair.load_pandas().data.assign(
    kids=lambda frame: frame.children > 0,
    affair=lambda frame: (frame.affairs > 0).astype(int),
    faith=lambda frame: frame.religious.map({1: "none", 2: "low", 3: "mid", 4: "high"}),
    wave=lambda frame: np.arange(len(frame)) % 50,
)
DATA = FAIR.iloc[::7]
SPECIFICATION = "affair ~ kids * yrs_married + np.log(age) + faith"


def peer(specification=SPECIFICATION, data=DATA, family=None, **options):
    family = family or sm.families.Binomial()
    return smf.glm(specification, data.astype({"kids": int}), family=family, **options).fit(
        tol=1e-12
    )


def same_table(model, other):
    ours = model.to_frame().rename(index={"intercept": "Intercept"})
    assert_allclose(ours["coef"], other.params[ours.index], rtol=1e-6, atol=1e-8)
    assert_allclose(ours["se"], other.bse[ours.index], rtol=1e-5)


def test_the_table_and_predictions_agree_with_statsmodels():
    model, other = formula.infer(SPECIFICATION, DATA), peer()
    same_table(model, other)
    new = DATA.iloc[[40, 3, 700], ::-1]
    expected = other.get_prediction(new.astype({"kids": int})).summary_frame()
    found = model.predict(new)
    assert found.index.equals(new.index) and found.columns.tolist() == ["mean", "lower", "upper"]
    assert_allclose(found, expected[["mean", "mean_ci_lower", "mean_ci_upper"]], rtol=1e-5)
    assert pickle.loads(pickle.dumps(model)).predict(new).equals(found)


def test_intervals_keep_their_digits_beside_a_large_mean():
    near, far = (
        formula.infer("affair ~ age + I(age**2)", DATA.assign(age=DATA.age + shift))
        for shift in (0, 2000)
    )
    assert_allclose(far.predict(DATA.assign(age=DATA.age + 2000)), near.predict(DATA), rtol=1e-4)


@pytest.mark.parametrize(
    ("outcome", "options", "event", "sign"),
    [
        (DATA.affair == 1, {}, "True", 1),
        (DATA.affair + 1, {}, "2", 1),
        (DATA.affair.map({0: "no", 1: "yes"}), {}, "yes", 1),
        (DATA.affair.map({0: "no", 1: "yes"}), {"event": "no"}, "no", -1),
        (pd.Categorical.from_codes(DATA.affair, ["true", "astray", "unused"]), {}, "astray", 1),
    ],
)
def test_the_table_names_the_event(outcome, options, event, sign):
    model = formula.infer("outcome ~ age", DATA.assign(outcome=outcome), **options)
    assert f"the event is {event}," in repr(model)
    assert_allclose(sign * model.coef, peer("affair ~ age").params, rtol=1e-6)


def test_frames_as_users_hold_them_give_the_same_table():
    expected, used = (
        formula.infer(SPECIFICATION, DATA).to_frame(),
        DATA[["affair", "kids", "yrs_married", "age", "faith"]],
    )
    in_polars = polars.from_pandas(used)
    for data in (
        used.convert_dtypes(),
        used.convert_dtypes(dtype_backend="pyarrow"),
        used.astype({"faith": "category", "kids": object, "affair": np.int8}).set_axis(
            [0] * len(used)
        ),
        in_polars,
        in_polars.cast({"faith": polars.Categorical}),
    ):
        pd.testing.assert_frame_equal(formula.infer(SPECIFICATION, data).to_frame(), expected)


def test_missing_values_drop_rows_from_every_input():
    data = DATA.assign(w=1 + DATA.wave % 3, exposure=DATA.educ / 10).astype(
        {"kids": "boolean", "wave": float}
    )
    for row, column in enumerate(
        ["affair", "kids", "faith", "w", "exposure", "wave", "occupation"]
    ):
        data[column] = data[column].where(np.arange(len(data)) != row)
    options = {"weights": "w", "offset": "np.log(exposure)", "clusters": "wave"}
    model, rest = formula.infer(SPECIFICATION, data, **options), data.iloc[6:]
    assert model.n_dropped == 6 and f"6 of {len(data)} rows dropped" in repr(model)
    assert_allclose(
        model.coef,
        peer(
            data=rest.astype({"affair": int}), freq_weights=rest.w, offset=np.log(rest.exposure)
        ).params.rename({"Intercept": "intercept"})[list(model.names)],
        rtol=1e-6,
    )
    arrays = {
        "weights": data.w.to_numpy(),
        "offset": np.log(data.exposure),
        "clusters": data.wave.tolist(),
    }
    for same in (
        formula.infer(SPECIFICATION, data, **arrays),
        formula.infer(SPECIFICATION, polars.from_pandas(data), **options),
    ):
        assert_allclose(same.se, model.se)
    assert model.predict(data)["mean"].isna().tolist()[:7] == [
        False,
        True,
        True,
        False,
        True,
        False,
        False,
    ]


def test_rows_of_weight_zero_may_hold_anything_and_set_no_scale():
    clean = DATA.assign(w=1.0 + DATA.wave % 3)
    junk = clean[:3].assign(w=0.0, age=[-1, np.inf, 1e9], educ=0, affair=7, faith="unasked")
    data, text = pd.concat([junk, clean]), "affair ~ np.log(age) + scale(yrs_married) + faith"
    options = {"offset": "np.log(educ)", "clusters": "wave"}
    expected = formula.infer(text, clean, weights="w", **options)
    for weights in ("w", "np.abs(w)", data.w.to_numpy()):
        model = formula.infer(text, data, weights=weights, **options)
        assert model.n_dropped == 0
        assert f"3 of {len(data)} rows dropped for a weight of 0" in repr(model)
        pd.testing.assert_frame_equal(model.to_frame(), expected.to_frame())
    fits = [formula.fit(text, rows, weights="w", l2=0.01).to_frame() for rows in (data, clean)]
    pd.testing.assert_frame_equal(*fits)
    with pytest.raises(ValueError, match="weights"):
        formula.infer(text, clean.assign(w=0), weights="w")


def test_predictions_use_the_training_knots_scales_and_levels():
    cutoff = 12
    for fit in (formula.infer, formula.fit):
        model = fit(
            "affairs > 0 ~ bs(age, df=4) + scale(yrs_married) + C(occupation) + I(educ > cutoff)",
            FAIR,
        )
        assert_allclose(model.predict(DATA.iloc[5:6]), model.predict(DATA).iloc[5:6], rtol=1e-5)
        with pytest.raises(ValueError, match=r"'occupation' has the level 9\.0"):
            model.predict(DATA.assign(occupation=9.0))
        with pytest.raises(ValueError, match="no column 'age'"):
            model.predict(DATA.drop(columns="age"))
    assert "I(educ > cutoff)" in model.terms and cutoff


@pytest.mark.parametrize(
    ("written", "by_hand"),
    [
        ("I(age - age.mean()) * faith * kids", "age * faith * kids"),
        ("{(age - np.mean(age)) / np.std(age)} + I((age - age.median())**2)", "age + I(age**2)"),
        ("I((`age y` - min(`age y`)) / age_y.max()) + age_y", "`age y` + age_y"),
        ("C(educ > educ.quantile(0.5)) + educ", "C(educ > 14) + educ"),
        ("bs(age, knots=np.percentile(age, [50]))", "bs(age, knots=[27])"),
    ],
)
@pytest.mark.filterwarnings("ignore:The formula jumps")
def test_statistics_in_a_formula_keep_their_training_values(written, by_hand):
    data = DATA.assign(**{"age y": DATA.age, "age_y": DATA.educ})
    model, other = (formula.infer(f"affair ~ {right}", data) for right in (written, by_hand))
    model, new = pickle.loads(pickle.dumps(model)), data.iloc[[40, 3]]
    assert_allclose(model.predict(new), other.predict(new), rtol=1e-6)
    effects = other.marginal_effects()
    assert_allclose(model.marginal_effects().loc[effects.index], effects, rtol=1e-4, atol=1e-9)
    fitted = formula.fit(f"affair ~ {written}", data)
    assert_allclose(fitted.predict(new)["mean"], other.predict(new)["mean"], atol=2e-3)
    assert "_statistic" not in str(model) + str(fitted)


@pytest.mark.parametrize(
    "term",
    [
        "zscore(age)",
        "clipped(yrs_married)",
        "pd.qcut(age, 2)",
        "I(age.rank())",
        "I(age - age.iloc[0])",
        "I(age.groupby(wave).transform('mean'))",
    ],
)
def test_a_term_that_reads_other_rows_is_fitted_but_not_applied_to_new_ones(term):
    zscore = scipy.stats.zscore  # noqa: F841

    def clipped(column):
        return column.clip(upper=column.quantile(0.8))

    model = formula.infer(f"affair ~ educ + {term}", DATA)
    assert model.result.converged
    for use in (model.marginal_effects, lambda: model.predict(DATA[:3])):
        with pytest.raises(ValueError, match=re.escape(term) + ".* depends on the other rows"):
            use()


def test_an_offset_keeps_its_training_statistics_or_is_asked_for():
    options = {"formula": "children ~ age", "data": DATA, "model": jl.Poisson()}
    other = formula.infer(**options, offset="np.log(yrs_married)")
    model = formula.infer(**options, offset="np.log(yrs_married / yrs_married.mean())")
    assert_allclose(model.predict(DATA[:3]), other.predict(DATA[:3]), rtol=1e-6)
    model = formula.infer(**options, offset="center(np.log(yrs_married))")
    assert_allclose(model.predict(DATA[:3]), other.predict(DATA[:3]), rtol=1e-6)
    with pytest.raises(ValueError, match="reads other rows"):
        formula.infer(**options, offset="np.log(yrs_married.rank())").predict(DATA[:3])


@pytest.mark.parametrize(
    ("right", "in_fit", "in_new_rows"),
    [
        ("occupation", pd.CategoricalDtype([3, 1, 2, 4, 5, 6]), int),
        ("C(occupation, levels=range(1, 8))", "category", int),
        ("I(occupation > 4)", pd.CategoricalDtype([6, 1, 2, 4, 5, 3], ordered=True), int),
        ("C(occupation)", int, "category"),
        ("I(~kids)", bool, int),
        ("I(kids + kids)", int, bool),
    ],
)
def test_new_rows_are_read_in_the_dtypes_of_the_fit(right, in_fit, in_new_rows):
    name = "kids" if "kids" in right else "occupation"
    data = FAIR.astype({name: int}).astype({name: in_fit})
    new = FAIR[:9].astype({name: in_new_rows})
    for fit, options in [(formula.infer, {}), (formula.fit, {"l2": 1e-3})]:
        model = fit(f"affair ~ age + {right}", data, **options)
        assert_allclose(model.predict(new), model.predict(data)[:9], rtol=1e-5)
        if in_fit is not int:
            with pytest.raises(ValueError, match="level 9"):
                model.predict(new.assign(**{name: 9}))


def test_a_factor_of_numbers_is_plotted_and_averaged_by_level():
    data = DATA.astype({"religious": int}).astype({"religious": "category"})
    model, other = (formula.infer(f"affair ~ {r}", data) for r in ("religious", "C(religious)"))
    shares = DATA.groupby("religious").affair.mean()
    assert_allclose(plot.predicted_probability(model, "religious").lines[0].get_ydata(), shares)
    assert_allclose(model.marginal_effects()["coef"], (shares - shares.iloc[0]).iloc[1:])
    assert_allclose(model.marginal_effects(), other.marginal_effects())


def test_class_weights_go_by_the_outcomes_levels():
    expected = jl.fit(DATA[["age"]], DATA.affair, weights=1 + 2 * DATA.affair).params.intercept
    data = DATA.assign(said=np.where(DATA.affair, "yes", "no"))
    for left, options, sign in [
        ("said", {"class_weight": {"yes": 3}}, 1),
        ("affair + 1", {"class_weight": {1: 1, 2: 3}}, 1),
        ("affair", {"class_weight": {1: 3}, "event": 0}, -1),
    ]:
        found = formula.fit(f"{left} ~ age", data, **options).params.intercept
        assert_allclose(sign * found, expected, atol=1e-4)
    with pytest.raises(ValueError, match="names 1, which is no level of 'said'"):
        formula.cross_validate("said ~ age", data, l2="auto", class_weight={1: 3})


def test_products_of_large_integers_do_not_wrap():
    data = DATA.assign(cents=(1e9 * DATA.age).astype(int), days=(1e9 * DATA.educ).astype(int))
    model = formula.infer("affair ~ I(cents**3) + cents:days", data)
    other = formula.infer("affair ~ I(age**3) + age:educ", data)
    assert_allclose(model.z, other.z, rtol=1e-6)
    assert_allclose(model.predict(data[:3]), other.predict(data[:3]), rtol=1e-6)
    years = formula.infer("affair ~ C(year)", DATA.assign(year=2000 + DATA.kids))
    assert years.names == ("intercept", "C(year)[T.2001]")


@pytest.mark.parametrize(
    ("right", "offset"),
    [
        ("I(small**12)", None),
        ("I(2**small)", None),
        ("np.power(small, 12)", None),
        ("stamp:small", None),
        ("small", "np.log(large * large)"),
    ],
)
def test_integers_give_what_floats_give(right, offset):
    small = (2 * DATA.age).astype(int)
    data = DATA.assign(small=small, large=10**9 * small, stamp=10**17 * small)
    floats = data.astype(dict.fromkeys(["small", "large", "stamp"], float))
    options = {"offset": offset} if offset else {}
    model, other = (formula.infer(f"affair ~ {right}", rows, **options) for rows in (data, floats))
    assert_allclose(model.z, other.z, rtol=1e-6)
    assert_allclose(model.predict(data[::50]), other.predict(floats[::50]), rtol=1e-6)


def test_new_rows_may_hold_larger_integers_than_the_fit_saw():
    model = formula.infer("affair ~ I(years * years)", DATA.assign(years=DATA.age.astype(int)))
    new = pd.DataFrame({"years": [4 * 10**9]})  # whose square wraps to a negative number
    assert model.coef[1] > 0 and model.predict(new)["mean"].item() == 1


def test_integers_that_floats_would_round_are_subtracted_exactly_and_never_multiplied():
    years = DATA.age.astype(int)
    data = DATA.assign(years=years, stamp=2**60 + years)
    model = formula.infer(f"affair ~ I(stamp - {2**60})", data)
    assert_allclose(model.coef, peer("affair ~ years", data).params, rtol=1e-6)
    for right in ("I(stamp * years)", "I(stamp**2)"):
        with pytest.raises(ValueError, match=r"'stamp' has integers past 2\*\*53"):
            formula.infer(f"affair ~ {right}", data)


def test_an_effect_goes_through_the_offset():
    model = formula.infer("children ~ age", DATA, model=jl.Poisson(), offset="np.log(age)")
    expected = (model.predict(DATA)["mean"] * (model.coef[1] + 1 / DATA.age)).mean()
    assert_allclose(model.marginal_effects().loc["age", "coef"], expected, rtol=1e-5)


def test_two_formulas_are_compared_by_their_likelihood_ratio():
    models = [formula.infer(f"affair ~ {right}", DATA) for right in ("age", "age + faith")]
    found = jl.likelihood_ratio_test(*models)
    expected = peer("affair ~ age").deviance - peer("affair ~ age + faith").deviance
    assert_allclose([found.statistic, found.df], [expected, 3], rtol=1e-4)


def test_what_a_formula_would_leave_out_unnoticed_is_refused():
    with pytest.raises(ValueError, match="column 0, whose name is no text"):
        formula.infer("affair ~ .", DATA[["affair", "age"]].rename(columns={"age": 0}))
    for idle in ({}, {"l2": 0}):
        with pytest.raises(ValueError, match="does not reach a `Penalty`"):
            formula.fit(
                "affair ~ age + faith", DATA, group_lasso=0.1, penalty_factor={"age": 0}, **idle
            )


def test_a_date_needs_a_unit():
    days = (365 * DATA.age).round()
    data = DATA.assign(born=pd.Timestamp("1974") - pd.to_timedelta(days, "D"), days=days)
    with pytest.raises(TypeError, match=r"'born' is datetime64.*\.dt\.days"):
        formula.infer("affair ~ born", data)
    model = formula.infer("affair ~ educ + I((born.max() - born).dt.days)", data)
    other = formula.infer("affair ~ educ + days", data)
    assert_allclose(model.predict(data[:2]), other.predict(data[:2]), rtol=1e-6)
    with pytest.warns(UserWarning, match="effect of 'born' is NaN"):
        effects = model.marginal_effects()
    assert effects.loc["born"].isna().all()
    assert_allclose(effects.loc["educ"], other.marginal_effects().loc["educ"], rtol=1e-5)
    with pytest.raises(TypeError, match="along 'born'"):
        plot.predicted_probability(model, "born")


def test_a_marginal_effect_goes_through_interactions():
    model = formula.infer("affairs > 0 ~ kids * yrs_married + age + rate_marriage", FAIR)
    assert model.marginal_effects().loc["kids", "coef"] == pytest.approx(-0.069, abs=5e-4)


def test_marginal_effects_agree_with_statsmodels_and_with_differences():
    additive = "affair ~ kids + age + educ"
    other = smf.logit(additive, DATA.astype({"kids": int})).fit(disp=0).get_margeff(dummy=True)
    assert_allclose(
        formula.infer(additive, DATA).marginal_effects()[["coef", "se"]].T,
        [other.margeff, other.margeff_se],
        rtol=1e-5,
    )

    effects, other = formula.infer(SPECIFICATION, DATA).marginal_effects(), peer()
    data = DATA.astype({"kids": int})
    assert set(effects.index) == {
        "kids",
        "yrs_married",
        "age",
        "faith[T.low]",
        "faith[T.mid]",
        "faith[T.none]",
    }
    slope = (
        other.predict(data.assign(age=data.age + 1e-4))
        - other.predict(data.assign(age=data.age - 1e-4))
    ).mean() / 2e-4
    change = (
        other.predict(data.assign(faith="none")) - other.predict(data.assign(faith="high"))
    ).mean()
    assert_allclose(effects.loc[["age", "faith[T.none]"], "coef"], [slope, change], rtol=1e-4)
    assert np.isfinite(formula.infer("affair ~ bs(age, df=4)", DATA).marginal_effects()).all(
        axis=None
    )
    with pytest.warns(UserWarning, match="jumps along 'age'"):
        assert formula.infer("affair ~ I(age > 27)", DATA).marginal_effects()["coef"].isna().all()


def continuous_data():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=200), rng.integers(0, 2, 200)
    # The rows on both sides of 0 are left out of an interaction with `b`, and so is the outlier.
    income = np.exp(a) + 1000 * (a == a.max())
    b[np.argsort(np.abs(a))[:6]], b[a.argmax()], b[np.argsort(a)[-2]] = 0, 0, 1
    y = a + rng.logistic(size=200) > 0
    more = {"cap": a + 0.001, "high": 1 * (a > 1), "quarter": rng.integers(1, 5, 200)}
    return pd.DataFrame({"a": a, "b": b, "income": income, "y": y, **more})


@pytest.mark.parametrize(
    "term",
    [
        "I(a > 0)",
        "I(a > 0):b",
        "I(a * (a > 1))",
        "pd.cut(a, [-9, 0, 9])",
        "np.floor(a)",
        "np.log(cap - a + b) + I(a > 0):b",
    ],
)
def test_a_jump_between_two_rows_leaves_no_average_slope(term):
    model = formula.infer(f"y ~ a + b + {term}", continuous_data())
    with pytest.warns(UserWarning, match="jumps along 'a'"):
        effects = model.marginal_effects()["coef"]
    assert np.isnan(effects["a"]) and np.isfinite(effects["b"])


@pytest.mark.parametrize(
    ("variable", "terms"),
    [
        ("a", "a + I((a - 0.5) * (a > 0.5))"),
        ("a", "np.abs(a) + np.tanh(5 * a)"),
        ("a", "a + np.log(cap + b - a)"),
        ("a", "a + np.minimum(a, 0.5) * high"),
        ("quarter", "quarter + np.cos(np.pi * quarter)"),
        ("income", "np.log(income) + I(income**2):b"),
    ],
)
def test_a_kink_or_a_steep_term_is_no_jump(variable, terms):
    data = continuous_data()
    model = formula.infer(f"y ~ {terms}", data)
    low, high = (
        model.predict(data.assign(**{variable: data[variable] + move}))["mean"]
        for move in (-1e-7, 1e-7)
    )
    found = model.marginal_effects().loc[variable, "coef"]
    assert found == pytest.approx((high - low).mean() / 2e-7, rel=1e-3)


def test_hypotheses_agree_with_statsmodels():
    model, other = formula.infer(SPECIFICATION, DATA), peer()
    for ours, theirs in [
        ("kids = 0, kids:yrs_married = 0", None),
        ("faith[T.low] - 2 * faith[T.mid] = 0.1", None),
        ("`np.log(age)` = yrs_married", "np.log(age) = yrs_married"),
        ("faith", "faith[T.low], faith[T.mid], faith[T.none]"),
        ("kids = 0, 2 * kids = 0", "kids"),
    ]:
        found, expected = model.test(ours), other.wald_test(theirs or ours, scalar=True)
        assert_allclose(
            found[:3], [expected.statistic, expected.df_denom, expected.pvalue], rtol=1e-4
        )
    for bad, message in [
        ("kid = 0", "linear equations"),
        ("kids * kids = 0", "linear"),
        ("kids = 0, kids = 1", "contradict"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.test(bad)


def test_each_term_outside_interactions_is_dropped_in_turn():
    table, full = formula.infer(SPECIFICATION, DATA).drop1(), peer()
    assert table.index.tolist() == ["<none>", "np.log(age)", "faith", "kids:yrs_married"]
    for term in table.index[1:]:
        reduced = peer(f"{SPECIFICATION} - {term}")
        expected = [
            full.df_model - reduced.df_model,
            reduced.deviance,
            reduced.aic,
            reduced.deviance - full.deviance,
        ]
        assert_allclose(table.loc[term].iloc[:4].astype(float), expected, rtol=1e-6)
    robust = formula.infer(SPECIFICATION, DATA, clusters="wave")
    assert robust.drop1().loc["faith", "p"] == robust.test("faith").p


def test_a_robust_test_of_a_term_counts_only_what_no_other_term_replaces():
    data = DATA.assign(devout=DATA.religious > 2, lowest=DATA.religious == 1)
    nested = formula.infer("affair ~ devout + faith", data, clusters="wave").drop1()
    assert nested["df"].tolist()[1:] == [0, 2] and np.isnan(nested.loc["devout", "p"])
    found = formula.infer("affair ~ faith + lowest", data, clusters="wave").drop1().loc["faith"]
    other = smf.logit("affair ~ faith", data).fit(
        disp=0, cov_type="cluster", cov_kwds={"groups": data.wave}
    )
    expected = other.wald_test("faith[T.low] = 0, faith[T.mid] = 0", scalar=True)
    assert_allclose([found["df"], found["statistic"]], [2, expected.statistic], rtol=1e-4)


@pytest.mark.slow
def test_the_other_models_work():
    same_table(
        formula.infer("children ~ age + faith", DATA, model=jl.Poisson()),
        peer("children ~ age + faith", family=sm.families.Poisson()),
    )
    probit = formula.infer("affair ~ age", DATA, model=jl.Probit())
    assert_allclose(
        probit.marginal_effects()["se"],
        smf.probit("affair ~ age", DATA).fit(disp=0).get_margeff().margeff_se,
        rtol=1e-5,
    )

    several, other = (
        formula.infer("faith ~ age + educ", DATA),
        smf.mnlogit(
            "code ~ age + educ", DATA.assign(code=DATA.faith.astype("category").cat.codes)
        ).fit(disp=0),
    )
    assert_allclose(several.predict(DATA)["mean"], other.predict(), rtol=1e-5)
    assert_allclose(
        several.marginal_effects()["se"].unstack(), other.get_margeff().margeff_se, rtol=1e-4
    )
    assert several.test("age = 0").df == 3 and "class low" in repr(several)

    graded = DATA.assign(
        faith=pd.Categorical(DATA.faith, ["none", "low", "mid", "high"], ordered=True)
    )
    ordinal = formula.infer("faith ~ age + kids", graded, model=jl.Ordinal(4))
    assert ordinal.names[:2] == ("cut none|low", "cut low|mid")
    row = np.array([1, 0, 0, -30, -1])
    reach = 1.959964 * np.sqrt(row @ ordinal.covariance @ row)
    first = ordinal.predict(pd.DataFrame({"age": [30], "kids": [True]})).xs("none", axis=1, level=1)
    assert_allclose(
        first.iloc[0], expit(row @ ordinal.coef + np.array([0, -reach, reach])), rtol=1e-5
    )
    assert_allclose(ordinal.marginal_effects()["coef"].groupby("term").sum(), 0, atol=1e-9)

    matched = DATA.assign(pair=np.arange(len(DATA)) % 300)
    conditional = formula.infer("affair ~ age + faith", matched, strata="pair")
    assert "intercept" not in conditional.names and conditional.drop1().loc["faith", "df"] == 3
    assert_allclose(conditional.predict(matched)["mean"].groupby(matched.pair).sum(), 1)
    assert_allclose(
        formula.fit("affair ~ age + faith", matched, strata="pair").predict(matched)["mean"],
        conditional.predict(matched)["mean"],
        atol=1e-3,
    )


def test_a_combination_that_never_occurs_is_not_predicted():
    data = DATA[~(DATA.kids & (DATA.faith == "none"))]
    model = formula.infer("affair ~ kids * faith", data)
    with pytest.warns(UserWarning, match="aliased"):
        found = model.predict(pd.DataFrame({"kids": [True, False], "faith": "none"}))
    assert found["mean"].isna().tolist() == [True, False]


def test_a_factor_with_many_levels_is_never_written_out(monkeypatch):
    seen, fit = [], jl.fit
    monkeypatch.setattr(jl, "fit", lambda X, y, **options: seen.append(X) or fit(X, y, **options))
    model = formula.fit("affair ~ C(wave) + age", DATA, l2={"C(wave)": 0.01})
    assert isinstance(seen[0], jl.CategoricalMatrix) and seen[0].levels == (49,)
    dummies = pd.get_dummies(DATA.wave, drop_first=True)
    dense = fit(np.c_[DATA.age, dummies], DATA.affair, l2=np.r_[0, np.full(49, 0.01)])
    assert_allclose(
        model.predict(DATA[::-1])["mean"][::-1],
        jl.predict_proba(dense.params, np.c_[DATA.age, dummies]),
        atol=1e-4,
    )
    assert model.to_frame().index[2] == "C(wave)[T.1]"


@pytest.mark.slow
def test_cross_validation_chooses_among_whole_terms():
    model = formula.cross_validate(
        "affair ~ . - affairs - religious",
        DATA,
        group_lasso="auto",
        n_penalties=8,
        standardize=True,
        groups="wave",
    )
    kept = model.to_frame()["best_1se"] != 0
    assert kept["rate_marriage"] and not kept.all() and kept[model.terms["faith"]].nunique() == 1
    assert "wave" not in model.terms and model.grid.shape == (8,) and len(repr(model)) < 1500
    assert (model.predict(DATA, at="best_1se") != model.predict(DATA)).any(axis=None)
    assert plot.validation_curve(model).get_xlabel() == "penalty"


def test_names_stay_text():
    nasty = "<b>$\\frac$ &\n"
    data = DATA.assign(faith=DATA.faith.replace("low", nasty)).rename(columns={"age": "$a_$ <i>"})
    model = formula.infer("affair ~ faith + `$a_$ <i>`", data)
    for shown in (model, formula.fit("affair ~ faith + `$a_$ <i>`", data)):
        assert "&lt;i&gt;" in shown._repr_html_() and not re.search("<[bi]>", shown._repr_html_())
    forest = plot.odds_ratios(model)
    assert [label.get_text() for label in forest.get_yticklabels()] == list(model.names[1:])
    assert_allclose(forest.lines[0].get_xdata(), np.exp(model.coef[1:]))
    curve = plot.predicted_probability(model, "$a_$ <i>", at={"faith": "mid"})
    ages, means = curve.lines[0].get_data()
    assert_allclose(means, model.predict(pd.DataFrame({"$a_$ <i>": ages, "faith": "mid"}))["mean"])
    path = plot.coefficient_path(
        jl.path(data[["$a_$ <i>", "educ"]].add_prefix("_"), data.affair, l1="auto", n_penalties=3)
    )
    assert len(path.get_legend().get_texts()) == 2
    for ax in (forest, curve, path, plot.predicted_probability(model, "faith")):
        ax.figure.canvas.draw()


@pytest.mark.parametrize(
    ("specification", "options", "message"),
    [
        ("affair + age", {}, "outcome ~"),
        ("affair ~ agee", {}, "no column 'agee'. Did you mean 'age'"),
        ("affair ~ age +* educ", {}, "cannot be read"),
        ("affair ~ age | wave", {}, "Random effects"),
        ("affair ~ age + (1|wave)", {}, "Random effects.* no syntax here"),
        ("affair ~ (1 + age || wave) + kids", {}, "Random effects"),
        ("affair ~ age ~ kids", {}, "one `~`|cannot be read"),
        ("affair ~ np.log(children)", {}, r"'np.log\(children\)' is not finite"),
        ("educ ~ age", {}, "6 distinct values"),
        ("faith ~ age", {"model": jl.Ordinal(4)}, "no order"),
        ("affair ~ age", {"event": "yes"}, "one of two levels"),
        ("affair ~ age", {"weights": "size"}, "no column 'size'"),
        ("affair ~ age", {"weights": np.ones(3)}, "3 values"),
        ("affair ~ age", {"weights": DATA.age[::-1]}, "indexes"),
        ("affair ~ I(wave^2)", {}, r"exclusive or\. Write `\*\*`"),
        ("affair ~ age + offset(educ)", {}, "offset="),
        ("affair ~ DATA.age", {}, "no column of"),
    ],
)
def test_bad_input_names_its_cause(specification, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        formula.infer(specification, DATA, **options)


@pytest.mark.parametrize("right", ["age +", "age kids", "(age", "age + )", "age ** kids", "a $ b"])
def test_a_syntax_error_has_no_colour_codes(right):
    with pytest.raises(ValueError) as caught:
        formula.fit(f"affair ~ {right}", DATA)
    assert "\x1b" not in "".join(traceback.format_exception(caught.value))


def test_a_bad_hypothesis_has_no_colour_codes():
    with pytest.raises(ValueError, match="linear equations") as caught:
        formula.infer("affair ~ age", DATA).test("age + = 0)")
    assert "\x1b" not in "".join(traceback.format_exception(caught.value))


def test_a_bar_in_code_or_in_a_name_is_no_random_effect():
    data = DATA.assign(**{"a|b": DATA.educ})
    model = formula.fit("affair ~ `a|b` + I(kids | (age > 30)) + {kids | (age > 40)}", data)
    assert len(model.terms) == 3


YEARS = pd.DataFrame({"year": 2020.0 + (np.arange(64) < 8), "y": np.arange(64) % 3 == 0})


def test_a_fit_in_float64_keeps_an_optimizer_s_key_and_resumes():
    solver = optax.noisy_sgd(1e-7, key=jax.random.key(0))
    train = partial(formula.fit, "y ~ year", YEARS, solver=solver, tol=0)
    first = pickle.loads(pickle.dumps(train(max_iter=1)))
    assert first.params.coef.dtype == np.float64
    assert_allclose(train(max_iter=1, init=first.result).params.coef, train(max_iter=2).params.coef)


@pytest.mark.parametrize("has_cpu", [True, False])
def test_x64_is_never_set_for_a_tpu(monkeypatch, has_cpu):
    def no_backend(**_):
        raise RuntimeError("Unknown backend cpu")

    def enable_x64(wanted, enable=jax.enable_x64):
        assert not wanted or jax.config.jax_default_device.platform == "cpu"
        return enable(wanted)

    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "enable_x64", enable_x64)
    if not has_cpu:
        monkeypatch.setattr(jax, "local_devices", no_backend)
    for call in (formula.fit, formula.infer):
        model = call("y ~ year" if has_cpu else "y ~ center(year)", YEARS)
        assert model.result.params.coef.dtype == (np.float64 if has_cpu else np.float32)
        assert_allclose(model.predict(YEARS)["mean"][[0, 63]], [3 / 8, 19 / 56], rtol=1e-4)
