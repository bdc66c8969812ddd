"""Bayesian regressions for a batch of hyperparameter draws, in units of the noise variance."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Float

from vbjax.backend import linalg
from vbjax.backend.control_flow import scan
from vbjax.backend.namespace import get_namespace
from vbjax.causal.tvp_control.config import CONFIG
from vbjax.typing import Array, Scalar

Rows = Float[Array, "draw _row _column"]
DrawsByColumn = Float[Array, "draw column"]


class Ridge(NamedTuple):
    """The regressions of every column of `rows` on all columns, with independent normal priors.

    A column whose `prior_sd` is zero is only a target. With X the rows, V the prior variances and
    C = I + X V X', the coefficients are V X' `residuals`.

    Attributes
    ----------
    residuals
        C^-1 X.
    retention
        One minus each column's weight on itself. Dividing a column's errors by it gives those of
        its regression on the other columns alone.
    sum_of_squares, log_determinant
        x' C^-1 x and log det C for each column x, with that column left out of C.
    predict
        Maps new rows to the fitted values of their columns.
    """

    rows: Rows
    prior_sd: DrawsByColumn
    residuals: Rows
    retention: DrawsByColumn
    sum_of_squares: DrawsByColumn
    log_determinant: DrawsByColumn
    predict: Callable[[Rows], Rows]


class SparseFit(NamedTuple):
    """The posterior of the coefficients, and the terms of the targets' marginal likelihoods."""

    mean: Float[Array, "draw column target"]
    covariance: Float[Array, "draw column column"]
    sum_of_squares: Float[Array, "draw target"]
    log_determinant: Float[Array, " draw"]


def sum_products(first: Rows, second: Rows) -> DrawsByColumn:
    """Return the inner product of each column of `first` with that of `second`."""
    return get_namespace(first, second).einsum("drc,drc->dc", first, second)


def _add_identity(matrices: Array) -> Array:
    """Add the identity, and the rounding error of the diagonal, which keeps the sum invertible."""
    xp, size = get_namespace(matrices), matrices.shape[1]
    diagonal = 1 + size * xp.finfo(matrices.dtype).eps * xp.diagonal(matrices, axis1=1, axis2=2)
    return matrices + xp.eye(size, dtype=matrices.dtype)[None] * diagonal[:, None]


def fit_ridge(rows: Rows, prior_sd: DrawsByColumn) -> Ridge:
    """Solve the regressions in the space of the rows or of the columns, whichever is smaller."""
    xp = get_namespace(rows, prior_sd)
    eps = xp.finfo(rows.dtype).eps
    sd = prior_sd[:, None]
    is_wide = rows.shape[1] <= rows.shape[2]
    if is_wide:
        weighted = (rows * sd**2).mT
        inverse, log_determinant = linalg.invert_with_log_determinant(
            _add_identity(rows @ weighted)
        )
        residuals = inverse @ rows
    else:
        products = sd.mT * (rows.mT @ rows)
        inverse, log_determinant = linalg.invert_with_log_determinant(_add_identity(products * sd))
        coefficients = sd.mT * (inverse @ products)
        residuals = rows - rows @ coefficients

    def predict(new_rows: Rows) -> Rows:
        return new_rows @ weighted @ residuals if is_wide else new_rows @ coefficients

    squares = sum_products(rows, residuals)
    retention = xp.maximum(1 - prior_sd**2 * squares, eps)
    log_determinants = log_determinant[:, None] + xp.log(retention)
    return Ridge(
        rows, prior_sd, residuals, retention, squares / retention, log_determinants, predict
    )


def fit_sparse_regression(
    gram: Float[Array, "draw column column"],
    products: Float[Array, "draw column target"],
    sum_of_squares: Float[Array, "draw target"],
    prior_sd: DrawsByColumn,
    target_shares: Float[Array, " target"],
    row_count: Scalar,
    df: Scalar,
) -> SparseFit:
    """Fit coefficients with Student t priors (`prior_sd`, `df`), from sufficient statistics.

    The targets share each coefficient's latent variance, whose variational factor is updated by
    MacKay's (1992) fixed-point rule. Its penalty is part of `log_determinant`.
    """
    xp = get_namespace(gram, products, prior_sd)
    floor = sum_of_squares * xp.finfo(gram.dtype).eps ** 0.5

    def step(carry: tuple[Array, SparseFit], _: Array) -> tuple[tuple[Array, SparseFit], None]:
        latent = carry[0]
        sd = (prior_sd * xp.sqrt(latent))[:, None]
        inverse, log_determinant = linalg.invert_with_log_determinant(
            _add_identity(sd.mT * gram * sd)
        )
        standardized = inverse @ (sd.mT * products)
        mean = sd.mT * standardized
        remaining = abs(sum_of_squares - sum_products(mean, products)) + floor
        usage = 1 - xp.diagonal(inverse, axis1=1, axis2=2)
        divergence = df * (xp.log(latent) + 1 / latent - 1)
        penalty = (divergence + 2 * CONFIG.sparse_cost * usage * latent / (latent + 1)).sum(axis=1)
        fit = SparseFit(mean, sd.mT * inverse * sd, remaining, log_determinant + penalty)
        squared_scores = row_count * (standardized**2 / remaining[:, None]) @ target_shares
        return ((df + latent * squared_scores) / (df + abs(usage)), fit), None

    placeholder = SparseFit(products, gram, sum_of_squares, prior_sd[:, 0])
    steps = xp.arange(CONFIG.sparse_steps + 1)
    (_, fit), _ = scan(xp, step, (xp.ones_like(prior_sd), placeholder), steps)
    return fit
