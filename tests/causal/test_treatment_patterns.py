"""Treatments that end or recur, later adopters as controls, and the units that are left out."""

import io

import jax
import numpy as np
import pandas as pd
import pytest

import vbjax as vb
from tests.causal.simulations import build_table, draw_outcomes, fit_table, simulate_adopters
from tests.support import assert_close

METHODS = [
    vb.TVPControl(),
    vb.DiD(),
    vb.SyntheticDiD(),
    vb.SyntheticControl(),
    vb.AugmentedSyntheticControl(),
    vb.TROP(0.1, 0.1, 5),
    vb.ArCo(0.1),
    vb.InteractiveFixedEffects(0),
    vb.MatrixCompletion(0.05),
]
parametrize_methods = pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
STAGGERED = simulate_adopters(0, [10] * 2 + [14] * 2, 16, 20)


def add_effect(table, effect):
    return table.assign(y=table["y"] + effect * table["d"])


@parametrize_methods
def test_a_campaign_ends_and_its_later_periods_are_carry_over(method):
    table = simulate_adopters(0, [], 16, 40)
    is_unit, t = table["i"] == 3, table["t"]
    effect = is_unit * (5 * t.between(30, 34) + 2 * t.between(35, 36))
    null, study = (
        vb.counterfactual(data, "y", "i", "t", treated=3, start=30, end=34, method=method)
        for data in (table, table.assign(y=table["y"] + effect))
    )
    assert study.att - null.att == pytest.approx(5)
    assert abs(null.att) < 3 * null.standard_error
    carry_over = study.carry_over
    assert list(carry_over["periods_after"]) == [1, 2, 3, 4, 5]
    assert list(carry_over["effect"] - null.carry_over["effect"]) == pytest.approx([2, 2, 0, 0, 0])
    assert study.cumulative["effect"].iloc[-1] == pytest.approx(5 * study.att)
    assert study.tidy()["estimate"].iloc[-1] == pytest.approx(carry_over["effect"].mean())
    assert "Average carry-over" in study.summary()


@pytest.mark.parametrize("method", [vb.DiD(), vb.SyntheticDiD(), vb.SyntheticControl()])
def test_the_carry_over_does_not_change_a_published_estimate(method):
    table = simulate_adopters(0, [30], 16, 40).eval("d = d and t < 35")
    ended, truncated = fit_table(table, method), fit_table(table.query("t < 35"), method)
    assert_close(ended.att_interval, truncated.att_interval, rtol=1e-6)


def test_a_recurring_treatment_averages_its_treated_periods():
    table = simulate_adopters(0, [20, 20], 16, 40).eval("d = d and t % 10 < 3")
    study, null = fit_table(add_effect(table, 5)), fit_table(table)
    assert study.att - null.att == pytest.approx(5)
    assert study.carry_over[["periods_after", "units"]].values.tolist() == [
        [delay, 2] for delay in range(1, 8)
    ]
    figure = study.plot()
    figure.savefig(io.BytesIO())
    assert "Treated periods" in [text.get_text() for text in figure.legends[0].texts]


@pytest.mark.heavy
def test_an_ended_treatment_and_unit_weights_run_under_jit():
    Y = draw_outcomes(np.random.default_rng(0), 12, 6)
    treated = np.outer(np.isin(np.arange(12), [7, 8]), np.arange(6) < 2)

    def estimate(Y, weights):
        data = vb.PanelData(Y, treated, unit_weights=weights)
        return vb.fit(vb.DiD(), data).posterior["att"].mean

    differences = Y[:, :2] - Y[:, 2:].mean(axis=1, keepdims=True)
    expected = (differences[7:9].mean(axis=0) - differences[:7].mean(axis=0)) @ [0.25, 0.75]
    assert_close(jax.jit(estimate)(Y, np.array([1.0, 3, 1, 1, 1, 1])), expected)


@parametrize_methods
def test_later_adopters_are_the_controls_if_every_unit_is_treated(method):
    table = simulate_adopters(0, np.repeat([10, 14, 18, 22], 4), 16, 26, persistence=0)
    with pytest.warns(UserWarning, match="4 periods from 22 to 25") as warnings:
        study = fit_table(add_effect(table, 5), method)
    assert len(warnings) == 1
    assert abs(study.att - 5) < 2 * study.standard_error < 3
    assert list(study.cohort_effects["cohort"]) == [10, 14, 18]
    assert "4 more until they are treated" in study.summary()


def test_a_later_adopter_is_a_control_but_its_treated_outcomes_are_not():
    rng = np.random.default_rng(0)
    Y = draw_outcomes(rng, 40, 12, persistence=0)
    Y[:, :2] += 3 * rng.normal(size=(40, 1))
    table = build_table(Y, [30, 39])
    study, restricted = fit_table(table), fit_table(table, donors=list(range(2, 12)))
    assert study.weights.query("treated == 0 and donor == 1")["weight"].iloc[-1] > 0.5
    errors, restricted_errors = (s.effects["effect"][30:39] for s in (study, restricted))
    assert errors.std() < 0.75 * restricted_errors.std()
    shifted = fit_table(add_effect(table, 100))
    assert_close(*(s.effects["counterfactual"].to_numpy() for s in (shifted, study)))


def test_donors_equals_dropping_the_other_units():
    restricted = fit_table(STAGGERED, vb.SyntheticDiD(), donors=[5, 6, 9, "11"])
    dropped = fit_table(STAGGERED.query("i < 4 or i in [5, 6, 9, 11]"), vb.SyntheticDiD())
    assert_close(restricted.att_interval, dropped.att_interval)


