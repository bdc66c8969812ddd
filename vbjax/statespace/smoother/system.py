"""A regression whose coefficients follow independent Gaussian Markov chains.

    y_t = x_t'b_t + N(0, s_t),    b_t = F_t b_{t-1} + N(0, W_t),    b_0 ~ N(m_0, P_0),

with F_t, W_t and P_0 diagonal and t = 1, ..., T. S is the prior covariance of y. The posterior
means depend on S only through S^-1 y, and the variances only through the derivatives of log det S,
which `SmoothingInformation` holds. The two forms of the smoother are two factorisations of S.
"""

from typing import NamedTuple, final

import equinox as eqx
from jaxtyping import Float

from vbjax.backend.namespace import get_namespace
from vbjax.statespace.recurrence import shift_backward, shift_forward, solve_recurrence
from vbjax.typing import Array, Paths, PeriodMask, Series, TermVector

# These may have an axis of draws, for the simulation smoother.
Weights = Float[Array, "time *draw"]
States = Float[Array, "*draw term"]
StatePaths = Float[Array, "time *draw term"]


@final
class RegressionSystem(eqx.Module):
    """The model above, with every array at full shape and y = 0 where it is not observed.

    An `initial_mean` of None is zero. `has_positive_transition` asserts that no transition is
    below `block_covariance.MIN_TRANSITION`.
    """

    y: Series
    X: Paths
    observed: PeriodMask
    variance: Series
    transition: Paths
    state_variance: Paths
    initial_mean: TermVector | None
    initial_variance: TermVector
    has_positive_transition: bool = eqx.field(default=False, static=True)

    @property
    def initial_mean_or_zero(self) -> TermVector:
        """The prior mean m_0, as an array."""
        if self.initial_mean is None:
            return get_namespace(self.X).zeros_like(self.X[0])
        return self.initial_mean

    @property
    def masked_X(self) -> Paths:
        """The predictors, with zeros in the unobserved periods."""
        return get_namespace(self.X).where(self.observed[:, None], self.X, 0)

    @property
    def masked_variance(self) -> Series:
        """The variances s_t, with ones in the unobserved periods, which add 0 to log det S."""
        return get_namespace(self.variance).where(self.observed, self.variance, 1)


class SmoothingInformation(NamedTuple):
    """The derivatives of log det S, which determine the posterior variances.

    Attributes
    ----------
    innovation
        With respect to W_t: the diagonal of Durbin and Koopman's N_t.
    transition
        With respect to F_t, halved: the diagonal of N_t F_t P_{t-1|t-1}.
    noise
        With respect to s_t: the diagonal of S^-1.
    """

    innovation: Paths
    transition: Paths
    noise: Series


def broadcast_over_draws(values: Paths, weights: Weights) -> StatePaths:
    """Repeat `values` along the axis of draws that `weights` has, if any."""
    expanded = values.reshape(len(values), *[1] * (weights.ndim - 1), -1)
    return get_namespace(values).broadcast_to(expanded, (*weights.shape, values.shape[1]))


def compute_innovation_scores(system: RegressionSystem, weights: Weights) -> StatePaths:
    """Return Durbin and Koopman's r_t, for `weights` = S^-1 (y - E y).

    It is the posterior mean of each innovation, divided by its prior variance.
    """
    next_transition = broadcast_over_draws(shift_backward(system.transition), weights)
    forcing = broadcast_over_draws(system.masked_X, weights) * weights[..., None]
    return solve_recurrence(next_transition, forcing, 0.0, reverse=True)


def compute_innovation_means(
    system: RegressionSystem, weights: Weights
) -> tuple[States, StatePaths]:
    """Return the covariances of b_0 and of each innovation with y, multiplied by `weights`."""
    scores = compute_innovation_scores(system, weights)
    initial_slope = system.initial_variance * system.transition[0]
    initial_update = get_namespace(scores).broadcast_to(initial_slope, scores.shape[1:]) * scores[0]
    return initial_update, broadcast_over_draws(system.state_variance, weights) * scores


def compute_mean_path(
    system: RegressionSystem, weights: Weights, initial_mean: States
) -> tuple[States, StatePaths]:
    """Return Cov(b, y) `weights` plus the prior mean from `initial_mean`, for b_0 and b_1..T.

    With `weights` = S^-1 (y - E y) and `initial_mean` = m_0, this is the posterior mean.
    """
    initial_update, innovation_means = compute_innovation_means(system, weights)
    initial_state = initial_mean + initial_update
    transition = broadcast_over_draws(system.transition, weights)
    return initial_state, solve_recurrence(transition, innovation_means, initial_state)


def compute_variance_path(
    system: RegressionSystem, information: SmoothingInformation
) -> tuple[Paths, Paths]:
    """Return Var(b_t | y) and Cov(b_t, b_{t-1} | y) for each coefficient."""
    F = system.transition
    W = system.state_variance
    P = system.initial_variance
    initial_variance = P - (P * F[0]) ** 2 * information.innovation[0]
    # The posterior covariance of b_{t-1} with the innovation of period t.
    cross_covariance = -W * information.transition
    forcing = 2 * F * cross_covariance + W - W**2 * information.innovation
    variance = solve_recurrence(F**2, forcing, initial_variance)
    lag_covariance = F * shift_forward(variance, initial_variance) + cross_covariance
    return get_namespace(variance).maximum(variance, 0), lag_covariance
