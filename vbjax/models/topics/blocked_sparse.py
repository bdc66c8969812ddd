"""Sparse counts in a blocked layout, in which a pass over them gathers rows and sums dense blocks.

Every method allocates a count to the topics in proportion to a document's weights times a term's.
The nonzero entries of each row are split into blocks of equal length. The layout is built twice:
with documents as rows, and with terms as rows.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from vbjax.backend.buckets import round_up_size
from vbjax.backend.indexing import add_at, set_at
from vbjax.backend.namespace import get_namespace, is_eager
from vbjax.backend.random import hash_uint32
from vbjax.models.topics.data import CountData
from vbjax.typing import Array, Scalar

BLOCK_SIZE = 8  # entries
CHUNK_SIZE = 1024  # blocks; a chunk stays in the CPU cache
HASH_ROUNDS = 2

RowsByTopic = Float[Array, "row topic"]
Indices = Int[Array, " entry"]


class BlockedCounts(NamedTuple):
    """Each block's row, and its counts with their columns. The unused chunks are empty."""

    rows: Int[Array, "chunk block"]
    columns: Int[Array, "chunk block slot"]
    counts: Float[Array, "chunk block slot"]
    used_chunk_count: Int[Array, ""]


class Allocation(NamedTuple):
    """By row and topic, the sums of count x responsibility and of count x responsibility^2.

    `log_density` sums count x the log of the responsibilities' normalising constant.
    """

    counts: RowsByTopic
    squares: RowsByTopic
    log_density: Scalar


def get_padded_size(size: int, min_size: int = 256) -> int:
    """Round `size` up, so that corpora of similar sizes share a compiled program."""
    return round_up_size(size, min_size, sizes_per_doubling=2 if size > 4096 else 1)


def _sum_by_index(indices: Indices, values: Array, size: int) -> Array:
    """Return the sum of `values` at each index, in their dtype, so that hashes wrap around."""
    zeros = get_namespace(indices, values).zeros(size, values.dtype)
    totals: Array = add_at(zeros, indices, values)
    return totals


def compute_canonical_ranks(data: CountData) -> tuple[Array, Array]:
    """Return ranks of the documents and of the terms that depend only on the counts.

    Each is ranked by a hash of its counts and of its neighbours' hashes. Empty ones come last.
    """
    xp = get_namespace(data)
    document_count, term_count = data.shape
    counts = data.counts.astype(np.uint32)
    is_nonzero = (counts > 0).astype(np.uint32)
    count_hashes = hash_uint32(counts)

    def hash_rows(rows: Indices, columns: Indices, column_hashes: Array, size: int) -> Array:
        entry_hashes = hash_uint32(count_hashes + xp.asarray(column_hashes)[columns])
        return _sum_by_index(rows, is_nonzero * entry_hashes, size)

    def rank_hashes(hashes: Array) -> Array:
        return xp.argsort(xp.argsort(~hashes, stable=True))

    term_hashes = xp.zeros(term_count, np.uint32)
    document_hashes = hash_rows(data.documents, data.terms, term_hashes, document_count)
    for _ in range(HASH_ROUNDS):
        term_hashes = hash_rows(data.terms, data.documents, document_hashes, term_count)
        document_hashes = hash_rows(data.documents, data.terms, term_hashes, document_count)
    return rank_hashes(document_hashes), rank_hashes(term_hashes)


def build_blocks(rows: Indices, columns: Indices, counts: Array, row_count: int) -> BlockedCounts:
    """Return the blocked layout of a matrix's entries, which may be in any order."""
    xp = get_namespace(rows, columns, counts)
    rows = xp.where(counts > 0, rows, row_count).astype(np.int32)  # zeros go to an extra last row
    if is_eager(xp):
        order = xp.argsort(rows.astype(np.int64) << 32 | columns)
    else:
        order = xp.lexsort((columns, rows))
    rows, columns, counts = (xp.asarray(values)[order] for values in (rows, columns, counts))
    row_lengths = _sum_by_index(rows, xp.ones_like(rows), row_count + 1)
    block_counts = -(-row_lengths // BLOCK_SIZE)
    row_padding = block_counts * BLOCK_SIZE - row_lengths
    preceding_padding = row_padding.cumsum(dtype=np.int32) - row_padding
    slots = xp.arange(len(rows), dtype=np.int32) + preceding_padding[rows]
    if is_eager(xp):
        chunk_count = get_padded_size(-(-int(block_counts.sum()) // CHUNK_SIZE), min_size=32)
    else:
        max_block_count = len(rows) // BLOCK_SIZE + row_count + 1
        chunk_count = -(-max_block_count // CHUNK_SIZE)

    def scatter_to_slots(values: Array, dtype: DTypeLike) -> Array:
        zeros = xp.zeros(chunk_count * CHUNK_SIZE * BLOCK_SIZE, dtype)
        return set_at(zeros, slots, values.astype(dtype)).reshape(-1, CHUNK_SIZE, BLOCK_SIZE)

    return BlockedCounts(
        rows=scatter_to_slots(xp.minimum(rows, row_count - 1), np.int32)[:, :, 0].copy(),
        columns=scatter_to_slots(columns, np.int32),
        counts=scatter_to_slots(counts, np.float32),
        used_chunk_count=(-(-block_counts[:-1].sum() // CHUNK_SIZE)).astype(np.int32),
    )


def allocate_counts(
    blocks: BlockedCounts, row_weights: RowsByTopic, column_weights: Float[Array, "column topic"]
) -> Allocation:
    """Allocate each count to the topics in proportion to its row's and its column's weights."""
    row_weights = jnp.asarray(row_weights)
    column_weights = jnp.asarray(column_weights)

    def add_chunk(chunk: Array, totals: Allocation) -> Allocation:
        rows = jnp.asarray(blocks.rows)[chunk]
        columns = jnp.asarray(blocks.columns)[chunk]
        counts = jnp.asarray(blocks.counts)[chunk].astype(row_weights.dtype)
        block_weights = row_weights.at[rows].get(mode="promise_in_bounds")
        slot_weights = column_weights.at[columns].get(mode="promise_in_bounds")
        density = jnp.einsum("bk,bsk->bs", block_weights, slot_weights, precision="highest")
        linear_factor = counts / density
        square_factor = counts / density**2
        slots = range(BLOCK_SIZE)  # unrolled, each of these sums fuses into one loop
        linear = sum(linear_factor[:, slot, None] * slot_weights[:, slot] for slot in slots)
        square = sum(square_factor[:, slot, None] * slot_weights[:, slot] ** 2 for slot in slots)
        return Allocation(
            totals.counts.at[rows].add(linear, mode="promise_in_bounds"),
            totals.squares.at[rows].add(square, mode="promise_in_bounds"),
            totals.log_density + (counts * jnp.log(density)).sum(),
        )

    zeros = jnp.zeros_like(row_weights)
    totals = Allocation(zeros, zeros, jnp.zeros((), zeros.dtype))
    totals = lax.fori_loop(np.int32(0), blocks.used_chunk_count, add_chunk, totals)
    return Allocation(
        row_weights * totals.counts, row_weights**2 * totals.squares, totals.log_density
    )
