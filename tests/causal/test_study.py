"""`vb.counterfactual` and its result, on Proposition 99."""

import io

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import vbjax as vb
from tests.support import assert_close

pytestmark = pytest.mark.heavy

PROP99 = vb.datasets.prop99()


def fit_prop99(panel=PROP99, **options):
    options = options if "treated" in options else {"treatment": "treated"} | options
    return vb.counterfactual(panel, outcome="cigsale", unit="state", time="year", **options)


def select_row(state, year):
    return (PROP99["state"] == state) & (PROP99["year"] == year)


def replace_values(column, rows, value):
    return PROP99.assign(**{column: PROP99[column].astype(object).mask(rows, value)})


@pytest.fixture(scope="module")
def study():
    return fit_prop99()


def test_prop99_dataset_matches_the_reference(reference):
    expected = pd.read_csv(reference / "data/panels/prop99.csv")
    expected = expected.sort_values(["state", "year"], ignore_index=True)
    pd.testing.assert_frame_equal(PROP99, expected, rtol=1e-6)


def test_default_method_covers_published_prop99_estimates(study):
    # Published estimates range from -15.6 (synthetic DiD) to -19.5 (synthetic control).
    assert -21 < study.att < -14
    assert study.att_interval[0] < -19.5 < -15.6 < study.att_interval[1] < 0
    assert (study.treated, study.start) == ("California", 1989)
    for text in ("California, from 1989", f"{study.att:.2f}", "38 donors", "excludes zero"):
        assert text in study.summary()


def test_study_tables_are_mutually_consistent(study):
    effects, weights = study.effects, study.weights
    assert list(effects) == [
        "unit",
        "time",
        "observed",
        "counterfactual",
        "effect",
        "lower",
        "upper",
    ]
    assert list(weights) == ["treated", "donor", "time", "weight"]
    after = effects[effects["time"] >= 1989]
    assert_close(after["effect"].mean(), study.att)
    assert_close(after["effect"].cumsum().to_numpy(), study.cumulative["effect"].to_numpy())
    assert_close(tuple(study.cumulative.iloc[-1][["lower", "upper"]] / 12), study.att_interval)
    assert effects.eval("lower < effect < upper").all()
    joined = weights.merge(PROP99, left_on=["donor", "time"], right_on=["state", "year"])
    weighted = joined.eval("weight * cigsale").groupby(joined["time"]).sum().to_numpy()
    trend = study.fit.posterior["trend"].mean[0]
    assert_close(weighted + trend, effects["counterfactual"].to_numpy())
    assert_close(tuple(study.unit_effects.iloc[0][["lower", "upper"]]), study.att_interval)
    columns = ["effect", "lower", "upper"]
    assert_close(study.event_study[columns][14:].to_numpy(), after[columns].to_numpy())
    assert list(study.event_study["event_time"]) == list(range(-14, 12))
    assert_close(tuple(study.cohort_effects.iloc[0][columns]), (study.att, *study.att_interval))
    assert study.standard_error == pytest.approx(vb.tidy(study.fit).loc["att", "standard_error"])


def test_detectable_effect_has_the_requested_power(study):
    att = study.fit.posterior["att"]
    errors = np.asarray(study.fit.posterior.sample(jax.random.key(0), 20_000)["att"]) - att.mean
    is_detected = abs(errors + study.detectable_effect(0.7)) > study.att - study.att_interval[0]
    assert is_detected.mean() == pytest.approx(0.7, abs=0.02)


YEARS = PROP99["year"].astype(str)
EQUIVALENT_TABLES = {
    "descending": PROP99.sort_values("year", ascending=False),
    "shuffled": PROP99.sample(frac=1, random_state=0),
    "indexed": PROP99.set_index(["state", "year"]),
    "repeated index": PROP99.set_axis([0] * len(PROP99)),
    "polars": pl.DataFrame(PROP99.to_dict("list")),
    "polars dates": pl.DataFrame(PROP99.to_dict("list")).with_columns(year=pl.date("year", 1, 1)),
    "float years": PROP99.astype({"year": float}),
    "text years": PROP99.assign(year=YEARS),
    "timestamps": PROP99.assign(year=pd.to_datetime(YEARS)),
    "zoned": PROP99.assign(year=pd.to_datetime(YEARS).dt.tz_localize("Asia/Tokyo")),
    "periods": PROP99.assign(year=pd.PeriodIndex(YEARS, freq="Y")),
    "day-first text": PROP99.assign(year="31/12/" + YEARS),
    "booleans": PROP99.astype({"treated": bool}),
    "all text": PROP99.astype(str),
    "nullable": PROP99.convert_dtypes(),
    "categories": PROP99.astype({"state": "category", "year": "category"}),
    "spaces": replace_values("state", select_row("Utah", 1980), " Utah ").rename(
        columns={"year": "year "}
    ),
    "blank rows": PROP99.reindex([*range(50), -1, *range(50, len(PROP99)), -2]),
}


