"""`GaussianMixture`: x_i ~ N(mean_k, covariance_k) with probability weight_k."""

import functools
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple, Self, final

import equinox as eqx
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from numpy.typing import ArrayLike

from vbjax.backend import linalg
from vbjax.backend.control_flow import map_items
from vbjax.backend.conversion import as_array, as_required_array, cast_tree, concrete_to_numpy
from vbjax.backend.namespace import get_namespace, stop_gradient
from vbjax.backend.precision import preserve_float64
from vbjax.backend.reductions import logsumexp
from vbjax.data import SeriesData
from vbjax.errors import InputError
from vbjax.inference.coordinate_ascent import AbstractSweepModel
from vbjax.inference.model import AbstractMethod
from vbjax.models import standardization
from vbjax.models.mixture.components import (
    LOG_2_PI,
    MixturePrior,
    NaturalParameters,
    PerComponent,
    PerSeries,
    RowBlocks,
    Statistics,
    add_to_constant,
    compute_kl_divergence,
    compute_moments,
    compute_natural_parameters,
    count_features,
    run_e_step,
    run_m_step,
    split_into_blocks,
)
from vbjax.models.mixture.initialization import run_pilot
from vbjax.models.mixture.linear_response import MAX_STATISTICS, build_variational_posterior
from vbjax.models.mixture.squarem import MixtureState, run_squarem_step
from vbjax.posterior.fit import Fit, ObjectiveKind, Uncertainty, require_fit
from vbjax.posterior.marginals import Point
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Array, Scalar
from vbjax.validation import (
    Check,
    Labels,
    check_positive,
    enforce_checks,
    is_not_finite,
    require_count,
    require_flag,
    require_shape,
)

MAX_COMPONENTS = 500
MAX_COLUMNS = 200
MAX_RESTARTS = 1000
MIN_PILOT_ROWS = 2048
PILOT_ROWS_PER_COLUMN = 15  # for each component
OBJECTIVE_SCALE = 1000.0  # a sweep's change is its gain in the objective divided by this


class StandardizedRows(NamedTuple):
    """The rows (Y - `center`) / `scale` with weight 0 for padding, and the pilot's subsample."""

    x: Float[Array, "row series"]
    row_weights: Float[Array, " row"]
    center: PerSeries
    scale: PerSeries
    pilot_x: Float[Array, "pilot_row series"]
    pilot_row_weights: Float[Array, " pilot_row"]


class MixtureProblem(NamedTuple):
    """The standardised data, with the prior for VB or the parameters of any known components."""

    blocks: RowBlocks
    center: PerSeries
    scale: PerSeries
    prior: MixturePrior | None
    known_parameters: NaturalParameters | None


