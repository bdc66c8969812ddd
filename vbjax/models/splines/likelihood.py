"""The expected log likelihood under the variational factors, and its quadratic approximations.

The derivatives of the expected log likelihood with respect to the mean and the variance of a
predictor at each row define a quadratic *site* in that predictor's coefficients.

Only the three passes over the rows are compiled. Their programs depend on the layout of one design
matrix, so the predictors and the stages of a fit share them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from vbjax.backend.control_flow import cond
from vbjax.backend.conversion import copy_to_host
from vbjax.backend.namespace import get_namespace, is_eager
from vbjax.backend.programs import compile_with_cache
from vbjax.models.splines.arrowhead import Vector
from vbjax.models.splines.data import DISPERSION, MEAN
from vbjax.models.splines.families import AbstractFamily
from vbjax.models.splines.moments import Moments, RowValues
from vbjax.models.splines.prior import GaussianFactor, Site
from vbjax.models.splines.problem import SplineProblem
from vbjax.models.splines.sparse_design import CellTables, SparseDesign
from vbjax.typing import Array, Flag, Scalar

# The moments of the logarithm of a chi-squared variable with one degree of freedom.
LOG_CHI_SQUARED_MEAN = -1.2704
LOG_CHI_SQUARED_VARIANCE = math.pi**2 / 2

Factors = tuple[GaussianFactor, GaussianFactor]


class Outcome(NamedTuple):
    """The outcome in chunks, its sample variance, and each predictor's offset and scale."""

    linked_y: Array
    observed: Array
    variance: Scalar
    units: tuple[tuple[Scalar, Scalar], ...]


def compute_variance_floor_term(outcome_variance: Scalar, dispersion: Moments) -> RowValues:
    """Return the contribution of rounding error in the outcome to each expected log density.

    Without it, a run of equal outcomes would drive the variance to zero and the ELBO to infinity.
    """
    min_variance = jnp.finfo(outcome_variance.dtype).eps ** 0.6 * outcome_variance
    return -min_variance * jnp.exp(dispersion.variance / 2 - dispersion.mean) / 2


def _unstandardize_moments(outcome: Outcome, moments: list[Moments]) -> list[Moments]:
    return [
        Moments(offset + scale * mean, scale**2 * variance)
        for (offset, scale), (mean, variance) in zip(outcome.units, moments, strict=True)
    ]


def _compute_expected_log_likelihood(
    moments: list[Moments], chunk: Outcome, family: AbstractFamily
) -> Scalar:
    """Return the sum over `chunk`, given the `moments` of both standardized predictors."""
    location, dispersion = _unstandardize_moments(chunk, moments)
    terms = family.compute_expected_log_density(chunk.linked_y, location, dispersion)
    terms += compute_variance_floor_term(chunk.variance, dispersion)
    return jnp.where(chunk.observed, terms, 0).sum()


def _compute_pilot_objective(
    moments: list[Moments], chunk: Outcome, family: AbstractFamily
) -> Scalar:
    """Return the Gaussian log likelihood of a regression of the log squared residuals.

    It initializes the dispersion, which would need many more Newton steps from a constant.
    """
    location, dispersion = _unstandardize_moments(chunk, moments)
    squared_residuals = (chunk.linked_y - location.mean) ** 2 + location.variance
    log_variance = jnp.log(squared_residuals) - LOG_CHI_SQUARED_MEAN
    target = log_variance - family.compute_log_variance_offset(location.mean)
    squared_errors = (target - dispersion.mean) ** 2 + dispersion.variance
    return jnp.where(chunk.observed, -squared_errors / (2 * LOG_CHI_SQUARED_VARIANCE), 0).sum()


@compile_with_cache()
def _compute_row_moments(matrices: SparseDesign, tables: CellTables) -> Moments:
    return lax.map(lambda matrix: matrix.compute_moments(tables), matrices)


