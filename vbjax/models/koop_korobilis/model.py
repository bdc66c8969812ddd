"""`KoopKorobilis`: time-varying regression with variational dynamic variable selection."""

from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple, final

import equinox as eqx
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike

from vbjax.backend.conversion import as_required_array
from vbjax.backend.namespace import get_namespace, get_special_namespace
from vbjax.data import RegressionData
from vbjax.inference.model import LoopInputs
from vbjax.models import standardization
from vbjax.models.koop_korobilis import updates
from vbjax.models.koop_korobilis.pilot import run_pilot
from vbjax.models.regression.coefficient_paths import CoefficientPaths
from vbjax.models.regression.data import StandardizedRegression
from vbjax.models.regression.forecast_state import ForecastDynamics
from vbjax.models.regression.model import AbstractDynamicRegression, StateVarianceOption
from vbjax.models.regression.term_options import Term
from vbjax.posterior.marginals import Bernoulli, LogNormal, Normal
from vbjax.posterior.outputs import Posterior
from vbjax.statespace.recurrence import shift_forward
from vbjax.statespace.smoother.block_covariance import MIN_TRANSITION
from vbjax.statespace.smoother.moments import compute_moments, factorize_covariance
from vbjax.statespace.smoother.system import RegressionSystem
from vbjax.typing import Paths, Scalar, Series
from vbjax.validation import Check, require_flag

# The default priors suit a noise sd of about 0.75, and an outcome sd of at most about 4.
TARGET_NOISE_SD = 0.75
MAX_OUTCOME_SD = 4.0
INITIAL_PRIOR_INCLUSION = 0.1
INITIAL_NOISE_VARIANCE = 1e-5


class SystemParameters(NamedTuple):
    """The transition F, the random-walk variance w and the noise variance s."""

    transition: Paths
    state_variance: Paths
    noise_variance: Series


class KoopKorobilisState(NamedTuple):
    """The result of one sweep.

    Attributes
    ----------
    parameters, next_parameters
        The system that this sweep smoothed, and the one that the next sweep will.
    mean, variance
        The smoothed moments of the coefficients.
    log_odds, prior_inclusion
        The posterior log odds of inclusion, and its prior probability.
    noise_log_variance
        The posterior variance of log s_t.
    signed_step_size
        The state of `updates.damp_transition`, or None without damping.
    """

    parameters: SystemParameters
    mean: Paths
    variance: Paths
    log_odds: Paths
    noise_log_variance: Series
    prior_inclusion: Series
    next_parameters: SystemParameters
    signed_step_size: Paths | None = None


