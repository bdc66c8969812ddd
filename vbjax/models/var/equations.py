"""A VAR as a triangular system of regressions, and its reduced form.

    y_it = g_it'x_t + sum_{k<i} a_ikt y_kt + e_it,        x_t = (1, y_{t-1}, ..., y_{t-L}, X_t).

The errors are independent, so the regressions are estimated separately. With the impact matrix
C = (I - A)^-1, the reduced form has coefficients C G and covariance C Var(e) C'.

In this module the series are in estimation order, and padding rows come last. Every regression has
the same columns: x_t, and then y_t with zeros for k >= i.
"""

from typing import ClassVar, NamedTuple, final

import equinox as eqx
from jaxtyping import Bool, Float, PRNGKeyArray

from vbjax.backend.control_flow import map_by_device
from vbjax.backend.indexing import set_at
from vbjax.backend.namespace import get_namespace
from vbjax.backend.random import derive_key, draw_normals
from vbjax.data import RegressionData, SeriesData
from vbjax.models.regression.coefficient_paths import CoefficientPaths
from vbjax.posterior.marginals import LogNormal
from vbjax.posterior.outputs import AbstractJointDistribution
from vbjax.statespace.smoother.moments import Factorization, factorize_covariance
from vbjax.typing import Array


class EstimationOrder(NamedTuple):
    """The index in estimation order of each of the user's rows, series and terms, as floats."""

    rows: Float[Array, " time"]
    series: Float[Array, " series"]
    terms: Float[Array, " term"]


class TriangularSystem(NamedTuple):
    """The regressions of a VAR, stacked on a first axis.

    Attributes
    ----------
    is_first_autoregressive
        A mask of the column that holds the first lag of each regression's outcome.
    von_neumann_ratio
        The variance of each series' differences divided by the variance of its levels: near 0 for
        a random walk, and 2 for white noise.
    last_values
        y_T, ..., y_{T-L+1}.
    """

    data: RegressionData
    is_first_autoregressive: Bool[Array, "series column"]
    von_neumann_ratio: Float[Array, " series"]
    order: EstimationOrder
    last_values: Float[Array, "lag series"]


def build_triangular_system(data: SeriesData, lags: int) -> TriangularSystem:
    """Stack the regressions. A period is observed if every series is, in it and in its lags."""
    xp = get_namespace(data)
    series_count = data.Y.shape[1]
    row_order = xp.argsort(~data.periods, stable=True)
    is_period = data.periods[row_order]
    Y = xp.where(is_period[:, None], data.Y[row_order], xp.nan)
    # The priors are not symmetric in the series, so they are sorted: most persistent first.
    ratio = xp.nanvar(xp.diff(Y, axis=0), axis=0) / xp.nanvar(Y, axis=0)
    series_order = xp.argsort(ratio, stable=True)
    Y = Y[:, series_order]

    padded = xp.pad(Y, ((lags, 0), (0, 0)), constant_values=xp.nan)
    lagged = [padded[lags - lag : -lag] for lag in range(1, lags + 1)]
    exogenous = Y[:, :0] if data.X is None else data.X[row_order]
    columns = xp.column_stack([xp.ones_like(Y[:, 0]), *lagged, exogenous, Y])
    term_count = columns.shape[1] - series_count
    is_complete = ~xp.isnan(columns).any(axis=1, keepdims=True)
    equation_index = xp.arange(series_count)[:, None]
    column_index = xp.arange(columns.shape[1])[None]
    is_predictor = column_index < term_count + equation_index
    stacked = RegressionData(
        xp.where(is_complete, Y, xp.nan).T,
        xp.where(is_predictor[:, None] & is_complete[None], columns[None], 0),
        xp.tile(is_period, (series_count, 1)),
    )

    series_indices = xp.argsort(series_order)
    lag_indices = 1 + series_count * xp.arange(lags)[:, None] + series_indices[None]
    term_indices = set_at(
        xp.arange(term_count), slice(1, 1 + lag_indices.size), lag_indices.ravel()
    )
    return TriangularSystem(
        data=stacked,
        is_first_autoregressive=column_index == 1 + equation_index,
        von_neumann_ratio=ratio[series_order],
        order=EstimationOrder(
            rows=xp.argsort(row_order).astype(Y.dtype),
            series=series_indices.astype(Y.dtype),
            terms=term_indices.astype(Y.dtype),
        ),
        last_values=padded[is_period.sum() + xp.arange(lags)[::-1]],
    )


