"""Posterior moments of the paths, averaged over the regimes near the best one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vbjax.backend.buckets import call_padded, choose_regression_buckets
from vbjax.backend.control_flow import get_column_group_size
from vbjax.backend.namespace import get_namespace, get_special_namespace
from vbjax.backend.programs import compile_with_cache
from vbjax.models.tvp_regression.coefficients import CoefficientPosterior
from vbjax.models.tvp_regression.elbo import VariationalState
from vbjax.models.tvp_regression.problem import TVPProblem
from vbjax.models.tvp_regression.regime_evidence import (
    RegimeEvidence,
    compute_regime_evidence,
    map_candidates,
    smooth_given_regime,
)
from vbjax.models.tvp_regression.regimes import OFF, find_selected
from vbjax.statespace import switching_filter
from vbjax.statespace.smoother.system import compute_mean_path
from vbjax.statespace.switching_filter import LOG_ZERO, GaussianFactors, SwitchingPrior
from vbjax.typing import Array, Paths, Scalar, TermVector

LOG_MULTIPLIERS = np.log([1 / 4, 1, 4])  # the grid over which each state variance is averaged
# The search rejected the unselected predictors, so much higher odds are approximation error.
MAX_UNSELECTED_LOG_ODDS = 1.0


class PathMoments(NamedTuple):
    """The mean, variance and inclusion probability of each coefficient in each period."""

    mean: Paths
    variance: Paths
    inclusion: Paths


def _compute_mixture_moments(weights: Array, components: PathMoments) -> PathMoments:
    """Return the moments of a mixture whose `components` are stacked on the first axis."""
    weights = weights[:, None]
    mean = (weights * components.mean).sum(axis=0)
    squared_deviations = components.variance + (components.mean - mean[None]) ** 2
    variance = (weights * squared_deviations).sum(axis=0)
    inclusion = (weights * components.inclusion).sum(axis=0)
    return PathMoments(mean, variance, inclusion.clip(0, 1))


@compile_with_cache()
def _average_given_selection(evidence: RegimeEvidence) -> tuple[TermVector, PathMoments]:
    """Return each predictor's log score and moments, given that it is selected."""

    def average_at_multiplier(log_multiplier: Scalar) -> tuple[TermVector, TermVector, PathMoments]:
        prior, log_prior_odds = evidence.rescale_state_variance(log_multiplier)
        start, stop, restart = (
            jnp.where(evidence.is_period, log_weight, LOG_ZERO)
            for log_weight in (prior.start, prior.stop, prior.restart)
        )
        prior = prior._replace(start=start, stop=stop, restart=restart)

        def compute_log_normalizer(factors: GaussianFactors, on_weight: Paths) -> TermVector:
            weighted_prior = prior._replace(on=on_weight)
            return switching_filter.compute_switching_log_normalizer(
                factors, weighted_prior, jax.nn.logsumexp
            )

        log_normalizer, pullback = jax.vjp(compute_log_normalizer, evidence.factors, prior.on)
        factor_gradient, inclusion = pullback(jnp.ones_like(log_normalizer))
        mean, variance = switching_filter.compute_moments(evidence.factors, factor_gradient)
        moments = PathMoments(mean, variance, inclusion)
        return log_normalizer + log_prior_odds, log_prior_odds, moments

    log_multipliers = jnp.asarray(LOG_MULTIPLIERS, evidence.log_prior_odds.dtype)
    scores, log_weights, components = lax.map(average_at_multiplier, log_multipliers)
    log_evidence = jax.nn.logsumexp(scores, axis=0) - jax.nn.logsumexp(log_weights, axis=0)
    moments = _compute_mixture_moments(jax.nn.softmax(scores, axis=0), components)
    return log_evidence + evidence.log_prior_odds, moments


def start_compilation(problem: TVPProblem) -> None:
    """Compile the average over regimes in the background, while a concrete fit's loop is traced."""
    X = problem.data.X
    shape = (choose_regression_buckets(*X.shape[-2:])["time"], get_column_group_size())
    paths, vector = np.empty(shape, X.dtype), np.empty(shape[1], X.dtype)
    evidence = RegimeEvidence._make(
        [
            GaussianFactors._make([paths] * 3),
            SwitchingPrior._make([paths] * 5 + [vector]),
            *(paths, np.empty(shape, bool), vector, np.empty(shape[1], bool), vector, vector),
        ]
    )
    _average_given_selection.start_compilation(evidence)


def _compute_omitted_variance(evidence: RegimeEvidence, joint_variance: Paths) -> Paths:
    """Return the variance in q(b) that the per-period factors omit.

    It comes from the posterior correlation between each path and the others.
    """
    xp = get_namespace(joint_variance)
    smoothed = smooth_given_regime(evidence.factors, evidence.regime, evidence.switching_prior)
    return xp.maximum(xp.where(evidence.regime == OFF, 0, joint_variance - smoothed.variance), 0)


def average_over_regimes(
    problem: TVPProblem, state: VariationalState, coefficients: CoefficientPosterior
) -> PathMoments:
    """Average each path over its regime and its state variance, given those of the others."""
    xp = get_namespace(state.regime)
    evidence, _, joint_variance = compute_regime_evidence(problem, state, coefficients, 0.0)
    zeros = xp.zeros_like(joint_variance)
    is_selected = find_selected(state.regime)[None]

    def average_columns(columns: RegimeEvidence) -> tuple[TermVector, PathMoments]:
        padded_count = choose_regression_buckets(*zeros.shape)["time"]
        return call_padded(
            _average_given_selection, {"time": len(zeros)}, {"time": padded_count}, columns
        )

    default = (xp.full_like(zeros[0], LOG_ZERO), PathMoments(zeros, zeros, zeros))
    score, slab = map_candidates(problem, state, evidence, average_columns, default)
    omitted_variance = _compute_omitted_variance(evidence, joint_variance)
    slab = slab._replace(variance=slab.variance + slab.inclusion * omitted_variance)
    spike = PathMoments(
        mean=xp.where(is_selected, 0, evidence.factors.centre),
        variance=xp.where(is_selected, 0, joint_variance),
        inclusion=zeros,
    )

    # Unselected predictors compete for the same residual, so at most one is added at a time.
    log_odds = score - evidence.unselected_log_evidence
    capped_odds = xp.exp(xp.minimum(log_odds, MAX_UNSELECTED_LOG_ODDS))
    addition_odds = xp.where(is_selected[0], 0, capped_odds)
    addition_probability = addition_odds / (1 + addition_odds.sum())
    selection_probability = get_special_namespace(log_odds).expit(log_odds)
    probability = xp.where(is_selected[0], selection_probability, addition_probability)
    components = jax.tree.map(lambda *pair: xp.stack(pair), slab, spike)
    mixture = _compute_mixture_moments(xp.stack([probability, 1 - probability]), components)

    # Subtract the other paths' response to the added signal, or correlated predictors would
    # count it twice.
    factorization = coefficients.factorization
    added_mean = xp.where(is_selected, 0, mixture.mean - spike.mean)
    added_signal = (coefficients.system.masked_X * added_mean).sum(axis=1, keepdims=True)
    weighted_signal = factorization.solve_whitened(factorization.whiten(added_signal))[:, 0]
    _, response = compute_mean_path(coefficients.system, weighted_signal, zeros[0])
    mean = xp.where(is_selected, slab.mean, mixture.mean)
    return PathMoments(
        mean=mean - xp.where(is_selected, slab.inclusion, 1) * response,
        variance=mixture.variance + (mixture.mean - mean) ** 2,
        inclusion=mixture.inclusion,
    )
