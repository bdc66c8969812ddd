"""Penalized splines for a mean and a dispersion, fitted jointly."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar, Self, cast, final

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from vbjax.backend.conversion import as_required_array
from vbjax.inference.coordinate_ascent import AbstractSweepModel
from vbjax.inference.mcmc.density_model import AbstractDensityModel
from vbjax.inference.model import AbstractMethod
from vbjax.models.splines import coordinate_ascent, density, outputs
from vbjax.models.splines.checks import generate_model_checks
from vbjax.models.splines.coordinate_ascent import SplineState
from vbjax.models.splines.data import PREFIXES, SplineData
from vbjax.models.splines.density import SplineParameters, WhitenedProblem
from vbjax.models.splines.families import FAMILIES
from vbjax.models.splines.prior import HYPERPRIORS
from vbjax.models.splines.problem import SplineProblem, build_problem
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Array, Scalar
from vbjax.validation import Check, check_positive, require_choice, require_shape

HYPERPARAMETER_NAMES = ("scale", "shape", "rate")


@final
class SplineRegression(AbstractSweepModel, AbstractDensityModel):
    """Heteroscedastic semiparametric regression.

    The mean and the log dispersion of the outcome each have an additive predictor::

        y[i] ~ family(mean[i], phi[i])
        link(mean[i]) = c[i]' coef
        log(phi[i]) = d[i]' variance_coef

    A predictor is the sum of an intercept, linear terms, penalized natural cubic splines and random
    intercepts. The penalized coefficients of each spline and of each random intercept are N(0, s^2)
    with a separate s, which is estimated. For a Gaussian outcome, phi is the variance.

    Fit it to a table with `vb.estimate`, or to a `SplineData` with `vb.fit`. The default method is
    variational coordinate ascent, and `method=vb.NUTS()` samples the same model. The outputs are
    `coef`, `edf` and `group_sd`, and the same three with the prefix `variance_`.

    Parameters
    ----------
    family : {"gaussian", "gamma", "beta"}, default "gaussian"
        Distribution of the outcome. The links are the identity, the logarithm and the logit.
    update : {"gaussian", "laplace"}, default "gaussian"
        Variational factor of the dispersion's coefficients: the Gaussian that maximizes the ELBO,
        or the Laplace approximation at their mode, under which the ELBO can decrease.
    prior : {"half-cauchy", "inverse-gamma", "empirical"}, default "half-cauchy"
        A half-Cauchy prior on each s, an inverse-gamma prior on each s^2, or the empirical Bayes
        value of s that maximizes the ELBO.
    scale : float, default 0.5
        Scale of the half-Cauchy prior, for standardized data.
    shape, rate : float, default 0.01
        Parameters of the inverse-gamma prior, for standardized data.

    References
    ----------
    Variational Bayesian Learning and Semiparametric Models on the Double Exponential Family.

    Menictas, M. and Wand, M. P. (2015). Variational inference for heteroscedastic semiparametric
    regression. Australian & New Zealand Journal of Statistics 57(1), 119-138.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> import vbjax as vb
    >>> x = np.linspace(0, 1, 200)
    >>> y = np.sin(6 * x) + (0.1 + x / 3) * np.random.default_rng(0).normal(size=200)
    >>> result = vb.estimate(vb.SplineRegression(), pd.DataFrame({"x": x, "y": y}), "y ~ s(x)")
    >>> result.predict(pd.DataFrame({"x": [0.25, 0.75]}))[["mean", "sd"]].round(1)
       mean   sd
    0   1.1  0.2
    1  -1.0  0.3
    """

    family: str = eqx.field(default="gaussian", static=True)
    update: str = eqx.field(default="gaussian", static=True)
    prior: str = eqx.field(default="half-cauchy", static=True)
    scale: float | Scalar = 0.5
    shape: float | Scalar = 0.01
    rate: float | Scalar = 0.01

    dataframe_adapter: ClassVar[str] = "vbjax.models.splines.adapter:estimate"
    data_type: ClassVar[type] = SplineData
    has_numpy_stages: ClassVar[bool] = True
    has_numpy_sweeps: ClassVar[bool] = True
    dims = {  # noqa: RUF012
        prefix + name: (prefix + dim,)
        for prefix in PREFIXES
        for name, dim in [("coef", "term"), ("group_sd", "grouping"), ("edf", "effect")]
    }
    uncertainty = "variational"
    objective_kind = "ELBO"

    def __check_init__(self) -> None:
        require_choice("family", self.family, FAMILIES)
        require_choice("update", self.update, ("gaussian", "laplace"))
        require_choice("prior", self.prior, HYPERPRIORS)
        for name in HYPERPARAMETER_NAMES:
            as_required_array(getattr(self, name), name)

    def generate_checks(self, data: SplineData) -> Iterator[Check]:
        for name in HYPERPARAMETER_NAMES:
            require_shape(name, getattr(self, name), ())
            yield check_positive(name, getattr(self, name))
        yield from data.generate_checks()
        yield from generate_model_checks(data, self.family)

    def preprocess_data(
        self, method: AbstractMethod, data: SplineData, key: PRNGKeyArray | None
    ) -> tuple[Self, SplineProblem]:
        # `fit` has converted the hyperparameters to arrays.
        hyperparameters = cast(tuple[Scalar, Scalar, Scalar], (self.scale, self.shape, self.rate))
        uses_laplace = self.update == "laplace"
        family = FAMILIES[self.family]
        return self, build_problem(data, family, self.prior, hyperparameters, uses_laplace)

    def initialize_state(
        self, data: SplineProblem, key: PRNGKeyArray | None
    ) -> tuple[SplineProblem, SplineState]:
        # Each compiled pass would otherwise copy the rows to the device again.
        problem = dataclasses.replace(data, chunks=jax.device_put(data.chunks))
        return problem, coordinate_ascent.initialize_state(problem)

    def run_sweep(self, problem: SplineProblem, state: SplineState) -> tuple[SplineState, Scalar]:
        return coordinate_ascent.run_sweep(problem, state)

    def fixed_point_map(self, problem: SplineProblem, state: SplineState) -> SplineState:
        return coordinate_ascent.apply_fixed_point_map(problem, state)

    def compute_objective(self, problem: SplineProblem, state: SplineState) -> Scalar:
        return coordinate_ascent.compute_elbo(problem, state)

    def build_posterior(self, problem: SplineProblem, state: SplineState) -> Posterior:
        return outputs.build_variational_posterior(problem, state.factors)

    def initialize_parameters(
        self, data: SplineProblem
    ) -> tuple[WhitenedProblem, SplineParameters]:
        return density.whiten_problem(data)

    def log_density(self, problem: WhitenedProblem, parameters: SplineParameters) -> Scalar:
        return density.compute_log_density(problem, parameters)

    def draw_outputs(
        self, problem: WhitenedProblem, parameters: SplineParameters, key: PRNGKeyArray
    ) -> dict[str, Array]:
        return outputs.compute_draw_outputs(problem, parameters, key)

    def summarize_draws(self, problem: WhitenedProblem, draws: dict[str, Array]) -> Posterior:
        return outputs.build_sampled_posterior(problem.problem, draws)
