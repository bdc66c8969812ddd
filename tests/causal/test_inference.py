"""Placebos, refits and the ranking of methods."""

import io
import json

import numpy as np
import pytest

import vbjax as vb
from tests.causal.simulations import (
    covers_zero,
    fit_table,
    simulate_adopters,
    simulate_unusual_unit,
)
from tests.support import (
    PROP99_PREDICTORS,
    assert_close,
    load_real_panel,
    make_panel,
    to_long_table,
)

PROP99 = vb.datasets.prop99()
METHODS = {"sc": vb.SyntheticControl(), "did": vb.DiD()}
PANELS = ["prop99", "basque", "germany"]


def fit_prop99(table=PROP99, method=METHODS["sc"], **options):
    options = options if "treated" in options else {"treatment": "treated"} | options
    return vb.counterfactual(table, "cigsale", "state", "year", method=method, **options)


@pytest.fixture(scope="module")
def reference_results(reference):
    return json.loads((reference / "reference/counterfactual.json").read_text())


@pytest.mark.parametrize("name", PANELS)
def test_placebo_ratios_match_the_reference(reference, reference_results, name):
    expected = reference_results["sc_outcome_only"][name]["placebo_treated_excluded_from_pools"]
    placebos = vb.counterfactual(
        **load_real_panel(reference, name, method=METHODS["sc"])
    ).placebos()
    ratios = placebos.table.set_index("unit")["ratio"]
    assert placebos.p_value == pytest.approx(expected["p"])
    assert ratios[list(expected["top_placebos"])].to_dict() == pytest.approx(
        expected["top_placebos"]
    )


@pytest.mark.parametrize("method", [vb.SyntheticControl(), vb.SyntheticDiD(), vb.TVPControl()])
def test_placebo_equals_a_fit_without_the_treated_unit(method):
    table = PROP99[PROP99["state"].str[0].isin(["C", "M"])]
    direct = fit_prop99(
        table[table["state"] != "California"], method, treated="Missouri", start=1989
    )
    gaps = fit_prop99(table, method).placebos().gaps.query("unit == 'Missouri'")["gap"]
    assert_close(gaps.to_numpy(), direct.effects["effect"].to_numpy(), atol=1e-6)


def test_placebo_test_has_size_and_power_with_several_units():
    def compute_p_value(seed, effect):
        data = make_panel(seed, units=16)
        data.treated[10:, 1] = data.treated[12:, 2] = True
        table = to_long_table(vb.PanelData(data.Y + effect * data.treated, data.treated))
        study = vb.counterfactual(table, "y", "i", "t", treatment="d", method=vb.DiD())
        return study.placebos().p_value

    assert 0.1 < np.mean([compute_p_value(seed, 0) < 0.2 for seed in range(100)]) < 0.32
    assert compute_p_value(0, 20) == 0.001


@pytest.mark.parametrize(
    "method",
    [vb.SyntheticControl(), vb.InteractiveFixedEffects(), vb.SyntheticControl(PROP99_PREDICTORS)],
)
@pytest.mark.heavy
def test_leave_one_out_equals_a_fit_without_the_donor(method):
    actual = fit_prop99(method=method).leave_one_out()
    for donor, att in actual.table[["donor", "att"]].to_numpy()[:2]:
        assert att == pytest.approx(
            fit_prop99(PROP99[PROP99["state"] != donor], method).att, abs=1e-5
        )
    assert f"of {len(actual.table)} donors" in actual.summary()


def test_perfect_fit_ranks_are_scale_invariant():
    short = PROP99[PROP99["year"].between(1987, 1990)]
    first, second = (fit_prop99(short.eval(f"cigsale = cigsale * {k}")) for k in (1, 7))
    assert_close(*(s.placebos().table["ratio"].to_numpy() for s in (first, second)), rtol=1e-2)
    assert first.conformal().p_value == second.conformal().p_value


def test_placebo_in_time_uses_only_pre_treatment_periods():
    shifted = fit_prop99().placebo_in_time(1980)
    direct = fit_prop99(PROP99[PROP99["year"] < 1989], treated="California", start=1980)
    assert shifted.att_interval == pytest.approx(direct.att_interval)
    with pytest.raises(vb.InputError, match="before the real treatment does, in 1989"):
        fit_prop99().placebo_in_time(1989)


