"""`TVPVAR`: a vector autoregression with time-varying coefficients and covariance."""

from collections.abc import Iterator, Mapping
from statistics import NormalDist
from typing import Any, ClassVar, NamedTuple, cast, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PRNGKeyArray

from vbjax.backend.buckets import BATCH_DIM, round_up_size
from vbjax.backend.control_flow import map_by_device, map_items, scan
from vbjax.backend.keys import to_threefry_key
from vbjax.backend.namespace import get_namespace
from vbjax.backend.random import derive_key, draw_hashed_uniforms
from vbjax.data import RegressionData, SeriesData
from vbjax.errors import InputError
from vbjax.inference.coordinate_ascent import AbstractSweepModel
from vbjax.inference.model import LoopInputs, replace_static_fields
from vbjax.models.regression.coefficient_paths import CoefficientPaths
from vbjax.models.standardization import is_constant
from vbjax.models.tvp_regression import search
from vbjax.models.tvp_regression.model import TVPRegression
from vbjax.models.tvp_regression.problem import TVPProblem
from vbjax.models.var.equations import EstimationOrder, VARPosterior, build_triangular_system
from vbjax.posterior.fit import ObjectiveKind, Uncertainty
from vbjax.posterior.marginals import Covariance, Marginal, Normal
from vbjax.posterior.outputs import Posterior
from vbjax.statespace.smoother.moments import choose_form
from vbjax.typing import Array, Scalar
from vbjax.validation import Check, require_count

DEFAULT_DRIFT = 0.1
MAX_LAGS = 1000
MAX_COEFFICIENTS = 20_000_000
# The reduced form's variances are estimated from BATCH_COUNT * BATCH_SIZE draws.
BATCH_COUNT = 10
BATCH_SIZE = 20
MIN_SERIES_BUCKET = 4


class VARProblem(NamedTuple):
    """The stacked problems of the regressions, and the fixed fields of `VARPosterior`.

    The loop does not receive the last two. Its padding adds equations without periods.
    """

    equations: TVPProblem
    order: EstimationOrder | None = None
    last_values: Array | None = None


