"""Each estimator against a reference implementation, or against its definition."""

import json

import jax
import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm

import vbjax as vb
from tests.support import (
    PROP99_PREDICTORS,
    assert_close,
    load_real_panel,
    make_panel,
    make_time_varying_panel,
    to_long_table,
)
from vbjax.causal.estimators.predictor_weights import optimize_predictor_weights
from vbjax.inference.closed_form import AbstractClosedFormModel

PROP99 = vb.datasets.prop99()
PANELS = ["prop99", "basque", "germany"]


def fit_prop99(method, table=PROP99, **options):
    return vb.counterfactual(
        table, "cigsale", "state", "year", treatment="treated", method=method, **options
    )


@pytest.fixture(scope="module")
def reference_results(reference):
    return json.loads((reference / "reference/counterfactual.json").read_text())


@pytest.fixture
def fit_real_panel(reference):
    return lambda name, method, **options: vb.counterfactual(
        **load_real_panel(reference, name, method=method, **options)
    )


@pytest.mark.parametrize("name", PANELS)
def test_synthetic_control_matches_the_exact_solution(fit_real_panel, reference_results, name):
    study = fit_real_panel(name, vb.SyntheticControl())
    expected = reference_results["sc_outcome_only"][name]
    assert_close(study.effects["effect"].to_numpy(), np.array(expected["gap"]), atol=1e-5)
    assert study.mean_weights[lambda w: w > 0].to_dict() == pytest.approx(expected["weights"])


@pytest.mark.parametrize("name", PANELS)
def test_did_and_synthetic_did_match_synthdid(fit_real_panel, reference_results, name):
    expected = reference_results["synthdid"][name]
    synthetic = fit_real_panel(name, vb.SyntheticDiD())
    assert fit_real_panel(name, vb.DiD()).att == pytest.approx(expected["did"]["att"])
    assert synthetic.att == pytest.approx(expected["exact_qp_att"])
    time_weights = synthetic.fit.posterior["time_weights"].mean[0]
    weight_by_year = dict(zip(map(str, synthetic.panel.times), time_weights, strict=True))
    for year, weight in expected["synthdid"]["lambda"].items():
        assert weight_by_year[year] == pytest.approx(weight, abs=1e-3)


def test_synthetic_did_standard_error_matches_synthdid():
    # R synthdid 0.0.9, over all 38 placebos.
    study = fit_prop99(vb.SyntheticDiD(intervals="published"))
    assert study.standard_error == pytest.approx(9.369, abs=1e-3)


@pytest.mark.heavy
def test_predictor_weights_match_mscmt_on_prop99():
    # R MSCMT 1.4.3 and mlsynth 1.0.0 agree on these.
    study = fit_prop99(vb.SyntheticControl(PROP99_PREDICTORS))
    assert study.fit.posterior["loss"].mean[0] == pytest.approx(3.076664, abs=1e-5)
    assert study.att == pytest.approx(-18.9816, abs=1e-3)
    assert study.placebos().table["ratio"][:2].to_numpy() ** 2 == pytest.approx(
        [129.04, 96.96], 1e-3
    )
    balance = study.balance.set_index("predictor")
    assert list(balance.loc["cigsale 1975", ["treated", "synthetic"]]) == pytest.approx([127.1] * 2)
    assert balance.loc["beer 1984 to 1988", "treated"] == pytest.approx(24.28)
    fixed_v = fit_prop99(vb.SyntheticControl(PROP99_PREDICTORS, v=balance["v"]))
    assert_close(fixed_v.mean_weights.to_numpy(), study.mean_weights.to_numpy(), atol=1e-4)
    duplicated = fit_prop99(vb.SyntheticControl([*PROP99_PREDICTORS, PROP99_PREDICTORS[1]]))
    assert duplicated.att == pytest.approx(study.att, abs=1e-3)