@final
class GaussianMixture(AbstractSweepModel):
    """A finite mixture of Gaussians with full covariance matrices, fitted by EM or by VB.

    Each row is N(means[k], covariances[k]) with probability weights[k]. Fit it with `vb.estimate`,
    or with `vb.fit` to an array with observations in rows. The outputs are `weights`, `means` and
    `covariances`, in decreasing order of weight.

    Parameters
    ----------
    components : int, default 2
        Number of components, at most 500.
    variational : bool, default False
        Whether to approximate the posterior by VB, under Dirichlet and normal-Wishart priors,
        instead of maximising the likelihood by EM.
    restarts : int, default 8
        Number of short EM runs, of which the best is run to convergence.
    concentration : float, default 1.0
        Parameter of the symmetric Dirichlet prior on the weights, for VB.
    means : array_like of shape (component, column), optional
        Means of known components, which keep their order. EM then estimates only the weights.
    covariances : array_like of shape (component, column, column), optional
        Covariances of the known components. With one column, both may be vectors.

    References
    ----------
    Dempster, A. P., Laird, N. M. and Rubin, D. B. (1977). Maximum likelihood from incomplete data
    via the EM algorithm. Journal of the Royal Statistical Society B 39(1), 1-38.

    Varadhan, R. and Roland, C. (2008). Simple and globally convergent methods for accelerating the
    convergence of any EM algorithm. Scandinavian Journal of Statistics 35(2), 335-353.

    Giordano, R., Broderick, T. and Jordan, M. I. (2015). Linear response methods for accurate
    covariance estimates from mean field variational Bayes. Advances in Neural Information
    Processing Systems 28.

    Examples
    --------
    >>> import numpy as np, pandas as pd, vbjax as vb
    >>> wage = np.random.default_rng(0).normal(np.repeat([10, 20], [70, 30]))
    >>> result = vb.estimate(vb.GaussianMixture(2), pd.DataFrame({"wage": wage}))
    >>> result.tidy("weights")["mean"].round(2).tolist()
    [0.7, 0.3]
    """

    components: int = eqx.field(static=True)
    variational: bool = eqx.field(static=True)
    restarts: int = eqx.field(static=True)
    concentration: Array
    means: Array | None
    covariances: Array | None

    dataframe_adapter: ClassVar[str] = "vbjax.models.mixture.frame:estimate"
    data_type: ClassVar[type] = object
    has_numpy_stages: ClassVar[bool] = True
    has_numpy_sweeps: ClassVar[bool] = True
    dims: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "weights": ("component",),
        "means": ("component", "series"),
        "covariances": ("component", "series", "other"),
    }

    def __init__(
        self,
        components: int = 2,
        *,
        variational: bool = False,
        restarts: int = 8,
        concentration: ArrayLike = 1.0,
        means: ArrayLike | None = None,
        covariances: ArrayLike | None = None,
    ) -> None:
        require_count("components", components, MAX_COMPONENTS)
        require_count("restarts", restarts, MAX_RESTARTS)
        self.components = int(components)
        self.restarts = int(restarts)
        self.variational = require_flag("variational", variational)
        self.concentration = as_required_array(concentration, "concentration")
        known_means = as_array(means, "means")
        known_covariances = as_array(covariances, "covariances")
        if (means is None) != (covariances is None) or (variational and means is not None):
            raise InputError(
                "Known components need both means and covariances, and variational=False."
            )
        if np.ndim(known_means) == np.ndim(known_covariances) == 1:
            known_means = known_means[:, None]
            known_covariances = known_covariances[:, None, None]
        self.means = known_means
        self.covariances = known_covariances

    @property
    def uncertainty(self) -> Uncertainty:  # type: ignore[override]
        return "variational" if self.variational else "none"

    @property
    def objective_kind(self) -> ObjectiveKind:  # type: ignore[override]
        return "ELBO" if self.variational else "log likelihood"

    def bind_data(
        self, data: SeriesData | ArrayLike, dtype: np.dtype, labels: Labels
    ) -> tuple[Self, SeriesData]:
        if not isinstance(data, SeriesData):
            data = SeriesData(as_required_array(data, "data"))
        return self, cast_tree(data, dtype)

    def generate_checks(self, data: SeriesData) -> Iterator[Check]:
        if np.ndim(data.Y) != 2 or data.X is not None or not data.Y.size:
            raise InputError("GaussianMixture takes one array, with an observation in each row.")
        dimension = data.Y.shape[1]
        require_count("The number of columns", dimension, MAX_COLUMNS)
        if self.variational and self.components * count_features(dimension) > MAX_STATISTICS:
            raise InputError(
                f"VB takes up to {MAX_STATISTICS:,} parameters in total. Use EM, or fewer "
                "components or columns."
            )
        require_shape("valid", data.valid, data.Y.shape[:1])
        require_shape("concentration", self.concentration, ())
        yield check_positive("concentration", self.concentration)
        yield _check_finite_values(data)
        yield Check(
            data.periods.sum() < self.components,
            f"{self.components} components need at least as many rows.",
        )
        yield Check(
            standardization.is_constant(data.Y, data.periods),
            "The values of {series} never vary. Remove the column.",
            ("series",),
        )
        if self.means is not None and self.covariances is not None:
            require_shape("means", self.means, (self.components, dimension))
            require_shape("covariances", self.covariances, (self.components, dimension, dimension))
            yield Check(is_not_finite(self.means).any(), "means must be finite.")
            yield Check(
                ~linalg.is_positive_definite(self.covariances),
                "covariances must be symmetric and positive definite.",
            )

    def preprocess_data(
        self, method: AbstractMethod, data: SeriesData, key: PRNGKeyArray | None
    ) -> tuple[Self, StandardizedRows]:
        """Standardise the columns, and take a systematic sample of the rows for the pilot."""
        xp = get_namespace(data)
        is_valid = data.periods
        row_weights = is_valid.astype(data.Y.dtype)
        center = row_weights @ xp.where(is_valid[:, None], data.Y, 0) / row_weights.sum()
        x = xp.where(is_valid[:, None], data.Y, center[None]) - center[None]
        scale = xp.sqrt(row_weights @ x**2 / row_weights.sum())
        x /= scale[None]

        # The sort key depends only on a row's values, not on the order of rows or columns.
        sort_key = (x * (x + 0.3)) @ xp.ones_like(scale)
        order = xp.argsort(xp.where(is_valid, sort_key, xp.inf))
        pilot_size = max(MIN_PILOT_ROWS, PILOT_ROWS_PER_COLUMN * self.components * (len(scale) + 1))
        valid_count = is_valid.sum()
        ranks = xp.arange(min(pilot_size, len(x)))
        spaced_ranks = (2 * ranks + 1) * valid_count // (2 * pilot_size)
        pilot_rows = order[xp.where(valid_count > pilot_size, spaced_ranks, ranks)]
        return self, StandardizedRows(
            x, row_weights, center, scale, x[pilot_rows], row_weights[pilot_rows]
        )

    def initialize_state(
        self, data: StandardizedRows, key: PRNGKeyArray | None
    ) -> tuple[MixtureProblem, MixtureState]:
        xp = get_namespace(self, data, key)
        known_parameters = None
        if self.means is None or self.covariances is None:
            x, row_weights = stop_gradient((data.pilot_x, data.pilot_row_weights))
            statistics = run_pilot(x, row_weights, self.components, self.restarts, key)
            statistics = statistics * data.row_weights.sum() / data.pilot_row_weights.sum()
        else:
            ones = xp.ones_like(self.means[:, 0])
            known_parameters = compute_natural_parameters(
                constant=-len(data.scale) * LOG_2_PI / 2 * ones,
                mean=(self.means - data.center[None]) / data.scale[None],
                scatter=self.covariances / xp.outer(data.scale, data.scale)[None],
                degrees=ones,
            )
            statistics = xp.ones_like(known_parameters)
        prior = None
        if self.variational:
            count, _, scatter = compute_moments(statistics, None)
            within_variance = scatter.sum(axis=0).diagonal() / count.sum()
            prior = MixturePrior(self.concentration, within_variance.mean() / 10, within_variance)
        blocks = split_into_blocks(data.x, data.row_weights)
        state = MixtureState(
            statistics=statistics,
            objective=xp.full((), -xp.inf, statistics.dtype),
            next_statistics=statistics,
            max_step_length=xp.ones((), statistics.dtype),
        )
        return MixtureProblem(blocks, data.center, data.scale, prior, known_parameters), state

    def run_sweep(
        self, problem: MixtureProblem, state: MixtureState
    ) -> tuple[MixtureState, Scalar]:
        updated = run_squarem_step(functools.partial(_update_statistics, problem), state)
        return updated, (abs(updated.objective - state.objective) / OBJECTIVE_SCALE).clip(max=1)

    def fixed_point_map(self, problem: MixtureProblem, state: MixtureState) -> MixtureState:
        if self.variational:
            raise InputError("A variational mixture has no derivatives; one fitted by EM does.")
        statistics, objective = _update_statistics(problem, state.statistics)
        max_step_length = stop_gradient(state.max_step_length)
        return MixtureState(statistics, objective, statistics, max_step_length)

    def compute_objective(self, problem: MixtureProblem, state: MixtureState) -> Scalar:
        log_jacobian = (
            problem.blocks.row_weights.sum() * get_namespace(problem).log(problem.scale).sum()
        )
        return state.objective - log_jacobian

    def build_posterior(self, problem: MixtureProblem, state: MixtureState) -> Posterior:
        xp = get_namespace(state)
        blocks, center, scale, prior, _ = problem
        if self.means is not None and self.covariances is not None:
            weights = _compute_weights(state.statistics)
            return _build_point_posterior(weights, self.means, self.covariances)
        statistics = state.statistics[xp.argsort(-state.statistics[:, 0])]
        if prior is not None:
            return build_variational_posterior(blocks, statistics, prior, center, scale)
        count, mean, scatter = compute_moments(statistics, None)
        return _build_point_posterior(
            weights=count / count.sum(),
            means=center[None] + scale[None] * mean,
            covariances=xp.outer(scale, scale)[None] * scatter / count[:, None, None],
        )


