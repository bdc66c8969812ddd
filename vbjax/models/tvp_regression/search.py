"""Ascent of the ELBO over the regimes and the variances together.

Each sweep evaluates one trial point, and accepts it only if the search score increases. A trial
updates the variances, and gives the predictors with the largest predicted gains their proposed
regimes.

Drift, volatility and the spike can each partly explain a predictor or a switch, and so mask it. A
*round* therefore starts in the stage `CONSTRAINED`, in which they cannot grow, and continues in the
stage `UNCONSTRAINED`. Early choices can still block later ones, so the next round restarts with
every selected predictor, and the best rejected ones, on in all periods. When a round does not
improve on the last, the stage `FINAL` converges the variances at the best regime.
"""

import dataclasses
import math
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
from jax import lax

from vbjax.backend import linalg
from vbjax.backend.control_flow import tree_where
from vbjax.backend.namespace import get_namespace, stop_gradient
from vbjax.models.regression.data import TermMask
from vbjax.models.tvp_regression import noise
from vbjax.models.tvp_regression.coefficients import CoefficientPosterior
from vbjax.models.tvp_regression.elbo import VariationalState, evaluate_elbo
from vbjax.models.tvp_regression.problem import TVPProblem
from vbjax.models.tvp_regression.proposals import Proposal, propose_regimes
from vbjax.models.tvp_regression.regimes import OFF, ON, SPELL_START, RegimeRates, find_selected
from vbjax.models.tvp_regression.variances import LogVariances
from vbjax.statespace.switching_filter import LOG_ZERO
from vbjax.typing import Array, Flag, Scalar, TermVector

CONSTRAINED, UNCONSTRAINED, FINAL = 0, 1, 2


@final
@dataclasses.dataclass(frozen=True)
class SearchConfig:
    """The constants of the search. docs/benchmarks.md has the ablation of each part.

    Attributes
    ----------
    state_multipliers
        The multiples of the state variances at which proposals are made in turn, because fast
        drift and breaks can be mistaken for each other. The last is used while `CONSTRAINED`.
    min_gain
        The predicted gain, in nats, below which a proposal is not tried.
    min_improvement
        The increase of the score, in nats, after which all proposals are made again.
    max_rounds, initial_batch_size
        The limit on rounds, and the number of proposals in a round's first trial.
    restart_candidates, min_restart_log_odds
        The number of rejected predictors that a restart includes, and their minimum log odds.
    ridge_variance, min_t_statistic, min_variance_inflation
        The prior variance of the ridge regression that screens for masked predictors, relative to
        the noise's, and its two criteria.
    initial_noise_variance
        As a fraction of the outcome's variance.
    initial_state_ratio, initial_volatility_ratio, initial_spike_ratio
        The initial variances as fractions of their prior means.
    """

    state_multipliers: tuple[float, ...] = (1 / 8, 8.0, 1.0)
    min_gain: float = 0.1
    min_improvement: float = 0.5
    max_rounds: int = 4
    initial_batch_size: int = 2
    restart_candidates: int = 2
    min_restart_log_odds: float = -15.0
    ridge_variance: float = 30.0
    min_t_statistic: float = 3.0
    min_variance_inflation: float = 10.0
    initial_noise_variance: float = 0.3
    initial_state_ratio: float = 0.04
    initial_volatility_ratio: float = 0.02
    initial_spike_ratio: float = 1e-6


CONFIG = SearchConfig()


class Round(NamedTuple):
    """The current point of a round, and what to try next. Counts are stored as floats.

    Attributes
    ----------
    batch_size, step_size
        The number of proposals in the next trial, and the fraction of the variances' update.
    multiplier_index, proposal_count
        The index of the last state multiplier, and the proposals since the last improvement.
    """

    point: VariationalState
    proposal: Proposal
    stage: Scalar
    batch_size: Scalar
    step_size: Scalar
    multiplier_index: Scalar
    proposal_count: Scalar


