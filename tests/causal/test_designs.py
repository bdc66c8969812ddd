"""Several treated units, staggered adoption, covariates, missing values and few donors."""

import io

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import vbjax as vb
from tests.support import assert_close, make_panel, to_long_table
from vbjax.causal.fixed_effects import interpolate_missing

pytestmark = pytest.mark.heavy

PROP99 = vb.datasets.prop99()
UNBALANCED_METHODS = [
    vb.TVPControl(),
    vb.DiD(),
    vb.InteractiveFixedEffects(),
    vb.MatrixCompletion(),
]
BALANCED_METHODS = [
    vb.SyntheticControl(),
    vb.SyntheticDiD(),
    vb.RegressionWeights(),
    vb.ArCo(),
    vb.AugmentedSyntheticControl(),
    vb.TROP(),
    vb.BayesianSyntheticControl(),
]
ALL_METHODS = UNBALANCED_METHODS + BALANCED_METHODS


def parametrize_methods(methods):
    return pytest.mark.parametrize("method", methods, ids=lambda method: method.name)


def fit_table(table, method=None, **options):
    return vb.counterfactual(table, "y", "i", "t", treatment="d", method=method, **options)


def fit_prop99(table, method):
    return vb.counterfactual(table, "cigsale", "state", "year", treatment="treated", method=method)


def make_staggered_panel(seed=0, starts=(20, 20, 23, 26), units=24, growth=1.0):
    """The effect is `growth` in the first treated period, and rises by as much in each."""
    event_time = np.arange(30)[:, None] - np.append(starts, np.full(units - len(starts), 30))
    Y = make_panel(seed, periods=30, units=units).Y + growth * np.maximum(event_time + 1, 0)
    return vb.PanelData(Y, event_time >= 0)


@parametrize_methods(ALL_METHODS)
def test_staggered_adoption_recovers_the_event_study_effects(method):
    study, null = (
        fit_table(to_long_table(make_staggered_panel(growth=size)), method) for size in (1, 0)
    )
    events, units = study.event_study, study.unit_effects
    assert list(events["units"][-10:]) == [4] * 4 + [3] * 3 + [2] * 3
    expected = np.maximum(events["event_time"] + 1, 0).to_numpy()
    assert_close((events["effect"] - null.event_study["effect"]).to_numpy(), expected, atol=1e-6)
    assert abs(null.att) < 3 * null.standard_error < 5
    assert study.att == pytest.approx(np.average(units["effect"], weights=[10, 10, 7, 4]))
    assert study.att == pytest.approx(
        study.effects.query("time >= unit.map(@units.start)")["effect"].mean()
    )
    assert (study.treated, study.start) == ([0, 1, 2, 3], 20)
    assert "20 to 26 before and 4 to 10 after" in study.summary()


@pytest.mark.parametrize(
    ("method", "replication_count"),
    [(vb.DiD(), 300), (vb.SyntheticDiD(), 150), (vb.TVPControl(), 60)],
)
def test_att_interval_has_nominal_coverage_with_several_units(method, replication_count):
    fits = [
        vb.fit(method, make_staggered_panel(seed, (20,) * 5 + (25,), 18, 0))
        for seed in range(replication_count)
    ]
    covered = np.mean(
        [np.prod(jax.device_get(fit.posterior["att"]).interval(0.9)) < 0 for fit in fits]
    )
    assert abs(covered - 0.9) < 2.6 * (0.09 / replication_count) ** 0.5


def test_did_standard_error_matches_the_analytic_formula():
    rng, treated = np.random.default_rng(0), np.outer(np.arange(40) >= 30, np.arange(250) < 50)
    att = vb.fit(vb.DiD(), vb.PanelData(rng.normal(size=treated.shape), treated)).posterior["att"]
    assert float(att.sd) == pytest.approx(((1 / 30 + 1 / 10) * (1 / 50 + 1 / 200)) ** 0.5, rel=0.15)


def test_traced_mask_requires_most_treated():
    data = make_staggered_panel(units=12)

    def fit_traced(most_treated):
        fit = jax.jit(
            lambda mask: vb.fit(vb.DiD(), vb.PanelData(data.Y, mask, most_treated=most_treated))
        )
        return fit(data.treated)

    assert fit_traced(None).status == vb.Status.INVALID_INPUT
    assert_close(fit_traced(6).posterior["att"], vb.fit(vb.DiD(), data).posterior["att"])


