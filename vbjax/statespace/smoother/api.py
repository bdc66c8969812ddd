"""The public smoother, which validates its input and accepts any initial variance."""

from typing import NamedTuple, final

import equinox as eqx
import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float, PRNGKeyArray
from numpy.typing import ArrayLike

from vbjax.backend.control_flow import cond
from vbjax.backend.conversion import as_required_array, cast_tree, resolve_dtype
from vbjax.backend.keys import require_key, to_threefry_key
from vbjax.backend.namespace import get_namespace, is_traced
from vbjax.backend.precision import preserve_float64, use_full_matmul_precision
from vbjax.backend.programs import compile_if_traced
from vbjax.backend.random import derive_key, draw_normals
from vbjax.data import RegressionData
from vbjax.statespace.smoother import diffuse
from vbjax.statespace.smoother.moments import (
    Form,
    Moments,
    choose_form,
    compute_moments,
    factorize_covariance,
    get_normals_shape,
    sample_coefficient_paths,
)
from vbjax.statespace.smoother.system import RegressionSystem
from vbjax.typing import Array, Flag, Paths, Scalar, Series
from vbjax.validation import (
    Check,
    check_positive,
    enforce_checks,
    is_not_finite,
    require_choice,
    require_draws,
    require_shape,
)

MAX_GROWTH = 1000
# The faster algorithm divides by F. Below this value the lag-one covariances would lose precision.
MIN_DIVISIBLE_TRANSITION = 0.01


@final
class Smoothed(eqx.Module):
    """The posterior of the coefficient paths, as returned by `vb.smooth`.

    The rows are b_1 to b_T; the initial state b_0 has no row.

    Attributes
    ----------
    mean : jax.Array of shape (time, term)
        E(b_t | y).
    variance : jax.Array of shape (time, term)
        The diagonal of Var(b_t | y).
    lag_covariance : jax.Array of shape (time, term)
        The diagonal of Cov(b_t, b_{t-1} | y). The first row is the covariance with b_0.
    signal_variance : jax.Array of shape (time,)
        Var(x_t'b_t | y), also where y is missing.
    log_likelihood : jax.Array of shape ()
        The log marginal likelihood of the observed y.

    Examples
    --------
    The variance of a local level is largest where the outcome is missing.

    >>> import jax
    >>> import numpy as np
    >>> import vbjax as vb
    >>> jax.config.update("jax_enable_x64", True)
    >>> y, X = [1.0, np.nan, 3.0], np.ones((3, 1))
    >>> smoothed = vb.smooth(y, X, variance=1, state_variance=1, initial_variance=1e8)
    >>> np.asarray(smoothed.variance)[:, 0].round(2).tolist()
    [0.75, 1.0, 0.75]
    """

    mean: Paths
    variance: Paths
    lag_covariance: Paths
    signal_variance: Series
    log_likelihood: Scalar
    system: RegressionSystem = eqx.field(repr=False)
    form: Form = eqx.field(static=True)

    @preserve_float64
    def sample(self, key: PRNGKeyArray, draws: int) -> Float[Array, "draw time term"]:
        """Sample the coefficient paths from their joint posterior, by a simulation smoother.

        Parameters
        ----------
        key : jax.Array
            A JAX random key.
        draws : int
            The number of draws. The sample may hold at most 500 million values.

        Returns
        -------
        jax.Array of shape (draws, time, term)
            Independent draws of b_1 to b_T.

        References
        ----------
        Durbin, J. and Koopman, S. J. (2002). A simple and efficient simulation smoother for state
        space time series analysis. Biometrika, 89(3), 603-616.

        Examples
        --------
        >>> import jax
        >>> import numpy as np
        >>> import vbjax as vb
        >>> jax.config.update("jax_enable_x64", True)
        >>> y, X = [1.0, np.nan, 3.0], np.ones((3, 1))
        >>> smoothed = vb.smooth(y, X, variance=1, state_variance=1, initial_variance=1e8)
        >>> smoothed.sample(jax.random.key(0), 100).shape
        (100, 3, 1)
        """
        key = to_threefry_key(require_key(key))
        require_draws(draws, self.mean.size)
        return self._sample_paths(key, draws)

    @compile_if_traced("draws")
    def _sample_paths(self, key: PRNGKeyArray, draws: int) -> Float[Array, "draw time term"]:
        system, diffuse_variance = diffuse.split_diffuse_variance(self.system)
        factorization = factorize_covariance(system, self.form)
        posterior = diffuse.compute_diffuse_posterior(factorization, diffuse_variance)
        shape = (draws, min(system.X.shape))
        normals = draw_normals(derive_key(key, 0), shape, posterior.mean.dtype)
        coordinates = posterior.mean[None] + normals[:, : len(posterior.mean)]
        path_normals = draw_normals(
            derive_key(key, 1), get_normals_shape(system, draws), normals.dtype
        )
        paths = sample_coefficient_paths(factorization, path_normals)
        return paths + posterior.compute_path_effects(system, coordinates).swapaxes(0, 1)


