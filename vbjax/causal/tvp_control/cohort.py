"""The data from which the units with one adoption date are predicted."""

from typing import NamedTuple, Self

from jaxtyping import Bool, Float, Int

from vbjax.backend.indexing import find_indices
from vbjax.backend.namespace import get_namespace
from vbjax.causal.masked_statistics import make_equal_weights
from vbjax.causal.tvp_control.config import CONFIG
from vbjax.typing import Array, Flag, Panel, PeriodMask, Scalar, Series, UnitMask

NORMAL_KURTOSIS = 3.0

UnitValues = Float[Array, " unit"]


class Cohort(NamedTuple):
    """The treated units with one adoption date, which are its *members*, and their donors.

    Attributes
    ----------
    Y
        The outcomes, without spikes before treatment. Treated cells are zero.
    observed
        1 in the cells of `Y` that are observed, and 0 in those that are imputed.
    exposure
        The post-treatment periods that the average effect covers.
    members, member_mask
        The members' columns, padded, and the mask of those that are not padding.
    elapsed, age
        The periods since the previous row, and the fraction of the pre-treatment sample that
        follows each row.
    log_level
        The logarithm of each unit's recent magnitude, centred.
    variation
        1 for a donor or member that varies before treatment, and 0 for any other unit.
    difference_variance, kurtosis
        The variance of each unit's first differences. Their kurtosis is the median unit's, and at
        least a normal's.
    placebo_weights
        Each donor's weight as a placebo.
    shock_factors
        Each donor's variance after treatment relative to that before, over the median donor's.
    outlier_variance
        The variance that outliers and missing outcomes add to each unit's last level.
    regressors, regressor_sd, is_seasonal
        The Fourier terms and shared covariates, and the prior sds of their coefficients. Those
        with `is_seasonal` are relative to a hyperparameter.
    neighbors, similarity
        The donors that most resemble the members, and the prior scales of their sparse weights.
    """

    Y: Panel
    observed: Panel
    donors: UnitMask
    members: Int[Array, " member"]
    member_mask: Bool[Array, " member"]
    training: PeriodMask
    post_treatment: PeriodMask
    exposure: PeriodMask
    elapsed: Series
    age: Series
    log_level: UnitValues
    variation: UnitValues
    difference_variance: UnitValues
    kurtosis: Scalar
    placebo_weights: UnitValues
    shock_factors: UnitValues
    outlier_variance: UnitValues
    regressors: Float[Array, "time regressor"]
    regressor_sd: Float[Array, " regressor"]
    is_seasonal: Bool[Array, " regressor"]
    neighbors: Int[Array, " neighbor"]
    similarity: Float[Array, " neighbor"]

    @property
    def donor_shares(self) -> UnitValues:
        """The weights of the donors' robust mean."""
        precision = self.donors.astype(self.Y.dtype) / self.shock_factors
        return precision / get_namespace(precision).where(self.donors.any(), precision.sum(), 1)

    @property
    def unit_shares(self) -> UnitValues:
        """The weights of the mean over the donors and members that vary."""
        return self.variation / self.variation.sum()

    @property
    def equal_shares(self) -> UnitValues:
        """The weights of the mean over all donors and members."""
        return make_equal_weights(self.variation > 0, self.Y)

    @property
    def member_shares(self) -> Float[Array, " member"]:
        """The weights of the mean over the members."""
        return make_equal_weights(self.member_mask, self.Y)

    @property
    def innovation_count(self) -> Scalar:
        """The number of training rows after the first, which determines the level; at least 1."""
        return get_namespace(self.Y).maximum(self.training.sum(dtype=self.Y.dtype) - 1, 1)

    @property
    def has_innovations(self) -> Flag:
        """Whether there are two training rows. If not, each variance is the donors' later one."""
        return self.training.sum() > 1

    @property
    def kurtosis_ratio(self) -> Scalar:
        """The factor by which a Gaussian likelihood overstates the information about a variance."""
        return self.kurtosis / NORMAL_KURTOSIS

    @property
    def variance_noise(self) -> Scalar:
        """The sampling variance of a log variance, times the number of periods.

        It is the kurtosis less one, times a factor for that estimate's skewness in small samples.
        """
        return (self.kurtosis - 1) * self.kurtosis_ratio

    def drop_unused_regressors(self) -> Self:
        """Return the cohort without the regressors whose prior sd is zero, if it is concrete."""
        columns = find_indices(self.regressor_sd > 0)
        return self._replace(
            regressors=self.regressors[:, columns],
            regressor_sd=self.regressor_sd[columns],
            is_seasonal=self.is_seasonal[columns],
        )


def shrink_logarithms(values: Array, shares: UnitValues, sampling_variance: Scalar) -> Array:
    """Shrink `values` to their mean over the last axis, by empirical Bayes.

    Differences between units that sampling alone could explain, as in sparse counts, vanish.
    """
    tiny = get_namespace(values).finfo(values.dtype).eps ** 2
    mean = (values @ shares)[..., None]
    squared_variance = ((values - mean) ** 2 @ shares)[..., None] ** 2
    squared_noise = (CONFIG.shrinkage_strength * sampling_variance) ** 2 + tiny
    return mean + (values - mean) * squared_variance / (squared_variance + squared_noise)
