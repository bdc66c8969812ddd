import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.stats

import vbjax as vb
from tests.support import assert_close, make_panel, make_time_varying_panel, to_long_table
from vbjax.causal.tvp_control import posterior as cohort_posterior


def fit(Y, before, unit=0, model=None, **options):
    treated = np.zeros(Y.shape, bool)
    treated[before:, unit] = True
    return vb.fit(model or vb.TVPControl(), vb.PanelData(Y, treated, **options)).posterior


def simulate_ar(rng, coefficient, shape):
    noise = rng.normal(size=(shape[0] + 100, shape[1]))
    return scipy.signal.lfilter([1], [1, -coefficient], noise, axis=0)[100:]


def summarize_effects(panels, before):
    """Return the RMSE, coverage and median half-width of average effects that are truly zero."""
    effects = [fit(Y, before)["att"] for Y in panels]
    means = np.array([effect.mean for effect in effects])
    half_widths = np.array([effect.interval(0.9)[1] for effect in effects]) - means
    return np.mean(means**2) ** 0.5, np.mean(abs(means) <= half_widths), np.median(half_widths)


def run_placebos(Y, before):
    """Treat each unit in turn: the pooled RMSE, and the share of 90% intervals that hold zero."""
    fits = [fit(Y, before, unit) for unit in range(Y.shape[1])]
    errors = [
        (Y - posterior["counterfactual"].mean)[before:, i] for i, posterior in enumerate(fits)
    ]
    covered = [np.prod(posterior["att"].interval(0.9)) < 0 for posterior in fits]
    return np.mean(np.square(errors)) ** 0.5, covered


@pytest.mark.heavy
def test_placebos_beat_synthetic_did_and_are_covered(reference):
    covered = []
    # The last figure is synthetic DiD's RMSE, solved exactly.
    for name, unit, outcome, before, left_out, rival in [
        ("prop99", "state", "cigsale", 19, ["California"], 11.44),
        (
            "basque",
            "regionname",
            "gdpcap",
            15,
            ["Spain (Espana)", "Basque Country (Pais Vasco)"],
            0.419,
        ),
        ("germany", "country", "gdp", 30, ["West Germany"], 1853),
    ]:
        table = pd.read_csv(reference / f"data/panels/{name}.csv")
        Y = table.pivot(index="year", columns=unit, values=outcome).drop(columns=left_out)
        rmse, hits = run_placebos(Y.to_numpy(float), before)
        assert rmse < rival, name
        covered += hits
    assert 0.85 <= np.mean(covered) <= 0.95


@pytest.mark.heavy
def test_one_control_series_is_enough():
    rejected, errors = [], []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        x = 100 + scipy.signal.lfilter([1], [1, -0.999], rng.normal(size=100))
        att = fit(np.column_stack([1.2 * x + rng.normal(size=100), x]), 70)["att"]
        rejected.append(att.p_value() < 0.05)
        errors.append(att.mean)
    assert scipy.stats.binomtest(int(np.sum(rejected)), 200, 0.05).pvalue > 0.05
    assert np.std(errors) < 0.4


def test_outcomes_under_treatment_move_only_the_effect():
    base, shifted = (
        vb.fit(vb.TVPControl(), make_panel(effect=size)).posterior for size in (0, 1e3)
    )
    assert_close(shifted["counterfactual"], base["counterfactual"])
    assert_close(shifted["att"].mean, base["att"].mean + 1e3)
    assert_close(shifted["cumulative"].mean[-4:] - base["cumulative"].mean[-4:], 1e3 * np.r_[1:5])


def test_weights_follow_a_move_from_one_donor_to_another():
    rng = np.random.default_rng(0)
    donors = 3 * rng.normal(size=(90, 5))
    share = np.clip((np.arange(90) - 25) / 30, 0, 1)
    y = (1 - share) * donors[:, 0] + share * donors[:, 1] + 0.1 * rng.normal(size=90)
    posterior = fit(np.column_stack([y, donors]), 80)
    assert_close(posterior["weights"].mean[0, [10, 75], 1:], np.eye(5)[:2], atol=0.2)
    assert np.std(y[80:] - posterior["counterfactual"].mean[80:, 0]) < 0.7