def test_did_with_missing_rows_and_a_covariate_matches_two_way_ols():
    rng = np.random.default_rng(0)
    table = to_long_table(make_panel(units=8)).assign(x=rng.normal(size=112))
    table["y"] += 2 * table["x"]
    table = table.drop(index=[5, 30, 44, 103])
    study = fit_table(table, vb.DiD(), covariates="x")
    slope = smf.ols("y ~ x + C(i) + C(t)", table[~table["d"]]).fit().params["x"]
    table["adjusted"] = table["y"] - slope * table["x"]
    treated_rows = table[table["i"] == 0]
    donor_fit = smf.ols("adjusted ~ C(i) + C(t)", table[table["i"] > 0]).fit()
    residuals = treated_rows["adjusted"] - donor_fit.predict(treated_rows.assign(i=1))
    assert study.slopes["x"] == pytest.approx(slope)
    assert study.att == pytest.approx(
        residuals[treated_rows["d"]].mean() - residuals[~treated_rows["d"]].mean()
    )


@parametrize_methods([vb.TVPControl(), vb.SyntheticDiD(), vb.InteractiveFixedEffects()])
def test_slope_is_recovered_when_a_covariate_is_correlated_with_factors(method):
    data = make_panel(periods=30, units=25, before=22)
    rng = np.random.default_rng(0)
    x = data.Y.mean(axis=1, keepdims=True) * rng.uniform(0, 2, 25) + rng.normal(size=data.Y.shape)
    x += 5 * data.treated
    table = to_long_table(data).assign(x=x.ravel()).eval("y = y + 3 * x")
    study = fit_table(table, method, covariates=["x"])
    assert study.slopes["x"] == pytest.approx(3, abs=0.06)
    assert abs(study.att) < 0.7
    assert "x (slope" in study.summary()


@pytest.mark.parametrize("cell", [("Utah", 1980), ("Utah", 1995), ("California", 1980)])
@parametrize_methods(ALL_METHODS)
def test_missing_outcome_is_imputed_or_named_in_the_error(method, cell):
    table = PROP99[(PROP99["state"] != cell[0]) | (PROP99["year"] != cell[1])]
    if cell[0] == "Utah" or not method.needs_complete_history:
        study, complete = fit_prop99(table, method), fit_prop99(PROP99, method)
        assert abs(study.att - complete.att) < 0.4 * complete.standard_error
        expected = "1 missing outcome" if cell[0] == "Utah" else "1 of them with no"
        assert expected in study.summary()
    else:
        with pytest.raises(
            vb.InputError, match=f"'{cell[0]}' has no outcome at '{cell[1]}'.*TVPControl"
        ):
            fit_prop99(table, method)


@parametrize_methods(UNBALANCED_METHODS)
def test_att_is_stable_with_many_missing_outcomes(method):
    data = make_panel(periods=30, units=25, before=22, effect=3)
    complete = vb.fit(method, data).posterior["att"]
    data.Y[np.random.default_rng(0).random(data.Y.shape) < 0.2] = np.nan
    data.Y[:15, 5] = data.Y[24:, 6] = np.nan
    att = vb.fit(method, data).posterior["att"]
    assert abs(att.mean - complete.mean) < 2 * complete.sd
    assert 0.6 < att.sd / complete.sd < 2


def test_interpolate_missing_is_linear_in_the_residuals():
    Y = np.arange(8.0)[:, None] ** 2 + np.zeros((8, 2000))
    Y[:, 0] += 3 * np.arange(8)
    observed = np.ones(Y.shape, bool)
    observed[[0, 3, 4], 0] = False
    imputed = interpolate_missing(Y * observed, observed, np.ones(8, bool))
    assert_close(imputed[:, 0], Y[:, 0] + 3 * np.eye(8)[0], atol=0.02)


@parametrize_methods(ALL_METHODS)
def test_duplicate_donor_gives_a_finite_interval(method):
    study = fit_prop99(
        pd.concat([PROP99, PROP99[PROP99["state"] == "Utah"].assign(state="Deseret")]), method
    )
    assert np.isfinite(study.att_interval).all()
    if method.name == "SyntheticControl":
        assert study.att == pytest.approx(-19.513631, abs=1e-5)
        assert list(study.mean_weights[["Utah", "Deseret"]]) == pytest.approx([0.196954] * 2, 1e-4)


