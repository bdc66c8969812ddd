import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.flatten_util import ravel_pytree
from scipy import stats
from scipy.special import expit
from statsmodels.othermod.betareg import BetaModel

import vbjax as vb
from tests.support import assert_close, compute_spline_truth, get_max_array_size, make_additive
from vbjax.backend.conversion import cast_tree
from vbjax.models.splines.density import compute_log_density, unwhiten_coefficients, whiten_problem

TIGHT_METHOD = vb.CoordinateAscent(tol=1e-13)
KEY = jax.random.key(0)
UNPENALIZED_SDS = (100.0, 10.0)
# One prior for each family, so that the tests cover all three with few compiled programs.
PRIOR_BY_FAMILY = {"gaussian": "half-cauchy", "gamma": "inverse-gamma", "beta": "empirical"}


def fit_curve(x, y, **options):
    return vb.fit(vb.SplineRegression(**options), vb.SplineData(y, vb.SplineDesign(smooth=x)))


def build_dense_problem(model, data):
    """Return the problem, and each predictor's standardized design as a dense matrix."""
    model = cast_tree(model, np.dtype(float))
    _, problem = model.preprocess_data(TIGHT_METHOD, data, None)
    matrices = []
    for basis, chunks in zip(problem.bases, problem.chunks.design_matrices, strict=True):
        first_chunk = jax.tree.map(lambda values: values[0], chunks)
        first_chunk = first_chunk._replace(dense=first_chunk.dense[:, : basis.layout.dense_size])
        identity_tables = basis.layout.tabulate_vector(np.eye(basis.size))
        matrices.append(first_chunk.multiply_tables(identity_tables)[: len(data.y)])
    return problem, matrices


def build_dense_covariance(factor):
    root, diagonal = factor.covariance
    return np.asarray(root @ root.T + np.diag(diagonal))


def make_distribution(family, location, dispersion):
    if family == "gaussian":
        return stats.norm(location, np.exp(dispersion / 2))
    shape = np.exp(-dispersion)
    if family == "gamma":
        return stats.gamma(shape, scale=np.exp(location) / shape)
    return stats.beta(expit(location) * shape, expit(-location) * shape)


@pytest.mark.parametrize(("family", "prior"), PRIOR_BY_FAMILY.items())
def test_elbo_increases_and_matches_monte_carlo_estimate(family, prior):
    model = vb.SplineRegression(family, prior=prior)
    data = make_additive(family=family)
    fit = vb.fit(model, data)
    problem, matrices = build_dense_problem(model, data)
    rng = np.random.default_rng(0)
    draw_count = 20_000
    log_weights = 0
    predictors = []
    parts = zip(fit.state.factors, problem.bases, matrices, UNPENALIZED_SDS, strict=True)
    for factor, basis, matrix, unpenalized_sd in parts:
        root = np.linalg.cholesky(build_dense_covariance(factor))
        q = stats.multivariate_normal(factor.mean, stats.Covariance.from_cholesky(root))
        coef = q.rvs(draw_count, rng)
        sd = np.full(coef.shape, unpenalized_sd)
        precisions = np.exp(factor.log_precision)
        for block, precision in zip(basis.penalized_slices, precisions, strict=True):
            variance = np.full(draw_count, 1 / precision)
            if prior != "empirical":
                shape = (block.stop - block.start) / 2 + (0.5 if prior == "half-cauchy" else 0.01)
                q_variance = stats.invgamma(shape, scale=shape / precision)
                variance = q_variance.rvs(draw_count, rng)
                log_weights -= q_variance.logpdf(variance)
            if prior == "inverse-gamma":
                log_weights += stats.invgamma.logpdf(variance, 0.01, scale=0.01)
            if prior == "half-cauchy":
                q_z = stats.invgamma(1, scale=precision + model.scale**-2)
                z = q_z.rvs(draw_count, rng)
                log_weights += stats.invgamma.logpdf(variance, 0.5, scale=1 / z) - q_z.logpdf(z)
                log_weights += stats.invgamma.logpdf(z, 0.5, scale=model.scale**-2)
            sd[:, block] = variance[:, None] ** 0.5
        log_weights += stats.norm.logpdf(coef, 0, sd).sum(axis=1) - q.logpdf(coef)
        predictors.append(basis.offset + basis.scale * coef @ matrix.T)
    log_weights += make_distribution(family, *predictors).logpdf(data.y).sum(axis=1)
    assert fit.converged
    assert np.diff(fit.history).min() >= -1e-9
    assert stats.sem(log_weights) < 0.03
    assert abs(fit.objective - log_weights.mean()) < 4 * stats.sem(log_weights)