@pytest.mark.parametrize("name", PANELS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.heavy
def test_conformal_and_cross_fit_match_scinference(reference, reference_results, name, method):
    study = vb.counterfactual(**load_real_panel(reference, name, method=METHODS[method]))
    conformal = reference_results["conformal"][name]
    exact = (
        conformal["exact_sc_p_moving_block"]
        if method == "sc"
        else conformal["did"]["p_moving_block"]
    )
    assert study.conformal().p_value == pytest.approx(exact)
    if (name, method) != ("germany", "sc"):  # R's solver does not converge there
        shuffled = study.conformal(permutations="iid").p_value
        assert shuffled == pytest.approx(conformal[method]["p_iid_5000"], abs=0.015)
    for folds in (2, 3, 4):
        actual = study.cross_fit(folds)
        expected = reference_results["crossfit_ttest"][name][method][f"K{folds}"]
        values = [actual.att, actual.standard_error, *actual.interval]
        assert values == pytest.approx(list(expected.values()), rel=1e-4)


def test_conformal_intervals_match_scinference_to_one_grid_step(reference_results):
    expected = reference_results["conformal"]["prop99"]["sc"]["pointwise90"]
    actual = fit_prop99().conformal().intervals
    assert (expected["lb"] - actual["lower"]).between(0, 0.5).all()
    assert (actual["upper"] - expected["ub"]).between(0, 0.5).all()


@pytest.mark.heavy
def test_conformal_intervals_are_not_truncated():
    base, shifted = (
        fit_prop99(PROP99.assign(cigsale=PROP99["cigsale"] + size * PROP99["treated"]))
        for size in (0, 1e4)
    )
    assert_close(
        *(s.conformal().intervals["lower"].to_numpy() - s.att for s in (base, shifted)), atol=1e-3
    )
    assert shifted.conformal(null=1e4).p_value == base.conformal().p_value
    strict = fit_prop99(level=0.99).conformal()
    assert np.isinf(strict.intervals[["lower", "upper"]]).all(axis=None)
    assert "no p-value is below 1/20" in " ".join(strict.summary().split())


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (
            lambda: fit_prop99(method=vb.SyntheticDiD()).conformal(),
            "SyntheticControl without predictors",
        ),
        (lambda: fit_prop99(method=None).cross_fit(), "as this TVPControl does not"),
        (
            lambda: fit_prop99(
                PROP99.eval("treated = treated + (state == 'Utah' and year > 1995)")
            ).conformal(),
            "one treatment date",
        ),
        (lambda: fit_prop99().conformal(null=[1, 2]), "null has shape"),
        (lambda: fit_prop99().conformal(permutations="all"), "permutations must be"),
        (lambda: fit_prop99().cross_fit(1), "folds must be"),
        (lambda: fit_prop99().detectable_effect(80), "power must be"),
        (lambda: fit_prop99().balance, "with predictors"),
        (lambda: fit_prop99(method=vb.InteractiveFixedEffects()).weights, "has no donor weights"),
        (
            lambda: fit_prop99(PROP99[PROP99["state"].isin(["California", "Utah"])]).placebos(),
            "need two donors",
        ),
    ],
)
def test_unsupported_checks_raise_input_error(check, message):
    with pytest.raises(vb.InputError, match=message):
        check()


def test_compare_methods_ranks_by_placebo_rmse():
    methods = [vb.DiD(), vb.SyntheticDiD(), vb.SyntheticControl()]
    ranking = vb.compare_methods(
        PROP99, "cigsale", "state", "year", treatment="treated", methods=methods
    )
    table = ranking.table.set_index("method")
    # From separate exact solvers.
    expected = {"SyntheticDiD": 11.44, "SyntheticControl": 12.34, "DiD": 18.30}
    assert list(table.index) == list(expected)
    assert table["placebo_rmse"].to_dict() == pytest.approx(expected, abs=0.005)
    assert table.loc["SyntheticControl", "att"] == fit_prop99().att
    assert [bar.get_width() for bar in ranking.plot().axes[0].patches] == list(
        table["placebo_rmse"]
    )


def test_compare_methods_lists_unsupported_default_methods():
    ranking = vb.compare_methods(
        to_long_table(make_panel()).drop(index=6), "y", "i", "t", treatment="d"
    )
    assert set(ranking.refused) == {"SyntheticDiD"}
    assert len(ranking.table) == 6
    summary = " ".join(ranking.summary().split())
    assert "SyntheticDiD is left out" in summary
    assert "'0' has no outcome at '1'" in summary


def test_plots_render_unit_names_literally():
    study = fit_prop99(PROP99.replace({"state": {"Utah": r"$\broken{$"}}))
    placebos, left_out = study.placebos().plot(), study.leave_one_out().plot()
    for figure in (placebos, left_out):
        figure.savefig(io.BytesIO())
    assert r"$\broken{$" in [label.get_text() for label in left_out.axes[0].get_yticklabels()]
    assert_close(placebos.axes[0].lines[38].get_ydata(), study.effects["effect"].to_numpy())


@pytest.mark.parametrize("test_name", ["conformal", "cross_fit"])
def test_placebo_rejection_rate_equals_that_of_direct_fits_to_the_donors(test_name):
    table = simulate_adopters(0, [24], 13, 30, persistence=1)
    result = getattr(fit_table(table, vb.DiD()), test_name)()
    donors = table.query("i > 0")
    p_values = [
        getattr(
            fit_table(donors.eval(f"d = i == {unit} and t >= 24"), vb.DiD()), test_name
        )().p_value
        for unit in range(1, 13)
    ]
    assert 0 < result.placebo_rejection_rate == np.mean(np.less_equal(p_values, 0.1))
    assert f"{result.placebo_rejection_rate:.0%}, at a nominal 10%" in result.summary()


@pytest.mark.heavy
@pytest.mark.parametrize("unusual", [{"noise": 3}, {"size": 5}])
def test_synthetic_did_covers_an_unusual_unit_unless_its_intervals_are_published(unusual):
    tables = [simulate_unusual_unit(seed, **unusual) for seed in range(100)]
    calibrated, published = (
        np.mean([covers_zero(fit_table(table, vb.SyntheticDiD(intervals))) for table in tables])
        for intervals in ("calibrated", "published")
    )
    assert published < 0.6
    assert 0.8 <= calibrated <= 0.97


def test_arco_reports_its_published_test_only_on_request():
    calibrated, published = (
        fit_prop99(PROP99, vb.ArCo(intervals=intervals))
        for intervals in ("calibrated", "published")
    )
    assert "published" not in calibrated.summary()
    assert "published" in published.summary()
    delta = published.fit.posterior["delta"]
    assert published.att_interval == pytest.approx(np.ravel(delta.interval(0.9)), rel=1e-5)
    assert calibrated.standard_error > 2 * published.standard_error
