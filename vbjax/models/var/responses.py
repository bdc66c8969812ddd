"""`vb.impulse_responses`: a VAR's impulse responses, simulated from posterior draws."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from vbjax.backend import linalg
from vbjax.backend.control_flow import map_by_device, scan
from vbjax.backend.conversion import to_python_integers
from vbjax.backend.keys import to_threefry_key
from vbjax.backend.namespace import get_namespace
from vbjax.backend.precision import preserve_float64
from vbjax.backend.programs import compile_if_traced
from vbjax.backend.random import derive_key
from vbjax.errors import InputError, build_argument_error
from vbjax.models.var.equations import VARPosterior
from vbjax.posterior.fit import Fit, require_fit
from vbjax.posterior.marginals import Empirical
from vbjax.typing import Array
from vbjax.validation import require_count, require_draws

BATCH_SIZE = 50
MAX_HORIZON = 1000


@compile_if_traced("horizon", "draw_count")
def _simulate_responses(
    joint: VARPosterior, row: Array, key: PRNGKeyArray, horizon: int, draw_count: int
) -> Empirical:
    """Draw the responses with the parameters of the user's `row`."""
    xp = get_namespace(joint.last_values)
    lags, series_count = joint.last_values.shape
    rows = joint.order.rows.astype(int)[row][None]
    factorizations = joint.factorize_equations()

    def draw_batch(index: Array) -> Array:
        outputs = joint.compute_outputs(
            *joint.draw_triangular_form(factorizations, derive_key(key, index), BATCH_SIZE, rows)
        )
        lag_coef = outputs["coef"][:, 0, :, 1 : 1 + lags * series_count]

        def advance_period(stacked: Array, _: Array) -> tuple[Array, Array]:
            advanced = xp.concatenate([lag_coef @ stacked, stacked[:, :-series_count]], axis=1)
            return advanced, stacked[:, :series_count]

        impact = linalg.cholesky_or_nan(outputs["covariance"][:, 0])
        initial = xp.pad(impact, ((0, 0), (0, (lags - 1) * series_count), (0, 0)))
        _, responses = scan(xp, advance_period, initial, xp.arange(horizon + 1))
        return responses.swapaxes(0, 1)

    batches = map_by_device(draw_batch, xp.arange(math.ceil(draw_count / BATCH_SIZE)), 1)
    return Empirical.from_draws(batches.reshape(-1, *batches.shape[2:])[:draw_count])


@preserve_float64
def impulse_responses(
    fit: Fit,
    horizon: int = 20,
    *,
    at: int | Sequence[int] | np.ndarray = -1,
    key: PRNGKeyArray | None = None,
    draws: int = 500,
) -> Empirical:
    """Return a VAR's responses to structural shocks of one standard deviation.

    Shocks are identified recursively (Cholesky) in the order of the series: on impact, each moves
    only its series and those after it. The parameters are fixed at their values in one period.

    Parameters
    ----------
    fit : Fit
        A fit of `TVPVAR`.
    horizon : int, default 20
        The number of periods after the impact.
    at : int or sequence of int, default -1
        The row whose coefficients and covariance are used.
    key : PRNG key, optional
        The key of the posterior draws. The default is a fixed key.
    draws : int, default 500
        The number of posterior draws.

    Returns
    -------
    Empirical
        The posterior of the responses, of shape (horizon + 1, response, shock). A sequence in `at`
        adds a first axis.

    Examples
    --------
    >>> import jax
    >>> import numpy as np
    >>> import vbjax as vb
    >>> jax.config.update("jax_enable_x64", True)
    >>> Y = np.random.default_rng(0).normal(size=(60, 2))
    >>> fit = vb.fit(vb.TVPVAR(select=False), vb.SeriesData(Y))
    >>> vb.impulse_responses(fit, horizon=8).mean.shape
    (9, 2, 2)
    """
    require_fit(fit)
    key = to_threefry_key(key)
    joint = fit.posterior.joint
    if not isinstance(joint, VARPosterior):
        raise InputError(
            f"Impulse responses need a fit of vb.TVPVAR; got a fit of {type(fit.model).__name__}."
        )
    period_count = len(joint.order.rows)
    require_count("horizon", horizon, MAX_HORIZON, min_value=0)
    requested = to_python_integers(at)
    is_sequence = isinstance(requested, list | tuple | range)
    rows = list(requested) if is_sequence else [requested]
    if not rows:
        raise build_argument_error("at", "a row number, or a list of at least one", requested)
    for row in rows:
        require_count("at", row, period_count - 1, min_value=-period_count)
    require_draws(draws, len(rows) * (horizon + 1) * joint.series_count**2)
    responses = [_simulate_responses(joint, np.int32(row), key, horizon, draws) for row in rows]
    if not is_sequence:
        return responses[0]
    return jax.tree.map(lambda *leaves: get_namespace(leaves).stack(leaves), *responses)
