"""Containers for the data that models are fitted to.

The library distinguishes two masks. A NaN outcome is *missing*: the period exists, but is not
observed. A false entry of `valid` is *padding*: the fit equals the fit without it, whatever its
value. Padding lets samples of different sizes share one compiled program.
"""

from collections.abc import Iterator
from typing import Any, final

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from vbjax.backend.conversion import as_mask, as_numeric_array, as_required_array
from vbjax.backend.namespace import get_namespace, is_traced
from vbjax.errors import InputError
from vbjax.typing import Array, Panel, Paths, PeriodMask, Series, UnitMask
from vbjax.validation import Check, is_not_finite, require_count, require_flag, require_shape

MAX_HORIZON = 1000

PanelMask = Bool[Array, "time unit"]


def _require_matrix(name: str, values: Array, axes: str) -> None:
    if np.ndim(values) != 2 or 0 in np.shape(values):
        raise InputError(
            f"{name} has shape {np.shape(values)}; it must be a matrix of {axes}, with at least "
            "one of each. To fit a batch, use jax.vmap."
        )


def _check_finite_predictors(X: Paths, periods: PeriodMask) -> Check:
    return Check(
        is_not_finite(X) & periods[:, None],
        "The predictor {term} is missing or infinite at {time}. Impute it, or shorten the "
        "sample: only the outcome may be missing.",
        ("time", "term"),
    )


@final
class RegressionData(eqx.Module):
    """An outcome and its predictors, with periods in rows.

    Shapes and values are validated when a model is fitted, so the arrays may have leading batch
    axes for `jax.vmap`.

    Parameters
    ----------
    y : array_like of shape (time,)
        The outcome; NaN where it is missing.
    X : array_like of shape (time, term)
        The predictors, which must be finite. Include a column of ones for an intercept.
    valid : array_like of bool, shape (time,), optional
        False for rows that are padding. By default there is no padding.

    Examples
    --------
    >>> import numpy as np
    >>> import vbjax as vb
    >>> y = [1.2, np.nan, 0.7, 0.0]
    >>> data = vb.RegressionData(y, np.ones((4, 1)), valid=[True, True, True, False])
    >>> data.observed.tolist()
    [True, False, True, False]
    """

    y: Series
    X: Paths
    valid: PeriodMask | None

    def __init__(self, y: ArrayLike, X: ArrayLike, valid: ArrayLike | None = None) -> None:
        self.y = as_required_array(y, "y")
        self.X = as_required_array(X, "X")
        self.valid = as_mask(valid, "valid")

    @property
    def periods(self) -> PeriodMask:
        """Mask of the rows that are not padding."""
        return get_namespace(self).ones(len(self.y), bool) if self.valid is None else self.valid

    @property
    def observed(self) -> PeriodMask:
        """Mask of the rows that are neither padding nor missing."""
        return ~get_namespace(self.y).isnan(self.y) & self.periods

    def generate_checks(self) -> Iterator[Check]:
        """Raise on invalid shapes, and yield the checks on values."""
        _require_matrix("X", self.X, "periods by predictors")
        require_shape("y", self.y, self.X.shape[:1])
        require_shape("valid", self.valid, self.X.shape[:1])
        yield _check_finite_predictors(self.X, self.periods)
        yield Check(
            is_not_finite(self.y) & self.observed,
            "The outcome is infinite at {time}. Correct it, or set it to NaN to skip the period.",
            ("time",),
        )


def pair_with_horizon(data: RegressionData, horizon: int, average: bool) -> RegressionData:
    """Return the direct forecasting regression of y[t] on X[t - horizon].

    If `average`, the outcome is the mean of the last `horizon` values of y. Rows whose lags are
    outside the sample become padding.
    """
    max_horizon = max(1, min(MAX_HORIZON, len(data.y) - 2))
    require_count("horizon", horizon, max_horizon)
    rows = np.arange(len(data.y))
    lags = np.arange(horizon + 1)
    lagged_rows = np.maximum(rows[None] - lags[:, None], 0)
    y = data.y[lagged_rows[:-1]].mean(axis=0) if require_flag("average", average) else data.y
    valid = get_namespace(data).all(data.periods[lagged_rows], 0) & (rows >= horizon)
    return RegressionData(y, data.X[lagged_rows[-1]], valid)


