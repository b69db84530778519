"""How a formula reads a frame: missing values, dtypes, names and sizes."""

import datetime
import decimal
import pickle
import pickletools
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.discrete.conditional_models import ConditionalLogit

import jaxlogit as jl
from jaxlogit import formula

N = 400
ROW = np.arange(N)
_rng = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "x": _rng.normal(size=N),
        "z": _rng.uniform(0.5, 4, N),
        "age": _rng.integers(18, 90, N),
        "flag": _rng.random(N) < 0.5,
        "site": _rng.choice(["east", "north", "west"], N),
    }
)
DATA["y"] = (_rng.logistic(size=N) < DATA.x + DATA.flag - 0.5).astype(int)
HOLES = DATA.assign(
    x=DATA.x.where(ROW % 7 > 0),
    flag=DATA.flag.astype(object).where(ROW % 9 > 0),
    site=DATA.site.where(ROW % 11 > 0),
    y=DATA.y.where(ROW % 13 > 0),
)


def logit(y, *columns):
    """statsmodels' fit to the rows that have every value."""
    X = np.column_stack([np.ones(N), *columns]).astype(float)
    return sm.Logit(np.asarray(y, float), X, missing="drop").fit(disp=0, tol=1e-12)


def same_fit(model, other):
    assert model.n_dropped == N - other.nobs
    assert_allclose([model.coef, model.se], [other.params, other.bse], rtol=1e-5, atol=1e-14)


def libraries(frame):
    arrow = pyarrow.Table.from_pandas(frame)
    return frame, arrow.to_pandas(types_mapper=pd.ArrowDtype), polars.from_arrow(arrow)


def unless_missing(values, column):
    return values.astype(float).where(column.notna())


X, Z, FLAG, SITE = HOLES.x, HOLES.z, HOLES.flag.astype(float), HOLES.site


