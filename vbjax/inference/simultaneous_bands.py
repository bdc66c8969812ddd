"""`vb.simultaneous_band`: a credible band that contains a whole path."""

import math

from jaxtyping import PRNGKeyArray

from vbjax.backend.control_flow import map_by_device
from vbjax.backend.keys import to_threefry_key
from vbjax.backend.namespace import get_namespace
from vbjax.backend.precision import preserve_float64
from vbjax.backend.programs import compile_if_traced
from vbjax.backend.random import derive_key
from vbjax.errors import InputError
from vbjax.inference.mcmc.base import MAX_DRAWS
from vbjax.posterior.fit import Fit, require_fit
from vbjax.posterior.marginals import Empirical
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Array
from vbjax.validation import require_count, require_level

DRAWS_PER_BATCH = 20


def _compute_sup_t_statistics(draws: Array, mean: Array, sd: Array) -> Array:
    """Return the maximum over time of `|draws - mean| / sd`.

    Time is the first axis. The draws are along the last axis of `draws` and of the result.
    """
    safe_sd = get_namespace(sd).where(sd > 0, sd, 1)
    return (abs(draws - mean[..., None]) / safe_sd[..., None]).max(axis=0)


@compile_if_traced("name", "draws")
def _simulate_sup_t_statistics(
    posterior: Posterior, name: str, draws: int, key: PRNGKeyArray
) -> Array:
    """Return the statistics of at least `draws` new draws, made in batches to bound memory."""

    xp = get_namespace(posterior)

    def simulate_batch(index: Array) -> Array:
        paths = xp.asarray(posterior.sample(derive_key(key, index), DRAWS_PER_BATCH)[name])
        marginal = posterior[name]
        return _compute_sup_t_statistics(xp.moveaxis(paths, 0, -1), marginal.mean, marginal.sd)

    statistics = map_by_device(simulate_batch, xp.arange(math.ceil(draws / DRAWS_PER_BATCH)), 1)
    return xp.moveaxis(statistics, 0, -1).reshape(*statistics.shape[1:-1], -1)


@preserve_float64
def simultaneous_band(
    fit: Fit, name: str, level: float = 0.9, *, key: PRNGKeyArray | None = None, draws: int = 1000
) -> tuple[Array, Array]:
    """Return a credible band that contains the path of an output in all periods jointly.

    This is the sup-t band `mean ± c * sd`. For each term, the critical value c is the `level`
    quantile of the maximum over time of `|draw - mean| / sd`.

    Parameters
    ----------
    fit : Fit
        A single fit of a model with a trend or time-varying coefficients.
    name : {"trend", "coef"}
        Name of the output.
    level : float, default 0.9
        Posterior probability that the band contains the whole path.
    key : JAX random key, optional
        Source of randomness for new draws. By default the seed is fixed.
    draws : int, default 1000
        Number of new posterior draws. An MCMC fit uses its stored draws instead.

    Returns
    -------
    lower, upper : array
        The bounds, each with the shape of the output.

    References
    ----------
    Montiel Olea, J. L. and Plagborg-Møller, M. (2019). Simultaneous confidence bands: theory,
    implementation, and an application to SVARs. Journal of Applied Econometrics 34(1), 1-17.

    Examples
    --------
    >>> import jax
    >>> import vbjax as vb
    >>> jax.config.update("jax_enable_x64", True)
    >>> data = vb.simulate_tvp(jax.random.key(0), periods=40, predictors=4).data
    >>> fit = vb.fit(vb.KoopKorobilis(), data)
    >>> lower, upper = vb.simultaneous_band(fit, "coef")
    >>> pointwise_lower, _ = fit.posterior["coef"].interval(0.9)
    >>> lower.shape, bool((lower < pointwise_lower).all())
    ((40, 4), True)
    """
    require_fit(fit)
    key = to_threefry_key(key)
    require_level(level)
    require_count("draws", draws, MAX_DRAWS)
    marginal = fit.posterior[name]
    if name not in ("trend", "coef") or fit.model.dims[name][:1] != ("time",):
        raise InputError(
            f"Only a trend or coefficients over time have a simultaneous band; got name={name!r}."
        )
    mean = marginal.mean
    sd = marginal.sd
    if isinstance(marginal, Empirical):
        statistics = _compute_sup_t_statistics(marginal.draws, mean, sd)
    else:
        statistics = _simulate_sup_t_statistics(fit.posterior, name, draws, key)
    critical_values = get_namespace(statistics).quantile(statistics, level, axis=-1)
    half_width = critical_values[None] * sd
    return mean - half_width, mean + half_width