@pytest.mark.parametrize("move", ["jump", "ramp"])
@pytest.mark.parametrize("groups", [False, True])
@pytest.mark.heavy
def test_moving_weights_halve_the_error_of_synthetic_did(move, groups):
    errors = []
    for seed in range(8):
        data = make_time_varying_panel(seed, move, groups=groups)
        fits = (vb.fit(method, data).posterior for method in (vb.TVPControl(), vb.SyntheticDiD()))
        errors.append([(data.Y - fit["counterfactual"].mean)[data.treated] for fit in fits])
    ours, theirs = np.mean(np.square(errors), axis=(0, 2)) ** 0.5
    assert ours < theirs / 2


def test_momentum_is_learned_from_the_donors():
    rng = np.random.default_rng(0)
    Y = rng.normal(size=(20, 300)).cumsum(axis=0)
    Y[15:] = Y[14] + np.arange(1, 6)[:, None] * (Y[14] - Y[:15].mean(axis=0)) / 5
    for unit in range(3):
        assert_close(
            fit(Y + 100, 15, unit)["counterfactual"].mean[15:, unit] - 100, Y[15:, unit], atol=0.2
        )


@pytest.mark.heavy
@pytest.mark.parametrize("scales", [(1, 1, 1), (1, 1e3, 0.01)])
def test_three_controls_in_any_units_are_near_least_squares(scales):
    panels, least_squares_errors = [], []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X = simulate_ar(rng, 0.95, (120, 3))
        y = 200 + 2 * X[:, 0] + rng.normal(size=120)
        design = np.column_stack([np.ones(120), X])
        coefficients = np.linalg.lstsq(design[:90], y[:90])[0]
        least_squares_errors.append(np.mean(y[90:] - design[90:] @ coefficients))
        panels.append(np.column_stack([y, X * scales]))
    rmse, coverage, half_width = summarize_effects(panels, 90)
    assert rmse < 1.5 * np.mean(np.square(least_squares_errors)) ** 0.5
    assert coverage >= 0.85
    assert half_width < 1.1


def test_a_second_control_keeps_the_inference(reference):
    prices = pd.read_csv(reference / "data/panels/volkswagen.csv")
    frame = prices.melt(prices.columns[0], var_name="company")
    company, *controls = prices.columns[1:]
    first, second, both = (
        vb.counterfactual(
            frame[frame["company"].isin([company, *donors])],
            "value",
            "company",
            prices.columns[0],
            treated=company,
            start="2015-09-20",
        )
        for donors in (controls[:1], controls[1:], controls)
    )
    assert both.p_value < max(first.p_value, second.p_value)
    assert both.standard_error < 1.2 * min(first.standard_error, second.standard_error)


@pytest.mark.heavy
@pytest.mark.parametrize(("period", "phases", "size"), [(30, [29], 60), (7, [5, 6], 20)])
def test_a_calendar_pattern_of_the_treated_unit_alone_is_found(period, phases, size):
    panels = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        Y = 100 + rng.normal(size=(90, 1)).cumsum(axis=0) + 2 * rng.normal(size=(90, 16))
        Y[:, 0] += size * np.isin(np.arange(90) % period, phases)
        panels.append(Y)
    rmse, coverage, half_width = summarize_effects(panels, 60)
    # With the pattern known, the error's sd is 2 * sqrt((1 / 30 + 1 / 60) * 16 / 15) = 0.46.
    assert rmse < 2 * 0.46
    assert coverage >= 0.85
    assert half_width < 2.5


def test_the_weekly_phase_survives_absent_dates_and_holidays():
    rng = np.random.default_rng(0)
    for dates in (
        pd.date_range("2024-01-01", periods=70),
        pd.bdate_range("2024-01-01", periods=70),
    ):
        dates = dates.delete([9, 10, 23, 41])
        Y = 50 + 0.1 * rng.normal(size=(len(dates), 5))
        Y[:, 0] += 10 * (dates.day_of_week == 2)
        frame = pd.DataFrame(Y, dates.rename("t")).melt(var_name="i", ignore_index=False)
        study = vb.counterfactual(
            frame.reset_index(), "value", "i", "t", treated=0, start=dates[50]
        )
        assert abs(study.gaps[0, 50:]).max() < 1