@pytest.mark.parametrize("update", ["gaussian", "laplace"])
def test_fit_is_fixed_point_of_closed_form_updates(update):
    model = vb.SplineRegression(update=update)
    data = make_additive()
    problem, (C, D) = build_dense_problem(model, data)
    factors = vb.fit(model, data, method=TIGHT_METHOD).state.factors
    m, m_v = (np.asarray(factor.mean) for factor in factors)
    S, S_v = map(build_dense_covariance, factors)
    prior_precisions = []
    for factor, basis, unpenalized_sd in zip(factors, problem.bases, UNPENALIZED_SDS, strict=True):
        prior_precisions.append(np.full(basis.size, unpenalized_sd**-2.0))
        squares = factor.mean**2 + np.diag(build_dense_covariance(factor))
        precisions = np.exp(factor.log_precision)
        for block, precision in zip(basis.penalized_slices, precisions, strict=True):
            rate = 1 / (precision + model.scale**-2) + squares[block].sum() / 2
            prior_precisions[-1][block] = (len(squares[block]) + 1) / 2 / rate
    y = (data.y - data.y.mean()) / data.y.std()
    g = np.exp(np.diag(D @ S_v @ D.T) / 2 - D @ m_v)
    assert_close(np.linalg.inv(C.T * g @ C + np.diag(prior_precisions[0])), S, 1e-4, 1e-6)
    assert_close(S @ C.T @ (g * y), m, 1e-4, 1e-5)
    w = ((y - C @ m) ** 2 + np.diag(C @ S @ C.T)) * (np.exp(-D @ m_v) if update == "laplace" else g)
    assert_close(np.linalg.inv(D.T * w @ D / 2 + np.diag(prior_precisions[1])), S_v, 1e-4, 1e-6)
    assert_close(D.T @ (w - 1) / 2, prior_precisions[1] * m_v, 1e-4, 1e-4)


def test_empirical_bayes_with_constant_variance_matches_reml():
    rng = np.random.default_rng(0)
    x = rng.normal(5, 2, 2000)
    groups = rng.integers(0, 100, 2000)
    y = 1 + 0.5 * x + 0.8 * rng.normal(size=100)[groups] + 2 * rng.normal(size=2000)
    data = vb.SplineData(y, vb.SplineDesign(x, groups=groups))
    posterior = vb.fit(vb.SplineRegression(prior="empirical"), data).posterior
    peer = sm.MixedLM(y, sm.add_constant(x), groups).fit()
    effects = [peer.random_effects[group].item() for group in range(100)]
    assert_close(posterior["coef"].mean, np.append(peer.fe_params, effects), 0, 1e-3)
    assert_close(posterior["coef"].sd[:2], peer.bse_fe, 2e-3)
    assert_close(posterior["group_sd"].mean[0] ** 2, peer.cov_re[0, 0], 2e-3)
    assert_close(np.exp(posterior["variance_coef"].mean), peer.scale, 2e-3)


def test_linear_gamma_and_beta_fits_match_maximum_likelihood():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 2, 2000)
    X = sm.add_constant(x)
    design = vb.SplineDesign(x)
    y = make_distribution("beta", x - 1, -2 - x).rvs(random_state=rng)
    posterior = vb.fit(vb.SplineRegression("beta"), vb.SplineData(y, design, design)).posterior
    peer = BetaModel(y, X, X).fit(disp=0)
    coef, variance_coef = posterior["coef"], posterior["variance_coef"]
    assert (abs(np.append(coef.mean, -variance_coef.mean) - peer.params) < 0.1 * peer.bse).all()
    assert_close(np.append(coef.sd, variance_coef.sd), peer.bse, 0.02)

    y = make_distribution("gamma", 3 + x, -1.0).rvs(random_state=rng)
    coef = vb.fit(vb.SplineRegression("gamma"), vb.SplineData(y, design)).posterior["coef"]
    peer = sm.GLM(y, X, sm.families.Gamma(sm.families.links.Log())).fit()
    assert (abs(coef.mean - peer.params) < 0.1 * peer.bse).all()
    assert_close(coef.sd, peer.bse, 0.03)


