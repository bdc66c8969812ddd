"""Dynamic shrinkage: the sampler against its prior, against NUTS, and against R's dsp."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import vbjax as vb
from benchmarks.shrinkage import DSP
from tests.support import assert_close, get_max_array_size
from vbjax.models.shrinkage import gibbs, prior
from vbjax.models.shrinkage.prior import ShrinkageProblem, VarianceParameters
from vbjax.models.shrinkage.signal import DIFFUSE_VARIANCE, RegressionSignal, TrendSignal

KEY = jax.random.key(0)
VB = vb.CoordinateAscent()


def is_covered(bounds, truth):
    return np.asarray((bounds[0] <= truth) & (truth <= bounds[1]))


def compute_rmse(marginal, truth):
    return np.sqrt(np.mean((marginal.mean - truth) ** 2))


def compute_z_cdf(values):
    return 2 / np.pi * np.arctan(np.exp(np.asarray(values) / 2))


def sample_prior(rng, chain_count, period_count, term_count, has_volatility):
    """Draw from the prior of Geweke's test, in NumPy."""

    def sample_z(*shape):
        return special.logit(rng.beta(0.5, 0.5, (chain_count, *shape)))

    log_volatility_variance = np.log(0.25 * rng.chisquare(1, chain_count))
    log_noise_variance = np.log(2 / rng.gamma(3, size=(chain_count, 1))) + np.zeros(period_count)
    if has_volatility:
        increment_sds = np.exp(log_volatility_variance / 2)[:, None].repeat(period_count - 1, 1)
        sds = np.column_stack([np.full(chain_count, 10), increment_sds])
        log_noise_variance = rng.normal(0, sds).cumsum(axis=1)
    log_sigma_squared = 0 if has_volatility else log_noise_variance[:, :1]
    mu = sample_z(term_count) - np.log(period_count * term_count) + log_sigma_squared
    phi = 2 * rng.beta(4, 3, (chain_count, term_count)) - 1
    h = sample_z(period_count, term_count)
    for t in range(2, period_count):
        h[:, t] += phi * h[:, t - 1]
    h[:, 1:] += mu[:, None]
    h[:, 0] -= np.log(term_count)
    return VarianceParameters(h, mu, phi, log_noise_variance, log_volatility_variance)


@pytest.mark.parametrize(("kind", "has_volatility"), [("trend", False), ("regression", True)])
def test_gibbs_sweep_preserves_the_joint_distribution(kind, has_volatility, monkeypatch):
    """Geweke's test: prior draws keep their distribution if each sweep gets resimulated data."""
    monkeypatch.setattr(prior, "MAX_LOG_VARIANCE", 60.0)
    monkeypatch.setattr(gibbs, "MAX_LOG_VARIANCE", 60.0)
    rng = np.random.default_rng(0)
    chain_count = 3000
    period_count = 6
    term_count = 1 if kind == "trend" else 2
    observed = np.arange(period_count) != 3
    X = np.column_stack([np.ones(period_count), rng.normal(size=period_count)])[:, :term_count]
    if kind == "trend":
        signal = TrendSignal(X[:, 0], observed, 2)
    else:
        signal = RegressionSignal(X[:, 0], observed, X, np.array([DIFFUSE_VARIANCE, 0]))
    problem = ShrinkageProblem(
        signal=signal,
        period_mask=jnp.ones(period_count, bool),
        term_mask=jnp.ones(term_count, bool),
        row_indices=np.arange(period_count),
        column_indices=np.arange(term_count),
        scaling=None,
        persistence_shapes=np.array([4.0, 3.0]),
        volatility_scale=np.array(0.5) if has_volatility else None,
        noise_prior=(3.0, 2.0),
    )

    def resimulate_and_sweep(state, key):
        initial_key, innovation_key, noise_key, sweep_key = jax.random.split(key, 4)
        W, noise_variance = state.parameters.compute_variances()
        initial_values = DIFFUSE_VARIANCE**0.5 * jax.random.normal(initial_key, (2,))
        innovations = W**0.5 * jax.random.normal(innovation_key, W.shape)
        paths = innovations.at[0, 0].add(initial_values[0]).cumsum(0)
        if kind == "trend":
            paths = initial_values[1] + paths.cumsum(0)
        noise = noise_variance**0.5 * jax.random.normal(noise_key, noise_variance.shape)
        y = jnp.where(observed, (X * paths).sum(axis=1) + noise, 0)
        resimulated = eqx.tree_at(lambda problem: problem.signal.y, problem, y)
        return gibbs.run_sweep(resimulated, state, sweep_key), None

    def run_chain(inputs):
        parameters, key = inputs
        sweep_count = jnp.array(float(gibbs.FIXED_NOISE_SWEEPS))
        state = gibbs.GibbsState(parameters, jnp.zeros_like(parameters.log_variance), sweep_count)
        return jax.lax.scan(resimulate_and_sweep, state, jax.random.split(key, 30))[0].parameters

    start = sample_prior(rng, chain_count, period_count, term_count, has_volatility)
    keys = jax.random.split(jax.random.key(7, impl="philox4x32"), chain_count)
    end = jax.lax.map(run_chain, (start, keys))
    shocks = jax.vmap(problem.compute_shocks)(end)
    prior_location = jax.vmap(problem.compute_prior_location)(end.log_noise_variance)
    if has_volatility:
        noise_uniforms = stats.norm.cdf(end.log_noise_variance[:, 0] / 10)
    else:
        noise_uniforms = stats.gamma.cdf(2 / np.exp(end.log_noise_variance[:, 0]), 3)
    uniforms = [
        *compute_z_cdf(shocks).reshape(chain_count, -1).T,
        compute_z_cdf(end.process_mean[:, 0] - prior_location),
        stats.beta.cdf((end.persistence[:, 0] + 1) / 2, 4, 3),
        noise_uniforms,
        stats.chi2.cdf(np.exp(end.log_volatility_variance) / 0.25, 1),
    ]
    assert min(stats.kstest(u, "uniform").pvalue for u in uniforms) > 0.01 / len(uniforms)
    assert np.corrcoef(end.persistence[:, 0], start.persistence[:, 0])[0, 1] < 0.5  # they mixed