def test_given_seasonal_periods_replace_the_search():
    rng = np.random.default_rng(0)
    Y = 20 + 0.1 * rng.normal(size=(100, 5))
    Y[:, 0] += 3 * np.sin(2 * np.pi * np.arange(100) / 9.7)
    given, without = (
        np.std(Y[80:, 0] - fit(Y, 80, model=vb.TVPControl(periods))["counterfactual"].mean[80:, 0])
        for periods in (9.7, ())
    )
    assert given < 0.2
    assert without > 1


@pytest.mark.parametrize("periods", [1, "7", (7, np.nan), [7] * 9, {"week": 7}])
def test_invalid_seasonal_periods_are_refused(periods):
    with pytest.raises(vb.InputError, match="seasonal_periods"):
        vb.TVPControl(periods)


def test_a_covariate_shared_by_all_units_has_unit_specific_effects():
    rng = np.random.default_rng(0)
    data = make_panel(periods=60, units=8, before=45)
    holiday = np.isin(np.arange(60), [3, 17, 22, 38, 47, 55, 56])
    data.Y[holiday] += np.append(20, rng.uniform(0, 2, 7))
    frame = to_long_table(data).assign(holiday=np.repeat(holiday, 8))
    study = vb.counterfactual(frame, "y", "i", "t", treatment="d", covariates="holiday")
    assert abs(study.gaps[0, 45:]).max() < 2
    assert study.slopes["holiday"] == 0


@pytest.mark.parametrize("row", [3, 18])
def test_a_spike_in_the_past_is_nearly_a_missing_outcome(row):
    Y = make_panel(periods=26, units=12).Y
    spiked, blank = Y.copy(), Y.copy()
    spiked[row, 0], blank[row, 0] = Y[row, 0] + 30, np.nan
    expected = fit(blank, 20)["att"]
    assert abs(fit(spiked, 20)["att"].mean - expected.mean) < expected.sd


@pytest.mark.heavy
@pytest.mark.parametrize("persists", [False, True])
def test_the_donors_show_whether_a_last_outlier_persists(persists):
    panels = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        Y = 50 + simulate_ar(rng, 0.5, (40, 11))
        if persists:
            Y[:, 1:] += 15 * rng.choice([-1, 0, 1], (40, 10), p=[0.02, 0.96, 0.02]).cumsum(axis=0)
        Y[29 : None if persists else 30, 0] += 15
        panels.append(Y)
    rmse, coverage, _ = summarize_effects(panels, 30)
    assert coverage >= 0.8
    assert rmse < (10 if persists else 2)


@pytest.mark.heavy
@pytest.mark.parametrize("cells", [(15, 0), (slice(22, None), 5)])
def test_the_estimate_is_continuous_in_the_size_of_an_outlier(cells):
    Y = make_panel(periods=26, units=12).Y

    def estimate(size):
        shocked = Y.copy()
        shocked[cells] += size
        att = fit(shocked, 20)["att"]
        return np.array([att.mean, att.sd])

    # Bisection follows the steepest change, which stays finite only at a discontinuity.
    sizes = np.linspace(0, 20, 21)
    changes = abs(np.diff([estimate(size) for size in sizes], axis=0)).sum(axis=1)
    lower, upper = sizes[changes.argmax() :][:2]
    for _ in range(10):
        middle = (lower + upper) / 2
        left, right = abs(np.diff([estimate(x) for x in (lower, middle, upper)], axis=0)).sum(
            axis=1
        )
        lower, upper = (lower, middle) if left > right else (middle, upper)
    assert max(left, right) < 0.01 * estimate(0)[1]


@pytest.mark.heavy
def test_sparse_counts_are_as_accurate_as_did_and_not_negative():
    panels = np.random.default_rng(0).poisson(0.05, (60, 120, 16)).astype(float)
    rmse, coverage, _ = summarize_effects(panels, 90)
    gaps = panels[:, :, 0] - panels[:, :, 1:].mean(axis=2)
    did_errors = gaps[:, 90:].mean(axis=1) - gaps[:, :90].mean(axis=1)
    assert rmse < 1.2 * np.mean(did_errors**2) ** 0.5
    assert coverage >= 0.8
    counterfactual = fit(panels[0], 90)["counterfactual"]
    assert counterfactual.mean[:, 0].min() > -1e-12
    assert counterfactual.interval(0.9)[0].min() == 0