class _Parameters(NamedTuple):
    """The parameters of `smooth`, as arrays that are not yet broadcast."""

    variance: Array
    transition: Array
    state_variance: Array
    initial_mean: Array
    initial_variance: Array


class _PossibleCases(NamedTuple):
    """The general cases that the concrete inputs do not exclude. Each adds compilation time."""

    small_transition: bool
    missing_values: bool
    diffuse_start: bool


def smooth(
    y: ArrayLike,
    X: ArrayLike,
    *,
    variance: ArrayLike,
    state_variance: ArrayLike,
    initial_variance: ArrayLike,
    transition: ArrayLike = 1.0,
    initial_mean: ArrayLike = 0.0,
    form: Form = "auto",
    dtype: DTypeLike | None = None,
) -> Smoothed:
    """Compute the exact posterior of a regression with time-varying coefficients.

    The model is

        y_t = x_t'b_t + N(0, s_t),    b_t = F_t b_{t-1} + N(0, W_t),    b_0 ~ N(m_0, P_0),

    with F_t, W_t and P_0 diagonal. The function supports `jit`, `vmap` and `grad`.

    Parameters
    ----------
    y : array_like of shape (time,)
        The outcome; NaN where it is missing.
    X : array_like of shape (time, term)
        The predictors.
    variance : float or array_like of shape (time,)
        The observation variance s_t, above 0.
    state_variance : float or array_like of shape (term,), (time, 1) or (time, term)
        The diagonal of W_t, at least 0.
    initial_variance : float or array_like of shape (term,)
        The diagonal of P_0, at least 0. Any finite value is accurate.
    transition : float or array_like of shape (term,), (time, 1) or (time, term), default 1.0
        The diagonal of F_t. It may be zero or negative, but may not grow a coefficient more than
        1,000-fold over the sample.
    initial_mean : float or array_like of shape (term,), default 0.0
        The prior mean m_0.
    form : {"auto", "state", "observation"}, default "auto"
        The algorithm. For T periods and p predictors, "state" costs O(T p^2) and "observation"
        O(T^2 p + T^3). "auto" chooses "observation" if T is at most 64 or 2p.
    dtype : dtype, optional
        The precision: float64, the default, or float32.

    Returns
    -------
    Smoothed
        The posterior moments and the log likelihood, with a method for joint draws.

    Raises
    ------
    InputError
        If a shape or a concrete value is invalid. An invalid traced value gives NaN outputs.

    References
    ----------
    Durbin, J. and Koopman, S. J. (2012). Time Series Analysis by State Space Methods, 2nd edition.
    Oxford University Press.

    Examples
    --------
    A local level model with a nearly diffuse initial state interpolates a missing outcome.

    >>> import jax
    >>> import numpy as np
    >>> import vbjax as vb
    >>> jax.config.update("jax_enable_x64", True)
    >>> y, X = [1.0, np.nan, 3.0], np.ones((3, 1))
    >>> smoothed = vb.smooth(y, X, variance=1, state_variance=1, initial_variance=1e8)
    >>> np.asarray(smoothed.mean)[:, 0].round(2).tolist()
    [1.5, 2.0, 2.5]
    """
    require_choice("form", form, ("auto", "state", "observation"))
    parameters = _Parameters(
        variance=as_required_array(variance, "variance"),
        transition=as_required_array(transition, "transition"),
        state_variance=as_required_array(state_variance, "state_variance"),
        initial_mean=as_required_array(initial_mean, "initial_mean"),
        initial_variance=as_required_array(initial_variance, "initial_variance"),
    )
    data, parameters = cast_tree((RegressionData(y, X), parameters), resolve_dtype(dtype))
    is_valid = enforce_checks(data.generate_checks())
    period_count, term_count = data.X.shape
    form = choose_form(period_count, term_count, form)
    is_valid &= enforce_checks(_check_parameters(parameters, period_count, term_count))
    cases = _find_possible_cases(data, parameters)
    return _run_smoother(data, parameters, is_valid, form, cases)


