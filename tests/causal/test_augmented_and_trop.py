"""`AugmentedSyntheticControl` and `TROP`, against their authors' packages."""

import numpy as np
import pandas as pd
import pytest

import vbjax as vb
from tests.causal.simulations import build_table, draw_ar1, fit_table

PROP99 = vb.datasets.prop99()


def fit_prop99(method, treated="California"):
    return vb.counterfactual(
        PROP99, "cigsale", "state", "year", treated=treated, start=1989, method=method
    )


def test_augmented_control_matches_augsynth_on_kansas(reference):
    table = pd.read_csv(reference / "data/panels/kansas.csv")
    method = vb.AugmentedSyntheticControl()
    study = vb.counterfactual(
        table, "lngdpcapita", "state", "year_qtr", treatment="treated", method=method
    )
    assert study.att == pytest.approx(-0.0401, abs=5e-5)
    assert study.mean_weights.sum() == pytest.approx(1)


def test_augmented_control_runs_from_synthetic_control_to_a_perfect_fit():
    plain, augmented = (
        fit_prop99(vb.AugmentedSyntheticControl(penalty)) for penalty in (1e12, 1e-4)
    )
    assert plain.att == pytest.approx(fit_prop99(vb.SyntheticControl()).att, abs=1e-5)
    assert augmented.effects["effect"][:19].abs().max() < 1e-3


@pytest.mark.parametrize(
    ("penalties", "single", "several"),
    [
        ((0, 0, np.inf), -27.34911, -19.77959),
        ((0.05, 0.2, np.inf), -24.20740, -14.62555),
        ((0.02, 0.1, 20), -22.60760, -15.68341),
        ((0, 0, 50), -19.97969, -12.48531),
        ((0.1, 0.3, 1), -25.73948, -13.87987),
    ],
)
def test_trop_matches_the_authors_package(penalties, single, several):
    # trop 0.1.11, TROP_TWFE_average. Its solver, SCS, is accurate to about 1e-3.
    method = vb.TROP(*penalties)
    assert fit_prop99(method).att == pytest.approx(single, abs=1e-3)
    assert fit_prop99(method, ["California", "Nevada", "Utah"]).att == pytest.approx(
        several, abs=1e-3
    )


def test_trop_at_its_selected_penalties_repeats_the_fit():
    study = fit_prop99(vb.TROP(lambda_unit=0.02))
    penalties = [study.fit.posterior[f"lambda_{name}"].mean for name in ("unit", "time", "nn")]
    assert penalties[0] == pytest.approx(0.02)
    assert fit_prop99(vb.TROP(*penalties)).att_interval == pytest.approx(study.att_interval)


def test_trop_selects_recent_periods_for_random_walks_and_a_low_rank_matrix_for_factors():
    rng = np.random.default_rng(0)
    walks = fit_table(build_table(draw_ar1(rng, (30, 30), 1), [25]), vb.TROP())
    assert walks.fit.posterior["lambda_time"].mean >= 0.25
    Y = 3 * rng.normal(size=(30, 2)) @ rng.normal(size=(2, 30)) + 0.3 * rng.normal(size=(30, 30))
    selected, without = (
        fit_table(build_table(Y, [25]), method).placebos().rmse
        for method in (vb.TROP(), vb.TROP(lambda_nn=np.inf))
    )
    assert selected < 0.5 * without
