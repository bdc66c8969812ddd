"""`TVPRegression`: time-varying regression with persistent selection and stochastic volatility."""

from collections.abc import Iterable, Iterator
from typing import ClassVar, Self, final

import equinox as eqx
import numpy as np
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike

from vbjax.backend.conversion import as_array, as_required_array
from vbjax.backend.indexing import set_at
from vbjax.backend.namespace import get_namespace
from vbjax.data import RegressionData
from vbjax.inference.mcmc.density_model import AbstractDensityModel
from vbjax.inference.model import LoopInputs, replace_static_fields
from vbjax.models import standardization
from vbjax.models.regression.data import TermMask
from vbjax.models.regression.model import AbstractDynamicRegression, StateVarianceOption
from vbjax.models.regression.term_options import Term
from vbjax.models.tvp_regression import density, outputs, regime_averaging, search
from vbjax.models.tvp_regression.density import TVPParameters
from vbjax.models.tvp_regression.problem import TVPProblem
from vbjax.posterior.fit import ObjectiveKind
from vbjax.posterior.marginals import LogNormal
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Array, Scalar
from vbjax.validation import Check, require_flag, require_shape

MIN_SPIKE_DIVISOR = 4


@final
class TVPRegression(AbstractDynamicRegression, AbstractDensityModel):
    """Time-varying parameter regression with persistent selection and stochastic volatility.

    Each coefficient follows a random walk that can break, switch off and switch on again::

        y_t  = x_t'b_t + exp(h_t / 2) t_nu,     h_t = h_{t-1} + N(0, omega)
        b_jt = 0                                while predictor j is off
        b_jt = b_j,t-1 + N(0, w_j)              while it stays on
        b_jt ~ N(0, slab)                       when it switches on or breaks

    A predictor that is never selected has a constant coefficient b_j ~ N(0, spike). All variances
    and switching rates are estimated. The last four parameters locate their priors, on the scale
    of the standardised data.

    Fit the model with `vb.estimate` on a dataframe, or with `vb.fit` on `RegressionData`. Its
    outputs are `coef` and `inclusion` (time, term), and `variance` (time).

    Parameters
    ----------
    select : bool, default True
        Whether to select predictors and allow breaks. With False, every coefficient is a random
        walk.
    exempt : int, str, sequence of them or boolean mask, default ()
        Predictors whose coefficients are random walks with no selection or breaks, by position or
        name. An intercept is always on, but may break unless it is listed here.
    variance : float or array of shape (time,), optional
        A known noise variance, which makes the noise Gaussian. By default it is estimated.
    state_variance : float, array of shape (term,) or dict, optional
        Known variances w_j, in the data's units. An array has NaN for those to estimate, and a
        dict is keyed by position or name. With 0, a coefficient is constant.
    overlap : float, optional
        The number of periods that each error spans, as in a direct h-step regression. The
        likelihood is raised to the power 1 / `overlap`. The default is 1, or the `horizon` given
        to `vb.estimate` or `vb.backtest`.
    slab_variance : float, default 1
        The prior median of the variance of a coefficient that has just switched on.
    drift : float, default 0.3
        The prior mean of w_j times the number of periods.
    switches : float, default 2
        The approximate prior mean of the number of switches and breaks of a selected predictor.
    volatility_drift : float, default 0.02
        The prior mean of omega.

    References
    ----------
    The model extends the dynamic variable selection of Koop, G. and Korobilis, D. (2023). Bayesian
    dynamic variable selection in high dimensions. International Economic Review.

    Examples
    --------
    The coefficient of `x` falls from 2 to 0 halfway through the sample.

    >>> import numpy as np
    >>> import pandas as pd
    >>> import vbjax as vb
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 60))
    >>> data = pd.DataFrame({"x": x, "y": 1 + 2 * x * (np.arange(60) < 30) + noise / 2})
    >>> result = vb.estimate(vb.TVPRegression(), data, "y ~ x")
    >>> path = result.tidy("coef").query("term == 'x'")["mean"]
    >>> round(path.iloc[0]), round(path.iloc[-1])
    (2, 0)
    """

    select: bool = eqx.field(static=True)
    overlap: Scalar | None
    slab_variance: Scalar
    drift: Scalar
    switches: Scalar
    volatility_drift: Scalar

    objective_kind: ClassVar[ObjectiveKind] = "ELBO"
    hyperparameters: ClassVar[tuple[str, ...]] = (
        "slab_variance",
        "drift",
        "switches",
        "volatility_drift",
    )

    def __init__(
        self,
        select: bool = True,
        *,
        exempt: Term | Iterable[Term] = (),
        variance: ArrayLike | None = None,
        state_variance: StateVarianceOption = None,
        overlap: float | Scalar | None = None,
        slab_variance: float | Scalar = 1.0,
        drift: float | Scalar = 0.3,
        switches: float | Scalar = 2.0,
        volatility_drift: float | Scalar = 0.02,
    ) -> None:
        super().__init__(exempt, variance, state_variance)
        self.select = require_flag("select", select)
        self.overlap = as_array(overlap, "overlap")
        self.slab_variance = as_required_array(slab_variance, "slab_variance")
        self.drift = as_required_array(drift, "drift")
        self.switches = as_required_array(switches, "switches")
        self.volatility_drift = as_required_array(volatility_drift, "volatility_drift")

    def adapt_to_horizon(self, horizon: int) -> Self:
        if self.overlap is not None or horizon == 1:
            return self
        return replace_static_fields(self, overlap=np.array(float(horizon)))

    def generate_checks(self, data: RegressionData) -> Iterator[Check]:
        yield from super().generate_checks(data)
        if self.overlap is not None:
            require_shape("overlap", self.overlap, ())
            is_valid = (self.overlap >= 1) & (self.overlap < np.inf)
            yield Check(~is_valid, "overlap must be finite and at least 1.")
        yield from standardization.generate_checks(data)

    def build_problem(self, data: RegressionData, exempt: TermMask | bool = False) -> TVPProblem:
        """Return `data` and the hyperparameters in standardised units.

        The predictors in `exempt` are always included, like the intercept, but may break.
        """
        xp = get_namespace(self, data)
        state_variance = self._expand_state_variance(data)
        scaling = standardization.compute_scaling(data, ~xp.isnan(state_variance))
        standardized = self._standardize_data(data, scaling, state_variance)
        is_random_walk = xp.full_like(standardized.exempt, not self.select)
        is_random_walk = set_at(is_random_walk, np.array(self.exempt, int), True)
        period_count = data.periods.sum(dtype=state_variance.dtype)
        likelihood_power = xp.ones_like(self.drift) if self.overlap is None else 1 / self.overlap
        selectable = ~(standardized.exempt | is_random_walk | exempt)
        # At the spike variance's prior mean, all spikes together match one slab.
        spike_divisor = xp.maximum(selectable.sum(dtype=period_count.dtype), MIN_SPIKE_DIVISOR)
        observation_count = data.observed.sum(dtype=period_count.dtype)
        return TVPProblem(
            data=standardized,
            selectable=selectable,
            switchable=~is_random_walk & (state_variance != 0),
            slab_variance=self.slab_variance,
            state_variance=self.drift / period_count,
            switch_count=self.switches,
            volatility_step_variance=self.volatility_drift,
            likelihood_power=likelihood_power,
            spike_variance=self.slab_variance / spike_divisor,
            estimates_state_variance=xp.isnan(state_variance),
            log_jacobian=likelihood_power * observation_count * xp.log(scaling.y_scale),
        )

    def prepare_loop(self, problem: TVPProblem) -> LoopInputs:
        if self.select:
            regime_averaging.start_compilation(problem)
        model = replace_static_fields(self, overlap=None)
        return model._prepare_regression_loop(problem, problem.data)

    def initialize_state(
        self, data: RegressionData, key: PRNGKeyArray | None
    ) -> tuple[TVPProblem, search.SearchState]:
        problem = self.build_problem(data)
        return problem, search.initialize_search(problem, self.select)

    def run_sweep(
        self, problem: TVPProblem, state: search.SearchState
    ) -> tuple[search.SearchState, Scalar]:
        return search.run_sweep(problem, state, self.select)

    def fixed_point_map(self, problem: TVPProblem, state: search.SearchState) -> search.SearchState:
        return search.apply_fixed_point_map(problem, state)

    def compute_objective(self, problem: TVPProblem, state: search.SearchState) -> Scalar:
        return state.best.elbo - problem.log_jacobian

    def build_posterior(self, problem: TVPProblem, state: search.SearchState) -> Posterior:
        posterior = outputs.build_posterior(problem, state.best, self.select)
        if self.variance is None:
            return posterior
        xp = get_namespace(problem)
        known_variance = xp.broadcast_to(self.variance, problem.data.y.shape)
        noise = LogNormal(known_variance, xp.zeros_like(known_variance))
        return Posterior(posterior.marginals | {"variance": noise}, posterior.joint)

    def get_continuous_model(self) -> Self:
        return replace_static_fields(self, select=False)

    def initialize_parameters(self, data: RegressionData) -> tuple[TVPProblem, TVPParameters]:
        problem = self.build_problem(data)
        return problem, density.initialize_parameters(problem)

    def log_density(self, problem: TVPProblem, parameters: TVPParameters) -> Scalar:
        return density.compute_log_density(problem, parameters)

    def draw_outputs(
        self, problem: TVPProblem, parameters: TVPParameters, key: PRNGKeyArray
    ) -> dict[str, Array]:
        return density.draw_outputs(problem, parameters, key)