def compute_reduced_form(coef: Float[Array, "*batch series column"]) -> tuple[Array, Array]:
    """Return the reduced-form coefficients and the impact matrix C."""
    xp = get_namespace(coef)
    series_count = coef.shape[-2]
    power = xp.tril(coef[..., -series_count:], -1)
    # A is nilpotent, so C = (I + A)(I + A^2)(I + A^4)... has finitely many factors.
    impact = power + xp.broadcast_to(xp.eye(series_count, dtype=coef.dtype), power.shape)
    for _ in range(max((series_count - 1).bit_length() - 1, 0)):
        power = power @ power
        impact += impact @ power
    return impact @ coef[..., :-series_count], impact


@final
class VARPosterior(AbstractJointDistribution):
    """The stacked posteriors of the regressions. `last_values` is y_T, ..., y_{T-L+1}."""

    paths: CoefficientPaths
    variance: LogNormal
    order: EstimationOrder
    last_values: Array

    samples_in_numpy: ClassVar[bool] = True

    @property
    def series_count(self) -> int:
        """The number of endogenous series."""
        return self.last_values.shape[1]

    @property
    def exogenous_count(self) -> int:
        """The number of exogenous predictors."""
        return len(self.order.terms) - 1 - self.last_values.size

    def factorize_equations(self) -> Factorization:
        """Return the regressions' stacked factorisations, which every batch of draws can reuse."""

        def factorize_equation(paths: CoefficientPaths) -> Factorization:
            # A function cannot be stacked, and sampling needs no derivatives.
            factorization = factorize_covariance(paths.system)
            return eqx.tree_at(lambda tree: tree.pullback, factorization, None)

        return map_by_device(factorize_equation, self.paths)

    def draw_triangular_form(
        self,
        factorizations: Factorization,
        key: PRNGKeyArray,
        draw_count: int,
        rows: Array,
        normals: Float[Array, "draw series"] | None = None,
    ) -> tuple[Float[Array, "draw row series column"], Float[Array, "draw row series"]]:
        """Draw the regressions' coefficients and noise variances in `rows`.

        Volatility is persistent, so each draw uses one of the standard `normals` for all periods.
        By default they are drawn too.
        """
        xp = get_namespace(self.last_values)

        def draw_coefficients(inputs: tuple[CoefficientPaths, Factorization, Array]) -> Array:
            paths, factorization, stream = inputs
            return paths.draw_paths(factorization, derive_key(key, stream), draw_count)[:, rows]

        streams = xp.arange(self.series_count) + 1
        coef = map_by_device(draw_coefficients, (self.paths, factorizations, streams))
        if normals is None:
            normals = draw_normals(derive_key(key, 0), (draw_count, self.series_count), coef.dtype)
        variance = self.variance.transform_normal_draws(normals[..., None])[..., rows]
        return xp.moveaxis(coef, 0, 2), variance.mT

    def compute_outputs(self, coef: Array, variance: Array) -> dict[str, Array]:
        """Return the reduced form of triangular-form parameters, in the user's order."""
        series_indices = self.order.series.astype(int)
        term_indices = self.order.terms.astype(int)
        reduced_coef, impact = compute_reduced_form(coef)
        impact = impact[..., series_indices, :]
        return {
            "coef": reduced_coef[..., series_indices, :][..., term_indices],
            "covariance": impact * variance[..., None, :] @ impact.mT,
        }

    def sample(self, key: PRNGKeyArray, draws: int) -> dict[str, Array]:
        rows = self.order.rows.astype(int)
        return self.compute_outputs(
            *self.draw_triangular_form(self.factorize_equations(), key, draws, rows)
        )
