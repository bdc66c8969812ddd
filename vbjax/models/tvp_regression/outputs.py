"""The reported posterior of `TVPRegression`, in the data's units."""

from vbjax.backend.namespace import get_namespace
from vbjax.models.regression.coefficient_paths import CoefficientPaths, PathAdjustment
from vbjax.models.regression.collinear_groups import find_collinear_groups
from vbjax.models.regression.forecast_state import ForecastDynamics, StudentTNoise
from vbjax.models.tvp_regression.coefficients import CoefficientPosterior, smooth_coefficients
from vbjax.models.tvp_regression.elbo import VariationalState
from vbjax.models.tvp_regression.problem import TVPProblem
from vbjax.models.tvp_regression.regime_averaging import average_over_regimes
from vbjax.models.tvp_regression.regimes import OFF, find_selected
from vbjax.models.tvp_regression.variances import get_state_variances
from vbjax.posterior.marginals import Bernoulli, LogNormal
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Paths, Scalar

# Reweighted least squares treats the t's weights as known. With nu degrees of freedom, that
# understates a variance by about (nu + 3) / (nu + 1), which is close to 1 + 1.5 / nu for small nu.
TAIL_CORRECTION = 1.5
MIN_RESIDUAL_FRACTION = 0.25


def _build_forecast_dynamics(
    problem: TVPProblem, state: VariationalState, inclusion: Paths
) -> ForecastDynamics:
    """Return the state equation and the noise distribution after the last period."""
    xp = get_namespace(inclusion)
    noise = state.noise
    row = problem.data.last_row
    state_variance = inclusion[row] * get_state_variances(problem, state.log_variances.state)
    student_t = None
    if problem.data.known_variance is None:
        step_variance = xp.exp(noise.volatility.log_step_variance)
        student_t = StudentTNoise(noise.inverse_df, noise.variance[row], step_variance)
    return ForecastDynamics(
        xp.ones_like(state_variance), state_variance, xp.exp(noise.mean[row]), student_t
    )


def _compute_residual_fraction(coefficients: CoefficientPosterior) -> Scalar:
    """Return one minus the mean leverage, but at least `MIN_RESIDUAL_FRACTION`.

    q(h) treats each error as observed, but only this fraction of it is. The information about h is
    proportional to the fraction's square, and the variance of a smoothed random walk is inversely
    proportional to the square root of the information.
    """
    system = coefficients.system
    fraction = (system.masked_variance * coefficients.log_det_gradient.noise).mean(
        where=system.observed
    )
    return get_namespace(fraction).maximum(fraction, MIN_RESIDUAL_FRACTION)


def build_posterior(problem: TVPProblem, state: VariationalState, select: bool) -> Posterior:
    """Return q(b) at the best regime, adjusted to the moments averaged over regimes."""
    xp = get_namespace(state)
    data = problem.data
    noise = state.noise
    coefficients = smooth_coefficients(problem, state.regime, state.log_variances)
    smoothed_mean, smoothed_variance = coefficients.compute_moments()
    if select:
        mean, variance, inclusion = average_over_regimes(problem, state, coefficients)
    else:
        mean = smoothed_mean
        variance = smoothed_variance
        inclusion = xp.ones_like(mean)
    inclusion = xp.where(problem.selectable[None], inclusion, 1)
    variance_floor = xp.finfo(mean.dtype).eps ** 2
    variance = variance + variance_floor
    smoothed_variance = smoothed_variance + variance_floor
    inflation = 1 + TAIL_CORRECTION * noise.inverse_df

    # A draw is a rescaled draw from q(b), plus independent noise for any remaining variance.
    is_selected = find_selected(state.regime)
    is_switched_off = is_selected[None] & (state.regime == OFF)
    retained_variance = xp.minimum(variance, smoothed_variance)
    multiplier = xp.sqrt(inflation * retained_variance / smoothed_variance)
    multiplier = xp.where(is_switched_off, 0, multiplier)
    extra_variance = variance - retained_variance + variance_floor
    extra_variance = xp.where(is_switched_off, variance, extra_variance)
    groups = find_collinear_groups(
        data.X,
        mean,
        is_selected & problem.selectable,
        ~is_selected,
        coefficients.factorization,
        coefficients.whitened_y,
    )
    adjustment = PathAdjustment(
        offset=mean - multiplier * smoothed_mean,
        multiplier=multiplier,
        extra_sd=xp.sqrt(inflation * extra_variance),
        groups=groups,
        last_row=data.last_row.astype(mean.dtype),
    )
    dynamics = _build_forecast_dynamics(problem, state, inclusion)
    paths = CoefficientPaths(coefficients.system, data.scaling, dynamics, adjustment)

    log_scale_variance = noise.variance * inflation / _compute_residual_fraction(coefficients)
    squared_scale = xp.exp(noise.mean + log_scale_variance / 2)
    noise_variance = data.scaling.y_scale**2 * noise.variance_ratio * squared_scale
    marginals = {
        "coef": paths.compute_marginal(mean, inflation * variance),
        "inclusion": Bernoulli(xp.minimum(groups.redistribute(inclusion, groups.probability), 1)),
        "variance": LogNormal(noise_variance, log_scale_variance),
    }
    return Posterior(marginals, paths)
