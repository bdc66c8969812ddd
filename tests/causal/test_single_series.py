"""Wide tables: one treated series with a few controls, or with none."""

import io

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import vbjax as vb
from tests.causal.simulations import covers_zero, draw_ar1
from tests.support import assert_close

DATES = pd.date_range("2021-01-04", periods=100)
START = DATES[80]


def make_wide_table(seed=0, effect=0.0):
    rng = np.random.default_rng(seed)
    controls = 50 + draw_ar1(rng, (100, 3), 0.95)
    sales = 20 + 2 * controls[:, 0] + rng.normal(size=100) + effect * (DATES >= START)
    return pd.DataFrame(controls, columns=["a", "b", "c"]).assign(date=DATES, sales=sales)


def fit_wide(table, **options):
    return vb.counterfactual(table, "sales", **{"time": "date", "start": START} | options)


def test_wide_table_recovers_the_effect_and_the_coefficient():
    study = fit_wide(make_wide_table(effect=4))
    assert study.att == pytest.approx(4, abs=0.6)
    total = study.cumulative.iloc[-1]
    assert total["lower"] < 80 < total["upper"] < 80 + 30
    assert study.mean_weights.to_dict() == pytest.approx({"a": 2, "b": 0, "c": 0}, abs=0.25)
    assert (study.treated, study.start) == ("sales", START)


@pytest.mark.parametrize("method", [None, vb.SyntheticDiD(), vb.DiD(), vb.ArCo()])
def test_the_units_of_a_control_change_nothing(method):
    table = make_wide_table()
    study = fit_wide(table, method=method)
    converted = fit_wide(table.eval("a = 32 + 1.8e6 * a\nb = b / 1e4"), method=method)
    pd.testing.assert_frame_equal(converted.effects, study.effects, atol=1e-4)
    assert_close(converted.mean_weights["a"] * 1.8e6, study.mean_weights["a"], rtol=1e-5)


@pytest.mark.parametrize(
    ("convert", "options"),
    [
        (lambda table: table[::-1], {}),
        (lambda table: table.set_index("date"), {"time": None}),
        (lambda table: table.astype(str), {"start": "2021-03-25"}),
        (lambda table: pl.DataFrame(table.astype({"date": str}).to_dict("list")), {}),
        (lambda table: table.assign(note="text"), {"donors": ["a", "b", "c"]}),
        (lambda table: table.assign(on=DATES >= START), {"start": None, "treatment": "on"}),
        (lambda table: pd.read_csv(io.StringIO(table.to_csv())), {}),
    ],
)
def test_equivalent_wide_tables_give_one_result(convert, options):
    table = make_wide_table()
    assert_close(
        fit_wide(convert(table), **options).att_interval, fit_wide(table).att_interval, 1e-6
    )


def test_a_control_that_is_constant_before_treatment_is_left_out():
    table = make_wide_table(effect=4)
    with pytest.warns(UserWarning, match="'campaign' is constant before treatment"):
        study = fit_wide(table.assign(campaign=1.0 * (DATES >= START)))
    assert study.att == pytest.approx(fit_wide(table).att)


def test_a_column_of_remarks_is_left_out():
    table = make_wide_table()
    with pytest.warns(UserWarning, match="'remarks' holds text"):
        assert fit_wide(table.assign(remarks="checked")).att == fit_wide(table).att


def test_a_column_that_counts_the_rows_is_no_control():
    table = make_wide_table().assign(date=range(100))
    with pytest.raises(vb.InputError, match="'date' counts the rows"):
        vb.counterfactual(table, "sales", start=80)
    assert vb.counterfactual(table.drop(columns="date"), "sales", start=80).start == 80


def test_interrupted_time_series_extrapolates_the_weekly_pattern():
    pattern = 100 + 10 * (DATES.day_of_week >= 5)
    noise = np.random.default_rng(0).normal(size=100)
    table = make_wide_table().assign(sales=pattern + noise + 3 * (DATES >= START))
    study = fit_wide(table, donors=[])
    assert_close(study.effects["counterfactual"][80:].to_numpy(), pattern[80:], atol=1)
    assert study.att_interval[0] < 3 < study.att_interval[1] < study.att_interval[0] + 2.5
    assert "interrupted time series" in study.summary()
    assert study.mean_weights.empty
    assert study.test_pre_trends().p_value > 0.1
    assert study.att == pytest.approx(fit_wide(table[["date", "sales"]]).att)
    study.plot().savefig(io.BytesIO())


def test_a_spike_in_the_last_period_does_not_carry_into_the_forecast():
    sales = 10 + 0.1 * draw_ar1(np.random.default_rng(0), 100, 1)
    sales[79] += 8
    assert abs(fit_wide(pd.DataFrame({"date": DATES, "sales": sales})).att) < 1.5


@pytest.mark.heavy
@pytest.mark.parametrize("persistence", [0, 0.7, 1])
def test_interrupted_time_series_has_nominal_coverage(persistence):
    series = 50 + draw_ar1(np.random.default_rng(0), (100, 60), persistence)
    tables = (pd.DataFrame({"date": DATES, "sales": sales}) for sales in series.T)
    assert 0.8 <= np.mean([covers_zero(fit_wide(table)) for table in tables]) <= 0.99


def test_a_covariate_enters_an_interrupted_time_series():
    study = fit_wide(make_wide_table(effect=4), donors=[], covariates="a")
    assert study.att == pytest.approx(4, abs=0.7)


@pytest.mark.heavy
def test_interrupted_time_series_runs_under_jit():
    Y = make_wide_table()[["sales"]].to_numpy()[:14]
    treated = np.arange(14)[:, None] >= 10

    def estimate(Y):
        return vb.fit(vb.TVPControl(), vb.PanelData(Y, treated)).posterior["att"]

    assert_close(jax.jit(estimate)(Y), estimate(Y), rtol=1e-6)


def test_real_series_agrees_with_causal_impact(reference):
    table = pd.read_csv(reference / "data/panels/impact_comparison.csv")
    study = vb.counterfactual(table, "CHANGED", start="2019-07-15", level=0.95)
    # R CausalImpact gives -657, from -2,076 to 832.
    assert -2076 < study.att < 832
    assert study.att_interval[0] < -657 < study.att_interval[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"donors": [], "method": vb.SyntheticDiD()}, "needs a control series. TVPControl"),
        ({"donors": ["sales"]}, "has another role"),
        ({"donors": ["aa"]}, "no column 'aa'"),
        ({"treated": "a"}, "the table is wide"),
        ({"cluster": "a"}, "need a long table"),
        ({"start": DATES[2], "donors": []}, "fewer than the 3 pre-treatment periods"),
    ],
)
def test_invalid_wide_call_names_the_cause(options, message):
    with pytest.raises(vb.InputError, match=message):
        fit_wide(make_wide_table(), **options)


def test_a_long_table_without_its_unit_column_is_refused():
    with pytest.raises(vb.InputError, match=r"more than once.*name its unit="):
        vb.counterfactual(vb.datasets.prop99(), "cigsale", time="year", start=1989)


def test_a_column_of_totals_is_no_control():
    with pytest.raises(vb.InputError, match="'total' is the sum of the other"):
        fit_wide(make_wide_table().eval("total = a + b + c + sales"))