@final
class TVPVAR(AbstractSweepModel):
    """Time-varying parameter VAR with variable selection and stochastic volatility.

    The reduced form is::

        y_t = c_t + B_1t y_{t-1} + ... + B_Lt y_{t-L} + D_t X_t + u_t,      Var(u_t) = Sigma_t

    It is estimated as a triangular system, with one `TVPRegression` for each series. The intercept
    and each series' first autoregressive coefficient are always included.

    Fit the model with `vb.estimate` on a dataframe, or with `vb.fit` on `SeriesData`. Its outputs
    are `coef` (time, series, term) and `covariance` (time, series, other), in reduced form. The
    terms are the intercept, every series at lag 1, at lag 2 and so on, and then the columns of `X`.

    Parameters
    ----------
    lags : int, default 1
        The number of lags of each endogenous series, at least 1.
    select : bool, default True
        Whether to select predictors and allow breaks, as in `TVPRegression`.
    **hyperparameters : float
        `slab_variance`, `drift`, `switches` and `volatility_drift`, as in `TVPRegression`. Here
        `drift` defaults to 0.1. For each series it is multiplied by the standard deviation of the
        differences over that of the levels, if this ratio is below 1.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> import vbjax as vb
    >>> Y = np.random.default_rng(0).normal(size=(60, 2))
    >>> result = vb.estimate(vb.TVPVAR(select=False), pd.DataFrame(Y, columns=["gdp", "rate"]))
    >>> result.tidy("coef")["term"].unique().tolist()
    ['Intercept', 'lag(gdp)', 'lag(rate)']
    """

    lags: int = eqx.field(static=True)
    equation: TVPRegression

    dataframe_adapter: ClassVar[str] = "vbjax.models.var.frame:estimate"
    data_type: ClassVar[type] = SeriesData
    uncertainty: ClassVar[Uncertainty] = "variational"
    objective_kind: ClassVar[ObjectiveKind] = "ELBO"
    has_numpy_stages: ClassVar[bool] = True
    dims: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "coef": ("time", "series", "term"),
        "covariance": ("time", "series", "other"),
    }

    def __init__(self, lags: int = 1, *, select: bool = True, **hyperparameters: Any) -> None:
        require_count("lags", lags, MAX_LAGS)
        for name in hyperparameters:
            if name not in TVPRegression.hyperparameters:
                raise InputError(f"TVPVAR has no option {name!r}.")
        hyperparameters.setdefault("drift", DEFAULT_DRIFT)
        self.lags = int(lags)
        self.equation = TVPRegression(select, **hyperparameters)

    def generate_checks(self, data: SeriesData) -> Iterator[Check]:
        yield from data.generate_checks()
        yield from self.equation.generate_hyperparameter_checks()
        period_count, series_count = data.Y.shape
        exogenous_count = 0 if data.X is None else data.X.shape[1]
        window = self.lags + 1
        column_count = 1 + series_count * window + exogenous_count
        if period_count * series_count * column_count > MAX_COEFFICIENTS:
            raise InputError(
                f"{series_count} series with {self.lags} lags over {period_count:,} periods is "
                f"past the limit of {MAX_COEFFICIENTS:,} coefficients. Use fewer series, lags or "
                "periods."
            )
        choose_form(period_count, column_count)  # raises if one regression is too large
        xp = get_namespace(data)
        row_order = xp.argsort(~data.periods, stable=True)
        is_complete = (~xp.isnan(data.Y).any(axis=1) & data.periods)[row_order]
        complete_count = xp.cumsum(xp.concatenate([np.zeros(window, bool), is_complete]))
        is_usable = complete_count[window:] - complete_count[:-window] == window
        yield Check(
            is_usable.sum() <= series_count,
            f"A VAR of {series_count} series needs more than {series_count} periods in which "
            f"every series and its {self.lags} lags are observed. Use fewer lags or series.",
        )
        yield Check(
            is_constant(data.Y[row_order], is_usable),
            "The series {series} never varies. Remove it.",
            ("series",),
        )
        if data.X is not None:
            yield Check(
                is_constant(data.X[row_order], is_usable),
                "The predictor {term} is constant, and a VAR already has an intercept. Remove it.",
                ("term",),
            )

    def initialize_state(
        self, data: SeriesData, key: PRNGKeyArray | None
    ) -> tuple[VARProblem, search.SearchState]:
        xp = get_namespace(self, data)
        system = build_triangular_system(data, self.lags)
        # Iterated forecasts compound time variation, especially for a persistent series. But time
        # variation itself makes a series look persistent, so the ratio enters by its square root.
        drift_multipliers = xp.minimum(system.von_neumann_ratio, 1) ** 0.5

        def initialize_equation(
            inputs: tuple[RegressionData, Array, Scalar],
        ) -> tuple[TVPProblem, search.SearchState]:
            regression, is_exempt, drift_multiplier = inputs
            problem = self.equation.build_problem(regression, is_exempt)
            problem = problem._replace(state_variance=problem.state_variance * drift_multiplier)
            return problem, search.initialize_search(problem, self.equation.select)

        inputs = (system.data, system.is_first_autoregressive, drift_multipliers)
        equations, states = map_items(xp, initialize_equation, inputs, cells_per_item=1)
        return VARProblem(equations, system.order, system.last_values), states

    def prepare_loop(self, problem: VARProblem) -> LoopInputs:
        equation, equations, sizes = self.equation.prepare_loop(problem.equations)
        series_bucket = round_up_size(len(equations.data.y), MIN_SERIES_BUCKET)
        model = replace_static_fields(self, lags=1, equation=equation)
        return LoopInputs(model, VARProblem(equations), {**sizes, BATCH_DIM: series_bucket})

    def run_sweep(
        self, problem: VARProblem, state: search.SearchState
    ) -> tuple[search.SearchState, Scalar]:
        def advance_equation(
            inputs: tuple[TVPProblem, search.SearchState],
        ) -> tuple[search.SearchState, Scalar]:
            equation, state = inputs
            return lax.cond(
                equation.data.periods.any(),
                lambda: self.equation.run_sweep(equation, state),
                lambda: (state, jnp.zeros_like(state.round_count)),
            )

        state, changes = map_by_device(advance_equation, (problem.equations, state))
        return state, changes.max()

    def fixed_point_map(self, problem: VARProblem, state: search.SearchState) -> search.SearchState:
        return map_by_device(
            lambda pair: self.equation.fixed_point_map(*pair), (problem.equations, state)
        )

    def compute_objective(self, problem: VARProblem, state: search.SearchState) -> Scalar:
        return (state.best.elbo - problem.equations.log_jacobian).sum()

    def build_posterior(self, problem: VARProblem, state: search.SearchState) -> Posterior:
        def build_equation(
            pair: tuple[TVPProblem, search.SearchState],
        ) -> tuple[Array, CoefficientPaths, Marginal]:
            posterior = self.equation.build_posterior(*pair)
            paths = cast(CoefficientPaths, posterior.joint)
            return posterior["coef"].mean, paths, posterior["variance"]

        assert problem.order is not None
        assert problem.last_values is not None
        coef, paths, variance = map_by_device(build_equation, (problem.equations, state))
        joint = VARPosterior(paths, variance, problem.order, problem.last_values)
        # The reduced-form coefficients are linear in each regression's, and the regressions are
        # independent, so the plug-in value is their exact mean.
        rows = problem.order.rows.astype(int)
        plug_in = joint.compute_outputs(coef.swapaxes(0, 1)[rows], variance.mean.T[rows])
        return Posterior(_estimate_marginals(joint, plug_in), joint)