def test_predictor_weights_match_mscmt_on_basque(reference):
    options = load_real_panel(reference, "basque")
    table = options["data"]
    schools = ["school.illit", "school.prim", "school.med", "school.high"]
    table["school.high"] += table["school.post.high"]
    means = table.groupby("regionname")[schools].transform("mean")
    table[schools] = 100 * means.div(means.sum(axis=1), axis=0)
    sectors = [name for name in table if name.startswith("sec.")]
    predictors = [*schools, "invest", ("gdpcap", 1960, 1969), *sectors, ("popdens", 1969)]
    predictors[4] = ("invest", 1964, 1969)
    study = vb.counterfactual(
        **options, method=vb.SyntheticControl(predictors, window=(1960, 1969))
    )
    assert study.fit.posterior["loss"].mean[0] == pytest.approx(0.00428607, abs=1e-7)  # MSCMT's


@pytest.mark.parametrize("seed", range(4))
def test_optimize_predictor_weights_is_no_worse_than_random_search(seed):
    rng = np.random.default_rng(seed)
    D, G = rng.normal(0.8, 1, (4, 15)), rng.normal(size=(8, 15))

    def solve_weights(v):
        z = scipy.optimize.nnls(np.vstack([v[:, None] ** 0.5 * D, np.ones(15)]), np.eye(5)[-1])[0]
        return z / z.sum()

    optimal_weights, v = optimize_predictor_weights(D, G)
    random_losses = [
        np.sum((G @ solve_weights(v)) ** 2) for v in 10 ** rng.uniform(-6, 0, (3000, 4))
    ]
    assert np.sum((G @ optimal_weights) ** 2) <= min(random_losses) + 1e-6
    assert_close(solve_weights(v), optimal_weights, atol=1e-3)


def test_optimize_predictor_weights_minimizes_loss_among_exact_matches():
    rng = np.random.default_rng(0)
    D, G = rng.normal(size=(2, 12)), rng.normal(1, 1, (8, 12))
    exact = scipy.optimize.LinearConstraint(np.vstack([D, np.ones(12)]), [0, 0, 1], [0, 0, 1])
    options = {"bounds": [(0, 1)] * 12, "constraints": exact, "method": "SLSQP", "tol": 1e-12}
    best = scipy.optimize.minimize(lambda w: np.sum((G @ w) ** 2), np.ones(12) / 12, **options)
    assert_close(optimize_predictor_weights(D, G)[0], best.x, atol=1e-3)


def test_all_lagged_outcomes_as_predictors_equal_the_outcome_only_fit():
    table = PROP99[PROP99["state"] < "I"].query("year >= 1980")
    study = fit_prop99(
        vb.SyntheticControl([("cigsale", year) for year in range(1980, 1989)]), table
    )
    assert study.att == pytest.approx(fit_prop99(vb.SyntheticControl(), table).att, abs=1e-3)


@pytest.mark.parametrize("first", [1970, 1988])
def test_synthetic_control_ignores_rows_outside_the_window(first):
    table = PROP99[
        PROP99["state"].isin(["California", "Colorado", "Utah"]) & (PROP99["year"] >= first)
    ]
    method = vb.SyntheticControl([("cigsale", 1988), ("age15to24", 1988)], window=(1988, 1988))
    assert list(fit_prop99(method, table).mean_weights) == pytest.approx([0.886, 0.114], abs=1e-3)


def test_regression_weights_match_ols_on_the_predictors():
    study = fit_prop99(vb.RegressionWeights(PROP99_PREDICTORS))
    X, Y = sm.add_constant(study.fit.posterior["predictors"].mean[0].T), study.panel.data.Y
    donors = study.assignment.donors
    expected = X[~donors] @ sm.OLS(Y.T[donors], X[donors]).fit().params
    assert_close(study.effects["counterfactual"].to_numpy(), expected[0])
    assert_close(study.balance["synthetic"].to_numpy(), study.balance["treated"].to_numpy())


