"""The slopes of a panel's outcome on its covariates."""

from jaxtyping import Bool, Float

from vbjax.backend import linalg
from vbjax.backend.control_flow import map_items
from vbjax.backend.namespace import get_namespace
from vbjax.causal.fixed_effects import fit_two_way_effects, remove_two_way_effects
from vbjax.causal.least_squares import solve_least_squares
from vbjax.causal.masked_statistics import has_variation
from vbjax.causal.treatment_assignment import CellMask
from vbjax.typing import Array, Panel
from vbjax.validation import Check

Covariates = Float[Array, "covariate time unit"]
Slopes = Float[Array, " covariate"]

# The scale of the two-way residuals in the pooled regression of `estimate_cce_slopes`.
TWO_WAY_SCALE = 1e-3


def estimate_pooled_slopes(Y: Panel, X: Covariates) -> Slopes:
    """Return the least-squares slopes of `Y` on `X` over all cells; none if `X` is empty."""
    if not len(X):
        return X[:, 0, 0]
    return solve_least_squares(X.reshape(len(X), -1).T, Y.reshape(-1, 1))[:, 0]


def estimate_cce_slopes(Y: Panel, X: Covariates, mask: CellMask) -> Slopes:
    """Return Pesaran's pooled common correlated effects (CCE) estimate on the cells in `mask`.

    Each unit has free loadings on the period effects of `Y` and `X`, so a covariate may be
    correlated with the outcome's factors. If the loadings absorb a covariate entirely, its slope
    is the two-way fixed-effects estimate.
    """
    if not len(X):
        return estimate_pooled_slopes(Y, X)
    xp = get_namespace(Y, X, mask)
    variables = xp.concatenate([Y[None], X])
    fitted, period_effects = fit_two_way_effects(variables, mask)
    two_way_residuals = xp.where(mask[None], variables - fitted, 0)
    factor_proxies = xp.concatenate([xp.ones_like(period_effects[:1]), period_effects]).T

    def remove_proxies(unit: tuple[Array, Array]) -> Array:
        residuals, observed = unit
        basis = xp.where(observed[:, None], factor_proxies, 0)
        return residuals - basis @ solve_least_squares(basis, residuals)

    units = (two_way_residuals.T, mask.T)
    cce_residuals = map_items(xp, remove_proxies, units, factor_proxies.size).T
    stacked = xp.concatenate([cce_residuals, TWO_WAY_SCALE * two_way_residuals], axis=1)
    return estimate_pooled_slopes(stacked[0], stacked[1:])


def find_shared_covariates(
    X: Covariates, mask: CellMask
) -> tuple[Bool[Array, " covariate"], Float[Array, "time covariate"]]:
    """Return which standardised covariates vary only over time, and their values or zeros."""
    xp = get_namespace(X, mask)
    counts = xp.maximum(mask.sum(axis=1, dtype=X.dtype), 1)
    means = xp.where(mask[None], X, 0).sum(axis=2) / counts[None]
    deviations = xp.where(mask[None], X - means[:, :, None], 0)
    is_equal = (abs(deviations) < xp.finfo(X.dtype).eps ** 0.5).all(axis=(1, 2))
    is_shared = is_equal & has_variation(means.T, mask.any(axis=1)[:, None])
    return is_shared, xp.where(is_shared[None], means.T, 0)


def check_covariate_rank(X: Covariates, mask: CellMask, sample_name: str) -> Check:
    """Require the standardised covariates to have full rank after the within transformation."""
    xp = get_namespace(X, mask)
    residuals = remove_two_way_effects(X, mask).reshape(len(X), -1)
    gram = residuals @ residuals.T / mask.sum(dtype=X.dtype)
    jitter = xp.finfo(X.dtype).eps ** 0.7
    factor = linalg.cholesky(gram + jitter * xp.eye(len(X), dtype=X.dtype))
    partial_variance = xp.diag(factor) ** 2
    return Check(
        partial_variance < 100 * jitter,
        f"Among {sample_name}, the covariate {{covariate}} is explained in full by unit effects, "
        "period effects and the preceding covariates, so its slope is not identified. Drop it.",
        ("covariate",),
    )