@pytest.mark.parametrize("name", EQUIVALENT_TABLES)
def test_result_is_invariant_to_the_table_format(study, name):
    other = fit_prop99(EQUIVALENT_TABLES[name])
    assert other.att_interval == pytest.approx(study.att_interval, rel=1e-9)
    pd.testing.assert_frame_equal(*(s.effects.drop(columns="time") for s in (other, study)))
    assert [str(time)[:4] for time in other.effects["time"]] == list(map(str, range(1970, 2001)))


@pytest.mark.parametrize("name", ["shuffled", "text years", "zoned", "periods", "day-first text"])
@pytest.mark.parametrize("start", [1989, "1989"])
def test_treated_and_start_equal_the_treatment_column(study, name, start):
    assert fit_prop99(
        EQUIVALENT_TABLES[name], treated="California", start=start
    ).att == pytest.approx(study.att)


def test_counterfactual_does_not_modify_its_input():
    frame = EQUIVALENT_TABLES["spaces"].copy()
    fit_prop99(frame)
    pd.testing.assert_frame_equal(frame, EQUIVALENT_TABLES["spaces"])


def test_duplicate_donors_have_equal_weights(study):
    copied = fit_prop99(
        pd.concat([PROP99, PROP99[PROP99["state"] == "Utah"].assign(state="Deseret")])
    )
    weights = copied.weights.pivot(index="time", columns="donor", values="weight")
    assert_close(weights["Utah"].to_numpy(), weights["Deseret"].to_numpy(), atol=1e-7)
    assert copied.att == pytest.approx(study.att, abs=1)


@pytest.mark.parametrize("year", [1980, 1995])
def test_treated_unit_may_have_a_missing_outcome(study, year):
    blank = fit_prop99(replace_values("cigsale", select_row("California", year), None))
    absent = fit_prop99(PROP99[~select_row("California", year)])
    assert blank.att == absent.att == pytest.approx(study.att, abs=1)
    assert blank.att == pytest.approx(blank.effects["effect"][19:].mean())
    assert np.isfinite(blank.effects["counterfactual"]).all()
    assert "1 of them with no outcome" in blank.summary()


def test_relative_effect_keeps_its_sign_with_a_negative_baseline(study):
    lowered = fit_prop99(PROP99.assign(cigsale=PROP99["cigsale"] - 500))
    assert abs(lowered.att - study.att) < study.standard_error  # the scale is learned
    assert lowered.relative_interval[0] < lowered.relative_effect < lowered.relative_interval[1] < 0


@pytest.mark.parametrize(("tail", "relation"), [(0.04, "includes"), (0.02, "excludes")])
def test_summary_interval_and_p_value_agree(study, tail, relation):
    quantile = study.fit.posterior["att"].quantile(1 - tail)
    shifted = fit_prop99(
        PROP99.assign(cigsale=PROP99["cigsale"] - quantile * PROP99["treated"]), level=0.95
    )
    assert shifted.p_value == pytest.approx(2 * tail)
    assert (shifted.att_interval[1] > 0) == (relation == "includes")
    assert f"95% interval {relation} zero" in " ".join(shifted.summary().split())