class SearchState(NamedTuple):
    """The best point so far, the current round and its number, and the best score before it.

    `is_masked` is 1 for the predictors that the second round must start with.
    """

    best: VariationalState
    current: Round
    round_count: Scalar
    previous_score: Scalar
    is_masked: TermVector


def _start_round(
    problem: TVPProblem, is_on: TermMask, log_variances: LogVariances, stage: int
) -> Round:
    """Return a round whose first trial, with `is_on` included in all periods, is accepted."""
    xp = get_namespace(problem)
    data = problem.data
    zero = xp.zeros_like(problem.slab_variance)
    codes = xp.where(data.is_first_period, SPELL_START, ON) * (xp.cumsum(data.periods) > 0).astype(
        int
    )
    regime = xp.where(is_on[None], codes[:, None], OFF).astype(zero.dtype)
    volatility = noise.make_constant_volatility(
        problem,
        log_variances.noise[0] + xp.log(problem.likelihood_power),
        xp.log(CONFIG.initial_volatility_ratio * problem.volatility_step_variance),
    )
    point = VariationalState(
        regime=regime,
        log_variances=log_variances,
        noise=noise.make_unevaluated_noise(volatility),
        rates=RegimeRates(zero, zero, zero, zero),
        elbo=zero + LOG_ZERO,
        search_score=zero + LOG_ZERO,
        updated_log_variances=log_variances,
    )
    zeros = xp.zeros_like(log_variances.state)
    return Round(
        point=point,
        proposal=Proposal(regime, log_variances.state, zeros, zeros),
        stage=zero + stage,
        batch_size=zero + CONFIG.initial_batch_size,
        step_size=zero + 1,
        multiplier_index=zero,
        proposal_count=zero,
    )


def initialize_search(problem: TVPProblem, select: bool) -> SearchState:
    """Return the state in which only the predictors that cannot be off are included."""
    xp = get_namespace(problem)
    data = problem.data
    included_count = xp.maximum((~problem.selectable).sum(dtype=data.y.dtype), 1)
    log_state = xp.log(CONFIG.initial_state_ratio * problem.state_variance / included_count)
    log_noise = xp.log(CONFIG.initial_noise_variance / problem.likelihood_power)
    log_variances = LogVariances(
        noise=xp.full_like(data.y, log_noise),
        state=xp.full_like(data.X[0], log_state),
        pooled_state=log_state,
        slab=xp.log(problem.slab_variance / included_count),
        spike=xp.log(problem.spike_variance * (CONFIG.initial_spike_ratio if select else 1)),
    )
    first = _start_round(
        problem, ~problem.selectable, log_variances, CONSTRAINED if select else FINAL
    )
    is_masked = _find_masked_predictors(problem) if select else xp.zeros_like(data.terms)
    return SearchState(
        first.point,
        first,
        xp.ones_like(log_state),
        first.point.elbo,
        is_masked.astype(data.y.dtype),
    )


def _find_masked_predictors(problem: TVPProblem) -> TermMask:
    """Return the collinear predictors that are significant in a ridge regression on all of them.

    Adding one predictor at a time would never find two that matter only through their difference.
    """
    xp = get_namespace(problem)
    data = stop_gradient(problem.data)
    period_count, term_count = data.X.shape
    if 2 * term_count >= period_count:  # as at the end, without the factorisation
        return xp.zeros_like(data.terms)
    X = xp.where(data.observed[:, None], data.X, 0)
    whitener = linalg.compute_whitener(
        X.T @ X + xp.eye(term_count, dtype=X.dtype) / CONFIG.ridge_variance
    )
    whitened_score = whitener @ (data.y @ X)
    mean = whitened_score @ whitener
    variance = (whitener**2).sum(axis=0)
    count = data.observed.sum(dtype=X.dtype)
    noise_variance = (data.y @ data.y - whitened_score @ whitened_score) / count
    squared_t = mean**2 * problem.likelihood_power / (noise_variance * variance)
    is_masked = (count * variance > CONFIG.min_variance_inflation) & (
        squared_t > CONFIG.min_t_statistic**2
    )
    # With nearly as many predictors as periods, such a regression finds spurious effects.
    return is_masked & (2 * term_count < count)