@pytest.mark.parametrize(
    ("term", "by_hand"),
    [
        ("I(x > 0)", unless_missing(X > 0, X)),
        ("I(site == 'west')", unless_missing(SITE == "west", SITE)),
        ("C(site.str.contains('t$'))", unless_missing(SITE != "north", SITE)),
        ("I(~flag)", 1 - FLAG),
        ("np.where(x > 0, z, 0)", unless_missing(Z * (X > 0), X)),
        ("I(x.map(lambda x: max(x, 0)))", X.clip(lower=0)),
        ("I(site.map({'east': 1, 'west': 2}) > 1)", SITE.map({"east": 0, "west": 1})),
        ("pd.cut(age, [17, 50, 70])", (DATA.age > 50).astype(float).where(DATA.age <= 70)),
        ("np.sqrt(x + 1)", (X + 1).where(X > -1) ** 0.5),
        ("scale(x)", (X - X.mean()) / X.std()),
        ("scale(poly(x, 1))", (X - X.mean()) / X.std()),
        ("I(x > np.percentile(x, 40))", unless_missing(X.gt(X.quantile(0.4)), X)),
        ("I(x.fillna(0))", X.fillna(0)),
        ("I(x.isna())", X.isna()),
        ("I(x.replace(np.nan, 0))", X.fillna(0)),
        (
            "I(site.map(lambda s: len(s.replace('st', ''))))",
            SITE.map({"east": 2, "north": 5, "west": 2}),
        ),
        ("np.nan_to_num(x)", X.fillna(0)),
        ("I(flag.fillna(0))", FLAG.fillna(0)),
        ("I((x > 0).fillna(True))", ~X.le(0)),
        ("I(site.str.upper().fillna('none') == 'none')", SITE.isna()),
        ("I(x.fillna(1 * flag) > 0)", unless_missing(X.fillna(FLAG) > 0, X.fillna(FLAG))),
        ("np.where(z > 2, x, 0)", X.where(Z > 2, 0)),
        ("I((z > 2) & (x > 0))", unless_missing(X > 0, X).where(Z > 2, 0)),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_row_goes_if_an_evaluated_term_is_missing(term, by_hand):
    other = logit(HOLES.y, by_hand)
    expected = other.predict(np.c_[np.ones(N), by_hand].astype(float))
    for data in libraries(HOLES):
        model = formula.infer(f"y > 0 ~ {term}", data)
        same_fit(model, other)
        assert_allclose(model.predict(data)["mean"], expected, rtol=1e-6)
        assert_allclose(model.predict(data[:1])["mean"], expected[:1], rtol=1e-6)


def test_lags_and_groups_go_by_the_rows_as_they_were_given():
    for term in ("lag(x)", "I(x.shift())"):
        same_fit(formula.infer(f"y ~ {term}", HOLES), logit(HOLES.y, X.shift()))
    term = "I(x.fillna(x.groupby(age // 30).transform('mean')))"
    filled = X.fillna(X.groupby(DATA.age // 30).transform("mean"))
    same_fit(formula.infer(f"y ~ {term}", HOLES), logit(HOLES.y, filled))
    term = "I(x.groupby(age // 30).transform(lambda v: v > 0))"
    same_fit(formula.infer(f"y ~ {term}", HOLES), logit(HOLES.y, unless_missing(X > 0, X)))


def test_options_are_evaluated_before_rows_go():
    model = formula.infer("y ~ z", HOLES, offset="x.fillna(0)", weights="1 + (flag == 1)")
    kept = HOLES[HOLES.y.notna() & HOLES.flag.notna()]
    other = sm.GLM(
        kept.y, sm.add_constant(kept.z), sm.families.Binomial(),
        offset=kept.x.fillna(0), freq_weights=1 + kept.flag.astype(int),
    ).fit(tol=1e-12)  # fmt: skip
    assert_allclose([model.coef, model.se], [other.params, other.bse], rtol=1e-5)


def test_a_slope_is_averaged_over_the_rows_that_have_the_variable():
    model = formula.infer("y ~ I(x.fillna(0)) + I(x.isna())", HOLES)
    p = model.predict(HOLES.dropna(subset=["x", "y"]))["mean"]
    expected = model.coef[1] * (p * (1 - p)).mean()
    assert_allclose(model.marginal_effects().loc["x", "coef"], expected, rtol=1e-5)
    assert model.predict(model.profile_rows("x")).notna().all(axis=None)


def test_unused_levels_go_last():
    code = np.array([0, 1, 4])[ROW % 3]
    stage = pd.Categorical.from_codes(code, ["I", "IIa", "IIb", "III", "IV"], ordered=True)
    data = DATA.assign(stage=stage, y=DATA.y.where(code != 0))
    for frame in libraries(data)[:2]:
        same_fit(formula.infer("y ~ I(stage.cat.codes)", frame), logit(data.y, code))
        same_fit(formula.infer("y ~ I(stage > 'III')", frame), logit(data.y, code == 4))
        assert formula.infer("y ~ stage", frame).names == ("intercept", "stage[T.IV]")
    bands = formula.infer("y ~ pd.cut(age, [0, 10, 50, 100])", DATA)
    same_fit(bands, logit(DATA.y, DATA.age > 50))
    with pytest.raises(ValueError, match="which the fit did not see"):
        bands.predict(pd.DataFrame({"age": [5]}))


def test_a_declared_order_of_levels_is_kept():
    def graded(codes, levels):
        column = pd.Categorical.from_codes(codes, levels, ordered=True)
        pandas, arrow, other = libraries(DATA.assign(grade=column))
        return (
            pandas,
            arrow,
            other.cast({"grade": polars.String}).cast({"grade": polars.Enum(levels)}),
        )

    for data in graded(DATA.y, ["low", "high"]):
        same_fit(formula.infer("grade ~ x", data), logit(DATA.y, DATA.x))
    for data in graded(DATA.flag.astype(int), ["low", "high"]):
        same_fit(formula.infer("y ~ grade", data), logit(DATA.y, DATA.flag))
    codes, levels = DATA.y + (DATA.z > 2), ["poor", "fair", "good"]
    expected = formula.infer("grade ~ x", DATA.assign(grade=codes), model=jl.Ordinal(3))
    for data in graded(codes, levels):
        model = formula.infer("grade ~ x", data, model=jl.Ordinal(3))
        assert model.classes == levels
        assert_allclose(model.coef, expected.coef)


@pytest.mark.parametrize("fit", [formula.infer, formula.fit, formula.cross_validate])
def test_an_ordinal_outcome_needs_an_order(fit):
    for data in (*libraries(DATA), *libraries(DATA.astype({"site": "category"}))):
        with pytest.raises(TypeError, match="no order"):
            fit("site ~ x", data, model=jl.Ordinal(3))


def test_a_time_zone_is_kept_and_new_rows_are_read_in_it():
    at = pd.Timestamp("2024-01-01", tz="Asia/Tokyo") + pd.to_timedelta(5 * ROW, "h")
    other, text = logit(DATA.y, at.hour >= 12), "y ~ I(at.dt.hour >= 12)"
    for data, new in zip(
        libraries(DATA.assign(at=at)), libraries(DATA.assign(at=at.tz_convert("UTC"))), strict=True
    ):
        model = formula.infer(text, data)
        same_fit(model, other)
        assert_allclose(model.predict(new)["mean"], other.predict(), rtol=1e-6)
    with pytest.raises(TypeError, match="Asia/Tokyo"):
        model.predict(DATA.assign(at=at.tz_localize(None)))


@pytest.mark.parametrize(
    "make", [lambda i: datetime.date(2024, 1, 1 + i), datetime.time, datetime.timedelta]
)
def test_a_time_of_any_type_is_no_term(make):
    for data in libraries(DATA.assign(at=pd.Series([make(i % 3) for i in range(N)], dtype=object))):
        for term in ("at", "I(at)"):
            with pytest.raises(TypeError, match="A time has no unit"):
                formula.infer(f"y ~ {term}", data)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dropped")
def test_identifiers_stay_exact_beside_a_missing_one():
    sets = ROW // 4
    ids = [None, *(10**18 + sets[1:]).tolist()]
    other = ConditionalLogit(DATA.y[1:], DATA[["x"]][1:], groups=sets[1:]).fit(method="newton")
    decimals = [i and decimal.Decimal(i) for i in ids]
    frames = *libraries(DATA.assign(id=pd.array(ids, "Int64"))), DATA.assign(id=decimals)
    for data, strata in [
        *((frame, "id") for frame in frames),
        (DATA, ids),
        (DATA, pyarrow.array(ids)),
    ]:
        model = formula.infer("y ~ x", data, strata=strata)
        assert_allclose([model.coef, model.se], [other.params, other.bse], rtol=1e-4)
    same_fit(
        formula.infer("y ~ I(id.fillna(0) % 2)", frames[2]), logit(DATA.y, sets % 2 * (ROW > 0))
    )
    two_ways = [
        formula.infer("y ~ x", frames[2], clusters=clusters).se
        for clusters in (frames[2].select("id", "age"), (np.where(ROW, sets, np.nan), "age"))
    ]
    assert_allclose(*two_ways)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_integers_wrap_nowhere_and_stay_integers_elsewhere():
    def log_square(values):
        return np.log(values * values)

    sales, count = 10**8 * DATA.age, DATA.age.astype(np.uint8)
    for term, by_hand in [
        ("log_square(sales)", 2 * np.log(sales)),
        ("I(sales**2 / 1e19)", sales.astype(float) ** 2 / 1e19),
        ("I(sales**-1 * 1e9)", 1e9 / sales),
        ("I((sales * sales) % 7)", sales.map(lambda v: v * v % 7)),
        ("I(count - 50)", DATA.age - 50),
        ("I(sales & 256 > 0)", sales & 256 > 0),
        ("I(sales.map(lambda v: str(v).endswith('0' * 9)))", DATA.age % 10 == 0),
    ]:
        model = formula.infer(f"y ~ {term}", DATA.assign(sales=sales, count=count))
        same_fit(model, logit(DATA.y, by_hand))
    data, text = DATA.assign(sales=sales), "y ~ C(sales > 5e9) + I(sales**2)"
    floats = data.astype({"sales": float})
    assert_allclose(formula.infer(text, data).z, formula.infer(text, floats).z, rtol=1e-6)


@pytest.mark.parametrize("term", ["stamp", "center(stamp)", "I(stamp / 1e9)", "bs(stamp, df=4)"])
def test_integers_whose_differences_floats_would_lose_are_refused(term):
    with pytest.raises(ValueError, match="Subtract an origin"):
        formula.infer(f"y ~ {term}", DATA.assign(stamp=2**60 + DATA.age))


@pytest.mark.parametrize("spread", [10, 1e4])
def test_timestamps_give_the_right_answer_or_are_refused(spread):
    data = DATA.assign(stamp=1.7e9 + spread * DATA.x)
    other = logit(DATA.y, DATA.x)
    table = formula.infer("y ~ stamp", data)
    assert_allclose(
        [table.coef[1], table.se[1]], [other.params[1] / spread, other.bse[1] / spread], 1e-5
    )
    for model in (
        formula.fit("y ~ stamp", data),
        formula.cross_validate("y ~ stamp", data, l2=[1e-7, 1e-8]),
    ):
        model = pickle.loads(pickle.dumps(model))
        assert_allclose(model.predict(data)["mean"], other.predict(), atol=1e-3)
        intercept, slope = model.to_frame().iloc[:, 0]
        assert_allclose(slope, table.coef[1], rtol=1e-2)
        assert_allclose(expit(intercept + slope * data.stamp), other.predict(), atol=1e-3)
    near = formula.infer("y ~ center(stamp)", data)
    assert_allclose(near.predict(data)["mean"], other.predict(), rtol=1e-5)
    if spread > 1000:
        assert_allclose(table.predict(data), near.predict(data), rtol=1e-3)
        assert_allclose(table.marginal_effects(), near.marginal_effects(), rtol=1e-3, atol=1e-12)
        return
    for use in (lambda: table.predict(data), lambda: table.test("intercept + 1700000000 * stamp")):
        with pytest.raises(ValueError, match="Subtract an origin"):
            use()


@pytest.mark.parametrize(
    ("first", "second"),
    [("share <65", "share >65"), ("a b", "a_b"), ("a b c", "a b"), ("dose \u00b5g", "dose \u03bcg"),
     ("class", "a"), ("it's", "f(x)"), ("scale", "Intercept"), ("1", "0")],
)  # fmt: skip
def test_any_name_works_in_backticks(first, second):
    data = DATA[["y", "z", "age"]].rename(columns={"z": first, "age": second})
    z, age = ((c - c.mean()) / c.std() for c in (DATA.z, DATA.age))
    for right, columns in [
        (f"scale(`{first}`) + scale(`{second}`)", [z, age]),
        (f"I(scale(`{first}`) - scale(`{second}`) * scale(`{second}`))", [z - age**2]),
        (f"`{first}` + Q({second!r})", [DATA.z, DATA.age]),
        (".", [DATA.z, DATA.age]),
        (f". - `{first}`", [DATA.age]),
    ]:
        model, other = formula.infer(f"y ~ {right}", data), logit(DATA.y, *columns)
        same_fit(model, other)
        assert_allclose(model.predict(data[:2])["mean"], other.predict()[:2], rtol=1e-6)
        assert "_quoted" not in repr(model)


@pytest.mark.parametrize("dtype", [str, "category"])
def test_new_text_is_held_only_to_the_levels_that_the_formula_makes(dtype):
    data = DATA.assign(site=DATA.site.str.upper().astype(dtype))
    model = formula.infer("y ~ C(site.str.lower())", data)
    found = model.predict(pd.DataFrame({"site": ["West"]}))["mean"]
    assert_allclose(found, DATA.y[DATA.site == "west"].mean(), rtol=1e-6)
    with pytest.raises(ValueError, match="has the level 'south'"):
        model.predict(pd.DataFrame({"site": ["South"]}))


@pytest.mark.slow
def test_a_stratum_is_not_predicted_if_an_aliased_column_varies_in_it():
    data = DATA.assign(set=ROW // 4, price=np.repeat(DATA.z[: N // 4], 4).to_numpy())
    model = formula.infer("y ~ x + price", data, strata="set")
    new = data[:8].assign(price=[1.0, 9, 2, 30, 0.1, 0.1, 0.1, 0.1])
    with pytest.warns(UserWarning, match="aliased"):
        found = model.predict(new)["mean"]
    expected = formula.infer("y ~ x", data, strata="set").predict(new)["mean"]
    assert_allclose(found, expected.where(new["set"] == 1), rtol=1e-6)


def test_no_exposure_predicts_no_events():
    model = formula.fit("age ~ x", DATA, model=jl.Poisson(), offset="np.log(z)")
    assert model.predict(DATA[:2].assign(z=0.0))["mean"].tolist() == [0, 0]


def test_a_series_of_weights_or_penalties_goes_by_its_labels():
    for name, given, more in [
        ("class_weight", {1: 3.0, 0: 1.0}, {"event": 0}),
        ("l2", {"z": 1.0, "x": 0.01}, {}),
        ("penalty_factor", {"z": 10.0, "x": 0.1}, {"l2": 0.1}),
    ]:
        fits = (
            formula.fit("y ~ x + z", DATA, **{name: g}, **more) for g in (given, pd.Series(given))
        )
        pd.testing.assert_frame_equal(*(model.to_frame() for model in fits))


@pytest.mark.parametrize(
    ("fit", "right", "message"),
    [
        (formula.infer, "x + id", "30,000 levels or columns, and the limit is 16,384"),
        (formula.infer, "C(row % 5000) + C(row % 5001)", "9,999 columns.* 8,192"),
        (formula.infer, "C(row % 100) * C(row % 101)", "10,099 columns.* 8,192"),
        (formula.fit, "x:id", "limit is 16,384"),
        (formula.fit, "C(row % 200) * C(row % 201)", "40,200 levels or columns"),
        (formula.fit, "bs(x, df=10**6)", "limit is 16,384"),
        (formula.fit, "hashed(id, levels=2**20)", "limit is 16,384"),
        (formula.cross_validate, " + ".join(f"x:C(row % {16000 + i})" for i in range(5)), "cells"),
    ],
)
def test_a_design_past_its_limits_is_refused_before_it_is_built(fit, right, message):
    row = np.arange(30_000)
    data = pd.DataFrame({"row": row, "id": row.astype(str), "x": np.sin(row), "y": row % 2})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            fit(f"y ~ {right}", data)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_a_pickle_holds_modules_by_name_and_names_nothing_private_to_formulas():
    for fit in (formula.infer, formula.fit):
        model = fit("y ~ pd.cut(age, [0, 40, 100])", DATA)
        stored = pickle.dumps(model)
        assert pickle.loads(stored).predict(DATA).equals(model.predict(DATA))
        texts = {value for _, value, _ in pickletools.genops(stored) if isinstance(value, str)}
        assert {text for text in texts if text.startswith("jaxlogit.formula")} == {
            "jaxlogit.formula"
        }


def test_models_pickled_by_version_0_2_give_what_they_gave():
    stored = pickle.loads(
        (Path(__file__).parents[1] / "fixtures/formula_0.2.0.pickle").read_bytes()
    )
    new = pd.DataFrame(stored["new"])
    for models in (stored["models"], pickle.loads(pickle.dumps(stored["models"]))):
        for name, model in models.items():
            assert_allclose(model.predict(new), stored["predictions"][name], rtol=1e-5)
            assert model.to_frame().iloc[:, 0].to_dict() == pytest.approx(
                stored["coefficients"][name]
            )
            assert model.formula in repr(model)
    table = models["infer"]
    assert table.marginal_effects()["coef"].to_dict() == pytest.approx(stored["effects"], rel=1e-5)
    assert table.drop1()["p"].to_dict() == pytest.approx(stored["drop1"], rel=1e-4, nan_ok=True)


def test_an_offset_that_is_one_number():
    plain, moved = (formula.infer("y ~ age", DATA, offset=offset) for offset in (None, 2.0))
    np.testing.assert_allclose(moved.predict(DATA), plain.predict(DATA), atol=1e-8)
    by_row = formula.infer("y ~ age", DATA, offset=np.zeros(len(DATA)))
    np.testing.assert_allclose(by_row.predict(DATA, offset=0), plain.predict(DATA), atol=1e-8)
