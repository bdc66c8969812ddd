"""The standardised data of a time-varying regression."""

from typing import NamedTuple

from jaxtyping import Bool, Int

from vbjax.models.standardization import Scaling
from vbjax.typing import Array, Paths, PeriodMask, Series, TermVector

TermMask = Bool[Array, " term"]


class StandardizedRegression(NamedTuple):
    """The data and the known variances in standardised units, with finite masked entries.

    Attributes
    ----------
    observed, periods
        The rows with an outcome, and the rows that are not padding.
    is_first_period
        The first row that is not padding.
    previous_rows, last_row
        For each row, the index of the period before it or 0, and the index of the last period.
    terms
        The predictors that are not padding.
    exempt
        The predictors that are always included.
    known_state_variance
        Negative for each state variance that is estimated, or None if all are.
    known_variance
        The noise variance, or None if it is estimated.
    """

    y: Series
    X: Paths
    observed: PeriodMask
    periods: PeriodMask
    is_first_period: PeriodMask
    previous_rows: Int[Array, " time"]
    last_row: Int[Array, ""]
    terms: TermMask
    exempt: TermMask
    known_state_variance: TermVector | None
    known_variance: Series | None
    scaling: Scaling

    @property
    def is_later_period(self) -> PeriodMask:
        """A mask of the periods after the first."""
        return self.periods & ~self.is_first_period
