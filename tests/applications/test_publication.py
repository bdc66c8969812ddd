"""The publication study, on real anomalies and on simulated ones with a known effect."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import vbjax as vb
from tests.support import assert_close, get_figure_text
from vbjax.applications.publication.counterfactuals import estimate_by_factors
from vbjax.applications.publication.design import build_event_design
from vbjax.applications.publication.frame import read_anomalies
from vbjax.applications.publication.result import EventEstimates

RETURNS, SIGNALS = vb.simulate_anomalies(0, 24, effect=-3)


@pytest.fixture(scope="module")
def study():
    return vb.publication_effect(RETURNS, SIGNALS, least_controls=8, horizon=6)


@pytest.mark.heavy
def test_publication_effect_matches_the_reference_on_real_anomalies(reference):
    files = (reference / f"data/finance/osap_{name}.csv" for name in ("ls_returns", "signal_doc"))
    real = vb.publication_effect(*map(pd.read_csv, files))
    expected = json.loads((reference / "reference/publication_effect.json").read_text())
    assert_close(dict(real.means), {name: expected[name] for name in real.means.index})
    last_used_years = real.controls.query("used").groupby("event")["year"].max()
    assert dict(last_used_years) == {"publication": 2013, "sample end": 2009}
    assert real.counterfactuals()["year"].max() == 2013
    effects = real.shrunk().effects()
    assert len(effects) == 212
    assert effects[["effect", "lower", "upper"]].notna().all(axis=None)


def test_both_methods_find_an_effect_at_publication_and_none_at_sample_end(study):
    table = study.averages.set_index(["event", "window", "method"])["effect"].unstack()
    assert_close(table.loc["publication", "all"].to_numpy(), -3, 0, 0.4)
    assert_close(table.loc["sample end", "difference"].to_numpy(), -3, 0, 0.4)
    assert_close(table.loc["sample end", "unpublished"].to_numpy(), 0, 0, 0.4)
    events = study.event_study.query("event == 'publication'")
    assert_close(events["effect"].to_numpy(), -3.0 * (events["event_time"] > 0).to_numpy(), 0, 1.3)
    assert_close(study.shrunk(method="TVPControl").effects()["effect"].mean(), -3, 0, 0.4)


def test_estimate_average_has_nominal_coverage():
    covered = []
    for seed in range(60):
        anomalies = read_anomalies(*vb.simulate_anomalies(seed, 50, least_t=-np.inf))
        design = build_event_design(anomalies, "pub_year", 10, 12)
        effects, factor_count = estimate_by_factors(design, vb.FactorImputation(3))
        pooler = EventEstimates(design, {"factors": effects}, factor_count).build_pooler(0.9)
        pooled = pooler.estimate_average(effects.differences, design.treated_mask)
        covered.append(pooled["lower"] < -0.25 < pooled["upper"])
    assert 0.82 <= np.mean(covered) < 1


@pytest.mark.heavy
def test_tvp_control_is_net_of_the_in_sample_premium():
    returns, signals = vb.simulate_anomalies(0, 40, effect=0, least_t=-np.inf)
    end_years = returns["signalname"].map(signals.set_index("Acronym")["SampleEndYear"])
    inflated = returns.assign(ret=returns["ret"] + 1.0 * (returns["date"].dt.year <= end_years))
    study = vb.publication_effect(inflated, signals, least_controls=8, factors=3)
    row = study.averages.query("event == 'publication' and method == 'TVPControl'").iloc[0]
    assert abs(row["effect"]) < 2.5 * row["se"] < 0.5


def test_summary_and_plots_label_the_signals_and_events(study):
    assert "24 signals" in study.summary()
    assert "Dated at sample end" in get_figure_text(study.plot())
    assert "Simulated003" in get_figure_text(study.plot_cumulative("Simulated003"))
    assert "Simulated024" in get_figure_text(study.plot_means())


def test_read_anomalies_gives_equal_results_for_every_layout():
    expected = read_anomalies(RETURNS, SIGNALS)
    wide = RETURNS.pivot(index="date", columns="signalname", values="ret")
    with_other_portfolios = pd.concat([RETURNS, RETURNS.assign(port="01", ret=9.0)])[::-1].astype(
        {"date": str}
    )
    renamed_signals = SIGNALS.set_axis(["signal", "pub_year", "sample_start", "sample_end"], axis=1)
    with_extra_signal = pd.concat([SIGNALS, pd.DataFrame({"Acronym": ["A placebo"]})])
    for tables in [
        (wide, renamed_signals),
        (wide.reset_index(), with_extra_signal),
        (pl.DataFrame(with_other_portfolios.to_dict("list")), SIGNALS),
    ]:
        for actual_table, expected_table in zip(read_anomalies(*tables), expected, strict=True):
            pd.testing.assert_frame_equal(actual_table, expected_table)


@pytest.mark.parametrize(
    ("returns", "signals", "message"),
    [
        (RETURNS, SIGNALS[1:], "'Simulated001' has returns, but no row"),
        (RETURNS, pd.concat([SIGNALS, SIGNALS[:1]]), "'Simulated001' more than once"),
        (RETURNS, SIGNALS.assign(Year=1970), "after its publication"),
        (RETURNS, SIGNALS.assign(Year=96), "not an integer from 1000 to 2999"),
        (RETURNS.assign(port="01"), SIGNALS, "No row has 'LS'"),
        (
            pd.concat([RETURNS, RETURNS[:1].assign(date=pd.Timestamp("1965-01-05"))]),
            SIGNALS,
            "more than one return in '1965-01",
        ),
        (RETURNS[RETURNS["signalname"] < "Simulated010"], SIGNALS, "lower least_controls"),
    ],
)
def test_publication_effect_rejects_invalid_input(returns, signals, message):
    with pytest.raises(vb.InputError, match=message):
        vb.publication_effect(returns, signals)