@final
class SeriesData(eqx.Module):
    """Time series that are modelled jointly, with periods in rows.

    Parameters
    ----------
    Y : array_like of shape (time, series) or (time,)
        The endogenous series; NaN where a value is missing.
    X : array_like of shape (time, term), optional
        Exogenous predictors, which must be finite. Omit the intercept.
    valid : array_like of bool, shape (time,), optional
        False for rows that are padding. By default there is no padding.

    Examples
    --------
    A vector is a single series.

    >>> import vbjax as vb
    >>> vb.SeriesData([0.3, 0.5, 0.4]).Y.shape
    (3, 1)
    """

    Y: Float[Array, "time series"]
    X: Paths | None
    valid: PeriodMask | None

    def __init__(
        self, Y: ArrayLike, X: ArrayLike | None = None, valid: ArrayLike | None = None
    ) -> None:
        series = as_required_array(Y, "Y")
        self.Y = series[:, None] if series.ndim == 1 else series
        self.X = as_numeric_array(X, "X")
        self.valid = as_mask(valid, "valid")

    @property
    def periods(self) -> PeriodMask:
        """Mask of the rows that are not padding."""
        return get_namespace(self).ones(len(self.Y), bool) if self.valid is None else self.valid

    def generate_checks(self) -> Iterator[Check]:
        """Raise on invalid shapes, and yield the checks on values."""
        _require_matrix("Y", self.Y, "periods by series")
        require_shape("valid", self.valid, self.Y.shape[:1])
        if self.X is not None:
            _require_matrix("X", self.X, "periods by predictors")
            require_shape("X", self.X, (len(self.Y), self.X.shape[1]))
            yield _check_finite_predictors(self.X, self.periods)
        yield Check(
            (abs(self.Y) == np.inf) & self.periods[:, None],
            "The series {series} is infinite at {time}. Correct it, or set it to NaN.",
            ("time", "series"),
        )


def _count_treated_units_and_cohorts(treated: Any, valid: Any) -> tuple[int, int]:
    """Return the largest numbers of treated units and of adoption dates over a batch of panels.

    Both are at least 1, and are 1 if `treated` is traced or None.
    """
    if is_traced(treated) or np.ndim(treated) < 2 or not treated.size:
        return 1, 1
    is_treated = np.asarray(treated)
    if not is_traced(valid) and np.shape(valid) == is_treated.shape:
        valid_periods = np.any(valid, axis=-1, keepdims=True)
        valid_units = np.any(valid, axis=-2, keepdims=True)
        is_treated = is_treated & valid_periods & valid_units
    is_adoption = is_treated & (is_treated.cumsum(axis=-2) == 1)
    unit_count = int(is_adoption.any(axis=-2).sum(axis=-1).max())
    cohort_count = int(is_adoption.any(axis=-1).sum(axis=-1).max())
    return max(unit_count, 1), max(cohort_count, 1)


def _as_period_numbers(values: ArrayLike | None) -> Array | None:
    numbers = as_numeric_array(values, "period_numbers")
    return None if numbers is None else numbers.round().astype("int32")