def test_a_multiplicative_panel_is_predicted_at_any_size():
    rng = np.random.default_rng(0)
    growth = np.exp(0.1 * rng.normal(size=(30, 1)).cumsum(axis=0))
    Y = growth * np.geomspace(1e4, 1, 15) * np.exp(0.01 * rng.normal(size=(30, 15)))
    for unit in (0, 14):
        assert_close(fit(Y, 22, unit)["counterfactual"].mean[22:], Y[22:], rtol=0.04)


def test_missing_outcomes_of_a_control_in_other_units_are_imputed_in_its_units():
    Y = make_panel(periods=40, units=5).Y * [1, 1, 1e4, 1e-2, 1]
    incomplete = Y.copy()
    incomplete[[5, 20, 33], [3, 2, 3]] = np.nan
    expected = fit(Y, 30)["att"]
    assert abs(fit(incomplete, 30)["att"].mean - expected.mean) < 0.3 * expected.sd


def test_float32_is_near_float64():
    data = make_panel(periods=26, units=12, before=20)
    single, double = (
        vb.fit(vb.TVPControl(), data, dtype=dtype).posterior["att"]
        for dtype in (np.float32, np.float64)
    )
    assert single.mean.dtype == np.float32
    assert abs(float(single.mean) - double.mean) < 0.2 * double.sd


def test_a_unit_far_above_the_donors_is_matched_on_its_shape():
    Y = make_panel(periods=26, units=12).Y
    near, far, farther = (fit(Y + lift * np.eye(12)[0], 20)["att"] for lift in (0, 100, 1e3))
    for effect in (far, farther):
        assert abs(effect.mean) < 3 * near.sd
        assert effect.sd < 3 * near.sd


def test_one_wild_donor_does_not_hide_an_effect():
    Y = make_panel(periods=26, units=20, before=20, effect=4).Y
    Y[22:, 7] += 500
    posterior = fit(Y, 20)
    expected = fit(np.delete(Y, 7, axis=1), 20)["att"]
    assert abs(posterior["weights"].mean[0, -1, 7]) < 1e-3
    assert abs(posterior["att"].mean - expected.mean) < 0.5 * expected.sd
    assert posterior["att"].sd < 1.5 * expected.sd


def test_many_more_donors_than_periods():
    data = make_panel(units=150, effect=5)
    posterior = fit(data.Y, 10)
    lower, upper = posterior["att"].interval(0.95)
    assert 0 < lower < 5 < upper
    assert posterior["placebos"].mean == 149
    assert_close(fit(data.Y[:, ::-1], 10, -1)["att"], posterior["att"])


def test_flat_donors_do_not_narrow_the_interval():
    Y = make_panel().Y[:, :1]
    one, many = (fit(np.column_stack([Y, np.ones((len(Y), n))]), 10) for n in (1, 20))
    assert many["placebos"].mean == 0
    assert many["att"].sd > 0.8 * one["att"].sd


def test_chunking_does_not_change_the_result(monkeypatch):
    whole = fit(make_panel().Y, 10)
    monkeypatch.setattr(cohort_posterior, "CHUNK_CELLS", 100)
    monkeypatch.setattr(cohort_posterior, "MIN_STEP_CELLS", 100)
    assert_close(fit(make_panel().Y, 10).marginals, whole.marginals)


@pytest.mark.parametrize("kind", ["parallel", "copies", "constant donor", "explosive"])
def test_degenerate_donors(kind):
    Y = make_panel().Y
    if kind == "parallel":
        Y = Y[:, :1] + np.arange(6)
    elif kind == "copies":
        Y = np.repeat(Y[:, :1], 6, axis=1)
    elif kind == "constant donor":
        Y = np.column_stack([Y[:, :1] + np.arange(5), np.zeros(len(Y))])
    else:
        Y[10:, 3] *= 1e9
    att = fit(Y, 10)["att"]
    lower, upper = att.interval(0.99)
    assert lower - 1e-6 <= 0 <= upper + 1e-6
    assert kind == "explosive" or abs(att.mean) < 0.05
