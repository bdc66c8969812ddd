"""Fitted topics applied to documents: their shares, their perplexity, and topic coherence."""

__lazy_modules__ = ["scipy"]

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse

from vbjax.backend.conversion import concrete_to_numpy
from vbjax.backend.namespace import get_namespace
from vbjax.backend.precision import preserve_float64
from vbjax.backend.programs import compile_with_cache
from vbjax.errors import InputError
from vbjax.models.topics.blocked_sparse import (
    BlockedCounts,
    allocate_counts,
    build_blocks,
    get_padded_size,
)
from vbjax.models.topics.data import CountData, CountMatrix, as_count_data
from vbjax.models.topics.model import LDA
from vbjax.posterior.fit import Fit, require_fit
from vbjax.typing import Array, Flag
from vbjax.validation import enforce_checks, require_count

FOLD_IN_STEPS = 100
MAX_TOP_WORDS = 100
MAX_BATCH_CELLS = 2**22  # entries times topics


def _read_inputs(fit: Fit, counts: object, name: str = "counts") -> tuple[Array, CountData, Flag]:
    """Return the topics of `fit`, the checked `counts`, and whether traced counts are valid."""
    require_fit(fit, "fit", LDA, "the fit of an LDA, as vb.fit returns it")
    data = as_count_data(counts, name)
    topics, data = concrete_to_numpy((fit.posterior["topics"].mean, data))
    if data.shape[1] != topics.shape[1]:
        raise InputError(
            f"{name} has {data.shape[1]:,} terms, and the topics {topics.shape[1]:,}. Count the "
            "new documents with the vocabulary that was fitted."
        )
    return topics, data, enforce_checks(data.generate_checks())


@compile_with_cache("document_count")
def _fold_in_documents(
    blocks: BlockedCounts, term_weights: Array, alpha: Array, document_count: int
) -> Array:
    """Return the documents' shares, with the (term, topic) `term_weights` held fixed."""
    min_weight = jnp.finfo(term_weights.dtype).tiny ** 0.5
    term_weights = jnp.maximum(term_weights / term_weights.max(axis=1, keepdims=True), min_weight)

    def update_shares(_: Array, shares: Array) -> Array:
        shapes = alpha[None] + allocate_counts(blocks, shares, term_weights).counts
        return shapes / shapes.sum(axis=1, keepdims=True)

    ones = jnp.ones((document_count, len(alpha)), term_weights.dtype)
    return lax.fori_loop(0, FOLD_IN_STEPS, update_shares, ones)


@preserve_float64
def topic_shares(fit: Fit, counts: CountData | CountMatrix) -> Array:
    """Return each document's shares of the fitted topics, which depend on no other document.

    From equal shares, each of 100 iterations sets them in proportion to alpha plus the expected
    counts. An empty document gets the prior mean.

    Parameters
    ----------
    fit : Fit
        A fit of `LDA`.
    counts : CountData, SciPy sparse matrix or array_like of shape (document, term)
        Counts of the fitted terms.

    Returns
    -------
    array of shape (document, topic)

    Examples
    --------
    >>> import jax, numpy as np, vbjax as vb
    >>> jax.config.update("jax_enable_x64", True)
    >>> counts = np.array([[10, 0, 20, 0], [10, 0, 20, 0], [10, 0, 20, 0], [0, 20, 0, 10]])
    >>> fit = vb.fit(vb.LDA(2), vb.CountData(counts))
    >>> vb.topic_shares(fit, [[0, 5, 0, 5], [0, 0, 0, 0]]).round(1).tolist()
    [[0.0, 1.0], [0.5, 0.5]]
    """
    topics, data, is_valid = _read_inputs(fit, counts)
    xp = get_namespace(topics, data)
    document_count = data.shape[0]
    blocks = build_blocks(data.documents, data.terms, data.counts, document_count)
    alpha = fit.posterior["alpha"].mean
    shares = _fold_in_documents(blocks, topics.T, alpha, get_padded_size(document_count))
    return xp.where(is_valid, xp.asarray(shares)[:document_count], xp.nan)


def _split_documents(
    data: CountData, term_frequencies: np.ndarray
) -> "tuple[sparse.csr_array, sparse.csr_array]":
    """Split each document's words alternately into two, in decreasing order of term frequency."""
    order = np.lexsort((-term_frequencies[data.terms], data.documents))
    documents, terms, counts = data.documents[order], data.terms[order], data.counts[order]
    corpus_offsets = counts.cumsum() - counts
    document_offsets = corpus_offsets - corpus_offsets[np.searchsorted(documents, documents)]
    observed_counts = (counts + 1 - document_offsets % 2) // 2
    observed = sparse.csr_array((observed_counts, (documents, terms)), data.shape)
    held_out = sparse.csr_array((counts - observed_counts, (documents, terms)), data.shape)
    return observed, held_out


