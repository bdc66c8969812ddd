"""The parts of `TVPControl`, against dense linear algebra, and its inference against NUTS."""

import jax
import numpy as np
import pytest
import scipy.stats

import vbjax as vb
from tests.support import assert_close, make_panel, to_long_table
from vbjax.causal.tvp_control import density, filtering, posterior, prediction, variational
from vbjax.causal.tvp_control.config import HYPERPARAMETER_COUNT, constrain_hyperparameters
from vbjax.causal.tvp_control.regression import fit_ridge


def draw_hyperparameters(count=2):
    return 0.7 * np.random.default_rng(0).normal(size=(count, HYPERPARAMETER_COUNT))


def build_cohort(data):
    model = vb.TVPControl(())
    problem = model.build_problem(model.prepare_panel(data)[1])
    return jax.tree.map(lambda leaf: leaf[0], problem.cohorts)


def compute_dense_covariance(draws, period_count):
    """The idiosyncratic covariance under the first draw, with a nearly flat prior on the level."""
    noise, ar, level, slope, phi, damping = (values[0] for values in draws[1:7])
    times = np.arange(period_count)
    lags = abs(times[:, None] - times)
    cumulate = np.tri(period_count, k=-1)
    slopes = slope * damping**lags / (1 - damping**2)
    covariance = noise * np.eye(period_count) + ar * phi**lags / (1 - phi**2)
    covariance += cumulate @ (level * np.eye(period_count) + slopes) @ cumulate.T
    return covariance / (noise + ar + level + slope) + 1e8


@pytest.mark.parametrize("period_count", [12, 53])
def test_filter_equals_gaussian_conditioning(period_count):
    draws = constrain_hyperparameters(draw_hyperparameters())
    times = np.arange(period_count)
    training = (times < period_count - 4) & (times != 5)
    series = np.random.default_rng(1).normal(size=(period_count, 2))
    gains = filtering.compute_gains(filtering.build_dynamics(draws, 1.0 * (times > 0)), training)
    filters = filtering.build_block_filters(gains)
    innovations = filtering.compute_innovations(filters, series[None], training)[0]
    half = filtering.compute_half_covariance(gains._make(v[-4:] for v in gains), np.eye(4))[:, 0]

    covariance = compute_dense_covariance(draws, period_count)
    for rows in ([3], [5], [6], times[-4:]):
        earlier = np.flatnonzero(training & (times < rows[0]))
        cross = covariance[np.ix_(earlier, rows)]
        gain = np.linalg.solve(covariance[np.ix_(earlier, earlier)], cross).T
        expected_covariance = covariance[np.ix_(rows, rows)] - gain @ cross
        assert_close(innovations[rows], series[rows] - gain @ series[earlier], 1e-5, 1e-5)
        assert_close(gains.variance[rows, 0], expected_covariance.diagonal(), 1e-5)
    assert_close(half + half.T, expected_covariance, 1e-5)


@pytest.mark.parametrize("shape", [(4, 7), (9, 5)])
def test_ridge_equals_a_regression_without_each_column(shape):
    rng = np.random.default_rng(0)
    rows, new_rows = rng.normal(size=(2, *shape))
    sd = np.append(0, rng.uniform(0.5, 2, shape[1] - 1))
    ridge = fit_ridge(rows[None], sd[None])
    errors = (new_rows - ridge.predict(new_rows[None])[0]) / ridge.retention
    for column, target in enumerate(rows.T):
        variance = sd**2 * (np.arange(shape[1]) != column)
        covariance = np.eye(len(rows)) + rows * variance @ rows.T
        weights = variance * (rows.T @ np.linalg.solve(covariance, target))
        assert_close(errors[:, column], new_rows[:, column] - new_rows @ weights)
        assert_close(ridge.sum_of_squares[0, column], target @ np.linalg.solve(covariance, target))
        assert_close(ridge.log_determinant[0, column], np.linalg.slogdet(covariance)[1])


