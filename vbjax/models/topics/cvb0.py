"""Zero-order collapsed variational Bayes (CVB0), without per-token responsibilities.

A word's responsibility for topic k is proportional to (n_dk + alpha) (n_wk + eta) / (n_k + V eta),
where the expected counts n exclude that word. Here each n excludes the mean responsibility of the
words that it sums, which is exact for a term that occurs once. The state is then one table for the
documents and one for the terms. Both have momentum, which more than halves the number of sweeps.

The tables are in single precision: they are sums of positive numbers, with no cancellation.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from vbjax.backend.control_flow import scan
from vbjax.backend.namespace import get_namespace
from vbjax.backend.programs import compile_with_cache
from vbjax.backend.random import draw_hashed_uniforms
from vbjax.models.topics.blocked_sparse import (
    Allocation,
    RowsByTopic,
    allocate_counts,
    get_padded_size,
)
from vbjax.models.topics.problem import PaddedCorpus, TopicProblem
from vbjax.typing import Array, Scalar

MOMENTUM = 0.92
MOMENTUM_START_SWEEP = 3
MOMENTUM_END_SWEEP = 150  # it decays linearly to zero, from half of this
STEP_SIZE_DECAY_SWEEPS = 20
MAX_LOG_VELOCITY = 0.5  # without a limit, the weights of rare terms oscillate
MIN_SWEEPS = 35  # two topics that start nearly equal separate slowly
FINAL_SWEEPS = 5  # without momentum
DEFAULT_TOLERANCE = 0.02
PILOT_SWEEPS = 60
MIN_WEIGHT = 1e-15


class TopicWeights(NamedTuple):
    """The documents' or the terms' weights, those of the previous sweep, and expected counts."""

    weights: RowsByTopic
    previous_weights: RowsByTopic
    counts: RowsByTopic


class CVB0State(NamedTuple):
    """`final_sweep_count` counts the sweeps since the change first fell below the tolerance."""

    documents: TopicWeights
    terms: TopicWeights
    sweep_count: Scalar
    final_sweep_count: Scalar


def initialize_state(problem: TopicProblem, key: PRNGKeyArray | None) -> CVB0State:
    """Return exponential weights for the documents."""
    xp = get_namespace(problem, key)
    document_count = get_padded_size(len(problem.document_ranks))
    term_count = get_padded_size(len(problem.term_ranks))
    topic_count = len(problem.corpus.eta_total)
    weights = -xp.log(draw_hashed_uniforms(key, (document_count, topic_count)))
    ones = xp.ones((term_count, topic_count), np.float32)
    return CVB0State(
        documents=TopicWeights(weights, weights, xp.zeros_like(weights)),
        terms=TopicWeights(ones, ones, xp.zeros_like(ones)),
        sweep_count=xp.zeros((), np.float32),
        final_sweep_count=xp.zeros((), np.float32),
    )


def _update_weights(
    current: TopicWeights,
    allocation: Allocation,
    prior: Array,
    normalizer: Array | int,
    momentum: Scalar,
    step_size: Scalar,
) -> TopicWeights:
    """Move the weights towards (leave-one-out counts + `prior`) / `normalizer`."""
    mean_responsibility = allocation.squares / (allocation.counts + MIN_WEIGHT)
    leave_one_out_counts = jnp.maximum(allocation.counts - mean_responsibility, 0)
    log_velocity = jnp.log(current.weights / current.previous_weights)
    log_velocity = jnp.clip(log_velocity, -MAX_LOG_VELOCITY, MAX_LOG_VELOCITY)
    target = (leave_one_out_counts + prior) / normalizer * jnp.exp(momentum * log_velocity)
    weights = step_size * target / target.sum(axis=1, keepdims=True)
    weights += (1 - step_size) * current.weights
    return TopicWeights(jnp.maximum(weights, MIN_WEIGHT), current.weights, allocation.counts)


@compile_with_cache()
def run_sweep(corpus: PaddedCorpus, state: CVB0State, tol: Scalar) -> tuple[CVB0State, Scalar]:
    """Update the terms and then the documents. Return the fraction of words that changed topic.

    Once that is below `tol`, `FINAL_SWEEPS` without momentum damp the remaining oscillation. Until
    they have run, 1 is added to a fraction below `tol`, so that the driver continues.
    """
    alpha = corpus.alpha.astype(np.float32)
    eta = corpus.eta.astype(np.float32)
    eta_total = corpus.eta_total.astype(np.float32)
    documents, terms, sweep_count, final_sweep_count = state
    is_momentum_off = (sweep_count < MOMENTUM_START_SWEEP) | (final_sweep_count > 0)
    momentum_decay = jnp.clip(2 - 2 * sweep_count / MOMENTUM_END_SWEEP, 0, 1)
    momentum = MOMENTUM * jnp.where(is_momentum_off, 0, momentum_decay)
    # With few documents and many topics, full steps can cycle.
    step_size = 1 / (1 + jnp.maximum(sweep_count - MOMENTUM_END_SWEEP, 0) / STEP_SIZE_DECAY_SWEEPS)

    by_term = allocate_counts(corpus.by_term, terms.weights, documents.weights)
    topic_totals = (by_term.counts.sum(axis=0) + eta_total)[None]
    terms = _update_weights(terms, by_term, eta, topic_totals, momentum, step_size)
    by_document = allocate_counts(corpus.by_document, documents.weights, terms.weights)
    change = abs(by_document.counts - documents.counts).sum() / by_document.counts.sum() / 2
    change = change.astype(tol.dtype)
    documents = _update_weights(documents, by_document, alpha, 1, momentum, step_size)

    is_final = (final_sweep_count > 0) | ((change < tol) & (sweep_count >= MIN_SWEEPS))
    final_sweep_count = jnp.where(is_final, final_sweep_count + 1, 0)
    must_continue = (final_sweep_count <= FINAL_SWEEPS) & (change < tol)
    state = CVB0State(documents, terms, sweep_count + 1, final_sweep_count)
    return state, jnp.where(must_continue, 1 + change, change)


def run_pilot(problem: TopicProblem, key: PRNGKeyArray | None) -> CVB0State:
    """Return the state after `PILOT_SWEEPS`, which initialises the other methods."""
    tol = np.asarray(DEFAULT_TOLERANCE, problem.corpus.eta_total.dtype)

    def advance_state(state: CVB0State, _: Array) -> tuple[CVB0State, None]:
        return run_sweep(problem.corpus, state, tol)[0], None

    xp = get_namespace(problem, key)
    return scan(xp, advance_state, initialize_state(problem, key), np.arange(PILOT_SWEEPS))[0]