@pytest.mark.parametrize("never", [0, None, np.inf, 2100, "0"])
@pytest.mark.parametrize("dated", [False, True])
def test_first_treated_equals_the_treatment_column(never, dated):
    table = STAGGERED.assign(t=STAGGERED["t"] + 2000)
    cohorts = {0: 2010, 1: 2010, 2: 2014, 3: 2014}
    table["cohort"] = [cohorts.get(unit, never) for unit in table["i"]]
    if dated:
        table["t"] = pd.to_datetime(table["t"].astype(str))
        table["cohort"] = table["cohort"].replace(2014, "2014-01-01")
    study = vb.counterfactual(table, "y", "i", "t", first_treated="cohort", method=vb.DiD())
    assert_close(study.att_interval, fit_table(STAGGERED, vb.DiD()).att_interval)


@pytest.mark.parametrize("method", [vb.TVPControl(), vb.SyntheticDiD()], ids=["TVP", "SDID"])
def test_one_warning_lists_every_unit_that_is_left_out(method):
    table = STAGGERED.eval("d = d or i == 5").query(
        "(i != 6 or t > 15) and (i != 7 or t < 9) and (i != 3 or t != 14) and (i != 2 or t < 14)"
    )
    with pytest.warns(UserWarning, match="units are left out") as warnings:
        study = fit_table(table, method)
    reasons = study.excluded.set_index("unit")["reason"]
    assert len(warnings) == 1
    assert "no outcome before its treatment" in reasons[5]
    assert "too few outcomes" in reasons[6]
    assert "too few outcomes" in reasons[7]
    assert "adoption date is unknown" in reasons[3]
    for text in (str(warnings[0].message), " ".join(study.summary().split())):
        assert all(f"'{unit}'" in text and reason in text for unit, reason in reasons.items())
    clean = fit_table(table[~table["i"].isin(reasons.index)], method)
    assert_close(study.att_interval, clean.att_interval)


def test_losing_the_last_donor_is_an_error():
    with pytest.raises(vb.InputError, match=r"No effect can be estimated.*'7' has too few"):
        fit_table(STAGGERED.query("i != 7 or t < 9"), donors=[7])


def test_a_row_with_no_treatment_status_is_not_used():
    table = STAGGERED.astype({"d": float})
    is_blank = table.eval("i == 8 and t == 12")
    with pytest.warns(UserWarning, match="with no treatment status"):
        study = fit_table(table.assign(d=table["d"].mask(is_blank)))
    assert study.att == fit_table(table[~is_blank]).att
    with pytest.raises(vb.InputError, match="must be 0 or 1"):
        fit_table(table.assign(d=table["d"].mask(table["d"] == 0)))


@pytest.mark.heavy
def test_a_unit_that_enters_just_before_its_treatment_gets_an_honest_interval():
    covered = []
    for seed in range(40):
        table = simulate_adopters(seed, [15, 15], 20, 20).query("i != 0 or t > 12")
        covered.append(fit_table(table).unit_effects.eval("lower < 0 < upper")[0])
    assert np.mean(covered) >= 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"treatment": "d", "first_treated": "t"}, "exactly one way"),
        ({"treatment": "d", "end": 15}, "end= does not go with treatment="),
        ({"treated": 0, "start": 10, "end": 9}, "end=9 is before the treatment starts"),
        ({"first_treated": "t"}, "one value for each unit, but column 't' has both"),
        ({"treatment": "d", "donors": [99]}, "has no 99"),
        ({"treated": list(range(16)), "start": 10}, "Every unit is treated.*interrupted time"),
    ],
)
def test_invalid_design_names_the_cause(options, message):
    with pytest.raises(vb.InputError, match=message):
        vb.counterfactual(STAGGERED, "y", "i", "t", **options)


@pytest.mark.parametrize("method", [vb.TVPControl(), vb.DiD()], ids=["TVP", "DiD"])
def test_mpdta_agrees_with_callaway_and_santanna(reference, method):
    table = pd.read_csv(reference / "data/panels/mpdta.csv")
    study = vb.counterfactual(
        table, "lemp", "countyreal", "year", first_treated="first.treat", method=method
    )
    # R did: the cohorts of 2004, 2006 and 2007. Its pre-test has p = 0.168.
    published = [-0.0797, -0.0229, -0.0261]
    assert list(study.cohort_effects["units"]) == [20, 40, 131]
    assert list(study.cohort_effects["effect"]) == pytest.approx(published, abs=0.02)
    assert study.test_pre_trends().p_value > 0.05
    if method.name == "DiD":  # with one earlier period, it is their estimator
        assert study.cohort_effects["effect"][0] == pytest.approx(published[0], abs=1e-4)


@pytest.mark.heavy
@pytest.mark.parametrize("method", [vb.TVPControl(), vb.DiD()], ids=["TVP", "DiD"])
def test_democracy_accounts_for_every_country(reference, method):
    table = pd.read_csv(reference / "data/panels/democracy.csv")
    with pytest.warns(UserWarning, match="units are left out"):
        study = vb.counterfactual(table, "y", "wbcode2", "year", treatment="dem", method=method)
    assert {*study.panel.units, *study.excluded["unit"]} == set(table["wbcode2"])
    assert len(study.treated) > 50
    assert np.isfinite(study.event_study.to_numpy()).all()
    assert np.isfinite(study.carry_over.to_numpy()).all()