@pytest.mark.heavy
def test_trend_filter_matches_dsp_on_the_donoho_johnstone_functions(reference):
    data = np.load(reference / "reference/donoho_johnstone.npz")
    rmse_ratios = {None: [], VB: []}
    for name, dsp_rmse in DSP.items():
        truth = data[f"{name}_truth"]
        for method, ratios in rmse_ratios.items():
            fits = [
                vb.fit(vb.TrendFilter(), vb.SeriesData(y), method=method) for y in data[f"{name}_y"]
            ]
            trends = [fit.posterior["trend"] for fit in fits]
            ratios.append(np.mean([compute_rmse(trend, truth) for trend in trends]) / dsp_rmse)
            if method is None:
                coverage = np.mean([is_covered(trend.interval(0.95), truth) for trend in trends])
                assert 0.92 <= coverage <= 0.98
    assert np.mean(rmse_ratios[None]) < 1.05
    assert np.mean(rmse_ratios[VB]) < 1.05


def simulate_step_series(seed=0, period_count=40):
    truth = 2.0 * (np.arange(period_count) > period_count / 2)
    return truth + 0.5 * np.random.default_rng(seed).normal(size=period_count), truth


@pytest.mark.parametrize("options", [{}, {"dynamic": False, "volatility": True}])
def test_gibbs_and_expectation_propagation_agree_with_nuts(options):
    y, _ = simulate_step_series()
    y[[0, 10, 11, 12]] = np.nan
    model = vb.TrendFilter(1, **options)
    data = vb.SeriesData(y)
    nuts_fit = vb.fit(model, data, method=vb.NUTS(600, 400, 2, 0.95), key=KEY)
    table = vb.compare(vb.fit(model, data, method=vb.Gibbs(chains=2), key=KEY), nuts_fit).table
    assert (table["max_gap"] < 0.25).all()
    assert table["sd_ratio"].between(0.85, 1.15).all()
    table = vb.compare(vb.fit(model, data, method=VB), nuts_fit).table
    assert table.loc["trend", "max_gap"] < 0.7
    assert 0.7 < table.loc["trend", "sd_ratio"] < 1.2


def test_regression_recovers_zero_constant_and_breaking_coefficients():
    rng = np.random.default_rng(0)
    period_count = 80
    X = np.column_stack([np.ones(period_count), rng.normal(3, 1, (period_count, 3))])
    truth = np.column_stack(
        [np.ones((period_count, 1)) * [1, 0, 2], simulate_step_series(0, period_count)[1]]
    )
    y = (X * truth).sum(axis=1) + 0.3 * rng.normal(size=period_count)
    y[[0, 20, -1]] = np.nan
    model = vb.DynamicShrinkageRegression()
    data = vb.RegressionData(y, X)
    sampled = vb.fit(model, data)
    variational = vb.fit(model, data, method=VB)
    for fit in (sampled, variational):
        coef = fit.posterior["coef"]
        assert np.median(abs(coef.mean - truth)[:, 1:], axis=0).max() < 0.15
        assert is_covered(coef.interval(0.95), truth).mean() > 0.9
        assert 0.2 < fit.posterior["variance"].mean ** 0.5 < 0.4
    forecast = vb.forecast(variational, X[:1])
    assert_close(forecast.mean[0], X[0] @ variational.posterior["coef"].mean[-1])