@pytest.mark.parametrize("name", PANELS)
def test_arco_matches_the_r_package(fit_real_panel, reference_results, name):
    # glmnet stops before the optimum, the more so the smaller the penalty.
    for penalty, setting, tolerance in [
        (0.1, "lasso_0.1_lambda_max", 3e-4),
        (None, "lasso_bic", 1e-2),
    ]:
        expected = reference_results["arco"][name][setting]
        delta = fit_real_panel(name, vb.ArCo(penalty)).fit.posterior["delta"]
        lower, upper = delta.interval(0.95)
        bounds = np.array(expected["delta_lb_est_ub"])
        assert_close(
            np.concatenate([lower, delta.mean, upper]), bounds, atol=tolerance * abs(bounds).max()
        )
        assert delta.p_value()[0] == pytest.approx(expected["p_value"], abs=1e-3)


@pytest.mark.parametrize("name", [*PANELS, "turnout"])
@pytest.mark.heavy
def test_matrix_completion_matches_mcpanel(fit_real_panel, reference_results, name):
    expected = reference_results["matrix_completion"][name]
    fixed = fit_real_panel(name, vb.MatrixCompletion(expected["fixed"]["lambda"]))
    assert fixed.att == pytest.approx(expected["fixed"]["att"], rel=1e-4)
    cross_validated = fit_real_panel(name, vb.MatrixCompletion())
    assert cross_validated.att == pytest.approx(expected["cv_default"]["att"], rel=0.1)


def test_matrix_completion_warns_at_max_steps():
    with pytest.warns(vb.ConvergenceWarning, match="max_steps"):
        fit_prop99(vb.MatrixCompletion(0.05, max_steps=3))


@pytest.mark.parametrize(
    "method", [vb.MatrixCompletion(), vb.InteractiveFixedEffects(), vb.BayesianSyntheticControl()]
)
def test_iterative_estimators_are_not_closed_form_models(method):
    assert not isinstance(method, AbstractClosedFormModel)


def test_interactive_fixed_effects_match_gsynth(fit_real_panel, reference_results):
    expected = reference_results["gsynth"]
    for factors in range(3):
        study = fit_real_panel("turnout", vb.InteractiveFixedEffects(factors))
        assert study.att == pytest.approx(expected[f"turnout_r{factors}"]["att"])
    assert fit_real_panel("turnout", vb.DiD()).att == pytest.approx(expected["turnout_r0"]["att"])
    covariates = ["policy_mail_in", "policy_motor"]
    expected = expected["turnout_r2_covariates"]
    study = fit_real_panel("turnout", vb.InteractiveFixedEffects(), covariates=covariates)
    assert study.fit.posterior["factors"].mean == 2
    assert [study.att, *study.slopes] == pytest.approx(
        [expected["att"], *expected["beta"]], abs=1e-3
    )


def test_dirichlet_weights_match_quadrature_under_vb_and_nuts():
    data = make_panel(units=4, periods=24, before=20)
    data.Y[:, 0] = data.Y[:, 1:] @ [0.55, 0.35, 0.1] + np.random.default_rng(1).normal(0, 0.5, 24)
    grid = (np.indices((600, 600)).reshape(2, -1).T + 0.5) / 600
    w = np.column_stack([grid, 1 - grid.sum(axis=1)])[grid.sum(axis=1) < 0.9999]
    rate = np.diff(data.Y[:20, 1:], axis=0).var(axis=1).mean() / 100
    density = (rate + ((w @ data.Y[:20, 1:].T - data.Y[:20, 0]) ** 2).sum(axis=1) / 2) ** -11
    mean = np.average(w, axis=0, weights=density)
    sd = np.average((w - mean) ** 2, axis=0, weights=density) ** 0.5

    options = {"treatment": "d", "method": vb.BayesianSyntheticControl()}
    variational = vb.counterfactual(to_long_table(data), "y", "i", "t", **options)
    options |= {"sampler": vb.NUTS(chains=2, acceptance=0.95), "key": jax.random.key(0)}
    exact = vb.counterfactual(to_long_table(data), "y", "i", "t", **options)
    for study, mean_tolerance, sd_tolerance in [(exact, 0.15, 0.1), (variational, 0.3, 0.4)]:
        weights = study.fit.posterior["weights"]
        assert (abs(weights.mean[0, 1:] - mean) < mean_tolerance * sd).all()
        assert_close(weights.sd[0, 1:], sd, rtol=sd_tolerance)
    assert exact.att_interval == pytest.approx(variational.att_interval, abs=0.1)
    assert vb.compare(variational, exact).table.loc["weights", "max_gap"] < 0.4


