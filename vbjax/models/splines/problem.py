"""The quantities that are fixed during a fit: the bases, the priors, and the data in chunks."""

import math
from typing import NamedTuple, final

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float

from vbjax.backend.buckets import resize_array, round_up_column_count, round_up_size
from vbjax.backend.devices import choose_by_device
from vbjax.backend.namespace import get_namespace, is_eager
from vbjax.models.splines.basis import (
    AdditiveBasis,
    SplineBasisCache,
    build_additive_basis,
    fill_unobserved_rows,
)
from vbjax.models.splines.data import SplineData
from vbjax.models.splines.families import AbstractFamily
from vbjax.models.splines.moments import compute_mean_and_sd
from vbjax.models.splines.prior import CoefficientPrior
from vbjax.models.splines.sparse_design import SparseDesign
from vbjax.typing import Array, Scalar

MIN_PADDED_ROWS = 256
MIN_PADDED_COLUMNS = 4
CPU_CHUNK_ROWS = 4096
ACCELERATOR_CHUNK_ROWS = 2**16
# The prior sd of a standardized linear coefficient, in the mean and in the dispersion.
UNPENALIZED_SDS = (100.0, 10.0)


class Chunk(NamedTuple):
    """Rows that are processed together. `linked_y` is the outcome on the scale of the link."""

    linked_y: Float[Array, "*chunk row"]
    observed: Bool[Array, "*chunk row"]
    design_matrices: tuple[SparseDesign, ...]


@final
class SplineProblem(eqx.Module):
    """The data in chunks, and the basis and prior of the mean and of the dispersion.

    `outcome_variance` is the sample variance of the outcome on the scale of the link.
    """

    chunks: Chunk
    outcome_variance: Scalar
    bases: tuple[AdditiveBasis, ...]
    priors: tuple[CoefficientPrior, ...]
    family: AbstractFamily = eqx.field(static=True)
    uses_laplace: bool = eqx.field(static=True)


def build_problem(
    data: SplineData,
    family: AbstractFamily,
    hyperprior: str,
    hyperparameters: tuple[Scalar, Scalar, Scalar],
    uses_laplace: bool,
) -> SplineProblem:
    """Standardize `data`. `hyperparameters` are the hyperprior's scale, shape and rate."""
    xp = get_namespace(data)
    observed = data.observed
    linked_y = family.apply_link(fill_unobserved_rows(data.y[:, None], observed)[:, 0])
    (outcome_mean,), (outcome_sd,) = compute_mean_and_sd(linked_y[:, None], observed)

    # A predictor on a log or logit scale has no units, so it is shifted but not scaled.
    one = xp.ones_like(outcome_sd)
    mean_scale = outcome_sd if family.has_identity_link else one
    dispersion_offset = 2 * xp.log(outcome_sd) - family.compute_log_variance_offset(outcome_mean)
    cache = SplineBasisCache(observed)
    mean_basis, mean_matrix = build_additive_basis(
        data.mean, observed, outcome_mean, mean_scale, cache
    )
    dispersion_basis, dispersion_matrix = build_additive_basis(
        data.variance, observed, dispersion_offset, one, cache
    )
    bases = mean_basis, dispersion_basis

    priors = []
    for basis, unpenalized_sd in zip(bases, UNPENALIZED_SDS, strict=True):
        blocks = tuple((block.start, block.stop) for block in basis.penalized_slices)
        priors.append(
            CoefficientPrior(hyperprior, blocks, basis.size, unpenalized_sd, *hyperparameters)
        )
    chunks = _split_into_chunks(
        Chunk(linked_y, observed, (mean_matrix, dispersion_matrix)), is_eager(xp)
    )
    return SplineProblem(chunks, outcome_sd**2, bases, tuple(priors), family, uses_laplace)


def _round_up_row_count(row_count: int) -> int:
    """Round up to one of a few sizes, so that most samples share a compiled program."""
    power_of_two = round_up_size(row_count, MIN_PADDED_ROWS)
    granularity = max(min(power_of_two, CPU_CHUNK_ROWS), power_of_two // 8)
    return math.ceil(row_count / granularity) * granularity


def _split_into_chunks(sample: Chunk, is_padded: bool) -> Chunk:
    """Split the rows into equal chunks, padded with unobserved copies of the last row.

    If `is_padded`, the rows and the dense columns are also padded to bucket sizes.
    """
    xp = get_namespace(sample)
    row_count = len(sample.observed)
    padded_count = _round_up_row_count(row_count) if is_padded else row_count
    max_chunk_size = choose_by_device(cpu=CPU_CHUNK_ROWS, accelerator=ACCELERATOR_CHUNK_ROWS)
    chunk_count = math.ceil(padded_count / max_chunk_size)
    chunk_size = math.ceil(padded_count / chunk_count)
    padding_count = chunk_count * chunk_size - row_count

    def split_rows(values: Array) -> Array:
        padding = xp.broadcast_to(values[-1:], (padding_count, *values.shape[1:]))
        return xp.concatenate([values, padding]).reshape(chunk_count, chunk_size, *values.shape[1:])

    def split_design_matrix(matrix: SparseDesign) -> SparseDesign:
        blocks = jax.tree.map(lambda values: split_rows(values.T).mT, matrix.blocks)
        dense = matrix.dense
        if is_padded and dense.shape[1] > 1:  # the intercept alone is the commonest design
            column_count = round_up_column_count(dense.shape[1], MIN_PADDED_COLUMNS)
            dense = resize_array(dense, ("column",), {"column": column_count})
        return SparseDesign(split_rows(dense), blocks)

    is_sample_row = np.arange(chunk_count * chunk_size).reshape(chunk_count, chunk_size) < row_count
    return Chunk(
        linked_y=split_rows(sample.linked_y),
        observed=split_rows(sample.observed) & is_sample_row,
        design_matrices=tuple(map(split_design_matrix, sample.design_matrices)),
    )