@pytest.mark.parametrize(
    ("panel", "options", "message"),
    [
        (
            replace_values("state", select_row("Utah", 1980), "Utah."),
            {},
            "has both 'Utah' and 'Utah.'",
        ),
        (PROP99, {"covariates": ["beer"]}, "'beer' of 'Alabama' is missing or infinite at '1970'"),
        (
            PROP99.assign(era=PROP99["year"] // 10),
            {"covariates": ["retprice", "era"], "method": vb.SyntheticDiD()},
            "'era' is explained",
        ),
        (PROP99, {"covariates": "cigsale"}, "cannot also be a covariate"),
        (
            replace_values("cigsale", select_row("Utah", 1980), np.inf),
            {},
            "'Utah' is infinite at '1980'",
        ),
        (
            replace_values("cigsale", select_row("Utah", 1980), "74,8"),
            {},
            "'74,8' for 'Utah' at 1980",
        ),
        (
            pd.concat([PROP99, PROP99[select_row("Utah", 1980)]]),
            {},
            "more than one row for 'Utah' at 1980",
        ),
        (replace_values("state", select_row("Utah", 1980), "utah "), {}, "both 'Utah' and 'utah'"),
        (
            replace_values("state", select_row("Alabama", 1975), None),
            {},
            "'state' is empty in row 5",
        ),
        (replace_values("year", select_row("Alabama", 1975), " "), {}, "'year' is empty in row 5"),
        (replace_values("year", select_row("Utah", 1980), "198O"), {}, "holds '198O'"),
        (PROP99.assign(year="01/02/" + YEARS), {}, "ambiguous: '01/02/1970'"),
        (PROP99.replace({"year": {2000: 2100}}), {}, "gap between 1999 and 2100"),
        (PROP99.assign(treated=0), {}, "No unit is treated"),
        (
            PROP99[~select_row("California", 1989)],
            {},
            "'California' has no treatment status at '1989'",
        ),
        (PROP99.assign(cigsale=1.0), {}, "No unit's outcome varies"),
        (
            replace_values("cigsale", PROP99["treated"] == 1, None),
            {},
            "no outcome in any treated period",
        ),
        (replace_values("treated", select_row("Utah", 1980), 2), {}, "holds 2 for 'Utah' at 1980"),
        (PROP99.rename(columns={"cigsale": "Cigsales"}), {}, "no column 'cigsale'. Did you mean"),
        (pd.concat([PROP99, PROP99["year"]], axis=1), {}, "2 columns named 'year'"),
        (PROP99.iloc[:0], {}, "no rows"),
        (PROP99.to_numpy(), {}, "pandas or polars"),
        (PROP99, {"treated": "Califronia", "start": 1989}, "Did you mean 'California'"),
        (PROP99, {"treated": "California", "start": 2010}, "after the panel's last period"),
        (
            PROP99,
            {"treated": "California"},
            "start= the first treated period together with treated=",
        ),
        (PROP99, {"level": 90}, "between 0 and 1"),
        (PROP99, {"method": vb.SyntheticDiD}, "built with brackets"),
        (PROP99, {"sampler": vb.NUTS(), "method": vb.DiD()}, "DiD cannot be fitted by"),
        (PROP99.iloc[[0] * 200_001].assign(state=range(200_001)), {}, "limits are"),
    ],
)
def test_invalid_input_raises_input_error(panel, options, message):
    with pytest.raises(vb.InputError, match=message):
        fit_prop99(panel, **options)


@pytest.mark.parametrize(
    ("panel", "message"),
    [
        (replace_values("cigsale", PROP99["state"] == "Utah", None), "'Utah' has too few outcomes"),
        (replace_values("state", select_row("Utah", 1980), "Utha"), "'Utha' has too few outcomes"),
        (PROP99.query("state != 'Utah' or year < 1989"), "'Utah' has too few .* or none after"),
        (PROP99.query("year != 1980 or state == 'California'"), "untreated outcome in 1980"),
        (replace_values("treated", PROP99["state"] == "Utah", 1), "'Utah' has no outcome before"),
    ],
)
def test_unusable_rows_are_left_out_with_a_warning(study, panel, message):
    with pytest.warns(UserWarning, match=message):
        assert fit_prop99(panel).att == pytest.approx(study.att, abs=study.standard_error / 2)


@pytest.mark.parametrize("name", ["shuffled", "periods", "zoned"])
def test_plot_matches_the_tables_and_renders_names_literally(name):
    study = fit_prop99(EQUIVALENT_TABLES[name].replace({"state": {"California": r"$\broken$"}}))
    figure = study.plot(ylabel=r"$\also{$")
    figure.savefig(io.BytesIO())
    outcome_axes, effect_axes, cumulative_axes = figure.axes
    assert r"$\broken$" in outcome_axes.get_title("left")
    assert_close(outcome_axes.lines[0].get_ydata(), study.effects["counterfactual"].to_numpy())
    assert_close(effect_axes.lines[0].get_ydata(), study.effects["effect"].to_numpy())
    assert_close(cumulative_axes.lines[0].get_ydata()[-1], 12 * study.att)
