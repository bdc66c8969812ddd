"""Forecasts from a formula: in closed form for known predictors, and otherwise simulated."""

from typing import NamedTuple, cast

import jax
import numpy as np
import pandas as pd
from scipy.special import logsumexp

from vbjax.backend.conversion import to_numpy
from vbjax.backend.keys import to_threefry_key
from vbjax.backend.random import derive_key
from vbjax.dataframe.formulas.expressions import Columns, find_missing
from vbjax.dataframe.formulas.time_series import SeriesDesign
from vbjax.dataframe.formulas.variables import read_like
from vbjax.dataframe.input.series import TimeSeries, read_future
from vbjax.dataframe.result import summarize_marginal
from vbjax.errors import InputError
from vbjax.models.regression.coefficient_paths import get_forecast_state
from vbjax.models.regression.forecast_state import (
    MAX_FORECAST_PERIODS,
    ForecastState,
    draw_antithetic_normal,
    draw_mixing_sds,
)
from vbjax.posterior.fit import Fit
from vbjax.posterior.marginals import Empirical, Marginal
from vbjax.typing import Array

DRAW_COUNT = 4000


class RegressionForecast(NamedTuple):
    """Forecasts of each of `times`, of which those at `positions` were requested.

    `simulated` replaces `exact` where it is not NaN.
    """

    times: pd.Index
    positions: np.ndarray
    exact: Marginal
    simulated: Marginal | None = None
    log_score: np.ndarray | None = None

    def build_table(self, level: float) -> pd.DataFrame:
        """Return the table of `Result.forecast`."""
        table = pd.DataFrame(summarize_marginal(self.exact, level))
        if self.simulated is not None:
            table.update(pd.DataFrame(summarize_marginal(self.simulated, level)))
        table.insert(0, "time", self.times)
        if self.log_score is not None:
            table["log_score"] = self.log_score
        return table.iloc[self.positions].reset_index(drop=True)


def forecast_regression(fit: Fit, design: SeriesDesign, future: object) -> RegressionForecast:
    """Forecast a regression in the periods of `future`."""
    state = get_forecast_state(fit)
    if design.last_predictors is not None:
        return _forecast_direct(state, design, design.last_predictors, future)
    series = read_future(future, design.time_index, MAX_FORECAST_PERIODS)
    is_recursive = any(name in design.outcome_columns for name, _ in design.right.references)
    # A recursion passes through every period, whether or not it was requested.
    required_periods = np.arange(len(series.time_index)) if is_recursive else series.positions
    columns, X = encode_future(design, series, required_periods)
    is_known = np.isfinite(X).all(axis=1)
    exact = to_numpy(state.predict(np.where(is_known[:, None], X, 0)))

    outcome = design.outcome_columns[0]
    is_untransformed = design.formula.left[0].label == str(outcome)
    is_scored = is_untransformed and outcome in series.table
    actual = np.full(len(X), np.nan)
    scores = np.full(len(X), np.nan)
    if is_scored:
        actual = series.expand(series.table.read_numbers([outcome], series.describe_row)[:, 0])
        scores = np.asarray(exact.log_density(actual))
    simulated = None
    if not is_known[required_periods].all():
        if not is_untransformed:
            raise InputError(
                f"Lags of {design.outcome_columns} cannot be recovered from forecasts of "
                f"{design.outcome!r}. Put the transformed outcome in a column of its own, and lag "
                "that."
            )
        paths, simulated_scores = _simulate_paths(state, design, columns, actual)
        simulated = Empirical.from_draws(cast(Array, np.where(is_known, np.nan, paths)))
        scores = np.where(is_known, scores, simulated_scores)
    times = series.time_index.values
    return RegressionForecast(
        times, series.positions, exact, simulated, scores if is_scored else None
    )


def _forecast_direct(
    state: ForecastState, design: SeriesDesign, predictors: np.ndarray, future: object
) -> RegressionForecast:
    """Return the single forecast of a direct regression, from the last row's `predictors`."""
    if future is not None:
        raise InputError(
            f"A direct regression forecasts {design.target}, from the sample's last row. Call "
            "forecast() with no future."
        )
    if not np.isfinite(predictors).all():
        raise InputError(
            "The forecast starts from the last row, and needs "
            f"{design.terms[np.isfinite(predictors).argmin()]!r} there. Fill it in, or end the "
            "sample earlier."
        )
    X = np.tile(predictors, (design.horizon, 1))
    at_horizon = jax.tree.map(lambda values: values[-1:], to_numpy(state.predict(X)))
    return RegressionForecast(pd.Index([design.horizon]), np.arange(1), at_horizon)