def _estimate_marginals(joint: VARPosterior, plug_in: dict[str, Array]) -> dict[str, Marginal]:
    """Estimate the reduced form's marginals from draws of its deviations from `plug_in`."""
    xp = get_namespace(plug_in)
    factorizations = joint.factorize_equations()
    rows = joint.order.rows.astype(int)

    def accumulate_batch(
        totals: tuple[Array, dict[str, Array]], inputs: tuple[Array, Array]
    ) -> tuple[tuple[Array, dict[str, Array]], None]:
        index, normals = inputs
        key = derive_key(to_threefry_key(None), index)
        draws = joint.compute_outputs(
            *joint.draw_triangular_form(factorizations, key, BATCH_SIZE, rows, normals)
        )
        deviations = {name: values - plug_in[name][None] for name, values in draws.items()}
        mean_squares = {name: (values**2).mean(axis=0) for name, values in deviations.items()}
        batch = (deviations["covariance"].mean(axis=0), mean_squares)
        return jax.tree.map(lambda total, part: total + part / BATCH_COUNT, totals, batch), None

    zeros = jax.tree.map(xp.zeros_like, (plug_in["covariance"], plug_in))
    # A Latin hypercube for the volatilities removes most of the covariances' Monte Carlo error.
    draw_count = BATCH_COUNT * BATCH_SIZE
    quantiles = np.array([NormalDist().inv_cdf((i + 0.5) / draw_count) for i in range(draw_count)])
    strata = draw_hashed_uniforms(None, (draw_count, joint.series_count)).argsort(axis=0)
    normals = (quantiles / quantiles.std())[strata].reshape(BATCH_COUNT, BATCH_SIZE, -1)
    batches = (xp.arange(BATCH_COUNT), xp.asarray(normals, joint.last_values.dtype))
    (bias, mean_squares), _ = scan(xp, accumulate_batch, zeros, batches)
    covariance_variance = mean_squares["covariance"] - bias**2
    return {
        "coef": Normal(plug_in["coef"], mean_squares["coef"]),
        "covariance": Covariance(plug_in["covariance"] + bias, covariance_variance),
    }
