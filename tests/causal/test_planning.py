"""`vb.analyze_power` and `vb.select_test_units`."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest

import vbjax as vb
from tests.causal.simulations import build_table, draw_outcomes, simulate_markets
from vbjax.causal.planning import screening

COLUMNS = ("y", "i", "t")
MARKETS = simulate_markets(0, 60, 10)


def test_detectable_effect_matches_the_formula_for_did():
    table = build_table(draw_outcomes(np.random.default_rng(0), 200, 100, persistence=0), [])
    analysis = vb.analyze_power(table, *COLUMNS, treated=[0, 1], durations=[20, 5], method=vb.DiD())
    durations = np.array([5, 20])
    standard_errors = ((1 / durations + 1 / (200 - 2 * durations)) * (1 / 2 + 1 / 98)) ** 0.5
    expected = (1.645 + 0.842) * standard_errors
    assert list(analysis.table["detectable_effect"]) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("transform", [None, "log"])
def test_the_power_curve_passes_through_the_size_and_the_target(transform):
    options = {"treated": 3, "durations": 10, "power": 0.7, "level": 0.95, "transform": transform}
    lift = vb.analyze_power(MARKETS, *COLUMNS, **options).table["detectable_lift"].item()
    curve = vb.analyze_power(MARKETS, *COLUMNS, lifts=[0, lift], **options).curve
    assert list(curve["power"]) == pytest.approx([0.05, 0.7], abs=0.01)


def test_outcomes_from_start_on_are_not_used():
    shocked = MARKETS.eval("y = y * (1 + (t >= 50) * i)")
    tables = [
        vb.analyze_power(table, *COLUMNS, treated=3, durations=10, **options).table
        for table, options in [(shocked, {"start": 50}), (MARKETS.query("t < 50"), {})]
    ]
    pd.testing.assert_frame_equal(*tables)


def test_a_wide_table_has_a_power_analysis():
    wide = MARKETS.pivot(index="t", columns="i", values="y")[[0, 1, 2]].reset_index()
    with_controls, alone = (
        vb.analyze_power(wide, 0, time="t", durations=10, donors=donors) for donors in (None, [])
    )
    assert with_controls.treated == alone.treated == [0]
    assert 0.02 < with_controls.table["detectable_lift"].item() < 0.3


@pytest.mark.heavy
def test_the_power_of_the_selected_units_holds_in_simulation():
    detected = []
    for seed in range(40):
        table = simulate_markets(seed, 70, 10)
        selection = vb.select_test_units(
            table, *COLUMNS, unit_count=2, duration=10, start=60, shortlist=2
        )
        is_treated = table["i"].isin(selection.best) & (table["t"] >= 60)
        table["y"] += selection.table["detectable_effect"][0] * is_treated
        detected.append(
            vb.counterfactual(table, *COLUMNS, treated=selection.best, start=60).p_value
        )
    assert np.mean(np.less(detected, 0.1)) == pytest.approx(0.8, abs=0.16)


def test_selection_finds_the_quiet_units_and_reports_the_defaults_power():
    rng = np.random.default_rng(0)
    sd = np.where(np.isin(np.arange(12), [4, 9]), 0.3, 2)
    table = build_table(100 + rng.normal(size=(80, 1)) + sd * rng.normal(size=(80, 12)), [])
    table = table.replace({"i": {4: 1004}}).astype({"i": str}).replace({"i": {"9": r"$\broken{$"}})
    selection = vb.select_test_units(table, *COLUMNS, unit_count=2, duration=8, shortlist=14)
    assert len(selection.table) == len(set(selection.table["units"])) == 66
    assert selection.table["detectable_lift"].count() == 14
    assert set(selection.best) & {"1004", r"$\broken{$"}
    analysis = vb.analyze_power(table, *COLUMNS, treated=selection.best, durations=8)
    assert selection.table["detectable_lift"][0] == analysis.table["detectable_lift"].item()
    assert "66 screened, 14 analysed by TVPControl" in selection.summary()
    for figure in (selection.plot(), analysis.plot()):
        figure.savefig(io.BytesIO())


def test_candidates_restrict_the_sets():
    selection = vb.select_test_units(
        MARKETS, *COLUMNS, unit_count=2, duration=5, candidates=[1, 4, 7], method=vb.DiD()
    )
    assert set(selection.table["units"]) == set(itertools.combinations([1, 4, 7], 2))


def test_screening_score_is_the_conditional_standard_deviation():
    rng = np.random.default_rng(0)
    covariance, sizes = np.cov(rng.normal(size=(6, 20))), np.arange(1.0, 7)
    members, others = [1, 4], [0, 2, 3, 5]
    cross = covariance[np.ix_(members, others)]
    explained = cross @ np.linalg.solve(covariance[np.ix_(others, others)], cross.T)
    shares = np.array([2, 5]) / 7
    variance = shares @ (covariance[np.ix_(members, members)] - explained) @ shares
    score = screening.score_sets(np.linalg.inv(covariance), sizes, np.array([members]))
    assert score.item() == pytest.approx(variance**0.5)


def test_beam_search_finds_the_best_of_too_many_sets():
    variances = np.random.default_rng(0).uniform(1, 2, 200)
    sets, _ = screening.search_sets(np.diag(1 / variances), np.ones(200), np.ones(200, bool), 6)
    assert set(sets[0]) == set(variances.argsort()[:6])


def test_geolift_detectable_lift_is_near_the_published_one(reference):
    table = pd.read_csv(reference / "data/panels/geolift.csv")
    analysis = vb.analyze_power(
        table,
        "Y",
        "location",
        "date",
        treated=["chicago", "portland"],
        durations=15,
        start="2021-04-01",
    )
    assert analysis.table["detectable_lift"].item() == pytest.approx(0.051, abs=0.015)  # GeoLift


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (vb.analyze_power, {"treated": 0, "durations": 58}, "needs 61 pre-treatment periods"),
        (vb.analyze_power, {"treated": 0, "durations": [2.5]}, "A duration must be a whole"),
        (vb.analyze_power, {"treated": 0, "durations": []}, "number of durations"),
        (vb.analyze_power, {"durations": 5}, "needs unit= and treated="),
        (vb.analyze_power, {"treated": 0, "durations": 5, "power": 80}, "power must be"),
        (vb.analyze_power, {"treated": 0, "durations": 5, "lifts": [np.nan]}, "lifts must be"),
        (vb.select_test_units, {"unit_count": 10, "duration": 5}, "unit_count must be .* to 9"),
        (vb.select_test_units, {"unit_count": 1, "duration": 5, "candidates": [77]}, "has no 77"),
    ],
)
def test_invalid_plan_names_the_cause(function, options, message):
    with pytest.raises(vb.InputError, match=message):
        function(MARKETS, *COLUMNS, **options)
