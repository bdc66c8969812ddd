"""Marginal distributions of the entries of an output, such as `fit.posterior["coef"]`."""

import abc
import dataclasses
from statistics import NormalDist
from typing import Any, cast, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from vbjax.backend.conversion import as_required_array
from vbjax.backend.keys import require_key, to_threefry_key
from vbjax.backend.namespace import get_namespace, get_special_namespace, is_traced
from vbjax.backend.precision import preserve_float64
from vbjax.backend.random import draw_normals
from vbjax.errors import VBJaxError, build_argument_error
from vbjax.posterior import student_t
from vbjax.typing import Array
from vbjax.validation import require_broadcastable, require_draws, require_instance, require_level

Values = Float[Array, "..."]

_NUMERIC_TYPES = (int, float, np.ndarray, np.generic, jax.Array)
_MAX_LOGIT_SHIFT = 50  # prevents overflow in the exponential


class Marginal(eqx.Module):
    """Abstract base class of arrays of univariate distributions.

    Attributes
    ----------
    mean : array
        Mean of each entry.

    Examples
    --------
    >>> import vbjax as vb
    >>> isinstance(vb.marginals.Normal(0.0, 1.0), vb.marginals.Marginal)
    True
    """

    mean: Values

    def __check_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            require_instance(field.name, value, _NUMERIC_TYPES, "a number or a NumPy or JAX array")

    @property
    @abc.abstractmethod
    def sd(self) -> Values:
        """Standard deviation of each entry."""

    @abc.abstractmethod
    def quantile(self, probability: float) -> Values:
        """Return a quantile of each entry.

        Parameters
        ----------
        probability : float
            Cumulative probability, between 0 and 1.

        Returns
        -------
        array
            The quantiles, with the shape of `mean`.

        Examples
        --------
        >>> import numpy as np
        >>> import vbjax as vb
        >>> vb.marginals.Normal(np.array([0.0, 1.0]), np.ones(2)).quantile(0.975).round(2)
        array([1.96, 2.96])
        """

    def interval(self, level: float = 0.9) -> tuple[Values, Values]:
        """Return the equal-tailed interval of each entry.

        Parameters
        ----------
        level : float, default 0.9
            Probability of the interval, between 0 and 1.

        Returns
        -------
        lower, upper : array
            The bounds, each with the shape of `mean`.

        Examples
        --------
        >>> import vbjax as vb
        >>> lower, upper = vb.marginals.Normal(0.0, 1.0).interval(0.95)
        >>> round(lower, 2), round(upper, 2)
        (-1.96, 1.96)
        """
        require_level(level)
        return self.quantile((1 - float(level)) / 2), self.quantile((1 + float(level)) / 2)

    def sample(self, key: PRNGKeyArray, draws: int) -> Values:
        """Draw from an output that needs no joint distribution.

        `IndependentNormal`, `LogNormal` and `Bernoulli` draw their entries independently, and
        `Empirical` resamples its stored draws. For other outputs, use `fit.posterior.sample`.

        Parameters
        ----------
        key : JAX random key
            Source of randomness.
        draws : int
            Number of draws.

        Returns
        -------
        array
            The draws, stacked on a new first axis.

        Raises
        ------
        VBJaxError
            If the marginals do not determine the output's distribution.

        Examples
        --------
        >>> import jax
        >>> import numpy as np
        >>> import vbjax as vb
        >>> vb.marginals.Bernoulli(np.array([0.2, 0.9])).sample(jax.random.key(0), 5).shape
        (5, 2)
        """
        raise VBJaxError(
            "This marginal cannot be sampled alone. Use fit.posterior.sample(key, draws)."
        )

    def _check_sample_arguments(self, key: PRNGKeyArray, draws: int) -> PRNGKeyArray:
        """Validate the arguments of `sample`, and return `key` as a threefry key."""
        key = to_threefry_key(require_key(key))
        require_draws(draws, np.size(self.mean))
        return key


