"""Counterfactual studies on panels as people keep them."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest

import vbjax as vb

DAYS = pd.date_range("2024-02-20", periods=36)


def build_panel(times=DAYS):
    """Return 8 units that share a random walk, with an effect of 10 on A from the 29th period."""
    rng = np.random.default_rng(0)
    Y = rng.normal(size=(36, 1)).cumsum(axis=0) + rng.normal(size=(36, 8))
    panel = pd.DataFrame(Y, times, list("ABCDEFGH")).rename_axis(index="time", columns="unit")
    panel = panel.stack().rename("y").reset_index()
    panel["d"] = (panel["unit"] == "A") & (np.arange(len(panel)) >= 28 * 8)
    return panel.assign(y=panel["y"] + 10 * panel["d"])


def estimate(panel, **options):
    options = options if "start" in options else {"treatment": "d"} | options
    return vb.counterfactual(panel, "y", "unit", "time", **({"method": vb.DiD()} | options))


def compute_did(panel):
    """Return the difference in differences of the group means."""
    is_after = panel["time"] >= panel["time"][panel["d"]].min()
    means = panel.groupby([panel["unit"] == "A", is_after])["y"].mean().unstack()
    return means.diff().diff(axis=1).iloc[1, 1]


PANEL = build_panel()


def test_a_time_zone_does_not_move_the_start():
    panel = build_panel(pd.date_range("2024-03-10", periods=36, tz="Europe/Berlin"))
    for data in (panel, pl.from_pandas(panel), pd.read_csv(io.StringIO(panel.to_csv()))):
        study = estimate(data, treated="A", start="2024-04-07")
        assert study.att == pytest.approx(compute_did(PANEL))


@pytest.mark.parametrize("method", [vb.DiD(), vb.TVPControl(), vb.SyntheticDiD(), vb.ArCo()])
@pytest.mark.parametrize("absent", [[10], [24, 25, 26, 27], [28], [0, 35]])
def test_a_period_with_no_outcomes_is_missing(method, absent):
    is_absent = PANEL["time"].isin(DAYS[absent])
    emptied = PANEL.assign(y=PANEL["y"].mask(is_absent), d=PANEL["d"].mask(is_absent))
    study = estimate(emptied, method=method)
    assert study.att == estimate(PANEL[~is_absent], method=method).att
    assert study.att == pytest.approx(estimate(PANEL, method=method).att, abs=0.5)
    assert f"{len(absent)} period" in study.summary().partition("Missing")[2].splitlines()[0]
    if isinstance(method, vb.DiD):
        assert study.att == pytest.approx(compute_did(PANEL[~is_absent]))


def test_event_time_counts_missing_periods():
    panel = PANEL[~PANEL["time"].isin(DAYS[[25, 30]])]
    expected = [day - 28 for day in range(36) if day not in (25, 30)]
    study = estimate(panel)
    assert list(study.event_study["event_time"]) == expected[7:]  # the leads' training periods
    assert list(study.placebos().gaps["event_time"][:34]) == expected
    both = estimate(panel, treated=["A", "B"], start=DAYS[28])
    effects = both.plot().axes[1].lines[0].get_ydata()
    np.testing.assert_allclose(effects, both.effects.groupby("time")["effect"].mean())


def test_trading_days_are_consecutive_periods():
    days = pd.bdate_range("2024-01-01", periods=38).delete([11, 27]) + pd.Timedelta(hours=16)
    study = estimate(build_panel(days), method=vb.SyntheticDiD())
    assert study.att == estimate(PANEL, method=vb.SyntheticDiD()).att
    assert list(study.event_study["event_time"]) == list(range(-21, 8))
    assert "business days" in study.summary()


def test_formatted_numbers_and_a_yes_no_treatment_are_read():
    panel = PANEL.assign(y=(1000 * PANEL["y"]).round(2))
    text = panel.assign(y=panel["y"].map("{:,.2f}".format), d=np.where(panel["d"], "Y", "N"))
    assert estimate(text).att == estimate(panel).att


@pytest.mark.parametrize("statistic", ["sum", "mean"])
@pytest.mark.parametrize("decimals", [15, 1])
def test_an_aggregate_of_all_units_is_not_a_donor(statistic, decimals):
    aggregate = PANEL.groupby("time", as_index=False)["y"].agg(statistic).assign(unit="US", d=False)
    panel = pd.concat([PANEL, aggregate]).round({"y": decimals})
    with pytest.raises(vb.InputError, match=f"'US' is the {statistic} of the other units"):
        estimate(panel)
    with pytest.raises(vb.InputError, match="'US' is the"):
        vb.estimate(vb.FactorImputation(), panel, "y", unit="unit", time="time", treatment="d")


@pytest.mark.parametrize("rate", [0.02, 0.2, 2])
def test_small_counts_are_not_mistaken_for_aggregates(rate):
    for seed in range(20):
        panel = PANEL.assign(y=np.random.default_rng(seed).poisson(rate, len(PANEL)))
        assert estimate(panel).att == pytest.approx(compute_did(panel))


@pytest.mark.parametrize(
    ("panel", "message"),
    [
        (PANEL.assign(y=PANEL["y"].astype(object).mask(PANEL.index == 9, "no")), "'no' for 'B' at"),
        (pd.read_csv(io.StringIO(PANEL.replace("H", "NA").to_csv())), "keep_default_na=False"),
    ],
)
def test_a_bad_cell_is_named(panel, message):
    with pytest.raises(vb.InputError, match=message):
        estimate(panel)