def _restart_round(problem: TVPProblem, state: SearchState) -> Round:
    """Return a round that includes the best point's predictors, and the best of the others."""
    is_on = find_selected(state.best.regime) | (state.is_masked > 0)
    log_odds = jnp.where(is_on, LOG_ZERO, state.current.proposal.log_odds)
    is_candidate = _compute_ranks(log_odds) < CONFIG.restart_candidates
    is_on |= is_candidate & (log_odds > CONFIG.min_restart_log_odds)
    best = state.best.log_variances
    log_state = best.pooled_state - math.log(2)
    log_variances = best._replace(
        noise=jnp.full_like(best.noise, best.noise.mean(where=problem.data.observed)),
        state=jnp.where(problem.is_intercept, best.state, log_state),
        pooled_state=log_state,
        spike=jnp.log(CONFIG.initial_spike_ratio * problem.spike_variance),
    )
    return _start_round(problem, is_on, log_variances, CONSTRAINED)


def _compute_ranks(values: TermVector) -> Array:
    """Return each entry's rank in descending order, from 0."""
    return jnp.argsort(jnp.argsort(-values))


def _update_variances(point: VariationalState, step_size: Scalar | float) -> LogVariances:
    """Return the log variances `step_size` of the way to their update."""
    return jax.tree.map(
        lambda current, updated: current + step_size * (updated - current),
        point.log_variances,
        point.updated_log_variances,
    )


def _evaluate_trial(
    problem: TVPProblem, current: Round, is_tried: TermMask
) -> tuple[VariationalState, CoefficientPosterior]:
    """Evaluate the point with updated variances, and with the proposals of `is_tried`."""
    point, proposal = current.point, current.proposal
    is_constrained = current.stage == CONSTRAINED
    updated = _update_variances(point, current.step_size)
    lowest = jax.tree.map(jnp.minimum, updated, point.log_variances)
    constrained = updated._replace(
        state=jnp.where(problem.is_intercept, updated.state, lowest.state),
        pooled_state=lowest.pooled_state,
        spike=point.log_variances.spike,
    )
    updated = tree_where(is_constrained, constrained, updated)
    return evaluate_elbo(
        problem,
        jnp.where(is_tried[None], proposal.regime, point.regime),
        updated._replace(state=jnp.where(is_tried, proposal.log_state_variance, updated.state)),
        point.noise.volatility,
        is_constrained,
    )


def _needs_proposals(current: Round) -> Flag:
    """Return whether some state multiplier has made no proposals since the last improvement."""
    multiplier_count = jnp.where(current.stage == CONSTRAINED, 1, len(CONFIG.state_multipliers))
    return (current.stage != FINAL) & (current.proposal_count < multiplier_count)


def _make_proposals(
    problem: TVPProblem, current: Round, coefficients: CoefficientPosterior
) -> Round:
    """Return the round with new proposals, at the next state multiplier."""
    log_multipliers = jnp.log(jnp.asarray(CONFIG.state_multipliers, current.stage.dtype))
    next_index = (current.multiplier_index + 1) % len(log_multipliers)
    index = jnp.where(current.stage == CONSTRAINED, len(log_multipliers) - 1, next_index)
    proposal = propose_regimes(
        problem, current.point, coefficients, log_multipliers[index.astype(int)]
    )
    return current._replace(
        proposal=proposal,
        multiplier_index=index,
        proposal_count=current.proposal_count + 1,
    )