def test_a_placebo_likelihood_is_the_gaussian_marginal_given_the_prior_rows():
    cohort = build_cohort(make_panel())
    fit = density.fit_model(cohort, draw_hyperparameters())
    donor, count = 2, cohort.innovation_count
    expected = []
    for draw, (rows, sd) in enumerate(zip(*fit.dense.ridge[:2], strict=True)):
        variance = sd**2 * (np.arange(len(sd)) != donor)
        covariance = np.eye(len(rows)) + rows * variance @ rows.T
        data, prior = slice(1, -5), slice(-5, None)
        gain = np.linalg.solve(covariance[prior, prior], covariance[prior, data]).T
        residual = rows[data, donor] - gain @ rows[prior, donor]
        covariance = covariance[data, data] - gain @ covariance[prior, data]
        scale = residual @ np.linalg.solve(covariance, residual) / count
        log_density = scipy.stats.multivariate_normal(cov=scale * covariance).logpdf(residual)
        log_jacobian = (
            fit.dense.log_determinant[draw] / 2 + count * fit.dense.log_scale[draw, donor]
        )
        expected.append(log_density - log_jacobian)
    assert_close(np.diff(fit.log_likelihood[:, donor]), np.diff(expected), 1e-6)


def test_weights_reproduce_the_errors_of_the_innovations():
    cohort = build_cohort(make_panel())
    point = draw_hyperparameters(1)
    point[0, -5] = 1.5  # the sparse weights are in use
    point[0, -4] = -6  # and do not change
    fit = density.fit_model(cohort, point)
    weights, _ = posterior.compute_weights(cohort, fit)
    innovations = fit.dense.innovations[0, :, : len(cohort.donors)]
    errors = density.compute_errors(cohort, fit, fit.dense.innovations).members[0, :, 0]
    assert abs(fit.sparse.mean).max() > 0.01
    assert_close(innovations[:, 0] - innovations @ weights[0], errors, atol=1e-3)


def test_the_variance_of_the_average_sums_the_covariance():
    cohort = build_cohort(make_panel())
    point = draw_hyperparameters(1)
    point[0, -5] = -20  # no sparse weights
    fit = density.fit_model(cohort, point)
    errors = density.compute_errors(cohort, fit, fit.dense.innovations)
    scale = prediction.estimate_innovation_variances(cohort, fit)[1][0, 0]
    covariance = scale * posterior.compute_covariance(cohort, fit, errors)
    variance = prediction.predict_units(cohort, fit).members.variance[0, :, 0]
    assert_close(variance, np.append(covariance.diagonal(), covariance.mean()))


def test_variational_steps_recover_a_gaussian_and_its_evidence():
    mean = np.linspace(-1, 1, HYPERPARAMETER_COUNT)
    sd = np.linspace(0.2, 0.6, HYPERPARAMETER_COUNT)
    approximation = variational.initialize_approximation(np.zeros(()))
    for _ in range(20):
        approximation = variational.update_approximation(
            lambda draws: -(((draws - mean) / sd) ** 2).sum(axis=1) / 2, approximation
        )
    assert_close(approximation, variational.Approximation(mean, sd, np.log(sd).sum()), 1e-4, 1e-6)


@pytest.mark.heavy
def test_variational_bayes_agrees_with_nuts():
    frame = to_long_table(make_panel(periods=24, units=10, before=18, effect=3))
    sampler = vb.NUTS(draws=400, warmup=200, chains=2)
    variational_study, reference = (
        vb.counterfactual(frame, "y", "i", "t", treatment="d", **options)
        for options in ({}, {"sampler": sampler, "key": jax.random.key(0)})
    )
    table = vb.compare(variational_study, reference).table
    assert set(table.index) == {"average_counterfactual", "hyperparameters"}
    assert table.loc["average_counterfactual", "max_gap"] < 0.2
    assert 0.8 < table.loc["average_counterfactual", "sd_ratio"] < 1.25
    assert table.loc["hyperparameters", "gap"] < 0.25
    assert 0.8 < table.loc["hyperparameters", "sd_ratio"] < 1.1
    assert_close(reference.att_interval, variational_study.att_interval, atol=0.3)