def _check_parameters(parameters: _Parameters, period_count: int, term_count: int) -> list[Check]:
    """Raise on invalid shapes, and return the checks on values."""
    term_shapes = [(), (term_count,)]
    path_shapes = [*term_shapes, (period_count, 1), (period_count, term_count)]
    require_shape("variance", parameters.variance, (), (period_count,))
    require_shape("transition", parameters.transition, *path_shapes)
    require_shape("state_variance", parameters.state_variance, *path_shapes)
    require_shape("initial_mean", parameters.initial_mean, *term_shapes)
    require_shape("initial_variance", parameters.initial_variance, *term_shapes)

    xp = get_namespace(parameters.transition)
    log_growth = xp.log(xp.maximum(abs(parameters.transition), 1))
    total_log_growth = xp.broadcast_to(log_growth, (period_count, term_count)).sum(axis=0)
    return [
        check_positive("variance", parameters.variance),
        check_positive("state_variance", parameters.state_variance, allow_zero=True),
        check_positive("initial_variance", parameters.initial_variance, allow_zero=True),
        Check(is_not_finite(parameters.initial_mean).any(), "initial_mean must be finite."),
        Check(
            ~(total_log_growth <= np.log(MAX_GROWTH)),
            "The transition of {term} is not finite, or grows the coefficient more than "
            f"{MAX_GROWTH:,}-fold over the sample, which makes the smoother inaccurate. Rescale X "
            "to absorb the growth.",
            ("term",),
        ),
    ]


def _find_possible_cases(data: RegressionData, parameters: _Parameters) -> _PossibleCases:
    F = parameters.transition
    W = parameters.state_variance
    P = parameters.initial_variance
    return _PossibleCases(
        small_transition=is_traced(F) or bool((F < MIN_DIVISIBLE_TRANSITION).any()),
        missing_values=is_traced(data) or not data.observed.all(),
        diffuse_start=is_traced((F, W, P))
        or diffuse.may_be_diffuse(P, np.atleast_2d(F)[0], np.atleast_2d(W)[0]),
    )


@compile_if_traced("form", "cases")
@use_full_matmul_precision
def _run_smoother(
    data: RegressionData, parameters: _Parameters, is_valid: Flag, form: Form, cases: _PossibleCases
) -> Smoothed:
    xp = get_namespace(data)
    period_count, term_count = data.X.shape
    full_system = RegressionSystem(
        y=xp.where(data.observed, data.y, 0),
        X=data.X,
        observed=data.observed,
        variance=xp.broadcast_to(parameters.variance, (period_count,)),
        transition=xp.broadcast_to(parameters.transition, data.X.shape),
        state_variance=xp.broadcast_to(parameters.state_variance, data.X.shape),
        initial_mean=xp.broadcast_to(parameters.initial_mean, (term_count,)),
        initial_variance=xp.broadcast_to(parameters.initial_variance, (term_count,)),
        has_positive_transition=not cases.small_transition,
    )
    if cases.diffuse_start:
        system, diffuse_variance = diffuse.split_diffuse_variance(full_system)
    else:
        system = full_system
        diffuse_variance = xp.zeros_like(full_system.initial_variance)
    factorization = factorize_covariance(system, form)
    observed_moments = compute_moments(factorization)

    def fill_missing_signal_variance() -> Moments:
        signal_variance = xp.where(
            data.observed,
            observed_moments.signal_variance,
            factorization.compute_combination_variance(data.X),
        )
        return observed_moments._replace(signal_variance=signal_variance)

    conditional = cond(
        cases.missing_values and ~data.observed.all(),
        fill_missing_signal_variance,
        lambda: observed_moments,
    )
    marginal = cond(
        cases.diffuse_start and (diffuse_variance > 0).any(),
        lambda: diffuse.marginalize_diffuse_state(factorization, conditional, diffuse_variance),
        lambda: conditional,
    )
    marginal = jax.tree.map(lambda values: xp.where(is_valid, values, xp.nan), marginal)
    return Smoothed(**marginal._asdict(), system=full_system, form=form)
