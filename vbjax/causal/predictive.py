"""The predictive distribution of the counterfactuals, and the treatment effects that it implies."""

from collections.abc import Mapping
from typing import cast, final

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, PRNGKeyArray

from vbjax.backend import linalg
from vbjax.backend.control_flow import map_items
from vbjax.backend.indexing import tree_take
from vbjax.backend.namespace import get_namespace
from vbjax.causal.effect_presence import compute_presence_probability
from vbjax.posterior.marginals import CensoredStudentT, Marginal, Point, StudentT
from vbjax.posterior.outputs import AbstractJointDistribution
from vbjax.typing import Array, Flag, Panel, Scalar, UnitMask

TreatedPaths = Float[Array, "treated time"]

STUDENT_T_OUTPUTS = ("counterfactual", "cumulative", "att")


@final
class CounterfactualDistribution(AbstractJointDistribution):
    """A multivariate t for the treated units' untreated outcomes.

    A draw sums the paths in `errors` with standard normal loadings, which have `correlation`
    across units, and divides the sum by the root of one chi-square variate over `df`.

    Attributes
    ----------
    scale_to_sd_ratio
        The ratio of the t's scale to the standard deviation of `errors`.
    min_sd
        The standard deviation of the rounding error, which every output includes.
    Y
        The outcomes, finite in every cell. A donor's counterfactual is its outcome.
    minimum
        The lower bound of the counterfactual's quantiles and draws.
    evaluation
        The observed treated periods of each treated unit.
    effect_weights
        The weights of those cells in the average effect. They sum to one.
    """

    mean: TreatedPaths
    errors: Float[Array, "treated path time"]
    correlation: Float[Array, "treated treated"]
    df: Scalar
    scale_to_sd_ratio: Scalar
    min_sd: Scalar
    Y: Panel
    minimum: Scalar
    treated: UnitMask
    evaluation: Bool[Array, "treated time"]
    effect_weights: TreatedPaths
    placebo_errors: Float[Array, "cohort placebo time"] | None
    is_converged: Flag

    def has_converged(self) -> Flag:
        return self.is_converged

    def compute_standard_errors(self, marginals: Mapping[str, Marginal]) -> dict[str, Array]:
        return {
            name: self.compute_standard_error(cast(StudentT, marginals[name]))
            for name in STUDENT_T_OUTPUTS
        }

    def compute_standard_error(self, marginal: StudentT) -> Array:
        """Return the root mean square of the errors behind one of the Student t outputs.

        The sd of the t is larger, since it also allows for the estimation of that spread.
        """
        return marginal.scale / self.scale_to_sd_ratio

    def compute_marginals(self) -> dict[str, Marginal]:
        """Return the outputs `counterfactual`, `cumulative`, `att` and `presence`."""
        xp = get_namespace(self)
        cumulative_errors = (self.total_weights[:, None] * self.errors).cumsum(axis=2)
        cumulative_sd = self.compute_total_sd(cumulative_errors)
        period_sd = xp.sqrt((self.errors**2).sum(axis=1) + self.min_sd**2)
        sds = {
            "counterfactual": self._scatter_to_panel(period_sd, 0.0),
            "cumulative": cumulative_sd,
            "att": cumulative_sd[-1] / self.evaluation.sum(dtype=cumulative_sd.dtype),
        }
        standardized_effects = (self.outcomes - self.mean) / period_sd
        standardized_errors = self.errors / period_sd[:, None]
        presence = map_items(
            xp,
            lambda unit: compute_presence_probability(*unit),
            (standardized_effects, standardized_errors, self.evaluation),
            self.errors[0].size,
        )
        means = self._compute_outputs(self.mean)
        marginals = {name: self._make_student_t(means[name], sds[name]) for name in means}
        paths = marginals["counterfactual"]
        marginals["counterfactual"] = CensoredStudentT(
            paths.mean, paths.scale, self.df, self.minimum
        )
        return {**marginals, "presence": Point(self._scatter_to_panel(presence, 0.0))}

    def sample(self, key: PRNGKeyArray, draws: int) -> dict[str, Array]:
        normal_key, mixing_key = jax.random.split(key)
        dtype = self.mean.dtype
        loadings = jax.random.normal(normal_key, (draws, *self.errors.shape[:2]), dtype)
        mixing = jax.random.chisquare(mixing_key, self.df, (draws, 1, 1), dtype) / self.df
        correlation_factor = linalg.cholesky(self.correlation)
        errors = jnp.einsum("ik,dkr,irt->dit", correlation_factor, loadings, self.errors)
        paths = self.mean[None] + self.scale_to_sd_ratio * errors / jnp.sqrt(mixing)
        outputs = jax.vmap(self._compute_outputs)(paths)
        return outputs | {"counterfactual": jnp.maximum(outputs["counterfactual"], self.minimum)}

    @property
    def outcomes(self) -> TreatedPaths:
        """The treated units' outcomes."""
        treated_first = get_namespace(self).argsort(~self.treated, stable=True)
        return tree_take(self.Y.T, treated_first[: len(self.mean)])

    @property
    def total_weights(self) -> TreatedPaths:
        """The cells' weights in the cumulative effect, whose mean is one."""
        return self.effect_weights * self.evaluation.sum(dtype=self.mean.dtype)

    def _scatter_to_panel(self, paths: TreatedPaths, default: Panel | float) -> Panel:
        """Return a panel with `paths` in the treated units' columns and `default` elsewhere."""
        xp = get_namespace(self, paths)
        path_index = xp.clip(self.treated.cumsum() - 1, 0, len(paths) - 1)
        return xp.where(self.treated[None], tree_take(paths, path_index).T, default)

    def _make_student_t(self, mean: Array, sd: Array) -> StudentT:
        return StudentT(mean, self.scale_to_sd_ratio * sd, self.df)

    def compute_total_sd(
        self, errors: Float[Array, "treated path column"]
    ) -> Float[Array, " column"]:
        """Return the standard deviation of the sum of `errors` over the treated units."""
        xp = get_namespace(self)
        variance = (errors * xp.tensordot(self.correlation, errors, 1)).sum(axis=(0, 1))
        return xp.sqrt(variance + self.min_sd**2)

    def _compute_outputs(self, paths: TreatedPaths) -> dict[str, Array]:
        """Return the values of `STUDENT_T_OUTPUTS` when the counterfactuals are `paths`."""
        effects = self.total_weights * (self.outcomes - paths)
        cumulative = effects.sum(axis=0).cumsum()
        return {
            "counterfactual": self._scatter_to_panel(paths, self.Y),
            "cumulative": cumulative,
            "att": cumulative[-1] / self.evaluation.sum(dtype=paths.dtype),
        }