def test_fit_recovers_random_intercept_sds_of_both_predictors_in_short_panels():
    rng = np.random.default_rng(0)
    groups = np.arange(24_000) % 4000
    mean_effect, variance_effect = rng.normal(size=(2, 4000))[:, groups]
    y = 0.7 * mean_effect + np.exp(0.5 * variance_effect / 2) * rng.normal(size=len(groups))
    design = vb.SplineDesign(groups=groups)
    model = vb.SplineRegression()
    data = vb.SplineData(y, design, design)
    posterior = vb.fit(model, data).posterior
    for name, truth in [("group_sd", 0.7), ("variance_group_sd", 0.5)]:
        assert abs(posterior[name].mean - truth) < 3 * posterior[name].sd < 0.06
    assert get_max_array_size(vb.fit, model, data) < 50 * len(y)


@pytest.mark.parametrize(
    # The RMSEs of mgcv 1.8-41, by REML, on the same samples and grid.
    ("row_count", "mean_rmse", "log_variance_rmse"),
    [(50, 0.734, 0.430), (200, 0.384, 0.198), (500, 0.271, 0.118)],
)
def test_fit_matches_mgcv_rmse_on_published_design(
    reference, row_count, mean_rmse, log_variance_rmse
):
    table = pd.read_csv(reference / "data/regression/sim_hetero_reps.csv")
    x = np.linspace(1, 10, 181)
    errors, sds = [], []
    for _, sample in table[table["n"] == row_count].groupby("rep"):
        fitted = vb.predict(fit_curve(sample["x"], sample["y"]), vb.SplineDesign(smooth=x))
        errors.append(
            np.subtract([fitted.location.mean, fitted.dispersion.mean], compute_spline_truth(x))
        )
        sds.append([fitted.location.sd, fitted.dispersion.sd])
    rmse = np.sqrt(np.square(errors).mean(axis=2)).mean(axis=0)
    assert rmse[0] < 1.02 * mean_rmse
    assert rmse[1] < log_variance_rmse
    coverage = (np.abs(errors) < 1.96 * np.array(sds)).mean(axis=(0, 2))
    assert ((coverage > 0.92) & (coverage < 0.98)).all()


def test_compute_log_density_equals_log_posterior_plus_log_jacobian():
    model = vb.SplineRegression("gamma")
    data = make_additive(family="gamma")
    problem, matrices = build_dense_problem(model, data)
    whitened, origin = jax.jit(whiten_problem)(problem)
    flat_origin, unflatten = ravel_pytree(origin)

    def unwhiten(point):
        parts = map(unwhiten_coefficients, problem.priors, whitened.factors, unflatten(point))
        return [(coef, factor.log_precision) for coef, factor in parts]

    compute_jacobian = jax.jit(jax.jacfwd(lambda point: ravel_pytree(unwhiten(point))[0]))
    differences = []
    for point in np.random.default_rng(0).normal(size=(3, len(flat_origin))):
        _, expected = np.linalg.slogdet(compute_jacobian(point))
        predictors = []
        parts = zip(jax.jit(unwhiten)(point), problem.bases, matrices, UNPENALIZED_SDS, strict=True)
        for (coef, log_precision), basis, matrix, unpenalized_sd in parts:
            sd = np.full(len(coef), unpenalized_sd)
            block_sds = np.exp(-log_precision / 2)
            for block, block_sd in zip(basis.penalized_slices, block_sds, strict=True):
                sd[block] = block_sd
                expected += stats.halfcauchy.logpdf(block_sd, scale=model.scale) + np.log(block_sd)
            expected += stats.norm.logpdf(coef, 0, sd).sum()
            predictors.append(basis.offset + basis.scale * matrix @ coef)
        expected += make_distribution("gamma", *map(np.asarray, predictors)).logpdf(data.y).sum()
        differences.append(expected - jax.jit(compute_log_density)(whitened, unflatten(point)))
    assert np.ptp(differences) < 1e-5