@final
class KoopKorobilis(AbstractDynamicRegression):
    """Time-varying regression with dynamic variable selection, after Koop and Korobilis (2023).

    Each coefficient has a random-walk prior and, in each period, a spike-and-slab prior::

        y_t  = x_t'b_t + N(0, s_t)
        b_jt = b_j,t-1 + N(0, w_jt),                            1/w_jt    ~ Gamma(c0, d0)
        b_jt ~ (1 - g_jt) N(0, c tau2_jt) + g_jt N(0, tau2_jt), 1/tau2_jt ~ Gamma(g0, h0)
        g_jt ~ Bernoulli(pi_t)

    The precision 1/s_t is a discounted gamma process. Fit the model with `vb.estimate` on a
    dataframe, or with `vb.fit` on `RegressionData`. Its outputs are `coef` and `inclusion`
    (time, term), and `variance` (time).

    Parameters
    ----------
    standardize : bool, default True
        Whether to standardise the data and to take the noise scale and the initial paths from a
        pilot fit. Results are then invariant to units, and an intercept is exempt from selection.
        With False, the algorithm is the published one, with priors in the data's units.
    exempt : int, str or sequence of them, default ()
        Predictors that are always included, by position or, with `vb.estimate`, by name.
    variance : float or array of shape (time,), optional
        A known noise variance. By default it is estimated.
    state_variance : float, array of shape (term,) or dict, optional
        Known random-walk variances, in the data's units. An array has NaN for those to estimate,
        and a dict is keyed by position or name. With 0, a coefficient is constant.
    state_shape : float, default 100
        The shape c0 of the gamma prior of 1/w.
    state_rate : float, default 1
        The rate d0 of that prior.
    slab_shape : float, default 1
        The shape g0 of the gamma prior of 1/tau2.
    slab_rate : float, default 12
        The rate h0 of that prior.
    spike_ratio : float, default 1e-4
        The ratio c of the spike variance to the slab variance, below 1.
    discount : float, default 0.8
        The discount factor of the noise precision, at most 1. Larger values give a smoother path.
    initial_variance : float, default 4
        The prior variance of b_0.

    References
    ----------
    Koop, G. and Korobilis, D. (2023). Bayesian dynamic variable selection in high dimensions.
    International Economic Review.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> import vbjax as vb
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 60))
    >>> data = pd.DataFrame({"x": x, "y": 1 + 2 * x + noise / 2})
    >>> result = vb.estimate(vb.KoopKorobilis(), data, "y ~ x")
    >>> result.tidy("coef").groupby("term")["mean"].mean().round().to_dict()
    {'Intercept': 1.0, 'x': 2.0}
    """

    standardize: bool = eqx.field(static=True)
    state_shape: Scalar
    state_rate: Scalar
    slab_shape: Scalar
    slab_rate: Scalar
    spike_ratio: Scalar
    discount: Scalar
    initial_variance: Scalar

    hyperparameters: ClassVar[tuple[str, ...]] = (
        "state_shape",
        "state_rate",
        "slab_shape",
        "slab_rate",
        "spike_ratio",
        "discount",
        "initial_variance",
    )

    def __init__(
        self,
        standardize: bool = True,
        *,
        exempt: Term | Iterable[Term] = (),
        variance: ArrayLike | None = None,
        state_variance: StateVarianceOption = None,
        state_shape: float | Scalar = 100.0,
        state_rate: float | Scalar = 1.0,
        slab_shape: float | Scalar = 1.0,
        slab_rate: float | Scalar = 12.0,
        spike_ratio: float | Scalar = 1e-4,
        discount: float | Scalar = 0.8,
        initial_variance: float | Scalar = 4.0,
    ) -> None:
        super().__init__(exempt, variance, state_variance)
        self.standardize = require_flag("standardize", standardize)
        self.state_shape = as_required_array(state_shape, "state_shape")
        self.state_rate = as_required_array(state_rate, "state_rate")
        self.slab_shape = as_required_array(slab_shape, "slab_shape")
        self.slab_rate = as_required_array(slab_rate, "slab_rate")
        self.spike_ratio = as_required_array(spike_ratio, "spike_ratio")
        self.discount = as_required_array(discount, "discount")
        self.initial_variance = as_required_array(initial_variance, "initial_variance")

    def generate_checks(self, data: RegressionData) -> Iterator[Check]:
        yield from super().generate_checks(data)
        yield Check(self.discount > 1, "discount must be at most 1.")
        yield Check(self.spike_ratio >= 1, "spike_ratio must be below 1.")
        if self.standardize:
            yield from standardization.generate_checks(data)

    def initialize_state(
        self, data: RegressionData, key: PRNGKeyArray | None
    ) -> tuple[StandardizedRegression, KoopKorobilisState]:
        xp = get_namespace(self, data)
        state_variance = self._expand_state_variance(data)
        if self.standardize:
            scaling = standardization.compute_scaling(data, ~xp.isnan(state_variance))
        else:
            scaling = standardization.make_identity_scaling(data)
        problem = self._standardize_data(data, scaling, state_variance)
        ones = xp.ones_like(problem.X)
        zeros = xp.zeros_like(problem.X)
        prior_inclusion = xp.full_like(problem.y, INITIAL_PRIOR_INCLUSION)
        noise_variance = xp.full_like(problem.y, INITIAL_NOISE_VARIANCE)
        parameters = _combine_priors(problem, ones, zeros, noise_variance)
        if not self.standardize:
            return problem, KoopKorobilisState(
                parameters=parameters,
                mean=zeros,
                variance=ones,
                log_odds=zeros,
                noise_log_variance=xp.zeros_like(problem.y),
                prior_inclusion=prior_inclusion,
                next_parameters=parameters,
            )

        pilot = run_pilot(problem)
        outcome_sd = xp.minimum(TARGET_NOISE_SD / xp.sqrt(pilot.noise_variance), MAX_OUTCOME_SD)
        scaling = scaling._replace(y_scale=scaling.y_scale / outcome_sd)
        problem = self._standardize_data(data, scaling, state_variance)
        state = self._update_parameters(
            problem,
            parameters,
            prior_inclusion,
            mean=outcome_sd * pilot.mean,
            variance=outcome_sd**2 * pilot.variance,
            signal_variance=outcome_sd**2 * pilot.signal_variance,
        )
        return problem, state._replace(signed_step_size=ones)

    def prepare_loop(self, problem: StandardizedRegression) -> LoopInputs:
        return self._prepare_regression_loop(problem, problem)

    def run_sweep(
        self, problem: StandardizedRegression, state: KoopKorobilisState
    ) -> tuple[KoopKorobilisState, Scalar]:
        xp = get_namespace(problem)
        parameters = state.next_parameters
        system = self._build_system(problem, parameters)
        mean, variance, _, signal_variance, _ = compute_moments(factorize_covariance(system))
        is_entry = problem.periods[:, None] & problem.terms[None]
        max_change = xp.where(is_entry, xp.abs(mean - state.mean), 0).max()
        max_magnitude = xp.sqrt(xp.where(is_entry, mean**2 + variance, 0).max())
        updated = self._update_parameters(
            problem, parameters, state.prior_inclusion, mean, variance, signal_variance
        )
        if state.signed_step_size is not None:
            transition, signed_step_size = updates.damp_transition(
                parameters.transition, updated.next_parameters.transition, state.signed_step_size
            )
            updated = updated._replace(
                next_parameters=updated.next_parameters._replace(transition=transition),
                signed_step_size=signed_step_size,
            )
        return updated, max_change / max_magnitude

    def build_posterior(
        self, problem: StandardizedRegression, state: KoopKorobilisState
    ) -> Posterior:
        xp = get_namespace(problem)
        transition, state_variance, noise_variance = state.next_parameters
        if self.variance is None:
            noise = LogNormal(noise_variance * problem.scaling.y_scale**2, state.noise_log_variance)
        else:
            known_variance = xp.broadcast_to(self.variance, noise_variance.shape)
            noise = LogNormal(known_variance, xp.zeros_like(noise_variance))
        row = problem.last_row
        # The estimate is 1 / E(precision), but forecasts need the expected variance.
        expected_variance = noise_variance[row] * xp.exp(noise.log_variance[row])
        dynamics = ForecastDynamics(
            transition[row], transition[row] * state_variance[row], expected_variance
        )
        system = self._build_system(problem, state.parameters)
        paths = CoefficientPaths(system, problem.scaling, dynamics)
        if self.standardize:
            coef = paths.compute_marginal(state.mean, state.variance)
        else:
            coef = Normal(state.mean, state.variance)
        inclusion = get_special_namespace(state).expit(state.log_odds)
        inclusion = xp.where(problem.exempt[None], 1, inclusion)
        return Posterior(
            {"coef": coef, "inclusion": Bernoulli(inclusion), "variance": noise}, paths
        )

    def _build_system(
        self, problem: StandardizedRegression, parameters: SystemParameters
    ) -> RegressionSystem:
        """Return the linear Gaussian system of the coefficients, given `parameters`."""
        xp = get_namespace(problem)
        innovation_variance = parameters.transition * parameters.state_variance
        return RegressionSystem(
            problem.y,
            problem.X,
            problem.observed,
            parameters.noise_variance,
            xp.maximum(parameters.transition, MIN_TRANSITION),  # padding is zero
            xp.where(problem.is_first_period[:, None], 0, innovation_variance),
            None,
            xp.full_like(problem.X[0], self.initial_variance),
            has_positive_transition=True,
        )

    def _update_parameters(
        self,
        problem: StandardizedRegression,
        parameters: SystemParameters,
        prior_inclusion: Series,
        mean: Paths,
        variance: Paths,
        signal_variance: Series,
    ) -> KoopKorobilisState:
        """Update the selection and the variances, given the moments smoothed under `parameters`."""
        xp = get_namespace(problem)
        log_odds, shrinkage_precision = updates.update_selection(
            mean, prior_inclusion, self.slab_shape, self.slab_rate, self.spike_ratio
        )
        second_moment = mean**2 + variance
        lagged_second_moment = xp.where(
            problem.is_first_period[:, None],
            self.initial_variance,
            shift_forward(second_moment, 0.0),
        )
        state_variance = updates.update_state_variance(
            second_moment,
            lagged_second_moment,
            parameters.transition,
            self.state_shape,
            self.state_rate,
        )
        squared_error = (problem.y - (problem.X * mean).sum(axis=1)) ** 2 + signal_variance
        noise_variance, noise_log_variance = updates.update_noise_variance(
            problem.y, squared_error, problem.observed, self.discount
        )
        next_parameters = _combine_priors(
            problem, state_variance, shrinkage_precision, noise_variance
        )
        return KoopKorobilisState(
            parameters=parameters,
            mean=mean,
            variance=variance,
            log_odds=log_odds,
            noise_log_variance=noise_log_variance,
            prior_inclusion=updates.update_prior_inclusion(log_odds, problem.terms),
            next_parameters=next_parameters,
        )


def _combine_priors(
    problem: StandardizedRegression,
    state_variance: Paths,
    shrinkage_precision: Paths,
    noise_variance: Series,
) -> SystemParameters:
    """Combine the random-walk and spike-and-slab priors. Known variances replace estimates."""
    xp = get_namespace(problem)
    if problem.known_state_variance is not None:
        known = problem.known_state_variance[None]
        state_variance = xp.where(known < 0, state_variance, known)
    if problem.known_variance is not None:
        noise_variance = problem.known_variance
    state_variance = xp.where(problem.periods[:, None], state_variance, 0)
    shrinkage_precision = xp.where(problem.exempt[None], 0, shrinkage_precision)
    transition = 1 / (1 + shrinkage_precision * state_variance)
    return SystemParameters(xp.maximum(transition, MIN_TRANSITION), state_variance, noise_variance)