class Point(Marginal):
    """Point estimates. `sd`, `quantile` and `interval` raise `VBJaxError`.

    Parameters
    ----------
    mean : array
        The estimates.

    Examples
    --------
    >>> import numpy as np
    >>> import vbjax as vb
    >>> vb.marginals.Point(np.array([1.0, 2.0])).mean
    array([1., 2.])
    """

    @property
    def sd(self) -> Values:
        raise VBJaxError("This output is a point estimate: it has a .mean but no sd.")

    def quantile(self, probability: float) -> Values:
        raise VBJaxError("This output is a point estimate: it has a .mean but no interval.")


class Normal(Marginal):
    """Normally distributed entries.

    Parameters
    ----------
    mean : array
        Mean of each entry.
    variance : array
        Variance of each entry.

    Examples
    --------
    >>> import numpy as np
    >>> import vbjax as vb
    >>> vb.marginals.Normal(np.zeros(2), np.array([1.0, 4.0])).sd
    array([1., 2.])
    """

    variance: Values

    @property
    @preserve_float64
    def sd(self) -> Values:
        return self.variance**0.5

    @preserve_float64
    def quantile(self, probability: float) -> Values:
        require_level(probability, "probability")
        return self.mean + NormalDist().inv_cdf(probability) * self.sd

    @preserve_float64
    def log_density(self, values: Any) -> Values:
        """Return the normal log density of each entry. For a forecast, this is the log score.

        Parameters
        ----------
        values : array_like
            Evaluation points, which must broadcast with `mean`.

        Returns
        -------
        array
            The log densities, with the broadcast shape.

        Examples
        --------
        >>> import numpy as np
        >>> import vbjax as vb
        >>> vb.marginals.Normal(np.zeros(2), np.ones(2)).log_density([0.0, 1.0]).round(3)
        array([-0.919, -1.419])
        """
        values = require_broadcastable("values", values, np.shape(self.mean))
        xp = get_namespace(self, values)
        return -(xp.log(2 * xp.pi * self.variance) + (values - self.mean) ** 2 / self.variance) / 2


class IndependentNormal(Normal):
    """Normally distributed entries that are drawn independently.

    Parameters
    ----------
    mean : array
        Mean of each entry.
    variance : array
        Variance of each entry.

    Examples
    --------
    >>> import jax
    >>> import numpy as np
    >>> import vbjax as vb
    >>> vb.marginals.IndependentNormal(np.zeros(2), np.ones(2)).sample(jax.random.key(0), 5).shape
    (5, 2)
    """

    @preserve_float64
    def sample(self, key: PRNGKeyArray, draws: int) -> Values:
        key = self._check_sample_arguments(key, draws)
        z_scores = jax.random.normal(key, (draws, *self.mean.shape), self.mean.dtype)
        return self.mean[None] + self.sd[None] * z_scores


@final
class Estimate(IndependentNormal):
    """Frequentist estimates with normal sampling distributions. Entries are drawn independently.

    Parameters
    ----------
    mean : array
        The estimates.
    variance : array
        Their sampling variances.

    Examples
    --------
    >>> import numpy as np
    >>> import vbjax as vb
    >>> vb.marginals.Estimate(np.array([3.0]), np.array([4.0])).sd
    array([2.])
    """

    @preserve_float64
    def p_value(self) -> Values:
        """Return the two-sided p-value of the z-test that each entry is zero.

        Returns
        -------
        array
            The p-values, with the shape of `mean`.

        Examples
        --------
        >>> import numpy as np
        >>> import vbjax as vb
        >>> vb.marginals.Estimate(np.array([1.96]), np.ones(1)).p_value().round(3)
        array([0.05])
        """
        safe_sd = get_namespace(self).where(self.variance > 0, self.sd, 1)
        return get_special_namespace(self).erfc(abs(self.mean) / safe_sd / 2**0.5)