@preserve_float64
def perplexity(
    fit: Fit, counts: CountData | CountMatrix, held_out: CountData | CountMatrix | None = None
) -> float:
    """Return the document-completion perplexity of the fitted topics. Lower is better.

    Parameters
    ----------
    fit : Fit
        A fit of `LDA`.
    counts : CountData, SciPy sparse matrix or array_like of shape (document, term)
        The words from which each document's shares are estimated.
    held_out : CountData, SciPy sparse matrix or array_like of shape (document, term), optional
        The words to predict. The default holds out every second word of `counts`.

    Returns
    -------
    float
        The exponential of minus the mean log probability of a held-out word.

    Examples
    --------
    >>> import jax, numpy as np, vbjax as vb
    >>> jax.config.update("jax_enable_x64", True)
    >>> counts = np.array([[10, 0, 20, 0], [10, 0, 20, 0], [10, 0, 20, 0], [0, 20, 0, 10]])
    >>> fit = vb.fit(vb.LDA(2), vb.CountData(counts))
    >>> round(vb.perplexity(fit, counts), 1)
    1.9
    """
    topics, observed, _ = _read_inputs(fit, counts)
    if held_out is None:
        term_frequencies = np.asarray(fit.posterior["sizes"].mean) @ np.asarray(topics)
        observed, held_out = _split_documents(observed, term_frequencies)
    _, target, _ = _read_inputs(fit, held_out, "held_out")
    shares = topic_shares(fit, observed)
    if target.shape[0] != len(shares) or not target.counts.any():
        raise InputError("There must be held-out words, in a row for each document of counts.")
    term_probabilities = topics.T.copy()
    batch_size = max(MAX_BATCH_CELLS // len(topics), 1)
    log_likelihood = 0.0
    for start in range(0, len(target.counts), batch_size):
        batch = slice(start, start + batch_size)
        batch_shares = shares[target.documents[batch]]
        probabilities = np.einsum("nk,nk->n", batch_shares, term_probabilities[target.terms[batch]])
        log_likelihood += target.counts[batch] @ np.log(probabilities)
    return float(np.exp(-log_likelihood / target.counts.sum()))


def find_top_terms(topics: Array, words: int) -> np.ndarray:
    """Return the indices of each topic's `words` most probable terms."""
    require_count("words", words, MAX_TOP_WORDS)
    return np.argsort(-topics, axis=1, stable=True)[:, :words]


@preserve_float64
def coherence(fit: Fit, counts: CountData | CountMatrix, words: int = 10) -> np.ndarray:
    """Return each topic's mean normalised pointwise mutual information (NPMI).

    The mean is over the pairs of the topic's most probable terms. A pair has NPMI 1 if its terms
    always occur in the same documents, 0 if they occur independently, and -1 if never together.

    Parameters
    ----------
    fit : Fit
        A fit of `LDA`.
    counts : CountData, SciPy sparse matrix or array_like of shape (document, term)
        The documents in which co-occurrence is counted.
    words : int, default 10
        Number of terms of each topic, from 2 to 100.

    Returns
    -------
    numpy.ndarray of shape (topic,)

    Examples
    --------
    >>> import jax, numpy as np, vbjax as vb
    >>> jax.config.update("jax_enable_x64", True)
    >>> counts = np.array([[10, 0, 20, 0], [10, 0, 20, 0], [10, 0, 20, 0], [0, 20, 0, 10]])
    >>> fit = vb.fit(vb.LDA(2), vb.CountData(counts))
    >>> vb.coherence(fit, counts, words=2).round(2).tolist()
    [1.0, 1.0]
    """
    topics, data, _ = _read_inputs(fit, counts)
    require_count("words", words, MAX_TOP_WORDS, min_value=2)
    occurrences = (data.to_sparse_array() > 0).astype(float).tocsc()
    coherences = []
    for terms in find_top_terms(topics, words):
        joint = (occurrences[:, terms].T @ occurrences[:, terms]).toarray() / data.shape[0]
        independent = np.outer(joint.diagonal(), joint.diagonal())
        with np.errstate(divide="ignore", invalid="ignore"):
            npmi = np.log(independent) / np.log(joint) - 1
        npmi = np.select([joint == 0, joint == 1], [-1, 0], npmi)
        pair_npmi = npmi[np.triu_indices(len(terms), 1)]
        coherences.append(pair_npmi.sum() / max(len(pair_npmi), 1))
    return np.array(coherences)