@pytest.mark.parametrize(
    "method",
    [vb.TVPRegression(), vb.KoopKorobilis(), vb.TVPVAR(select=False), vb.BART(20, 200)],
    ids=lambda method: type(method).__name__,
)
def test_wrapped_models_predict_better_than_did(method):
    rng = np.random.default_rng(0)
    X = 2 * rng.normal(size=(70, 4))
    treated = np.outer(np.arange(70) >= 60, np.arange(5) == 0)
    untreated = X[:, :2].mean(axis=1) + 0.1 * rng.normal(size=70)
    table = to_long_table(vb.PanelData(np.column_stack([untreated, X]) + 5 * treated, treated))
    study, did = (
        vb.counterfactual(table, "y", "i", "t", treatment="d", method=m) for m in (method, vb.DiD())
    )
    errors = [np.std(s.effects["counterfactual"][60:] - untreated[60:]) for s in (study, did)]
    assert errors[0] < 0.6 * errors[1]
    assert study.att_interval[0] < 5 < study.att_interval[1]
    assert f"by {type(method).__name__}" in study.summary()


def test_donor_var_supports_a_single_donor():
    data = make_panel(periods=40, units=2, before=32)
    data.Y[:, 0] = (
        data.Y[:, 1] + np.random.default_rng(0).normal(0, 0.2, 40) + 5 * data.treated[:, 0]
    )
    att = vb.fit(vb.DonorVAR(vb.TVPVAR(select=False)), data).posterior["att"]
    assert abs(att.mean - 5) < 3 * att.scale < 4


@pytest.mark.parametrize(
    ("make_method", "message"),
    [
        (lambda: vb.SyntheticControl(["beers"]), "Did you mean 'beer'"),
        (lambda: vb.SyntheticControl("beer"), "must be a list"),
        (lambda: vb.SyntheticControl([("beer", 1, 2, 3)]), "A predictor is a column"),
        (lambda: vb.SyntheticControl([("beer", 1975)]), "'beer 1975' has no value for 'Alabama'"),
        (lambda: vb.SyntheticControl([("beer", 1984, 1990)]), "includes '1989'"),
        (lambda: vb.SyntheticControl([("beer", 1950)]), "no period from 1950"),
        (lambda: vb.SyntheticControl(window=(1980, 1995)), "window includes '1989'"),
        (lambda: vb.SyntheticControl(PROP99_PREDICTORS, v=[1, 2]), "v has shape"),
        (lambda: vb.ArCo(-1), "penalty must be"),
        (lambda: vb.MatrixCompletion(0), "penalty must be"),
        (lambda: vb.InteractiveFixedEffects(18), "fewer factors"),
        (lambda: vb.BayesianSyntheticControl(0), "concentration must be"),
        (lambda: vb.TVPRegression(exempt=0), "cannot have exempt"),
        (lambda: vb.TVPVAR(20), "fewer than the 24 pre-treatment"),
    ],
)
def test_invalid_options_raise_input_error(make_method, message):
    with pytest.raises(vb.InputError, match=message):
        fit_prop99(make_method())


def test_synthetic_control_is_traceable_only_with_fixed_v():
    data = make_time_varying_panel(0, "jump", before=12, after=3, donors=5)
    data = vb.PanelData(data.Y, data.treated, traits=data.Y[:, :, None])
    predictors = [(0, 0, 5), (0, 6, 9), (0, 11)]
    fixed = vb.SyntheticControl(predictors, v=[1, 2, 3])
    expected = vb.fit(fixed, data).posterior["att"]
    assert_close(jax.jit(vb.fit)(fixed, data).posterior["att"], expected, rtol=1e-4)
    with pytest.raises(vb.InputError, match="cannot be traced"):
        jax.jit(vb.fit)(vb.SyntheticControl(predictors), data)
