"""Unit weights, clusters, shared shocks and log outcomes."""

import jax
import numpy as np
import pandas as pd
import pytest

import vbjax as vb
from tests.causal.simulations import (
    build_table,
    covers_zero,
    draw_outcomes,
    fit_table,
    simulate_adopters,
    simulate_clusters,
)
from tests.support import assert_close

TABLE = simulate_adopters(0, [12] * 3 + [15] * 2, 25, 20).eval("population = (1 + i) ** 2 + t")


@pytest.mark.parametrize("method", [vb.TVPControl(), vb.DiD()])
def test_unit_weights_weight_every_average(method):
    study = fit_table(TABLE, method, unit_weights="population")
    cells = fit_table(TABLE, method).effects.merge(
        TABLE, left_on=["unit", "time"], right_on=["i", "t"]
    )

    def average(query):
        rows = cells.query(query)
        return np.average(rows["effect"], weights=rows["population"])

    assert study.att == pytest.approx(average("d"))
    assert study.cohort_effects["effect"][1] == pytest.approx(average("d and i > 2"))
    first_effect = study.event_study.query("event_time == 0")["effect"].item()
    assert first_effect == pytest.approx(average("(i < 3 and t == 12) or (i > 2 and t == 15)"))
    assert study.fit.posterior["att"].interval(0.9) == pytest.approx(study.att_interval)
    assert study.leave_one_out(1).table["change"].abs().item() < study.standard_error


def test_all_weight_on_one_unit_gives_its_interval():
    study = fit_table(TABLE.eval("w = 7 * (i == 1)"), unit_weights="w")
    assert_close(study.att_interval, tuple(study.unit_effects.iloc[1][["lower", "upper"]]))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("method", "clusters", "treated", "count"),
    [(vb.DiD(), 8, 1, 200), (vb.DiD(), 30, 15, 100), (vb.TVPControl(), 8, 1, 60)],
)
def test_clustered_intervals_have_nominal_coverage(method, clusters, treated, count):
    tables = (simulate_clusters(seed, clusters, treated) for seed in range(count))
    covered = [covers_zero(fit_table(table, method, cluster="state")) for table in tables]
    assert abs(np.mean(covered) - 0.9) < 2.6 * (0.09 / count) ** 0.5


def test_clustered_did_equals_did_on_the_cluster_means():
    table = simulate_clusters(0, 12, 3)
    study = fit_table(table, vb.DiD(), cluster="state")
    means = table.groupby(["state", "t"])[["y", "d"]].mean().reset_index(names=["i", "t"])
    expected = fit_table(means, vb.DiD())
    assert_close(study.att_interval, expected.att_interval, rtol=1e-6)
    pd.testing.assert_frame_equal(
        *(s.event_study.drop(columns="units") for s in (study, expected)), rtol=1e-4
    )
    assert study.att == fit_table(table, vb.DiD()).att
    draws = study.fit.posterior.sample(jax.random.key(0), 4000)["att"]
    assert np.quantile(draws, [0.05, 0.95]) == pytest.approx(study.att_interval, abs=0.1)
    assert "9 clusters" in " ".join(study.summary().split())


@pytest.mark.parametrize("method", [vb.TVPControl(), vb.DiD()])
def test_a_shock_that_the_treated_units_share_widens_the_interval(method):
    rng = np.random.default_rng(0)
    Y, shocks = draw_outcomes(rng, 40, 40, persistence=0), 2 * rng.normal(size=(40, 10))
    independent, shared = (
        fit_table(build_table(Y + np.pad(added, ((0, 0), (0, 30))), [32] * 10), method)
        for added in (shocks, np.repeat(shocks[:, :1], 10, axis=1))
    )
    # The variances of the units' mean shock are 0.1 + 4 and 0.5.
    assert shared.standard_error / independent.standard_error == pytest.approx(8.2**0.5, rel=0.35)


def simulate_multiplicative_effect(seed, lift):
    table = simulate_adopters(seed, [15] * 20, 50, 20, persistence=0)
    return table.assign(y=np.exp(0.4 * (table["y"] - 50)) * (1 + lift * table["d"]))


def test_log_transform_reports_levels_and_is_free_of_units():
    table = simulate_multiplicative_effect(0, 0.5)
    study, null, scaled = (
        fit_table(data, transform="log")
        for data in (table, simulate_multiplicative_effect(0, 0), table.eval("y = 1e3 * y"))
    )
    assert (1 + study.relative_effect) / (1 + null.relative_effect) == pytest.approx(1.5)
    assert_close(scaled.relative_interval, study.relative_interval, rtol=1e-6)
    cells = study.effects.query("time >= 15")
    assert cells["observed"].sum() == pytest.approx(table.query("d")["y"].sum())
    assert cells["effect"].mean() == pytest.approx(study.att)
    assert study.relative_effect == pytest.approx(study.att / cells["counterfactual"].mean())
    assert study.cumulative["effect"].iloc[-1] == pytest.approx(cells["effect"].sum())
    assert (study.att_interval[0] > 0) == (study.relative_interval[0] > 0) == (study.p_value < 0.1)


def test_the_interval_of_a_single_cell_is_that_of_its_logarithm():
    table = simulate_adopters(0, [19], 20, 20).eval("y = y / 10")
    in_logs = fit_table(table, vb.DiD(), outcome_is_log=True)
    in_levels = fit_table(table.assign(y=np.exp(table["y"])), vb.DiD(), transform="log")
    assert_close(in_levels.relative_interval, in_logs.relative_interval, rtol=1e-6)
    assert in_levels.p_value == pytest.approx(in_logs.p_value)


@pytest.mark.heavy
def test_the_lift_of_noisy_units_has_no_retransformation_bias():
    tables = (simulate_multiplicative_effect(seed, 0.1) for seed in range(100))
    studies = [fit_table(table, vb.DiD(), transform="log") for table in tables]
    # Without the lognormal correction the mean is 0.19.
    assert np.mean([study.relative_effect for study in studies]) == pytest.approx(0.1, abs=0.03)
    bounds = np.array([study.relative_interval for study in studies])
    assert 0.82 < np.mean((bounds[:, 0] < 0.1) & (bounds[:, 1] > 0.1)) < 0.98


def test_outcome_is_log_changes_only_the_relative_effect():
    plain, study = fit_table(TABLE), fit_table(TABLE, outcome_is_log=True)
    assert study.att_interval == plain.att_interval
    assert_close(study.relative_interval, tuple(np.expm1(study.att_interval)))
    assert study.relative_effect == pytest.approx(np.expm1(study.att))
    assert "exp(effect) - 1" in study.summary()
    assert "Effect / counterfactual y" in plain.summary()


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE.eval("y = y * (i != 9)"), {"transform": "log"}, "that of '9' at '0' is not"),
        (TABLE, {"transform": "sqrt"}, "transform must be one of"),
        (TABLE, {"transform": "log", "outcome_is_log": True}, "Pass only one"),
        (TABLE.eval("w = i - 1"), {"unit_weights": "w"}, "weight of '0' is missing, negative"),
        (TABLE.eval("w = 0"), {"unit_weights": "w"}, "zero in every treated row"),
        (TABLE, {"cluster": "t"}, "one value for each unit"),
        (TABLE.eval("c = 1"), {"cluster": "c"}, "at least two clusters"),
        (TABLE.assign(c=TABLE["i"].where(TABLE["i"] > 0)), {"cluster": "c"}, "no cluster for '0'"),
    ],
)
def test_invalid_option_names_the_cause(table, options, message):
    with pytest.raises(vb.InputError, match=message):
        fit_table(table, **options)
