"""The joint posterior of the coefficient paths: marginals, draws and the forecast state."""

from typing import ClassVar, NamedTuple, final

from jaxtyping import PRNGKeyArray

from vbjax.backend.control_flow import cond
from vbjax.backend.namespace import get_namespace
from vbjax.backend.programs import compile_if_traced
from vbjax.backend.random import draw_normals
from vbjax.errors import InputError
from vbjax.models.regression.collinear_groups import CollinearGroups, PathDraws
from vbjax.models.regression.forecast_state import ForecastDynamics, ForecastState
from vbjax.models.standardization import Scaling
from vbjax.posterior.fit import Fit
from vbjax.posterior.marginals import Normal
from vbjax.posterior.outputs import AbstractJointDistribution
from vbjax.statespace.smoother.kalman import KalmanFactorization
from vbjax.statespace.smoother.moments import (
    Factorization,
    choose_form,
    factorize_covariance,
    get_normals_shape,
    sample_coefficient_paths,
)
from vbjax.statespace.smoother.system import RegressionSystem
from vbjax.typing import Array, Paths, Scalar


class PathAdjustment(NamedTuple):
    """The map from a smoothed path b to `offset + multiplier * b + extra_sd * u`.

    Each predictor has one standard normal u, the same in every period. The paths are then
    reassigned within `groups`. `last_row` is the index of the last period, stored as a float.
    """

    offset: Paths
    multiplier: Paths
    extra_sd: Paths
    groups: CollinearGroups
    last_row: Scalar


@final
class CoefficientPaths(AbstractJointDistribution):
    """The smoothing distribution of a standardised `system`, reported in the data's units."""

    system: RegressionSystem
    scaling: Scaling
    dynamics: ForecastDynamics
    adjustment: PathAdjustment | None = None

    samples_in_numpy: ClassVar[bool] = True

    def compute_marginal(self, mean: Paths, variance: Paths) -> Normal:
        """Return the marginals in the data's units, given standardised moments.

        `mean` and `variance` are the moments before reassignment within collinear groups.
        """
        xp = get_namespace(self.system)
        scaling = self.scaling
        adjustment = self.adjustment
        intercept_loadings = scaling.intercept_loadings[None]
        extra_variance: Array | float = 0.0
        if adjustment is not None:
            groups = adjustment.groups
            original_loadings, assignment_variance = groups.decompose_combination(
                scaling.intercept_loadings, mean
            )
            extra_variance = assignment_variance + adjustment.extra_sd**2 @ original_loadings**2
            intercept_loadings = original_loadings[None] * adjustment.multiplier
            variance = groups.transform_variance(mean, variance)
            mean = groups.transform_mean(mean)
        variance = variance * scaling.coefficient_scale[None] ** 2

        def replace_intercept_variance() -> Paths:
            loadings = xp.broadcast_to(intercept_loadings, mean.shape)
            smoothed_variance = factorize_covariance(self.system).compute_combination_variance(
                loadings
            )
            intercept_variance = extra_variance + xp.maximum(smoothed_variance, 0)
            return xp.where(scaling.intercept[None] != 0, intercept_variance[:, None], variance)

        is_centred = (scaling.x_centre != 0).any()
        return Normal(
            scaling.unstandardize_coefficients(mean),
            cond(is_centred, replace_intercept_variance, lambda: variance),
        )

    def sample(self, key: PRNGKeyArray, draws: int) -> dict[str, Array]:
        return {"coef": self.draw_paths(factorize_covariance(self.system), key, draws)}

    def draw_paths(self, factorization: Factorization, key: PRNGKeyArray, draws: int) -> PathDraws:
        """Return draws in the data's units, given the `factorization` of `system`."""
        row_count, *row_shape = get_normals_shape(self.system, draws)
        normals = draw_normals(key, (2 + row_count, *row_shape), self.system.X.dtype)
        extra_normals, group_normals = normals[:2, :, None, 1:]
        paths = sample_coefficient_paths(factorization, normals[2:])
        adjustment = self.adjustment
        if adjustment is not None:
            paths = adjustment.offset[None] + adjustment.multiplier[None] * paths
            paths += adjustment.extra_sd[None] * extra_normals
            paths = adjustment.groups.draw_reassignment(group_normals, paths)
        return self.scaling.unstandardize_coefficients(paths)

    @compile_if_traced()
    def compute_forecast_state(self) -> ForecastState:
        """Return the posterior of the last period's coefficients, from which forecasts start."""
        period_count, term_count = self.system.X.shape
        choose_form(period_count, term_count, "state")  # raises if the covariance is too large
        xp = get_namespace(self.system)
        filtered = KalmanFactorization(self.system)
        mean = filtered.compute_final_mean()
        covariance = filtered.final_covariance
        adjustment = self.adjustment
        if adjustment is not None:
            row = adjustment.last_row.astype(int)
            multiplier = adjustment.multiplier[row]
            mean = adjustment.offset[row] + multiplier * mean
            covariance = xp.outer(multiplier, multiplier) * covariance
            covariance += xp.diag(adjustment.extra_sd[row] ** 2)
            covariance = adjustment.groups.transform_covariance(mean, covariance)
            mean = adjustment.groups.transform_mean(mean)
        return ForecastState(mean, covariance, self.dynamics, self.scaling)


def get_forecast_state(fit: Fit) -> ForecastState:
    """Return the forecast state of a regression's `fit`, or raise if it cannot forecast."""
    if not isinstance(fit.posterior.joint, CoefficientPaths):
        raise InputError(
            "Only a time-varying regression or VAR, fitted by VB, can forecast; got a fit of "
            f"{type(fit.model).__name__}. To extrapolate a trend or a sampler's coefficients, "
            "add later rows whose outcome is missing."
        )
    return fit.posterior.joint.compute_forecast_state()
