"""The quantities that stay fixed during a fit of `TVPRegression`, in standardised units."""

from typing import NamedTuple

from vbjax.models.regression.data import StandardizedRegression, TermMask
from vbjax.typing import Scalar


class TVPProblem(NamedTuple):
    """The standardised data and the hyperparameters.

    Attributes
    ----------
    selectable, switchable
        The predictors that may be off, and those whose regime may change within the sample.
    slab_variance
        The prior median of the slab variance.
    state_variance
        The prior mean of the pooled state variance, for one period.
    switch_count
        The prior number of switches and breaks of a selected predictor in the sample.
    volatility_step_variance
        The prior mean of the variance of the log volatility's steps.
    likelihood_power
        The exponent of the likelihood: 1 / `overlap`.
    spike_variance
        The prior mean of the spike variance.
    estimates_state_variance
        The predictors whose state variance is not known.
    log_jacobian
        The amount by which standardising `y` increases its log likelihood.
    """

    data: StandardizedRegression
    selectable: TermMask
    switchable: TermMask
    slab_variance: Scalar
    state_variance: Scalar
    switch_count: Scalar
    volatility_step_variance: Scalar
    likelihood_power: Scalar
    spike_variance: Scalar
    estimates_state_variance: TermMask
    log_jacobian: Scalar

    @property
    def is_intercept(self) -> TermMask:
        """A mask of the constant predictor, if there is one."""
        return self.data.scaling.intercept != 0
