"""`TrendFilter` and `DynamicShrinkageRegression`. The module `prior` states their prior."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, cast, final

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PRNGKeyArray

from vbjax.backend.buckets import (
    FINE_SIZES_PER_DOUBLING,
    call_padded,
    round_up_column_count,
    round_up_size,
)
from vbjax.backend.control_flow import map_by_device
from vbjax.backend.conversion import as_required_array, cast_tree
from vbjax.backend.namespace import get_namespace
from vbjax.data import RegressionData, SeriesData
from vbjax.errors import InputError
from vbjax.inference.coordinate_ascent import AbstractSweepModel
from vbjax.inference.mcmc.gibbs import AbstractGibbsModel, Gibbs
from vbjax.inference.model import AbstractMethod, LoopInputs, replace_static_fields
from vbjax.models import standardization
from vbjax.models.regression.coefficient_paths import CoefficientPaths
from vbjax.models.regression.forecast_state import ForecastDynamics
from vbjax.models.shrinkage import density, expectation_propagation, gibbs
from vbjax.models.shrinkage.density import UnconstrainedParameters
from vbjax.models.shrinkage.expectation_propagation import PropagationState
from vbjax.models.shrinkage.gibbs import GibbsState
from vbjax.models.shrinkage.prior import ShrinkageProblem, VarianceParameters
from vbjax.models.shrinkage.signal import (
    DIFFUSE_VARIANCE,
    AbstractSignal,
    RegressionSignal,
    SignalMoments,
    TrendSignal,
)
from vbjax.posterior.fit import Uncertainty
from vbjax.posterior.marginals import LogNormal, Normal
from vbjax.posterior.outputs import AbstractJointDistribution, Posterior
from vbjax.statespace.smoother.moments import choose_form
from vbjax.typing import Array, Paths, PeriodMask, Scalar, Series, TermVector
from vbjax.validation import (
    Check,
    Labels,
    check_positive,
    require_count,
    require_flag,
    require_shape,
)

MAX_PERIODS = 2_000_000
MIN_OBSERVED_PERIODS = 5

# For each chain of the default sampler.
SAMPLING_SWEEPS = 900
WARMUP_SWEEPS = 300
MAX_DRAWS = 300
MIN_DRAWS = 50
MAX_STORED_VALUES = 12_000_000

# A sweep is slow enough that the buckets are finer than those of the other regressions.
MIN_PERIOD_BUCKET = 64
MAX_COARSE_PERIODS = 512


class ShrinkageDraw(NamedTuple):
    """The outputs in the data's units, with padding last. One of the two variances is None."""

    paths: Paths
    variance_path: Series | None
    constant_variance: Scalar | None


def _choose_buckets(problem: ShrinkageProblem) -> dict[str, int]:
    period_count = len(problem.period_mask)
    sizes_per_doubling = 2 if period_count <= MAX_COARSE_PERIODS else FINE_SIZES_PER_DOUBLING
    is_trend = isinstance(problem.signal, TrendSignal)
    return {
        "time": round_up_size(period_count, MIN_PERIOD_BUCKET, sizes_per_doubling),
        "term": round_up_column_count(len(problem.term_mask), 1 if is_trend else 4),
    }


def _draw_paths(
    problem: ShrinkageProblem, parameters: VarianceParameters, key: PRNGKeyArray
) -> Paths:
    """Draw the standardised paths given the variances."""
    period_count, term_count = parameters.log_variance.shape
    normals = jax.random.normal(key, (period_count + 2, term_count + 1), problem.signal.y.dtype)
    paths, _, _ = problem.signal.sample_paths(*parameters.compute_variances(), normals)
    return paths


