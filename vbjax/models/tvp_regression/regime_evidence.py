"""The evidence for each predictor's regime, with the other predictors' regimes fixed.

With the other paths integrated out, the likelihood of one path is a Gaussian factor that couples
all periods. It is approximated here by one factor for each period, which makes the path a
univariate switching random walk. A change of regime is therefore accepted only by the ELBO.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from vbjax.backend.control_flow import map_leading_columns, materialize_arrays
from vbjax.backend.namespace import get_namespace, get_special_namespace, stop_gradient
from vbjax.models.regression.data import TermMask
from vbjax.models.tvp_regression import variances
from vbjax.models.tvp_regression.coefficients import CoefficientPosterior
from vbjax.models.tvp_regression.elbo import VariationalState
from vbjax.models.tvp_regression.problem import TVPProblem
from vbjax.models.tvp_regression.regimes import OFF, SPELL_START, find_previously_on, find_selected
from vbjax.statespace import switching_filter
from vbjax.statespace.recurrence import shift_forward
from vbjax.statespace.switching_filter import (
    LOG_ZERO,
    GaussianFactors,
    SmoothedWalks,
    SwitchingPrior,
)
from vbjax.typing import Array, Paths, Scalar, TermVector

CANDIDATE_COUNT = 10  # the number of unselected predictors that pass the screening
SCREENING_SEGMENTS = 20  # a screening window is a run of these equal segments of the sample


class RegimeEvidence(NamedTuple):
    """The likelihood and prior of each predictor's regime. Predictors are on each leaf's last axis.

    Attributes
    ----------
    factors, switching_prior
        The approximate likelihood of the path, and its prior given selection.
    log_prior_odds
        The log prior odds of selection with no change of regime, for which `switching_prior` has
        a log weight of zero.
    is_period
        False in the rows that are padding.
    state_log_ratio
        The log of the state variance divided by its prior mean.
    unselected_log_evidence
        The log evidence for a constant coefficient from the spike.
    """

    factors: GaussianFactors
    switching_prior: SwitchingPrior
    regime: Paths
    is_period: Bool[Array, "time term"]
    log_prior_odds: TermVector
    estimates_state_variance: TermMask
    state_log_ratio: TermVector
    unselected_log_evidence: TermVector

    def rescale_state_variance(self, log_multiplier: Scalar) -> tuple[SwitchingPrior, TermVector]:
        """Return the prior and the log prior odds, with estimated state variances multiplied."""
        xp = get_namespace(self.log_prior_odds)
        log_multipliers = xp.where(self.estimates_state_variance, log_multiplier, 0)
        log_ratio = self.state_log_ratio + log_multipliers
        log_prior = variances.compute_gamma_log_prior(log_ratio, variances.STATE_SHAPE)
        log_odds = self.log_prior_odds + xp.where(self.estimates_state_variance, log_prior, 0)
        state_variance = self.switching_prior.state_variance * xp.exp(log_multipliers)[None]
        return self.switching_prior._replace(state_variance=state_variance), log_odds


def _approximate_likelihood(
    problem: TVPProblem,
    state: VariationalState,
    coefficients: CoefficientPosterior,
    mean: Paths,
    variance: Paths,
) -> GaussianFactors:
    """Return one Gaussian factor for each period and predictor, given the moments of q(b)."""
    xp = get_namespace(mean)
    system = coefficients.system
    is_selected = find_selected(state.regime)[None]
    X = xp.where(problem.data.observed[:, None], problem.data.X, 0)
    noise_precision = 1 / system.masked_variance[:, None]

    # For a selected path, each error's precision is reduced by what the other paths would absorb.
    absorbed_by_path = system.X**2 * variance * noise_precision**2
    error_precision = coefficients.log_det_gradient.noise[:, None] + absorbed_by_path
    error_precision = xp.minimum(error_precision, noise_precision)
    active_mean = xp.where(state.regime == OFF, 0, mean)

    # For the others, regress the forecast errors of y on the predictor's, without its spike.
    whitened_X = coefficients.factorization.whiten(X)
    whitened_y = coefficients.whitened_y[:, None]
    squared_norm = (whitened_X**2).sum(axis=0, keepdims=True)
    eps = xp.finfo(X.dtype).eps
    spike_variance = xp.exp(state.log_variances.spike)
    spike_correction = xp.maximum(1 - spike_variance * squared_norm, eps) ** -0.5
    slope = (whitened_X * whitened_y).sum(axis=0, keepdims=True) / xp.maximum(squared_norm, eps)
    corrected_X = spike_correction * whitened_X
    errors = whitened_y + (corrected_X - whitened_X) * slope - corrected_X * mean
    return GaussianFactors(
        xp.where(is_selected, active_mean, mean),
        xp.where(is_selected, X * coefficients.weighted_y[:, None], corrected_X * errors),
        xp.where(is_selected, X**2 * error_precision, corrected_X**2),
    )


def _build_switching_prior(
    problem: TVPProblem, state: VariationalState, date_entropy: float
) -> tuple[SwitchingPrior, TermVector]:
    """Return the prior of a selected predictor, and the log odds of selection with no change."""
    xp = get_namespace(state.regime)
    logit = get_special_namespace(state.regime).logit
    data = problem.data
    rates = state.rates
    zeros = xp.zeros_like(data.X)
    is_first = data.is_first_period[:, None]
    can_stop = (problem.selectable & problem.switchable)[None]
    can_change = data.is_later_period[:, None] & problem.switchable[None]
    change_log_odds = xp.where(can_change, logit(rates.change) + date_entropy, LOG_ZERO)
    state_variances = variances.get_state_variances(problem, state.log_variances.state)
    prior = SwitchingPrior(
        on=zeros,
        start=xp.where(
            can_stop,
            xp.where(is_first, logit(rates.initially_on), change_log_odds),
            xp.where(is_first, zeros, LOG_ZERO),
        ),
        stop=xp.where(can_stop, change_log_odds + xp.log(rates.stop), LOG_ZERO),
        restart=xp.where(can_stop, change_log_odds + xp.log1p(-rates.stop), change_log_odds),
        state_variance=xp.where(data.periods[:, None], state_variances[None], 0),
        slab_variance=variances.get_slab_variances(problem, state.log_variances),
    )
    log_initially_off = xp.where(can_stop[0], xp.log1p(-rates.initially_on), 0)
    log_no_change = can_change.sum(axis=0, dtype=zeros.dtype) * xp.log1p(-rates.change)
    return prior, logit(rates.selection) + log_initially_off + log_no_change


def smooth_given_regime(
    factors: GaussianFactors, regime: Paths, prior: SwitchingPrior
) -> SmoothedWalks:
    """Return each path's posterior given `regime`. Its log normalizer omits the regime's prior."""
    xp = get_namespace(regime)
    is_on = regime != OFF
    is_start = regime == SPELL_START
    active_factors = factors._replace(
        shift=xp.where(is_on, factors.shift, 0), precision=xp.where(is_on, factors.precision, 0)
    )
    innovation_variance = xp.where(is_start, prior.slab_variance[None], prior.state_variance)
    transition = (~is_start).astype(innovation_variance.dtype)
    smoothed = switching_filter.smooth_walks(active_factors, transition, innovation_variance)
    off_evidence = xp.where(is_on, 0, factors.evaluate_log(0)).sum(axis=0)
    return smoothed._replace(log_normalizer=smoothed.log_normalizer + off_evidence)


def _compute_log_bayes_factors(
    regime: Paths, coefficients: CoefficientPosterior, mean: Paths, variance: Paths
) -> TermVector:
    """Return the log Savage-Dickey ratio of each path: prior over posterior density at zero."""
    xp = get_namespace(mean)
    innovation_variance = coefficients.system.state_variance
    variance_gradient, transition_gradient, _ = coefficients.log_det_gradient
    lagged_variance = shift_forward(variance, 0.0)
    is_positive = lagged_variance > 0
    slope = transition_gradient / xp.where(is_positive, lagged_variance, 1)
    slope = xp.where(is_positive, slope, 0)
    # Each innovation's posterior variance given the previous coefficient, over its prior variance.
    variance_ratio = 1 - innovation_variance * (variance_gradient + slope * transition_gradient)
    variance_ratio = xp.maximum(variance_ratio, xp.finfo(innovation_variance.dtype).eps)
    scaled_mean = coefficients.smoothing_cumulant + slope * shift_forward(mean, 0.0)
    deviances = innovation_variance * scaled_mean**2 / variance_ratio + xp.log(variance_ratio)
    return xp.where(regime != OFF, deviances, 0).sum(axis=0) / 2


def _compute_spike_log_bayes_factor(
    state: VariationalState, shift: TermVector, precision: TermVector
) -> TermVector:
    """Return the log expectation of exp(shift b - precision b^2 / 2), with b from the spike."""
    xp = get_namespace(shift)
    spike_variance = xp.exp(state.log_variances.spike)
    precision_ratio = 1 + spike_variance * precision
    return (spike_variance * shift**2 / precision_ratio - xp.log(precision_ratio)) / 2


def compute_regime_evidence(
    problem: TVPProblem,
    state: VariationalState,
    coefficients: CoefficientPosterior,
    date_entropy: float,
) -> tuple[RegimeEvidence, TermVector, Paths]:
    """Return the evidence, the log score of each current regime, and the variances of q(b).

    `date_entropy` is added to the log odds of each change of regime.
    """
    xp = get_namespace(state.regime)
    data = problem.data
    regime = state.regime
    is_selected = find_selected(regime)
    is_on = regime != OFF
    mean, variance = coefficients.compute_moments()
    factors = _approximate_likelihood(problem, state, coefficients, mean, variance)
    prior, log_prior_odds = _build_switching_prior(problem, state, date_entropy)
    current_evidence = smooth_given_regime(factors, regime, prior).log_normalizer

    total_shift = (factors.shift + factors.precision * factors.centre).sum(axis=0)
    total_precision = factors.precision.sum(axis=0)
    spike_evidence = factors.evaluate_log(0).sum(axis=0)
    spike_evidence += _compute_spike_log_bayes_factor(state, total_shift, total_precision)
    # Per-period factors overstate the loss from dropping a whole path, which other paths would
    # partly absorb. A selected predictor therefore uses the Bayes factor from q(b).
    period_count = data.periods.sum(dtype=mean.dtype)
    min_variance = xp.where(is_on, variance, 1).min(axis=0)
    min_variance = xp.maximum(min_variance, xp.finfo(mean.dtype).eps)
    average_mean = xp.where(is_on & data.periods[:, None], mean, 0).sum(axis=0) / period_count
    data_precision = xp.maximum(1 / min_variance - 1 / prior.slab_variance, 0)
    log_bayes_factors = _compute_log_bayes_factors(regime, coefficients, mean, variance)
    dropped_evidence = current_evidence - log_bayes_factors
    dropped_evidence += _compute_spike_log_bayes_factor(
        state, average_mean / min_variance, data_precision
    )
    unselected_evidence = xp.where(is_selected, dropped_evidence, spike_evidence)
    unselected_evidence = xp.where(problem.selectable, unselected_evidence, LOG_ZERO)

    state_prior_means = variances.get_log_state_prior_means(problem, state.log_variances)
    evidence = RegimeEvidence(
        factors=factors,
        switching_prior=prior,
        regime=regime,
        is_period=xp.broadcast_to(data.periods[:, None], regime.shape),
        log_prior_odds=log_prior_odds,
        estimates_state_variance=problem.estimates_state_variance,
        state_log_ratio=state.log_variances.state - state_prior_means,
        unselected_log_evidence=unselected_evidence,
    )
    is_start = regime == SPELL_START
    was_on = find_previously_on(problem, regime)
    log_weights = xp.where(was_on, xp.where(is_start, prior.restart, prior.stop), prior.start)
    change_log_odds = xp.where(is_start | (was_on & ~is_on), log_weights, 0).sum(axis=0)
    _, selection_log_odds = evidence.rescale_state_variance(xp.zeros_like(period_count))
    selected_score = current_evidence + change_log_odds + selection_log_odds
    return evidence, xp.where(is_selected, selected_score, unselected_evidence), variance


def _compute_screening_score(
    problem: TVPProblem, evidence: RegimeEvidence, change_rate: Scalar
) -> TermVector:
    """Approximate the largest log evidence for a constant coefficient within any time window."""
    xp = get_namespace(change_rate)
    centre, shift, precision = evidence.factors
    dtype = change_rate.dtype
    elapsed = xp.cumsum(problem.data.periods, dtype=dtype)
    boundaries = xp.arange(SCREENING_SEGMENTS + 1, dtype=dtype)[:, None]
    is_before_boundary = SCREENING_SEGMENTS * elapsed[None] <= elapsed[-1] * boundaries
    natural_parameters = xp.stack([shift + precision * centre, precision])
    cumulative = is_before_boundary.astype(dtype)[None] @ natural_parameters
    starts, ends = np.triu_indices(SCREENING_SEGMENTS + 1, 1)
    window_shift, window_precision = cumulative[:, ends] - cumulative[:, starts]
    change_counts = ((starts > 0).astype(int) + (ends < SCREENING_SEGMENTS)).astype(dtype)[:, None]
    posterior_precision = window_precision + 1 / evidence.switching_prior.slab_variance[None]
    # Several dates near each boundary are possible, so a change costs less than at a fixed date.
    scores = window_shift**2 / posterior_precision + change_counts * xp.log(change_rate)
    return materialize_arrays(scores.T).max(axis=1)  # XLA reduces a first axis far more slowly


def map_candidates[Output](
    problem: TVPProblem,
    state: VariationalState,
    evidence: RegimeEvidence,
    function: Callable[[RegimeEvidence], Output],
    default: Output,
) -> Output:
    """Apply `function` to the selected predictors and the `CANDIDATE_COUNT` best of the others.

    The remaining predictors get their values from `default`.
    """
    xp = get_namespace(state.regime)
    is_selected = find_selected(state.regime)
    scores = _compute_screening_score(problem, evidence, state.rates.change)
    scores = xp.where(problem.data.terms, scores, -xp.inf)
    order = xp.argsort(-stop_gradient(xp.where(is_selected, xp.inf, scores)))
    count = xp.minimum(is_selected.sum() + CANDIDATE_COUNT, problem.data.terms.sum())
    return map_leading_columns(function, evidence, order, count, default)
