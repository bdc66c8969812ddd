"""A closed-form score for any set of units: the error of predicting its mean from the others.

If the units' changes are jointly normal with precision P, a set S given all other units has the
covariance P[S, S]^-1. One inverse therefore scores every set.
"""

import numpy as np
from jaxtyping import Float, Int

Sets = Int[np.ndarray, "set member"]

# Each step of the beam search scores at most this many sets. Below it the search is exhaustive.
MAX_SCORED_SETS = 200_000
# A change compares a block of periods with the two before it. The sample has at least this many.
MIN_BLOCK_COUNT = 12


def compute_precision(
    Y: Float[np.ndarray, "time unit"], duration: int
) -> Float[np.ndarray, "unit unit"]:
    """Return the regularised precision of the changes in the block means of complete outcomes."""
    length = int(np.clip(len(Y) // MIN_BLOCK_COUNT, 1, duration))
    totals = np.cumsum(np.pad(Y, ((1, 0), (0, 0))), axis=0)
    start, middle, stop = totals[: -3 * length], totals[2 * length : -length], totals[3 * length :]
    changes = (stop - middle - (middle - start) / 2) / length
    covariance = changes.T @ changes / len(changes)
    # The ridge is each unit's variance around the median unit, so it treats all sizes alike.
    ridge = ((changes - np.median(changes, axis=1, keepdims=True)) ** 2).mean(axis=0)
    floor = np.finfo(float).eps ** 0.5 * covariance.diagonal().mean() + np.finfo(float).tiny ** 0.5
    return np.linalg.inv(covariance + np.diag(ridge + floor))


def score_sets(precision: np.ndarray, sizes: np.ndarray, sets: Sets) -> Float[np.ndarray, " set"]:
    """Return the conditional standard deviation of each set's mean, weighted by `sizes`."""
    shares = sizes[sets] / sizes[sets].sum(axis=1, keepdims=True)
    blocks = precision[sets[:, :, None], sets[:, None]]
    return np.sqrt((shares * np.linalg.solve(blocks, shares[:, :, None])[:, :, 0]).sum(axis=1))


def search_sets(
    precision: np.ndarray, sizes: np.ndarray, candidates: np.ndarray, member_count: int
) -> tuple[Sets, Float[np.ndarray, " set"]]:
    """Return sets of `candidates` and their scores, best first, adding one member at a time."""
    units = np.flatnonzero(candidates)
    sets = np.zeros((1, 0), int)
    for size in range(1, member_count + 1):
        beam = sets[: max(MAX_SCORED_SETS // (len(units) * size), 1)]
        grown = np.column_stack([np.repeat(beam, len(units), axis=0), np.tile(units, len(beam))])
        grown = np.sort(grown, axis=1)
        sets = np.unique(grown[np.diff(grown, axis=1).all(axis=1)], axis=0)
        scores = score_sets(precision, sizes, sets)
        order = np.argsort(scores, stable=True)
        sets, scores = sets[order], scores[order]
    return sets, scores