def encode_future(
    design: SeriesDesign, future: TimeSeries, required_periods: np.ndarray
) -> tuple[Columns, np.ndarray]:
    """Return the predictors' columns, led by the periods that supply lags, and the future's X.

    X is NaN where it depends on future outcomes. Any other value that one of `required_periods`
    lacks is an error.
    """
    encoder = design.right
    lag_count = encoder.max_lag
    names = list(dict.fromkeys(name for name, _ in encoder.references))
    exogenous_names = [name for name in names if name not in design.outcome_columns]
    given_names = [name for name in exogenous_names if name in future.table]
    given = read_like(future.table, design.columns, given_names, future.describe_row)
    recent_rows = np.arange(len(design.X) - lag_count, len(design.X))
    rows = np.append(recent_rows, np.full(len(future.time_index), -1))
    columns = {}
    for name in names:
        values = pd.api.extensions.take(design.columns[name], rows, allow_fill=True)
        if name in given:
            values = _concatenate_column(values[:lag_count], future.expand(given[name]))
        columns[name] = values

    X = encoder.encode(columns, len(rows))[lag_count:]
    periods = required_periods[~np.isfinite(X[required_periods]).all(axis=1)]
    is_explained = np.zeros(len(periods), bool)
    for name, lag in encoder.references:
        sources = periods - lag  # negative in the sample
        is_simulated = (sources >= 0) & (name in design.outcome_columns)
        is_explained |= is_simulated
        missing = sources[find_missing(columns[name])[sources + lag_count] & ~is_simulated]
        if len(missing) and missing[-1] >= 0 and name not in given:
            absent = [column for column in exogenous_names if column not in given]
            raise InputError(
                f"The forecast needs future values of {absent}. Add them to its table."
            )
        if len(missing):
            time_index = future.time_index if missing[0] >= 0 else design.time_index
            time = time_index.format(missing[0])
            raise InputError(
                f"Column {name!r} is missing or infinite at {time}. The forecast needs it."
            )
    if not is_explained.all():
        period = int(periods[is_explained.argmin()])
        raise InputError(
            f"{encoder.names[np.isfinite(X[period]).argmin()]!r} is not finite at "
            f"{future.time_index.format(period)} of the future. Correct the value."
        )
    return columns, X


def _concatenate_column(
    recent: np.ndarray | pd.Categorical, future: np.ndarray | pd.Categorical
) -> np.ndarray | pd.Categorical:
    """Join two parts of a column. The categories of `future` begin with those of `recent`."""
    if isinstance(recent, pd.Categorical) and isinstance(future, pd.Categorical):
        return pd.Categorical.from_codes(np.append(recent.codes, future.codes), dtype=future.dtype)
    return np.append(recent, future)


def _simulate_paths(
    state: ForecastState, design: SeriesDesign, columns: Columns, actual: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Simulate the outcome recursively, and return its paths and the log density of `actual`.

    The draws for a period do not depend on the number of later periods.
    """
    outcome = design.outcome_columns[0]
    lag_count = design.right.max_lag
    window = lag_count + 1
    key = to_threefry_key(None)
    paths = np.tile(columns[outcome], (DRAW_COUNT, 1))
    coef = state.draw_last_coefficients(key, DRAW_COUNT)
    scores = np.empty_like(actual)
    for step in range(len(actual)):
        # Concatenate one window for each draw. The last row of a window is the forecast period.
        rows = np.tile(np.arange(step, step + window), DRAW_COUNT)
        stacked = {name: values[rows] for name, values in columns.items()}
        stacked[outcome] = paths[:, step : step + window].ravel()
        X = design.right.encode(stacked, len(rows))[lag_count::window]
        if not np.isfinite(X).all():
            raise InputError(
                f"{design.terms[np.isfinite(X).all(axis=0).argmin()]!r} is not finite "
                f"{step + 1} periods ahead, on some simulated paths of {design.outcome!r}. Check "
                "the future's values, forecast fewer periods, or model the transformed outcome."
            )
        coef_key, scale_key, shock_key = (derive_key(key, 3 * step + i) for i in range(3))
        coef = state.draw_next_coefficients(coef_key, coef)
        predictive = to_numpy(state.predict_given_coefficients(coef, X, np.float64(step + 1)))
        normal_draws = draw_antithetic_normal(shock_key, (DRAW_COUNT,), X.dtype)
        shocks = np.asarray(draw_mixing_sds(scale_key, predictive)) * normal_draws
        paths[:, step + lag_count] = predictive.mean + shocks
        scores[step] = logsumexp(predictive.log_density(actual[step]), b=1 / DRAW_COUNT)
    if not np.isfinite(paths[:, lag_count:]).all():
        raise InputError(
            f"Some simulated paths of {design.outcome!r} overflow. Forecast fewer periods."
        )
    return paths[:, lag_count:], scores