@final
class PanelData(eqx.Module):
    """Outcomes of several units, with periods in rows and units in columns.

    Parameters
    ----------
    Y : array_like of shape (time, unit)
        The outcomes; NaN where one is missing.
    treated : array_like of bool, shape (time, unit), optional
        True where a unit is under treatment. Its later, false periods are its carry-over.
    valid : array_like of bool, shape (time, unit), optional
        A row or column that is false throughout is padding. Any other false cell is missing.
    X : array_like of shape (time, unit, covariate), optional
        Covariates, whose linear effect is removed from the outcome.
    traits : array_like of shape (time, unit, trait), optional
        The variables that a synthetic control's predictors average; NaN where one is missing.
    period_numbers : array_like of int, shape (time,), optional
        The increasing number of each row's period, if some periods have no row. `TVPControl` reads
        the gaps and the seasonal phase from it.
    donors : array_like of bool, shape (unit,), optional
        The units that may serve as controls until they are treated. By default all for
        `TVPControl`, and otherwise the never-treated ones. None true is an interrupted time series.
    unit_weights : array_like of shape (unit,) or (time, unit), optional
        The non-negative weight of each treated cell in the average effect. By default, equal.
    is_log : bool, default False
        Whether `Y` is a logarithm, so that adding a constant to it must not change any effect.
    most_treated : int, optional
        An upper bound on the number of treated units, which fixes the shapes of the outputs. By
        default it is counted from `treated` if that is concrete, and is 1 if it is traced.

    Examples
    --------
    Two of five units are treated from period 4 on.

    >>> import numpy as np
    >>> import vbjax as vb
    >>> Y = np.random.default_rng(0).normal(size=(6, 5))
    >>> treated = np.zeros((6, 5), bool)
    >>> treated[4:, :2] = True
    >>> vb.PanelData(Y, treated).most_treated
    2
    """

    Y: Panel
    # May be None. The models that read it reject None first, which a type checker cannot see.
    treated: PanelMask | Any
    valid: PanelMask | None
    X: Float[Array, "time unit covariate"] | None
    traits: Float[Array, "time unit trait"] | None
    period_numbers: Int[Array, " time"] | None
    donors: UnitMask | None
    unit_weights: Float[Array, "*time unit"] | None
    is_log: bool = eqx.field(static=True)
    most_treated: int = eqx.field(static=True)
    max_cohort_count: int = eqx.field(static=True)

    def __init__(
        self,
        Y: ArrayLike,
        treated: ArrayLike | None = None,
        valid: ArrayLike | None = None,
        *,
        X: ArrayLike | None = None,
        traits: ArrayLike | None = None,
        period_numbers: ArrayLike | None = None,
        donors: ArrayLike | None = None,
        unit_weights: ArrayLike | None = None,
        is_log: bool = False,
        most_treated: int | None = None,
    ) -> None:
        self.Y = as_required_array(Y, "Y")
        self.treated = as_mask(treated, "treated")
        self.valid = as_mask(valid, "valid")
        self.X = as_numeric_array(X, "X")
        self.traits = as_numeric_array(traits, "traits")
        self.period_numbers = _as_period_numbers(period_numbers)
        self.donors = as_mask(donors, "donors")
        self.unit_weights = as_numeric_array(unit_weights, "unit_weights")
        self.is_log = require_flag("is_log", is_log)
        if most_treated is None:
            counts = _count_treated_units_and_cohorts(self.treated, self.valid)
            self.most_treated, self.max_cohort_count = counts
        else:
            unit_count = self.Y.shape[-1] if self.Y.ndim else 1
            require_count("most_treated", most_treated, unit_count)
            self.most_treated = int(most_treated)
            self.max_cohort_count = int(most_treated)

    @property
    def valid_cells(self) -> PanelMask:
        """`valid`, or a mask of all cells if that is None."""
        return get_namespace(self).ones(self.Y.shape, bool) if self.valid is None else self.valid

    @property
    def periods(self) -> PeriodMask:
        """Mask of the rows that are not padding."""
        return self.valid_cells.any(axis=1)

    @property
    def units(self) -> UnitMask:
        """Mask of the columns that are not padding."""
        return self.valid_cells.any(axis=0)

    @property
    def observed(self) -> PanelMask:
        """Mask of the cells that are neither padding nor missing."""
        return ~get_namespace(self.Y).isnan(self.Y) & self.valid_cells

    def generate_checks(self) -> Iterator[Check]:
        """Raise on invalid shapes, and yield the checks on values."""
        _require_matrix("Y", self.Y, "periods by units")
        require_shape("treated", self.treated, self.Y.shape)
        require_shape("valid", self.valid, self.Y.shape)
        require_shape("period_numbers", self.period_numbers, self.Y.shape[:1])
        require_shape("donors", self.donors, self.Y.shape[1:])
        require_shape("unit_weights", self.unit_weights, self.Y.shape[1:], self.Y.shape)
        if self.period_numbers is not None:
            yield Check(
                (self.period_numbers[1:] <= self.period_numbers[:-1]).any(),
                "period_numbers must increase from each row to the next.",
            )
        for name, values in [("X", self.X), ("traits", self.traits)]:
            if values is not None:
                variable_count = values.shape[2] if values.ndim > 2 else 1
                require_shape(name, values, (*self.Y.shape, variable_count))
        if self.X is not None:
            yield Check(
                is_not_finite(self.X) & self.observed[:, :, None],
                "The covariate {covariate} of {unit} is missing or infinite at {time}. Impute it, "
                "or omit that covariate or that row.",
                ("time", "unit", "covariate"),
            )
        yield Check(
            is_not_finite(self.Y) & self.observed,
            "The outcome of {unit} is infinite at {time}. Correct it.",
            ("time", "unit"),
        )
