"""A pilot fit that estimates the noise variance and the initial coefficient paths.

Koop and Korobilis's selection depends on its initialisation: a predictor that the first sweep
includes tends to stay included. The published initialisation includes predictors by chance, and
the priors assume a noise level. The pilot estimates both from the standardised data.

Each coefficient is a persistent stationary AR(1) with a separate variance, estimated by MacKay's
fixed-point iteration. A predictor keeps its variance only if its squared posterior mean is several
times the value expected under the prior.
"""

from typing import NamedTuple

from vbjax.backend.control_flow import scan
from vbjax.backend.namespace import get_namespace
from vbjax.models.regression.data import StandardizedRegression
from vbjax.statespace.smoother.moments import compute_moments, factorize_covariance
from vbjax.statespace.smoother.system import RegressionSystem
from vbjax.typing import Array, Paths, Scalar, Series, TermVector

ITERATION_COUNT = 8
DECAY_RATE = 3.0  # the autocorrelation across the whole sample is exp(-DECAY_RATE)
MIN_SIGNAL_RATIO = 3.0  # of the squared posterior mean to its expectation under the prior
INITIAL_VARIANCE = 0.5  # of the noise, and of all the coefficients together
MIN_NOISE_VARIANCE = 1e-4
MIN_PRIOR_VARIANCE = 1e-6
MAX_PRIOR_VARIANCE = 100


class PilotFit(NamedTuple):
    """The pilot's noise variance and smoothed moments. The signal is x_t'b_t."""

    noise_variance: Scalar
    mean: Paths
    variance: Paths
    signal_variance: Series


def run_pilot(data: StandardizedRegression) -> PilotFit:
    """Fit the pilot model to `data`, whose outcome and predictors have a mean square of one."""
    xp = get_namespace(data)
    y = data.y
    X = data.X
    is_period = data.periods[:, None]
    observation_count = data.observed.sum(dtype=y.dtype)
    persistence = xp.exp(-DECAY_RATE / data.periods.sum(dtype=y.dtype))
    transition = xp.broadcast_to(xp.where(is_period, persistence, 1), X.shape)

    def run_iteration(
        carry: tuple[TermVector, PilotFit], _: Array
    ) -> tuple[tuple[TermVector, PilotFit], None]:
        prior_variance, previous = carry
        state_variance = prior_variance[None] * (1 - transition**2)
        noise_path = xp.full_like(y, previous.noise_variance)
        system = RegressionSystem(
            y,
            X,
            data.observed,
            noise_path,
            transition,
            state_variance,
            None,
            prior_variance,
            has_positive_transition=True,
        )
        mean, variance, _lag_covariance, signal_variance, _likelihood = compute_moments(
            factorize_covariance(system)
        )

        sum_of_squares = xp.where(is_period, mean**2, 0).sum(axis=0)
        expected = xp.where(is_period, prior_variance[None] - variance, 0).sum(axis=0)
        expected = xp.maximum(expected, xp.finfo(y.dtype).eps ** 0.7 * prior_variance)
        required = xp.where(data.exempt, expected, MIN_SIGNAL_RATIO * expected)
        prior_variance = prior_variance * sum_of_squares / required
        prior_variance = xp.clip(prior_variance, MIN_PRIOR_VARIANCE, MAX_PRIOR_VARIANCE)

        residual = y - (system.masked_X * mean).sum(axis=1)
        model_df = signal_variance.sum() / previous.noise_variance
        residual_df = xp.maximum(observation_count - model_df, 1)
        noise_variance = xp.maximum((residual**2).sum() / residual_df, MIN_NOISE_VARIANCE)
        return (prior_variance, PilotFit(noise_variance, mean, variance, signal_variance)), None

    initial_variance = xp.full_like(X[0], INITIAL_VARIANCE / X.shape[1])
    initial_fit = PilotFit(
        noise_variance=xp.full((), INITIAL_VARIANCE, y.dtype),
        mean=xp.zeros_like(X),
        variance=xp.zeros_like(X),
        signal_variance=xp.zeros_like(y),
    )
    (_, pilot), _ = scan(
        xp, run_iteration, (initial_variance, initial_fit), xp.arange(ITERATION_COUNT)
    )
    return pilot