def _advance_round(problem: TVPProblem, current: Round, select: bool) -> tuple[Round, Scalar]:
    """Make one trial. Also return its gain at a full step, or infinity if more trials are due."""
    gain = current.proposal.gain
    is_tried = (gain > CONFIG.min_gain) & (_compute_ranks(gain) < current.batch_size.astype(int))
    tried_count = is_tried.sum(dtype=gain.dtype)
    has_proposals = tried_count > 0
    trial, coefficients = _evaluate_trial(problem, current, is_tried)

    increase = trial.search_score - current.point.search_score
    tolerance = jnp.where(has_proposals, 0, noise.compute_rounding_tolerance(current.point.elbo))
    is_accepted = increase >= -tolerance
    has_improved = increase > CONFIG.min_improvement
    is_rejected = is_tried & ~is_accepted & (tried_count == 1)
    batch_size = jnp.where(is_accepted, 2 * tried_count, jnp.maximum(tried_count // 2, 1))
    reduced_step_size = (
        jnp.where(has_proposals, 1, 1 / noise.BACKTRACKING_DIVISOR) * current.step_size
    )
    has_changed = has_improved | (is_accepted & has_proposals)
    current = current._replace(
        point=tree_where(is_accepted, trial, current.point),
        proposal=current.proposal._replace(gain=jnp.where(is_accepted | is_rejected, 0, gain)),
        batch_size=jnp.where(has_proposals, batch_size, current.batch_size),
        step_size=jnp.where(is_accepted, jnp.minimum(2 * current.step_size, 1), reduced_step_size),
        proposal_count=jnp.where(has_changed, 0, current.proposal_count),
    )
    if select:
        accepted = current
        current = lax.cond(
            is_accepted & _needs_proposals(accepted),
            lambda: _make_proposals(problem, accepted, coefficients),
            lambda: accepted,
        )
    has_untried_proposals = (current.proposal.gain > CONFIG.min_gain).any()
    is_backtracking = ~has_proposals & ~is_accepted
    must_continue = has_untried_proposals | _needs_proposals(current) | is_backtracking
    full_increase = jnp.where(is_accepted, jnp.abs(increase) / current.step_size, 0)
    return current, jnp.where(must_continue, jnp.inf, full_increase)


def _end_round(problem: TVPProblem, state: SearchState) -> SearchState:
    """Restart if the round improved on the last, and otherwise go to the stage `FINAL`."""
    best = state.best
    has_improved = best.search_score > state.previous_score + 2 * CONFIG.min_improvement
    final_round = state.current._replace(point=best, stage=jnp.full_like(best.elbo, FINAL))
    next_round = lax.cond(
        has_improved & (state.round_count < CONFIG.max_rounds),
        lambda: _restart_round(problem, state),
        lambda: final_round,
    )
    return SearchState(
        best, next_round, state.round_count + 1, best.search_score, jnp.zeros_like(state.is_masked)
    )


def run_sweep(problem: TVPProblem, state: SearchState, select: bool) -> tuple[SearchState, Scalar]:
    """Make one trial. The change is 1 until the stage `FINAL`, and then the gain per period."""
    current, increase = _advance_round(problem, state.current, select)
    point = current.point
    is_final = current.stage == FINAL
    is_better = (point.elbo > state.best.elbo) & (point.search_score > state.best.search_score)
    state = state._replace(
        best=tree_where(is_final | is_better, point, state.best), current=current
    )
    observation_count = problem.data.observed.sum(dtype=increase.dtype)
    change = jnp.where(is_final, jnp.minimum(increase / observation_count, 1), 1)
    if not select:
        return state, change

    def remove_constraints() -> SearchState:
        zero = jnp.zeros_like(change)
        unconstrained = current._replace(stage=zero + UNCONSTRAINED, proposal_count=zero)
        return state._replace(current=unconstrained)

    finished_stage = jnp.where(jnp.isfinite(increase), current.stage, FINAL).astype(int)
    transitions = [remove_constraints, lambda: _end_round(problem, state), lambda: state]
    return lax.switch(finished_stage, transitions), change


def apply_fixed_point_map(problem: TVPProblem, state: SearchState) -> SearchState:
    """Take a smooth step at the best regime, which small changes of the inputs do not alter."""
    constant = lax.stop_gradient(state)
    best, _ = evaluate_elbo(
        problem,
        constant.best.regime,
        _update_variances(state.best, 0.5),
        state.best.noise.volatility,
        jnp.array(False),
    )
    return constant._replace(best=best)
