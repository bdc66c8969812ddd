"""A float64 fit gives float64 results while JAX's x64 mode is off."""

import jax
import numpy as np
import pandas as pd
import pytest

import vbjax as vb
from tests import support
from tests.support import assert_close
from vbjax.backend.conversion import to_numpy

KEY = jax.random.key(0)
OFFSET = 1e9
REGRESSION = support.make_regression()


def assert_independent_of_x64(compute_outputs):
    expected = compute_outputs()
    with jax.enable_x64(False):
        actual = compute_outputs()
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {np.dtype(np.float64)}
    assert_close(actual, expected, rtol=1e-13)


def summarize_marginal(marginal):
    return marginal.mean, marginal.sd, marginal.interval(0.8)


@pytest.fixture(scope="module")
def regression_fit():
    table = pd.DataFrame({"y": REGRESSION.y + OFFSET, "x": REGRESSION.X[:, 1]})
    with jax.enable_x64(False):
        return vb.estimate(vb.TVPRegression(select=False), table, "y ~ x").fit


def test_draws_of_a_dataframe_result_have_the_posterior_sd(regression_fit):
    with jax.enable_x64(False):
        draws = regression_fit.posterior.sample(KEY, 2000)["coef"]
    assert draws.dtype == np.float64
    assert_close(draws.std(axis=0), regression_fit.posterior["coef"].sd, rtol=0.1)


def test_functions_of_a_regression_fit_are_independent_of_x64(regression_fit):
    def compute_outputs():
        forecast = vb.forecast(regression_fit, [[1.0, 0.5]])
        band = vb.simultaneous_band(regression_fit, "coef", draws=40)
        variances = regression_fit.posterior["variance"].sample(KEY, 3)
        return summarize_marginal(forecast), forecast.log_density(OFFSET + 1), band, variances

    assert_independent_of_x64(compute_outputs)


def test_functions_of_a_var_fit_are_independent_of_x64():
    data = vb.SeriesData(support.make_var().Y + OFFSET)
    fit = to_numpy(vb.fit(vb.TVPVAR(select=False), data))
    assert_independent_of_x64(
        lambda: (
            summarize_marginal(vb.forecast(fit, 2, given={0: [OFFSET + 1, np.nan]}, draws=50)),
            vb.impulse_responses(fit, 2, draws=50),
        )
    )


def test_spline_prediction_is_independent_of_x64():
    design = vb.SplineDesign(smooth=REGRESSION.X[:, 1], knots=5)
    fit = vb.fit(vb.SplineRegression(), vb.SplineData(REGRESSION.y + OFFSET, design))

    def compute_outputs():
        prediction = vb.predict(fit, design)
        return (
            prediction.mean,
            prediction.sd_interval(),
            prediction.interval(),
            prediction.cdf(OFFSET),
        )

    assert_independent_of_x64(compute_outputs)


def test_methods_of_fits_that_hold_jax_arrays_are_independent_of_x64():
    y = REGRESSION.y + OFFSET
    ones = np.ones((support.PERIOD_COUNT, 1))
    smoothed = vb.smooth(
        y, ones, variance=1, state_variance=1, initial_variance=1, initial_mean=OFFSET
    )
    robust = vb.fit(vb.RobustEB(), vb.EstimateData(y, ones[:, 0] / 2))
    study = vb.fit(
        vb.DiD(), vb.PanelData(support.make_panel().Y + OFFSET, support.make_panel().treated)
    )
    marginals = [*robust.posterior.marginals.values(), study.posterior["counterfactual"]]
    marginals = [marginal for marginal in marginals if not isinstance(marginal, vb.marginals.Point)]
    assert_independent_of_x64(
        lambda: (
            smoothed.sample(KEY, 2),
            study.posterior.sample(KEY, 2),
            [*map(summarize_marginal, marginals)],
        )
    )


def test_float32_marginal_stays_float32():
    marginal = vb.marginals.Estimate(*np.ones((2, 3), np.float32))
    with jax.enable_x64(False):
        assert jax.jit(lambda key: marginal.sample(key, 2))(KEY).dtype == np.float32


def test_tracing_that_would_round_a_float64_fit_raises():
    marginal = vb.marginals.Estimate(np.full(2, OFFSET), np.full(2, 4.0))
    with jax.enable_x64(False):
        assert_close(jax.jit(lambda x: x * marginal.sd.astype(np.float32))(np.float32(1)), [2, 2])
        with pytest.raises(vb.InputError, match="jax_enable_x64"):
            jax.jit(lambda key: marginal.sample(key, 2))(KEY)


def test_float32_products_do_not_default_to_tf32():
    data = REGRESSION

    def sum_outputs(y):
        fit = vb.fit(vb.KoopKorobilis(), vb.RegressionData(y, data.X), dtype=np.float32)
        smoothed = vb.smooth(y, data.X, variance=1, state_variance=1, initial_variance=1, dtype="f")
        draws = fit.posterior.sample(jax.random.key(0), 2)["coef"]
        return vb.forecast(fit, data.X[:2]).sd.sum() + draws.sum() + smoothed.mean.sum()

    program = jax.jit(jax.grad(sum_outputs)).lower(data.y).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
