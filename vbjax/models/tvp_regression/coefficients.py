"""q(b): the exact Gaussian posterior of the coefficient paths, given a regime and the variances."""

from typing import NamedTuple

from vbjax.backend.namespace import get_namespace
from vbjax.models.tvp_regression.problem import TVPProblem
from vbjax.models.tvp_regression.regimes import OFF, SPELL_START, find_selected
from vbjax.models.tvp_regression.variances import (
    LogVariances,
    get_slab_variances,
    get_state_variances,
)
from vbjax.statespace.recurrence import solve_recurrence
from vbjax.statespace.smoother.block_covariance import MIN_TRANSITION
from vbjax.statespace.smoother.moments import Factorization, factorize_covariance
from vbjax.statespace.smoother.system import (
    RegressionSystem,
    SmoothingInformation,
    compute_innovation_scores,
    compute_variance_path,
)
from vbjax.typing import Paths, Series


class CoefficientPosterior(NamedTuple):
    """q(b), in terms of the prior covariance S = L L' of `y`.

    Attributes
    ----------
    whitened_y, weighted_y
        L^-1 y and S^-1 y.
    smoothing_cumulant
        Durbin and Koopman's r_t: each innovation's posterior mean divided by its prior variance.
    log_det_gradient
        The derivatives of log det S.
    """

    factorization: Factorization
    whitened_y: Series
    weighted_y: Series
    smoothing_cumulant: Paths
    log_det_gradient: SmoothingInformation

    @property
    def system(self) -> RegressionSystem:
        """The system that was smoothed."""
        return self.factorization.system

    def compute_moments(self) -> tuple[Paths, Paths]:
        """Return the posterior mean and variance of each coefficient."""
        innovation_mean = self.system.state_variance * self.smoothing_cumulant
        mean = solve_recurrence(self.system.transition, innovation_mean, 0.0)
        variance, _ = compute_variance_path(self.system, self.log_det_gradient)
        return mean, variance


def build_system(
    problem: TVPProblem, regime: Paths, log_variances: LogVariances
) -> RegressionSystem:
    """Return the linear Gaussian system of the coefficients, given `regime`.

    The column of a selected predictor is zero in the periods in which it is off.
    """
    xp = get_namespace(regime)
    data = problem.data
    is_selected = find_selected(regime)[None]
    is_start = regime == SPELL_START
    is_first = data.is_first_period[:, None]
    state_variances = get_state_variances(problem, log_variances.state)
    slab_variances = get_slab_variances(problem, log_variances)
    step_variance = xp.where(data.periods[:, None], state_variances[None], 0)
    selected_variance = xp.where(is_start, slab_variances[None], step_variance)
    unselected_variance = xp.where(is_first, xp.exp(log_variances.spike), 0)
    X = xp.where(is_selected & (regime == OFF), 0, data.X)
    transition = xp.where(is_start & ~is_first, MIN_TRANSITION, xp.ones_like(data.X))
    innovation_variance = xp.where(is_selected, selected_variance, unselected_variance)
    initial_variance = xp.zeros_like(data.X[0])
    return RegressionSystem(
        data.y,
        X,
        data.observed,
        xp.exp(log_variances.noise),
        transition,
        innovation_variance,
        None,
        initial_variance,
        has_positive_transition=True,
    )


def smooth_coefficients(
    problem: TVPProblem, regime: Paths, log_variances: LogVariances
) -> CoefficientPosterior:
    """Return the optimal q(b) for `regime` and `log_variances`."""
    factorization = factorize_covariance(build_system(problem, regime, log_variances))
    whitened_y = factorization.whiten(problem.data.y[:, None])
    weighted_y = factorization.solve_whitened(whitened_y)[:, 0]
    return CoefficientPosterior(
        factorization=factorization,
        whitened_y=whitened_y[:, 0],
        weighted_y=weighted_y,
        smoothing_cumulant=compute_innovation_scores(factorization.system, weighted_y),
        log_det_gradient=factorization.compute_smoothing_information(),
    )