@final
class LogNormal(Marginal):
    """Log-normally distributed entries.

    Parameters
    ----------
    mean : array
        Mean of each entry, not of its logarithm.
    log_variance : array
        Variance of the logarithm of each entry.

    Examples
    --------
    >>> import numpy as np
    >>> import vbjax as vb
    >>> vb.marginals.LogNormal(np.array([2.0]), np.array([0.25])).quantile(0.5).round(3)
    array([1.765])
    """

    log_variance: Values

    @property
    @preserve_float64
    def sd(self) -> Values:
        return self.mean * get_namespace(self).expm1(self.log_variance) ** 0.5

    @preserve_float64
    def quantile(self, probability: float) -> Values:
        require_level(probability, "probability")
        z_score = NormalDist().inv_cdf(probability)
        return _transform_to_log_normal(z_score, self.mean, self.log_variance)

    @preserve_float64
    def sample(self, key: PRNGKeyArray, draws: int) -> Values:
        key = self._check_sample_arguments(key, draws)
        normals = draw_normals(key, (draws, *self.mean.shape), self.mean.dtype)
        return self.transform_normal_draws(normals)

    @preserve_float64
    def transform_normal_draws(self, normal_draws: Values) -> Values:
        """Transform standard normal variates to this distribution.

        Parameters
        ----------
        normal_draws : array
            Standard normal variates, with one leading axis before the shape of `mean`.

        Returns
        -------
        array
            The log-normal variates, with the shape of `normal_draws`.

        Examples
        --------
        >>> import numpy as np
        >>> import vbjax as vb
        >>> marginal = vb.marginals.LogNormal(np.array([2.0]), np.array([0.25]))
        >>> marginal.transform_normal_draws(np.array([[0.0], [1.0]])).round(2).tolist()
        [[1.76], [2.91]]
        """
        normal_draws = require_broadcastable("normal_draws", normal_draws, np.shape(self.mean))
        return _transform_to_log_normal(normal_draws, self.mean[None], self.log_variance[None])


def _transform_to_log_normal(z_score: Values | float, mean: Values, log_variance: Values) -> Values:
    exponent = z_score * log_variance**0.5 - log_variance / 2
    return mean * get_namespace(exponent).exp(exponent)


@final
class Covariance(Normal):
    """Covariance matrices on the last two axes.

    Quantiles are normal off the diagonal. On it they are log-normal, and therefore positive.

    Parameters
    ----------
    mean : (..., n, n) array
        Mean of each entry.
    variance : (..., n, n) array
        Variance of each entry.

    Examples
    --------
    >>> import numpy as np
    >>> import vbjax as vb
    >>> vb.marginals.Covariance(np.eye(2), np.ones((2, 2))).quantile(0.05).round(2).tolist()
    [[0.18, -1.64], [-1.64, 0.18]]
    """

    @preserve_float64
    def quantile(self, probability: float) -> Values:
        require_level(probability, "probability")
        xp = get_namespace(self)
        is_diagonal = np.broadcast_to(np.eye(self.mean.shape[-1], dtype=bool), self.mean.shape)
        positive_mean = xp.where(is_diagonal, self.mean, 1)
        log_normal = LogNormal(positive_mean, xp.log1p(self.variance / positive_mean**2))
        return xp.where(
            is_diagonal, log_normal.quantile(probability), super().quantile(probability)
        )


@final
class Share(Normal):
    """Proportions, with quantiles by the delta method on the logit scale.

    Parameters
    ----------
    mean : array
        Mean of each entry, from 0 to 1.
    variance : array
        Variance of each entry.

    Examples
    --------
    >>> import numpy as np
    >>> import vbjax as vb
    >>> vb.marginals.Share(np.array([0.1]), np.array([0.01])).quantile(0.05).round(3)
    array([0.018])
    """

    @preserve_float64
    def quantile(self, probability: float) -> Values:
        require_level(probability, "probability")
        xp = get_namespace(self)
        logistic_slope = self.mean * (1 - self.mean)
        safe_slope = xp.where(logistic_slope > 0, logistic_slope, 1)
        logit_shift = NormalDist().inv_cdf(probability) * self.sd / safe_slope
        logit_shift = xp.clip(logit_shift, -_MAX_LOGIT_SHIFT, _MAX_LOGIT_SHIFT)
        return self.mean / (self.mean + (1 - self.mean) * xp.exp(-logit_shift))