def test_regression_log_likelihood_matches_the_dense_gaussian():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(7, 2))
    W = rng.uniform(size=(7, 2))
    y = rng.normal(size=7)
    coef_covariances = W.cumsum(axis=0)[np.minimum.outer(*[np.arange(7)] * 2)] + [5, 0]
    covariance = np.einsum("tj,uj,tuj->tu", X, X, coef_covariances) + np.eye(7)
    signal = RegressionSignal(y, np.ones(7, bool), X, np.array([5.0, 0]))
    actual = signal.compute_log_likelihood(W, np.ones(7))
    assert_close(actual, stats.multivariate_normal.logpdf(y, cov=covariance))


@pytest.mark.parametrize("method", [None, VB])
def test_stochastic_volatility_recovers_the_noise_variance(method):
    sd = np.exp(np.linspace(-1.5, 1, 200))
    y = np.random.default_rng(0).normal(np.linspace(0, 5, 200), sd)
    fit = vb.fit(vb.TrendFilter(volatility=True), vb.SeriesData(y), method=method)
    variance = fit.posterior["variance"]
    assert abs(np.log(variance.mean / sd**2)).mean() < 0.4
    assert is_covered(variance.interval(0.95), sd**2).mean() > 0.85


@pytest.mark.parametrize("method", [None, VB])
def test_simultaneous_band_has_nominal_joint_coverage(method):
    fit = vb.fit(vb.TrendFilter(1), vb.SeriesData(simulate_step_series()[0]), method=method)
    draws = np.asarray(fit.posterior.sample(jax.random.key(1), 4000)["trend"])
    band = map(np.asarray, vb.simultaneous_band(fit, "trend", 0.8))
    pointwise = map(np.asarray, fit.posterior["trend"].interval(0.8))
    assert_close(is_covered(list(band), draws).all(axis=1).mean(), 0.8, 0, 0.04)
    assert is_covered(list(pointwise), draws).all(axis=1).mean() < 0.5
    with pytest.raises(vb.InputError, match="Only a trend or coefficients"):
        vb.simultaneous_band(fit, "variance")


@pytest.mark.parametrize("method", [None, VB])
def test_trend_filter_reproduces_a_noiseless_series(method):
    truth = simulate_step_series()[1]
    trend = vb.fit(vb.TrendFilter(1), vb.SeriesData(truth), method=method).posterior["trend"]
    assert_close(trend.mean, truth, 0, 1e-3)


def test_fit_of_a_long_series_stays_within_the_memory_limit():
    data = vb.SeriesData(simulate_step_series(0, 100_000)[0])
    assert get_max_array_size(vb.fit, vb.TrendFilter(), data) < 24.1e6
    assert get_max_array_size(lambda data: vb.fit(vb.TrendFilter(), data, method=VB), data) <= 100e5


def test_gibbs_agrees_across_keys_and_init_and_warns_if_chains_are_short():
    model = vb.TrendFilter(1)
    data = vb.SeriesData(simulate_step_series()[0])
    first, other = (vb.fit(model, data, key=key) for key in jax.random.split(KEY))
    for fit in (other, vb.fit(model, data, init=first, key=KEY)):
        assert 0 < vb.compare(fit, first).table.loc["trend", "max_gap"] < 0.6
    with pytest.warns(vb.ConvergenceWarning, match="chains disagree"):
        vb.fit(model, data, method=vb.Gibbs(draws=20, warmup=50, thin=1))


@pytest.mark.parametrize(
    ("make_model", "Y", "message"),
    [
        (lambda: vb.TrendFilter(3), np.arange(9), "order must be"),
        (lambda: vb.TrendFilter(persistence=(0, 1)), np.arange(9), "persistence must be"),
        (vb.TrendFilter, np.ones((9, 2)), "one series"),
        (vb.TrendFilter, np.ones(9), "never varies"),
        (vb.TrendFilter, [1, 2, 3, np.nan, np.nan, 4], "at least 5 periods"),
        (vb.TrendFilter, [1, 2, 3, np.inf, 5, 4], "infinite at row 3"),
    ],
)
def test_fit_rejects_invalid_input(make_model, Y, message):
    with pytest.raises(vb.InputError, match=message):
        vb.fit(make_model(), vb.SeriesData(Y))