@parametrize_methods(ALL_METHODS)
def test_single_donor_uses_placebos_in_time(method):
    rng = np.random.default_rng(0)
    x = rng.normal(size=50).cumsum()
    treated = np.outer(np.arange(50) >= 40, [True, False])
    Y = np.column_stack([x + 0.3 * rng.normal(size=50), x]) + 4 * treated
    study = fit_table(to_long_table(vb.PanelData(Y, treated)), method, level=0.99)
    assert 0 < study.att_interval[0] < 4 < study.att_interval[1]
    assert "placebos in time" in " ".join(study.summary().split())


def test_placebo_inference_requires_more_donors_than_treated_units():
    table = to_long_table(make_staggered_panel(starts=(20,) * 5, units=8))
    with pytest.raises(vb.InputError, match=r"as many donors as treated units.*TVPControl can"):
        fit_table(table, vb.SyntheticDiD())
    assert fit_table(table).att == pytest.approx(5.5, abs=1)
    with pytest.raises(vb.InputError, match="5 treated units needs more placebos"):
        fit_table(table).placebos()


@parametrize_methods(ALL_METHODS)
def test_one_pre_treatment_period_suffices_or_the_error_names_the_methods_that_allow_it(method):
    table = PROP99[PROP99["year"] >= 1988]
    if method.name not in ("TVPControl", "DiD", "TROP"):
        with pytest.raises(vb.InputError, match=r"'California' has outcomes in fewer.*TVPControl"):
            fit_prop99(table, method)
        return
    Y = table.pivot(index="year", columns="state", values="cigsale")
    changes = Y.iloc[1:].mean() - Y.iloc[0]
    difference = changes["California"] - changes.drop("California").mean()
    study = fit_prop99(table, method)
    assert study.att == pytest.approx(difference, abs=0.6 * study.standard_error)
    assert 0.3 < study.standard_error / changes.drop("California").std() < 1.5


@pytest.mark.filterwarnings("ignore::vbjax.ConvergenceWarning")  # VB, with no noise at all
@pytest.mark.parametrize("kind", ["parallel", "constant donor", "constant unit"])
@parametrize_methods(ALL_METHODS)
def test_degenerate_panels_give_finite_results(method, kind):
    data = make_panel()
    if kind == "parallel":
        data.Y[:] = data.Y[:, :1] + [2, 0, 1, 3, 4, 5]
    else:
        data.Y[:, 0 if kind == "constant unit" else 3] = 10
    study = fit_table(to_long_table(data), method)
    assert np.isfinite(study.effects.to_numpy(float)).all()
    assert kind != "parallel" or (abs(study.att) < 0.1 and study.p_value > 0.05)


def test_presence_probability_tracks_an_intermittent_effect():
    has_effect = np.repeat([False, True, False, True], 5)
    probabilities = []
    for seed in range(10):
        data = make_panel(seed, periods=60, units=12, before=40)
        null = fit_table(to_long_table(data)).presence["probability"].mean()
        data.Y[40:, 0] += 4 * has_effect
        present = fit_table(to_long_table(data)).presence["probability"]
        probabilities.append([null, present[~has_effect].mean(), present[has_effect].mean()])
    null, without_effect, with_effect = np.mean(probabilities, axis=0)
    assert null < 0.3
    assert without_effect < 0.3
    assert with_effect > 0.95


@pytest.mark.parametrize("starts", [(20, 20), (20, 24)])
def test_plot_shows_the_average_effect_of_several_units(starts):
    study = fit_table(to_long_table(make_staggered_panel(starts=starts)), vb.DiD())
    figure = study.plot(ylabel=r"$\broken{$")
    figure.savefig(io.BytesIO())
    if starts[1] == 24:
        drawn = np.concatenate([line.get_ydata() for line in figure.axes[0].lines[:2]])
        assert_close(drawn, study.event_study["effect"].to_numpy())
    else:
        expected = study.effects.groupby("time")["effect"].mean().to_numpy()
        assert_close(figure.axes[1].lines[0].get_ydata(), expected)