@final
class Beta(Normal):
    """Proportions, with the quantiles of moment-matched beta distributions.

    `quantile` and `interval` need concrete arrays.

    Parameters
    ----------
    mean : array
        Mean of each entry, from 0 to 1.
    variance : array
        Variance of each entry.

    Examples
    --------
    >>> import numpy as np
    >>> import vbjax as vb
    >>> uniform = vb.marginals.Beta(np.array([0.5]), np.array([1 / 12]))
    >>> uniform.quantile(0.25).round(3)
    array([0.25])
    """

    def _compute_shape_parameters(self) -> tuple[np.ndarray, np.ndarray]:
        mean = np.clip(self.mean, 1e-300, 1 - 1e-15)
        variance = np.maximum(self.variance, 1e-300)
        concentration = np.maximum(mean * (1 - mean) / variance - 1, 1e-9)
        return mean * concentration, (1 - mean) * concentration

    @preserve_float64
    def quantile(self, probability: float) -> Values:
        require_level(probability, "probability")
        alpha, beta = self._compute_shape_parameters()
        quantiles = get_special_namespace().betaincinv(alpha, beta, probability)
        return cast(Array, np.where(self.variance > 0, quantiles, self.mean))

    def sample(self, key: PRNGKeyArray, draws: int) -> Values:
        raise VBJaxError(
            "This output cannot be sampled: only its means and standard deviations were stored."
        )


@final
class Bernoulli(Marginal):
    """Binary indicators.

    Parameters
    ----------
    mean : array
        Probability that each entry is 1.

    Examples
    --------
    >>> import numpy as np
    >>> import vbjax as vb
    >>> vb.marginals.Bernoulli(np.array([0.1, 0.5])).sd.round(2)
    array([0.3, 0.5])
    """

    @property
    @preserve_float64
    def sd(self) -> Values:
        return (self.mean * (1 - self.mean)) ** 0.5

    @preserve_float64
    def quantile(self, probability: float) -> Values:
        require_level(probability, "probability")
        return (self.mean > 1 - probability).astype(self.mean.dtype)

    @preserve_float64
    def sample(self, key: PRNGKeyArray, draws: int) -> Values:
        key = self._check_sample_arguments(key, draws)
        normals = draw_normals(key, (draws, *self.mean.shape), self.mean.dtype)
        thresholds = get_special_namespace(self).ndtri(self.mean)
        return (normals < thresholds[None]).astype(self.mean.dtype)


class StudentT(Marginal):
    """Entries with Student's t distributions.

    Parameters
    ----------
    mean : array
        Location of each entry.
    scale : array
        Scale of each entry.
    df : array
        Degrees of freedom, whose axes are the leading axes of `mean`. Entries along the other
        axes share them. If `df` is at most 2, `sd` is infinite.

    Examples
    --------
    >>> import numpy as np
    >>> import vbjax as vb
    >>> vb.marginals.StudentT(np.zeros(1), np.ones(1), np.array(5.0)).quantile(0.975).round(3)
    array([2.571])
    """

    scale: Values
    df: Values

    def _append_entry_axes(self, values: Values) -> Values:
        """Reshape `values`, which has the shape of `df`, so that it broadcasts with `mean`."""
        return values.reshape(values.shape + (1,) * (self.mean.ndim - values.ndim))

    @property
    @preserve_float64
    def sd(self) -> Values:
        xp = get_namespace(self)
        has_variance = self.df > 2
        sd_factor = (self.df / xp.where(has_variance, self.df - 2, 1)) ** 0.5
        sd = self.scale * self._append_entry_axes(sd_factor)
        is_finite = self._append_entry_axes(has_variance) | (self.scale == 0)
        return xp.where(is_finite, sd, xp.inf)

    @preserve_float64
    def quantile(self, probability: float) -> Values:
        require_level(probability, "probability")
        standard_quantile = student_t.compute_quantile(probability, self.df)
        return self.mean + self.scale * self._append_entry_axes(standard_quantile)

    @preserve_float64
    def log_density(self, values: Any) -> Values:
        """Return the log density of each entry. For a forecast, this is the log score.

        Parameters
        ----------
        values : array_like
            Evaluation points, which must broadcast with `mean`.

        Returns
        -------
        array
            The log densities, with the broadcast shape.

        Examples
        --------
        >>> import numpy as np
        >>> import vbjax as vb
        >>> marginal = vb.marginals.StudentT(np.zeros(1), np.ones(1), np.array(5.0))
        >>> marginal.log_density([0.0]).round(3)
        array([-0.969])
        """
        values = require_broadcastable("values", values, np.shape(self.mean))
        df = self._append_entry_axes(self.df)
        return student_t.compute_log_density(values - self.mean, self.scale, df)

    @preserve_float64
    def p_value(self) -> Values:
        """Return the two-sided p-value of the t-test that each entry is zero.

        Returns
        -------
        array
            One minus the smallest level at which each entry's interval contains zero.

        Examples
        --------
        >>> import numpy as np
        >>> import vbjax as vb
        >>> marginal = vb.marginals.StudentT(np.array([2.571]), np.ones(1), np.array(5.0))
        >>> marginal.p_value().round(3)
        array([0.05])
        """
        df = self._append_entry_axes(self.df)
        return student_t.compute_two_sided_p_value(self.mean / self.scale, df)