class AbstractDynamicShrinkage(AbstractSweepModel, AbstractGibbsModel):
    """Paths whose innovations have the dynamic horseshoe prior.

    Attributes
    ----------
    persistence, volatility_drift
        The hyperparameters; None if `dynamic` or `volatility`, respectively, is false.
    path_size
        The number of periods times the number of terms.
    path_name, path_dims
        The name and the dimensions of the output that holds the paths.
    """

    persistence: Array | None
    volatility_drift: Array | None
    path_size: int = eqx.field(static=True, repr=False)

    uncertainty: ClassVar[Uncertainty] = "variational"
    has_numpy_stages: ClassVar[bool] = True
    path_name: ClassVar[str]
    path_dims: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        dynamic: bool,
        volatility: bool,
        persistence: Sequence[float] | ArrayLike,
        volatility_drift: ArrayLike,
    ) -> None:
        self.persistence = None
        self.volatility_drift = None
        if require_flag("dynamic", dynamic):
            self.persistence = as_required_array(persistence, "persistence")
        if require_flag("volatility", volatility):
            self.volatility_drift = as_required_array(volatility_drift, "volatility_drift")
        self.path_size = 1

    @property
    def dims(self) -> Mapping[str, tuple[str, ...]]:  # type: ignore[override]
        variance_dims = () if self.volatility_drift is None else ("time",)
        return {self.path_name: self.path_dims, "variance": variance_dims}

    @abc.abstractmethod
    def _to_regression_data(self, data: Any) -> RegressionData:
        """Return the model's `data_type` as a regression, with a column of X for each path."""

    @abc.abstractmethod
    def _build_signal(
        self, y: Series, observed: PeriodMask, X: Paths, initial_variance: TermVector
    ) -> AbstractSignal:
        """Return the observation equation of standardised data."""

    @abc.abstractmethod
    def _build_path_posterior(
        self, problem: ShrinkageProblem, parameters: VarianceParameters, moments: SignalMoments
    ) -> tuple[Normal, AbstractJointDistribution]:
        """Return the variational posterior of the paths, in the data's units."""

    def bind_data(
        self, data: SeriesData | RegressionData, dtype: np.dtype, labels: Labels
    ) -> tuple[Self, RegressionData]:
        regression_data = self._to_regression_data(data)
        model = replace_static_fields(self, path_size=regression_data.X.size)
        return model, cast_tree(regression_data, dtype)

    def get_default_method(self) -> AbstractMethod:
        """Return a sampler with a fixed number of sweeps, thinned more for a large problem."""
        draw_size = self.path_size * (1 if self.volatility_drift is None else 2)
        draws = int(np.clip(MAX_STORED_VALUES // draw_size, MIN_DRAWS, MAX_DRAWS))
        thin = SAMPLING_SWEEPS // draws
        return Gibbs(draws=draws, warmup=WARMUP_SWEEPS // thin, chains=2, thin=thin)

    def generate_checks(self, data: RegressionData) -> Iterator[Check]:
        yield from data.generate_checks()
        require_count("The number of periods", len(data.y), MAX_PERIODS, MIN_OBSERVED_PERIODS)
        period_count, term_count = data.X.shape
        choose_form(period_count, term_count)  # raises if the smoother cannot handle this size
        require_shape("persistence", self.persistence, (2,))
        require_shape("volatility_drift", self.volatility_drift, ())
        if self.persistence is not None:
            yield check_positive("persistence", self.persistence)
        if self.volatility_drift is not None:
            yield check_positive("volatility_drift", self.volatility_drift)
        yield Check(
            data.observed.sum() < MIN_OBSERVED_PERIODS,
            f"The outcome must be observed in at least {MIN_OBSERVED_PERIODS} periods.",
        )
        yield from standardization.generate_checks(data)

    def _build_problem(self, data: RegressionData) -> ShrinkageProblem:
        """Standardise the data, and move the padding last.

        The data determine the order and sign of the columns, so the draws are equivariant.
        """
        xp = get_namespace(self, data)
        has_known_state_variance = cast(Array, np.zeros(data.X.shape[1], bool))
        scaling = standardization.compute_scaling(data, has_known_state_variance)
        y = scaling.standardize_outcome(xp.where(data.observed, data.y, scaling.y_centre))
        X = scaling.standardize_predictors(xp.where(data.periods[:, None], data.X, 0))
        is_intercept = scaling.intercept != 0
        signs = xp.sign(xp.where(is_intercept, scaling.intercept, y @ X))
        signs = xp.where(signs == 0, 1, signs)
        X = signs[None] * X
        rows = xp.argsort(~data.periods, stable=True)
        columns = xp.argsort(y @ X, stable=True)
        initial_variance = xp.where(is_intercept, DIFFUSE_VARIANCE, xp.zeros_like(X[0]))
        return ShrinkageProblem(
            signal=self._build_signal(
                y[rows], data.observed[rows], X[rows][:, columns], initial_variance[columns]
            ),
            period_mask=data.periods[rows],
            term_mask=xp.ones(len(columns), bool),
            row_indices=xp.maximum(xp.cumsum(data.periods) - 1, 0),
            column_indices=xp.argsort(columns),
            scaling=scaling._replace(x_scale=signs * scaling.x_scale),
            persistence_shapes=self.persistence,
            volatility_scale=self.volatility_drift,
        )

    def _restore_noise(self, problem: ShrinkageProblem, values: Series) -> Array:
        """Return `values` in the shape and order of the output `variance`."""
        return values[0] if self.volatility_drift is None else values[problem.row_indices]

    def prepare_loop(self, problem: ShrinkageProblem) -> LoopInputs:
        model = replace_static_fields(self, path_size=1)
        return LoopInputs(model, problem, _choose_buckets(problem))

    def _build_draw(
        self, problem: ShrinkageProblem, parameters: VarianceParameters, paths: Paths
    ) -> ShrinkageDraw:
        """Return one draw of the outputs, with zero in the padding."""
        xp = get_namespace(paths)
        paths = problem.scaling.unstandardize_coefficients(paths[:, problem.column_indices])
        paths = xp.where(problem.period_mask[:, None] & problem.term_mask[None], paths, 0)
        variance = problem.scaling.y_scale**2 * xp.exp(parameters.log_noise_variance)
        if self.volatility_drift is None:
            return ShrinkageDraw(paths, None, variance[0])
        return ShrinkageDraw(paths, xp.where(problem.period_mask, variance, 0), None)

    def build_outputs(self, problem: ShrinkageProblem, draws: ShrinkageDraw) -> dict[str, Array]:
        paths = draws.paths[..., problem.row_indices, :]
        variance = draws.constant_variance
        if draws.variance_path is not None:
            variance = draws.variance_path[..., problem.row_indices]
        return {
            self.path_name: paths if "term" in self.path_dims else paths[..., 0],
            "variance": cast(Array, variance),
        }

    # Expectation propagation, under CoordinateAscent.

    def initialize_state(
        self, data: RegressionData, key: PRNGKeyArray | None
    ) -> tuple[ShrinkageProblem, PropagationState]:
        problem = self._build_problem(data)
        return problem, expectation_propagation.initialize_state(problem)

    def run_sweep(
        self, problem: ShrinkageProblem, state: PropagationState
    ) -> tuple[PropagationState, Scalar]:
        return expectation_propagation.run_sweep(problem, state)

    def fixed_point_map(
        self, problem: ShrinkageProblem, state: PropagationState
    ) -> PropagationState:
        return expectation_propagation.apply_fixed_point_map(problem, state)

    def build_posterior(self, problem: ShrinkageProblem, state: PropagationState) -> Posterior:
        parameters = state.parameters
        sizes = dict(zip(("time", "term"), parameters.log_variance.shape, strict=True))
        moments, noise_update = call_padded(
            expectation_propagation.compute_final_moments,
            sizes,
            _choose_buckets(problem),
            problem,
            parameters,
        )
        paths, joint = self._build_path_posterior(problem, parameters, moments)
        variance_of_log = noise_update.posterior_variance
        xp = get_namespace(parameters)
        standardized_mean = xp.exp(parameters.log_noise_variance + variance_of_log / 2)
        noise_variance = LogNormal(
            self._restore_noise(problem, problem.scaling.y_scale**2 * standardized_mean),
            self._restore_noise(problem, variance_of_log),
        )
        return Posterior({self.path_name: paths, "variance": noise_variance}, joint)

    # Gibbs sampling.

    def initialize_chain(self, data: RegressionData) -> tuple[ShrinkageProblem, GibbsState]:
        problem = self._build_problem(data)
        return problem, gibbs.initialize_state(problem)

    def sample_conditionals(
        self, problem: ShrinkageProblem, state: GibbsState, key: PRNGKeyArray
    ) -> GibbsState:
        return gibbs.run_sweep(problem, state, key)

    def extract_draw(self, problem: ShrinkageProblem, state: GibbsState) -> ShrinkageDraw:
        return self._build_draw(problem, state.parameters, state.paths)

    # NUTS.

    def initialize_parameters(
        self, data: RegressionData
    ) -> tuple[ShrinkageProblem, UnconstrainedParameters]:
        problem = self._build_problem(data)
        return problem, density.initialize_parameters(problem)

    def log_density(self, problem: ShrinkageProblem, parameters: UnconstrainedParameters) -> Scalar:
        return density.compute_log_posterior(problem, parameters)

    def draw_outputs(
        self, problem: ShrinkageProblem, parameters: UnconstrainedParameters, key: PRNGKeyArray
    ) -> dict[str, Array]:
        constrained = density.constrain_parameters(problem, parameters)
        draw = self._build_draw(problem, constrained, _draw_paths(problem, constrained, key))
        return self.build_outputs(problem, draw)


@final
class _TrendDistribution(AbstractJointDistribution):
    """The Gaussian distribution of the whole trend, given the variances."""

    problem: ShrinkageProblem
    parameters: VarianceParameters

    def sample(self, key: PRNGKeyArray, draws: int) -> dict[str, Array]:
        def sample_trend(key: PRNGKeyArray) -> Series:
            path = _draw_paths(self.problem, self.parameters, key)
            return self.problem.restore_coefficients(path)[:, 0]

        return {"trend": map_by_device(sample_trend, jax.random.split(key, draws))}


@final
class TrendFilter(AbstractDynamicShrinkage):
    """Bayesian trend filter with a dynamic horseshoe prior, for a smooth trend with breaks.

        y[t] = trend[t] + N(0, sigma^2),    diff(trend, order)[t] ~ N(0, exp(h[t])),
        h[t] = mu + phi (h[t-1] - mu) + Z(1/2, 1/2)

    Fit it to a column of a table with `vb.estimate`, or to `vb.SeriesData(y)` with `vb.fit`. The
    default method is `vb.Gibbs`; `vb.CoordinateAscent()` runs expectation propagation, and
    `vb.NUTS()` is supported too. The outputs are the `trend` and the noise `variance`.

    Parameters
    ----------
    order : {1, 2}, default 2
        Order of the differences that are shrunk: 1 favours a piecewise constant trend, and 2 a
        piecewise linear one.
    dynamic : bool, default True
        Whether h is autoregressive, so that large changes cluster in time. If false, phi is 0 and
        the prior is the static horseshoe.
    volatility : bool, default False
        Whether the log variance of the noise follows a random walk. `variance` is then a path.
    persistence : pair of float, default (10, 2)
        Shapes of the beta prior on (phi + 1) / 2.
    volatility_drift : float, default 0.2
        Scale of the half-normal prior on the standard deviation of that random walk's increments.

    References
    ----------
    Kowal, D. R., Matteson, D. S. and Ruppert, D. (2019). Dynamic shrinkage processes. Journal of
    the Royal Statistical Society B 81(4), 781-804.

    Examples
    --------
    >>> import numpy as np, pandas as pd, vbjax as vb
    >>> level = 5.0 * (np.arange(40) >= 20)
    >>> table = pd.DataFrame({"y": np.random.default_rng(0).normal(level, 0.3)})
    >>> result = vb.estimate(vb.TrendFilter(order=1), table, "y", method=vb.CoordinateAscent())
    >>> int(result.tidy("trend")["mean"].diff().idxmax())  # the period of the jump
    20
    """

    order: int = eqx.field(static=True)

    dataframe_adapter: ClassVar[str] = "vbjax.models.shrinkage.frame:estimate"
    data_type: ClassVar[type] = SeriesData
    path_name: ClassVar[str] = "trend"
    path_dims: ClassVar[tuple[str, ...]] = ("time",)

    def __init__(
        self,
        order: int = 2,
        *,
        dynamic: bool = True,
        volatility: bool = False,
        persistence: Sequence[float] | ArrayLike = (10, 2),
        volatility_drift: ArrayLike = 0.2,
    ) -> None:
        super().__init__(dynamic, volatility, persistence, volatility_drift)
        require_count("order", order, 2)
        self.order = int(order)

    def _to_regression_data(self, data: SeriesData) -> RegressionData:
        if np.ndim(data.Y) != 2 or data.Y.shape[1] != 1 or data.X is not None:
            raise InputError(
                f"TrendFilter takes one series and no predictors; Y has shape {np.shape(data.Y)}. "
                "Use jax.vmap for several series, and DynamicShrinkageRegression for predictors."
            )
        return RegressionData(data.Y[:, 0], np.ones(data.Y.shape), data.valid)

    def _build_signal(
        self, y: Series, observed: PeriodMask, X: Paths, initial_variance: TermVector
    ) -> TrendSignal:
        return TrendSignal(y, observed, self.order)

    def _build_path_posterior(
        self, problem: ShrinkageProblem, parameters: VarianceParameters, moments: SignalMoments
    ) -> tuple[Normal, AbstractJointDistribution]:
        mean = problem.restore_coefficients(moments.mean)[:, 0]
        variance = problem.scaling.y_scale**2 * problem.restore_order(moments.variance)[:, 0]
        return Normal(mean, variance), _TrendDistribution(problem, parameters)


@final
class DynamicShrinkageRegression(AbstractDynamicShrinkage):
    """Time-varying regression whose coefficients may be zero or constant, drift or jump.

        y[t] = X[t]'coef[t] + N(0, sigma^2),    coef[t, j] - coef[t-1, j] ~ N(0, exp(h[t, j])),
        h[t, j] = mu[j] + phi[j] (h[t-1, j] - mu[j]) + Z(1/2, 1/2)

    Every initial coefficient but the intercept has a horseshoe prior. Fit it to a formula with
    `vb.estimate`, or to `vb.RegressionData(y, X)` with `vb.fit`. The methods are those of
    `TrendFilter`. The outputs are `coef` and the noise `variance`.

    Parameters
    ----------
    dynamic : bool, default True
        Whether h is autoregressive, so that large changes cluster in time. If false, phi is 0 and
        the prior is the static horseshoe.
    volatility : bool, default False
        Whether the log variance of the noise follows a random walk. `variance` is then a path.
    persistence : pair of float, default (10, 2)
        Shapes of the beta prior on (phi + 1) / 2.
    volatility_drift : float, default 0.2
        Scale of the half-normal prior on the standard deviation of that random walk's increments.

    References
    ----------
    Kowal, D. R., Matteson, D. S. and Ruppert, D. (2019). Dynamic shrinkage processes. Journal of
    the Royal Statistical Society B 81(4), 781-804.

    Examples
    --------
    >>> import numpy as np, pandas as pd, vbjax as vb
    >>> rng = np.random.default_rng(0)
    >>> table = pd.DataFrame({"x": rng.normal(size=60)})
    >>> table["y"] = rng.normal(2 * table["x"] * (table.index >= 30), 0.3)
    >>> model = vb.DynamicShrinkageRegression()
    >>> result = vb.estimate(model, table, "y ~ x", method=vb.CoordinateAscent())
    >>> slope = result.tidy("coef").query("term == 'x'")["mean"]
    >>> round(slope.iloc[0]), round(slope.iloc[-1])
    (0, 2)
    """

    data_type: ClassVar[type] = RegressionData
    path_name: ClassVar[str] = "coef"
    path_dims: ClassVar[tuple[str, ...]] = ("time", "term")

    def __init__(
        self,
        *,
        dynamic: bool = True,
        volatility: bool = False,
        persistence: Sequence[float] | ArrayLike = (10, 2),
        volatility_drift: ArrayLike = 0.2,
    ) -> None:
        super().__init__(dynamic, volatility, persistence, volatility_drift)

    def _to_regression_data(self, data: RegressionData) -> RegressionData:
        return data

    def _build_signal(
        self, y: Series, observed: PeriodMask, X: Paths, initial_variance: TermVector
    ) -> RegressionSignal:
        return RegressionSignal(y, observed, X, initial_variance)

    def _build_path_posterior(
        self, problem: ShrinkageProblem, parameters: VarianceParameters, moments: SignalMoments
    ) -> tuple[Normal, AbstractJointDistribution]:
        xp = get_namespace(parameters)
        signal = problem.signal
        assert isinstance(signal, RegressionSignal)
        rows, columns = problem.row_indices, problem.column_indices
        W, noise_variance = parameters.compute_variances()

        # The same system in the user's order, where padding has no outcome and no innovation.
        is_new_period = xp.diff(rows, prepend=-1) > 0
        restored_signal = RegressionSignal(
            signal.y[rows],
            signal.observed[rows] & is_new_period,
            problem.restore_order(signal.X),
            signal.initial_variance[columns],
        )
        restored_W = xp.where(is_new_period[:, None], problem.restore_order(W), 0)
        system = restored_signal.build_system(restored_W, noise_variance[rows])

        # Forecasts use each term's mean squared innovation as its state variance.
        squares = (W * moments.innovation_score) ** 2 + W - W**2 * moments.innovation_information
        weights = (problem.period_mask & (np.arange(len(W)) > 0)).astype(W.dtype)
        state_variance = weights @ squares / weights.sum()
        forecast_state = ForecastDynamics(
            xp.ones_like(state_variance), state_variance[columns], noise_variance[rows[-1]]
        )
        joint = CoefficientPaths(system, problem.scaling, forecast_state)
        mean = problem.restore_order(moments.mean)
        return joint.compute_marginal(mean, problem.restore_order(moments.variance)), joint
