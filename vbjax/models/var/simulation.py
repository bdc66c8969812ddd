"""Unconditional and conditional forecasts of a VAR, simulated from posterior draws."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, PRNGKeyArray
from numpy.typing import ArrayLike

from vbjax.backend import linalg
from vbjax.backend.control_flow import map_by_device
from vbjax.backend.conversion import as_required_array, cast_tree, copy_to_host
from vbjax.backend.keys import to_threefry_key
from vbjax.backend.programs import compile_with_cache
from vbjax.backend.threads import with_one_blas_thread
from vbjax.errors import InputError
from vbjax.models.regression.coefficient_paths import CoefficientPaths
from vbjax.models.regression.forecast_state import (
    ForecastState,
    draw_antithetic_normal,
    draw_mixing_sds,
    read_future_predictors,
)
from vbjax.models.var.equations import VARPosterior, compute_reduced_form
from vbjax.posterior.marginals import Empirical
from vbjax.typing import Array
from vbjax.validation import Check, enforce_checks, require_count, require_draws, require_shape

DEFAULT_DRAW_COUNT = 1000
MAX_CONDITIONS = 1000

FuturePath = Float[Array, "horizon series"]


def _iterate_reduced_form(coef: Array, last_values: Array, X: Array, errors: Array) -> Array:
    """Iterate a VAR forward from `last_values`, given each period's `coef`, `X` and `errors`."""

    def advance_period(lagged: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        period_coef, x, error = inputs
        y = period_coef[:, 0] + period_coef[:, 1:] @ jnp.concatenate([lagged.ravel(), x]) + error
        return jnp.vstack([y[None], lagged[:-1]]), y

    _, path = lax.scan(advance_period, last_values, (coef, X, errors))
    return path


def _draw_future_parameters(
    states: ForecastState, key: PRNGKeyArray, draw_count: int, period_count: int
) -> tuple[Array, Array]:
    """Draw each regression's coefficients and noise sd in the next `period_count` periods."""

    def draw_equation(inputs: tuple[ForecastState, PRNGKeyArray]) -> tuple[Array, Array]:
        state, equation_key = inputs
        keys = jax.random.split(equation_key, (period_count + 1, 2))

        def advance_period(
            coef: Array, inputs: tuple[Array, Array]
        ) -> tuple[Array, tuple[Array, Array]]:
            (coef_key, scale_key), horizon = inputs
            coef = state.draw_next_coefficients(coef_key, coef)
            # The noise's scale does not depend on the predictors.
            noise = state.predict_given_coefficients(coef, jnp.zeros_like(coef), horizon)
            return coef, (
                state.scaling.unstandardize_coefficients(coef),
                draw_mixing_sds(scale_key, noise),
            )

        horizons = jnp.arange(1, period_count + 1, dtype=state.mean.dtype)
        last_coef = state.draw_last_coefficients(keys[0, 0], draw_count)
        _, parameters = lax.scan(advance_period, last_coef, (keys[1:], horizons))
        return parameters

    coef, sd = lax.map(draw_equation, (states, jax.random.split(key, len(states.mean))))
    return coef.swapaxes(0, 2), sd.swapaxes(0, 2)


def simulate_conditional_paths(
    joint: VARPosterior,
    X: Array,
    given: Array,
    key: PRNGKeyArray,
    given_series: tuple[int, ...],
    draw_count: int,
) -> Empirical:
    """Simulate future paths in which `given_series` equal `given` wherever that is not NaN."""
    states = map_by_device(CoefficientPaths.compute_forecast_state, copy_to_host(joint.paths))
    series_indices = copy_to_host(joint.order.series).astype(int)
    return _simulate_from_states(
        states, joint.last_values, series_indices, X, given, key, given_series, draw_count
    )


@compile_with_cache("given_series", "draw_count")
def _simulate_from_states(
    states: ForecastState,
    last_values: Array,
    series_indices: Array,
    X: Array,
    given: Array,
    key: PRNGKeyArray,
    given_series: tuple[int, ...],
    draw_count: int,
) -> Empirical:
    """Simulate from the regressions' last period, by a program that suits any sample length."""
    is_constrained = ~jnp.isnan(given).ravel()
    parameter_key, shock_key = jax.random.split(key)

    def simulate_draw(inputs: tuple[Array, Array, FuturePath]) -> FuturePath:
        triangular_coef, sd, shocks = inputs
        coef, impact = compute_reduced_form(triangular_coef)

        def compute_path(shocks: FuturePath) -> FuturePath:
            errors = jnp.einsum("tik,tk->ti", impact, sd * shocks)
            return _iterate_reduced_form(coef, last_values, X, errors)[:, series_indices]

        if not given_series:
            return compute_path(shocks)

        def compute_violation(shocks: FuturePath) -> Array:
            difference = compute_path(shocks)[:, np.array(given_series)] - given
            return jnp.where(is_constrained, difference.ravel(), 0)

        # Given the parameters, the path is linear in Gaussian shocks (Waggoner and Zha, 1999).
        loadings = jax.jacrev(compute_violation)(shocks).reshape(len(is_constrained), -1)
        gram = loadings @ loadings.T + jnp.diag((~is_constrained).astype(X.dtype))
        correction = loadings.T @ linalg.solve(gram, compute_violation(shocks)[:, None])
        return compute_path(shocks - correction.reshape(shocks.shape))

    coef, sd = _draw_future_parameters(states, parameter_key, draw_count, len(X))
    shocks = draw_antithetic_normal(shock_key, sd.shape, sd.dtype)
    return Empirical.from_draws(lax.map(simulate_draw, (coef, sd, shocks)))


def forecast_var(
    joint: VARPosterior,
    future_predictors: ArrayLike,
    given: Mapping[int, ArrayLike],
    key: PRNGKeyArray | None,
    draw_count: int = DEFAULT_DRAW_COUNT,
) -> Empirical:
    """Validate the arguments of a VAR's forecast, and simulate it. See `vb.forecast`."""
    X = read_future_predictors(future_predictors, joint.exogenous_count, joint.last_values.dtype)
    require_draws(draw_count, len(X) * joint.series_count * joint.paths.system.X.shape[-1])
    if len(given) * len(X) > MAX_CONDITIONS:
        raise InputError(f"The given series may span at most {MAX_CONDITIONS:,} values in all.")
    paths = []
    for index, values in given.items():
        require_count("The position of a given series", index, joint.series_count - 1, min_value=0)
        path = cast_tree(as_required_array(values, "given"), X.dtype)
        require_shape(f"The path given for series {index}", path, (len(X),))
        is_infinite = (abs(path) == np.inf).any()
        enforce_checks([Check(is_infinite, "A given path is infinite. Correct it.")])
        paths.append(path)
    message = (
        "A series is missing in the last periods, from which a forecast starts. End the sample "
        "before the missing value, and condition the forecast on the later values that are known."
    )
    enforce_checks([Check(jnp.isnan(joint.last_values).any(), message)])
    given_paths = jnp.column_stack(paths) if paths else X[:, :0]
    return with_one_blas_thread(
        simulate_conditional_paths,
        joint,
        X,
        given_paths,
        to_threefry_key(key),
        tuple(given),
        draw_count,
    )