def compute_predictor_moments(problem: SplineProblem, factor: GaussianFactor, part: int) -> Moments:
    """Return the moments of the standardized predictor `part` at every row, in chunks."""
    matrices = problem.chunks.design_matrices[part]
    tables = problem.bases[part].layout.tabulate_gaussian(factor.mean, factor.covariance)
    return _compute_row_moments(matrices, tables.resize_dense(matrices.dense.shape[-1]))


@compile_with_cache("family")
def _differentiate_rows(
    family: AbstractFamily, outcome: Outcome, moments: list[Moments], use_pilot: Flag | None
) -> tuple[Scalar, list[Moments]]:
    def differentiate_chunk(
        inputs: tuple[Array, Array, list[Moments]],
    ) -> tuple[Scalar, list[Moments]]:
        linked_y, observed, moments = inputs
        chunk = outcome._replace(linked_y=linked_y, observed=observed)

        def differentiate(objective: Callable[..., Scalar]) -> Callable[[], Any]:
            return lambda: jax.value_and_grad(objective)(moments, chunk, family)

        return cond(
            use_pilot,
            differentiate(_compute_pilot_objective),
            differentiate(_compute_expected_log_likelihood),
        )

    values, gradients = lax.map(differentiate_chunk, (outcome.linked_y, outcome.observed, moments))
    return values.sum(), gradients


def differentiate_likelihood(
    problem: SplineProblem, moments: list[Moments], use_pilot: Flag | None = None
) -> tuple[Scalar, list[Moments]]:
    """Return the expected log likelihood and its gradient in `moments`, or those of the pilot.

    A traced call with `use_pilot` None does not compile the pilot.
    """
    units = tuple((basis.offset, basis.scale) for basis in problem.bases)
    chunks = problem.chunks
    outcome = Outcome(chunks.linked_y, chunks.observed, problem.outcome_variance, units)
    if is_eager(get_namespace(outcome, moments)):
        use_pilot = np.bool_(use_pilot)
    value, gradients = _differentiate_rows(problem.family, outcome, moments, use_pilot)
    return copy_to_host(value), gradients


@compile_with_cache()
def _accumulate_cross_products(
    matrices: SparseDesign, gradient: Moments, zeros: CellTables
) -> CellTables:
    def add_chunk(
        sums: CellTables, inputs: tuple[SparseDesign, Moments]
    ) -> tuple[CellTables, None]:
        matrix, gradient = inputs
        return matrix.accumulate_cross_products(sums, gradient.mean, -2 * gradient.variance), None

    return lax.scan(add_chunk, zeros, (matrices, gradient))[0]


def compute_site(problem: SplineProblem, center: Vector, part: int, gradient: Moments) -> Site:
    """Return the site of predictor `part`, given an objective's `gradient` in its row moments."""
    layout = problem.bases[part].layout
    matrices = problem.chunks.design_matrices[part]
    zeros = layout.make_zero_tables(center.dtype).resize_dense(matrices.dense.shape[-1])
    sums = copy_to_host(_accumulate_cross_products(matrices, gradient, zeros))
    return Site(center, *layout.assemble_cross_products(sums.resize_dense(layout.dense_size)))


def compute_likelihood_and_site(
    problem: SplineProblem, factors: Factors, part: int, use_pilot: Flag | None = None
) -> tuple[Scalar, Site]:
    """Return the expected log likelihood and the site of predictor `part`.

    If `use_pilot` is true, both come from the pilot objective.
    """
    moments = [compute_predictor_moments(problem, factors[i], i) for i in (MEAN, DISPERSION)]
    log_likelihood, gradients = differentiate_likelihood(problem, moments, use_pilot)
    if part == DISPERSION and problem.uses_laplace:
        # The Laplace update takes the derivatives at the mode, with a negligible variance.
        mean = moments[DISPERSION].mean
        xp = get_namespace(mean)
        mode = Moments(mean, xp.full(mean.shape, xp.finfo(mean.dtype).eps ** 0.5, mean.dtype))
        _, gradients = differentiate_likelihood(problem, [moments[MEAN], mode], use_pilot)
    return log_likelihood, compute_site(problem, factors[part].mean, part, gradients[part])
