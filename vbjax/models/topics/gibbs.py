"""The collapsed Gibbs sampler of Griffiths and Steyvers (2004).

Each token in turn draws its topic in proportion to (n_dk + alpha) (n_wk + eta) / (n_k + V eta),
where the counts n exclude that token.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Int, PRNGKeyArray

from vbjax.backend.programs import compile_with_cache
from vbjax.models.topics.cvb0 import CVB0State
from vbjax.models.topics.problem import DocumentsByTopic, PaddedCorpus, PerTopic, TermsByTopic
from vbjax.typing import Array, Scalar

MAX_MASKED_SUM_TOPICS = 32
INITIALIZATION_BATCH_SIZE = 256


class Tokens(NamedTuple):
    """The document and the term of each token."""

    documents: Int[Array, " token"]
    terms: Int[Array, " token"]


class TopicCounts(NamedTuple):
    """The number of tokens in each topic: by document, by term and in total."""

    documents: DocumentsByTopic
    terms: TermsByTopic
    sizes: PerTopic


class ChainState(NamedTuple):
    """The topic of each token, and the counts that these imply."""

    assignments: Int[Array, " token"]
    counts: TopicCounts


class RawMoments(NamedTuple):
    """The means of an output and of its square."""

    mean: Array
    mean_square: Array


def expand_tokens(corpus: PaddedCorpus) -> Tokens:
    """Repeat each document and term as many times as their count."""
    blocks = corpus.by_document
    terms = np.asarray(blocks.columns)
    documents = np.broadcast_to(np.asarray(blocks.rows)[..., None], terms.shape)
    counts = np.asarray(blocks.counts).astype(int).ravel()
    return Tokens(*jax.device_put((documents.ravel().repeat(counts), terms.ravel().repeat(counts))))


def _sample_topic(weights: PerTopic, uniform: Scalar) -> Int[Array, ""]:
    """Return a topic with probability proportional to `weights`, by inverting their CDF."""
    if len(weights) <= MAX_MASKED_SUM_TOPICS:
        # A masked sum compiles to one loop, and cumsum to several.
        cumulative = jnp.where(np.tri(len(weights), dtype=bool), weights[None], 0).sum(axis=1)
    else:
        cumulative = weights.cumsum()
    return (cumulative[:-1] < uniform * cumulative[-1]).sum(dtype=np.int32)


@compile_with_cache()
def initialize_chain(
    corpus: PaddedCorpus, tokens: Tokens, pilot: CVB0State, key: PRNGKeyArray
) -> ChainState:
    """Draw the assignments from the CVB0 `pilot`, so that all chains label the topics alike."""
    dtype = corpus.eta_total.dtype
    document_weights = pilot.documents.weights.astype(dtype)
    term_weights = pilot.terms.weights.astype(dtype)

    def assign_token(token: tuple[Array, ...]) -> Array:
        document, term, uniform = token
        return _sample_topic(document_weights[document] * term_weights[term], uniform)

    uniforms = jax.random.uniform(key, tokens.terms.shape, dtype)
    assignments = lax.map(assign_token, (*tokens, uniforms), batch_size=INITIALIZATION_BATCH_SIZE)
    documents = jnp.zeros_like(document_weights).at[tokens.documents, assignments].add(1)
    terms = jnp.zeros_like(term_weights).at[tokens.terms, assignments].add(1)
    return ChainState(assignments, TopicCounts(documents, terms, terms.sum(axis=0)))


def run_sweep(
    corpus: PaddedCorpus, tokens: Tokens, state: ChainState, key: PRNGKeyArray
) -> ChainState:
    """Draw the topic of every token once."""
    dtype = corpus.eta_total.dtype
    topics = np.arange(len(corpus.eta_total), dtype=np.int32)

    def resample_token(counts: TopicCounts, token: tuple[Array, ...]) -> tuple[TopicCounts, Array]:
        document, term, previous_topic, uniform = token
        removed = (topics == previous_topic).astype(dtype)
        document_counts = counts.documents[document] - removed
        term_counts = counts.terms[term] - removed
        sizes = counts.sizes - removed
        eta = corpus.eta[term] if corpus.eta.ndim else corpus.eta
        weights = (document_counts + corpus.alpha) * (term_counts + eta)
        topic = _sample_topic(weights / (sizes + corpus.eta_total), uniform)
        added = (topics == topic).astype(dtype)
        updated = TopicCounts(
            counts.documents.at[document].set(document_counts + added),
            counts.terms.at[term].set(term_counts + added),
            sizes + added,
        )
        return updated, topic

    uniforms = jax.random.uniform(key, state.assignments.shape, dtype)
    inputs = (*tokens, state.assignments, uniforms)
    counts, assignments = lax.scan(resample_token, state.counts, inputs)
    return ChainState(assignments, counts)


def _sum_log_rising_factorials(counts: Array, prior: Array) -> Scalar:
    return (gammaln(counts + prior) - gammaln(prior)).sum()


def compute_log_joint(corpus: PaddedCorpus, counts: TopicCounts) -> Scalar:
    """Return log p(words, assignments), with the shares and the topics integrated out."""
    alpha_total = len(corpus.eta_total) * corpus.alpha
    return (
        _sum_log_rising_factorials(counts.documents, corpus.alpha)
        - _sum_log_rising_factorials(counts.documents.sum(axis=1), alpha_total)
        + _sum_log_rising_factorials(counts.terms, corpus.eta)
        - _sum_log_rising_factorials(counts.sizes, corpus.eta_total)
    )


def _compute_dirichlet_moments(shapes: Array, total: Array) -> RawMoments:
    mean = shapes / total
    return RawMoments(mean, mean * (shapes + 1) / (total + 1))


def compute_conditional_moments(corpus: PaddedCorpus, counts: TopicCounts) -> dict[str, RawMoments]:
    """Return the moments of each output given the assignments."""
    share_shapes = counts.documents + corpus.alpha
    topic_totals = (counts.sizes + corpus.eta_total)[None]
    return {
        "shares": _compute_dirichlet_moments(share_shapes, share_shapes.sum(axis=1, keepdims=True)),
        "topics": _compute_dirichlet_moments(counts.terms + corpus.eta, topic_totals),
        "sizes": RawMoments(counts.sizes, counts.sizes**2),
    }