def _update_statistics(
    problem: MixtureProblem, statistics: Statistics
) -> tuple[Statistics, Scalar]:
    """Return the statistics after an M-step and an E-step, and the objective at `statistics`."""
    if problem.known_parameters is None:
        parameters = run_m_step(statistics, problem.prior)
    else:
        parameters = add_to_constant(
            problem.known_parameters, get_namespace(statistics).log(_compute_weights(statistics))
        )
    next_statistics, objective = run_e_step(problem.blocks, parameters)
    if problem.prior is not None:
        objective -= compute_kl_divergence(statistics, parameters, problem.prior)
    return next_statistics, objective


def _compute_weights(statistics: Statistics) -> PerComponent:
    counts = statistics[:, 0] + np.finfo(statistics.dtype).eps
    return counts / counts.sum()


def _build_point_posterior(weights: Array, means: Array, covariances: Array) -> Posterior:
    return Posterior(
        {"weights": Point(weights), "means": Point(means), "covariances": Point(covariances)}
    )


def _check_finite_values(data: SeriesData) -> Check:
    return Check(
        is_not_finite(data.Y) & data.periods[:, None],
        "The value of {series} is missing or infinite in {row}. Fill it in, or drop the row.",
        ("row", "series"),
    )


@preserve_float64
def memberships(fit: Fit, Y: ArrayLike) -> tuple[Array, Array]:
    """Return each row's component probabilities and log density, at a mixture's estimates.

    Parameters
    ----------
    fit : Fit
        A fit of `GaussianMixture`. After VB, the posterior means are used.
    Y : array_like of shape (row, column)
        Observations with the fitted columns and no missing values.

    Returns
    -------
    probabilities : array of shape (row, component)
        The posterior probability of each component.
    log_density : array of shape (row,)
        The log density of the mixture.

    Examples
    --------
    >>> import jax, numpy as np, vbjax as vb
    >>> jax.config.update("jax_enable_x64", True)
    >>> wage = np.random.default_rng(0).normal(np.repeat([10, 20], [70, 30]))
    >>> fit = vb.fit(vb.GaussianMixture(2), wage)
    >>> probabilities, log_density = vb.memberships(fit, [9.5, 21.0])
    >>> probabilities.round(2).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    require_fit(fit, "fit", GaussianMixture, "a fit of GaussianMixture")
    weights, means, covariances = (fit.posterior[name].mean for name in fit.model.dims)
    data = cast_tree(SeriesData(Y), means.dtype)
    dimension = means.shape[1]
    require_shape("Y", data.Y, (len(data.Y) if data.Y.ndim else 1, dimension))
    enforce_checks([_check_finite_values(data)])
    rows, weights, means, covariances = concrete_to_numpy((data.Y, weights, means, covariances))
    xp = get_namespace(rows, weights, means, covariances)

    def compute_squared_distances(component: tuple[Array, Array]) -> Array:
        mean, whitener = component
        return (((rows - mean[None]) @ whitener.T) ** 2).sum(axis=1)

    cholesky = linalg.cholesky(covariances)
    whiteners = linalg.invert_lower(cholesky)
    squared_distances = map_items(xp, compute_squared_distances, (means, whiteners), rows.size)
    constant = xp.log(weights) - xp.log(cholesky.diagonal(axis1=1, axis2=2)).sum(axis=1)
    log_joint = constant[:, None] - (squared_distances + dimension * LOG_2_PI) / 2
    log_density = logsumexp(log_joint)
    return xp.exp(log_joint - log_density[None]).T, log_density