@final
class CensoredStudentT(StudentT):
    """Student t entries whose quantiles are at least `minimum`. The moments ignore that bound.

    Parameters
    ----------
    mean, scale, df : array
        As in `StudentT`.
    minimum : array
        The lower bound, with the shape of `df`.

    Examples
    --------
    >>> import numpy as np
    >>> import vbjax as vb
    >>> marginal = vb.marginals.CensoredStudentT(np.ones(1), np.ones(1), np.array(5.0), np.array(0))
    >>> marginal.quantile(0.025)
    array([0.])
    """

    minimum: Values

    @preserve_float64
    def quantile(self, probability: float) -> Values:
        minimum = self._append_entry_axes(self.minimum)
        return get_namespace(self).maximum(super().quantile(probability), minimum)


@final
class Empirical(Marginal):
    """The empirical distribution of stored draws, such as those of MCMC.

    Parameters
    ----------
    mean : array
        Sample mean of each entry.
    draws : array
        The draws, along the last axis.

    Examples
    --------
    >>> import numpy as np
    >>> import vbjax as vb
    >>> marginal = vb.marginals.Empirical(np.array([2.0]), np.array([[1.0, 2.0, 3.0]]))
    >>> marginal.quantile(0.25)
    array([1.5])
    """

    draws: Values

    @classmethod
    def from_draws(cls, draws: Values) -> "Empirical":
        """Return the empirical distribution of `draws`.

        Parameters
        ----------
        draws : array
            The draws, along the first axis.

        Returns
        -------
        Empirical
            A distribution with the shape of one draw.

        Examples
        --------
        >>> import numpy as np
        >>> import vbjax as vb
        >>> vb.marginals.Empirical.from_draws(np.array([[1.0, 10.0], [3.0, 30.0]])).mean
        array([ 2., 20.])
        """
        return cls(draws.mean(axis=0), get_namespace(draws).moveaxis(draws, 0, -1))

    @property
    @preserve_float64
    def sd(self) -> Values:
        return self.draws.std(axis=-1)

    @preserve_float64
    def quantile(self, probability: float) -> Values:
        probabilities = as_required_array(probability, "probability")
        if not is_traced(probabilities) and not ((probabilities >= 0) & (probabilities <= 1)).all():
            raise build_argument_error("probability", "a number from 0 to 1", probability)
        probability = probabilities if np.ndim(probabilities) else probability
        return get_namespace(self).quantile(self.draws, probability, axis=-1)

    @preserve_float64
    def sample(self, key: PRNGKeyArray, draws: int) -> Values:
        key = self._check_sample_arguments(key, draws)
        indices = jax.random.randint(key, (draws,), 0, self.draws.shape[-1])
        return jnp.moveaxis(self.draws[..., indices], -1, 0)