def estimate_quantile_mcse(prediction, quantile):
    """Return the Monte Carlo standard error of a Gaussian predictive quantile, by batch means."""
    components = make_distribution(
        "gaussian", prediction.location.draws, prediction.dispersion.draws
    )
    batch_cdfs = components.cdf(quantile[:, None]).reshape(len(quantile), 20, -1).mean(axis=2)
    return stats.sem(batch_cdfs, axis=1) / components.pdf(quantile[:, None]).mean(axis=1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.heavy
def test_variational_fit_matches_nuts(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(1, 10, 200)
    y = make_distribution("gaussian", *compute_spline_truth(x)).rvs(random_state=rng)
    fit = fit_curve(x, y)
    data = vb.SplineData(y, vb.SplineDesign(smooth=x))
    nuts_fit = vb.fit(vb.SplineRegression(), data, method=vb.NUTS(chains=2), key=KEY)
    entries = vb.compare(fit, nuts_fit).entries
    assert entries["gap"].abs().max() < 0.25
    assert entries["sd_ratio"].between(0.8, 1.2).all()
    assert_close(fit.posterior["edf"].mean, nuts_fit.posterior["edf"].mean, 0.03)
    variational = vb.predict(fit, data.mean)
    sampled = vb.predict(nuts_fit, data.mean)
    assert_close(variational.sd_interval(), sampled.sd_interval(), 0.06)
    quantile = sampled.quantile(0.05)
    tolerance = 0.05 * variational.sd + 2 * estimate_quantile_mcse(sampled, quantile)
    assert (abs(variational.quantile(0.05) - quantile) < tolerance).all()


@pytest.mark.parametrize(("family", "prior"), PRIOR_BY_FAMILY.items())
def test_predict_matches_simulation(family, prior):
    data = make_additive(family=family)
    rng = np.random.default_rng(1)
    fit = vb.fit(vb.SplineRegression(family, prior=prior), data)
    mean, variance = jax.tree.map(lambda values: values[:3].copy(), (data.mean, data.variance))
    mean.groups[2] = np.nan
    predicted = vb.predict(fit, mean, variance)
    assert predicted.location.sd[2] > 2 * predicted.location.sd[0]
    location, dispersion = (
        rng.normal(marginal.mean, marginal.sd, (200_000, 3))
        for marginal in (predicted.location, predicted.dispersion)
    )
    simulated = make_distribution(family, location, dispersion)
    draws = simulated.rvs(random_state=rng)
    for probability in (0.025, 0.5, 0.9):
        quantile = predicted.quantile(probability)
        assert_close((draws < quantile).mean(axis=0), probability, 0, 0.006)
        assert_close(predicted.cdf(quantile), probability)
    assert_close(predicted.mean, simulated.mean().mean(axis=0), 0.01, 0.01)
    sd_interval = np.array(predicted.sd_interval())
    expected_sd_interval = np.quantile(simulated.std(), [0.05, 0.95], axis=0)
    assert_close(sd_interval[:, :2], expected_sd_interval[:, :2], 0.05)
    # A beta's log sd is concave in the location, so the delta method is biased for the new group.
    assert_close(sd_interval[:, 2], expected_sd_interval[:, 2], 0.1 if family == "beta" else 0.05)
    traced = jax.jit(lambda *designs: vb.predict(fit, *designs).interval())(mean, variance)
    assert_close(traced, predicted.interval(), 1e-6)


def test_mean_interval_has_nominal_coverage_under_replicate():
    def compute_coverage(key):
        x_key, noise_key = jax.random.split(key)
        x = jax.random.uniform(x_key, (200,), minval=1, maxval=10)
        mean, log_variance = compute_spline_truth(x, jnp)
        noise = jax.random.normal(noise_key, x.shape)
        fit = fit_curve(x, mean + jnp.exp(log_variance / 2) * noise)
        lower, upper = vb.predict(fit, vb.SplineDesign(smooth=x)).mean_interval(0.95)
        return jnp.mean((lower < mean) & (mean < upper), dtype=float)

    assert 0.93 < vb.replicate(compute_coverage, KEY, 100).mean() < 0.98


def test_fit_does_not_retrace_for_new_sample_size(compilations):
    x, y = np.random.default_rng(0).normal(size=(2, 250))
    fit_curve(x, y)
    compilations.clear()
    assert all(fit_curve(x[:n], y[:n]).converged for n in (20, 131, 249))
    assert not compilations


def test_fit_initialized_from_other_data_reaches_same_elbo():
    x, noise, other_noise = np.random.default_rng(0).normal(size=(3, 200))
    data = vb.SplineData(np.sin(3 * x) + noise / 4, vb.SplineDesign(smooth=x))
    cold_fit = vb.fit(vb.SplineRegression(), data)
    other_fit = fit_curve(x, np.sin(2 * x) + other_noise / 9)
    warm_fit = vb.fit(vb.SplineRegression(), data, init=other_fit)
    assert abs(warm_fit.objective - cold_fit.objective) < 0.01


X = np.sort(np.random.default_rng(0).uniform(size=200))
NOISE = np.random.default_rng(1).normal(size=200)


@pytest.mark.parametrize(
    ("x", "mean", "sd"),
    [
        (X, np.where(X[29] < X, X, 0), np.where(X[29] < X, 0.3, 0)),
        (np.append(X[:-1], 1e6), np.sin(6 * X), 0.2),
        (X + 1e9, 1e9 + np.sin(6 * X), 0.2),
        (np.exp(10 * X), 10 * X, 0.5),
        (X, np.sin(30 * X), 0.3),
        (X, np.zeros_like(X), np.exp(10 * X)),
    ],
    ids=[
        "30 equal outcomes",
        "outlier in x",
        "large offsets",
        "skewed x",
        "high frequency",
        "wide range of sd",
    ],
)
def test_fit_recovers_mean_and_sd_on_ill_conditioned_samples(x, mean, sd):
    fit = fit_curve(x, mean + sd * NOISE)
    fitted = vb.predict(fit, vb.SplineDesign(smooth=x))
    assert fit.converged
    assert np.diff(fit.history).min() >= -1e-6
    assert np.median(abs(fitted.mean - mean) / (sd + 1e-3)) < 0.3
    assert 0.8 < np.median(fitted.sd / (sd + 1e-3)) < 1.2


def test_float32_fit_matches_float64_fit():
    data = vb.SplineData(np.sin(6 * X) + (0.1 + X / 3) * NOISE, vb.SplineDesign(smooth=X))
    single = vb.fit(vb.SplineRegression(), data, dtype=jnp.float32).posterior["coef"]
    double = vb.fit(vb.SplineRegression(), data).posterior["coef"]
    assert single.mean.dtype == np.float32
    assert (abs(np.asarray(single.mean) - np.asarray(double.mean)) < 0.1 * double.sd).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vb.SplineRegression("poisson"), "family must be one of"),
        (lambda: fit_curve(X, NOISE, scale=0), "scale must be finite and above 0"),
        (lambda: fit_curve(X[:3], NOISE[:3]), "at least 4 rows"),
        (lambda: fit_curve(X[:9], NOISE), r"smooth has shape \(9, 1\)"),
        (lambda: fit_curve(X, np.zeros_like(X)), "never varies"),
        (lambda: fit_curve(np.column_stack([X, 2 - X]), NOISE), "column 1 is a linear combination"),
        (lambda: vb.SplineData(NOISE, X), "mean must be a design"),
        (lambda: vb.SplineDesign(smooth=X, knots=[5, 6]), "one number for each"),
        (lambda: jax.jit(lambda g: vb.SplineDesign(groups=g))(X), "pass levels"),
        (lambda: vb.predict(fit_curve(X, NOISE), vb.SplineDesign(X)), r"fitted with \(0, 1, 0\)"),
        (
            lambda: vb.fit(vb.SplineRegression(), vb.SplineData(NOISE, vb.SplineDesign(groups=X))),
            "not a whole number",
        ),
    ],
)
def test_invalid_arrays_raise_input_error_naming_the_cause(call, message):
    with pytest.raises(vb.InputError, match=message):
        call()
