"""The variational posterior of synthetic-control weights under a Dirichlet prior.

    y_t = w'x_t + N(0, s),       w ~ Dirichlet(alpha),       s ~ inverse gamma(1, b).

b is a hundredth of the variance of the donors' first differences. With s integrated out, the
likelihood is (b + |G w|^2 / 2)^-(1 + T/2), where G holds each donor's outcomes minus the unit's.

The variational parameter is g = w / sqrt(s), which is positive and otherwise unconstrained. With
S = sum g and J donors, its density is proportional to

    exp(-|G g|^2 / 2 - b S^2)  prod g^(alpha - 1)  S^(T + 2 - J alpha),

and q(g) is log-normal with a full covariance. Every term of the ELBO has a closed form except
E log S, which is expanded to second order. Natural-gradient steps maximise it.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from vbjax.backend import linalg
from vbjax.backend.namespace import get_namespace
from vbjax.causal.masked_statistics import compute_difference_variance
from vbjax.causal.treatment_assignment import TreatmentMasks
from vbjax.typing import Array, Panel, Scalar, Series

UnitVector = Float[Array, " unit"]
UnitMatrix = Float[Array, "unit unit"]


class WeightLikelihood(NamedTuple):
    """The likelihood with s integrated out: `differences` is G, `rate` b and `shape` 1 + T/2."""

    differences: Panel
    rate: Scalar
    shape: Scalar


class WeightProblem(NamedTuple):
    """The log density of g: its quadratic form, the exponent of S, alpha, and 1 for each donor."""

    quadratic: UnitMatrix
    exponent: Scalar
    alpha: Scalar
    donor_indicator: UnitVector


class WeightState(NamedTuple):
    """The mean of g, the precision and covariance of log g, and the last natural-gradient step.

    `mean_step` and `precision_step` are its directions, and `change` is their maximum norm.
    """

    mean: UnitVector
    precision: UnitMatrix
    covariance: UnitMatrix
    step_size: Scalar
    mean_step: UnitVector
    precision_step: UnitMatrix
    change: Scalar


def build_likelihood(Y: Panel, y: Series, masks: TreatmentMasks) -> WeightLikelihood:
    """Return the likelihood of the weights of the unit whose outcome is `y`."""
    xp = get_namespace(Y, y, masks)
    differences = xp.where(masks.training[:, None] & masks.donors[None], Y - y[:, None], 0)
    variance = compute_difference_variance(Y, masks.pre_treatment, masks.donors)
    rate = variance / 100 + np.finfo(y.dtype).eps ** 0.6
    return WeightLikelihood(differences, rate, 1 + masks.training.sum(dtype=y.dtype) / 2)


def initialize_weights(
    Y: Panel, y: Series, masks: TreatmentMasks, alpha: Scalar
) -> tuple[WeightProblem, WeightState]:
    """Return the problem of one unit, and a state with equal weights."""
    G, rate, shape = build_likelihood(Y, y, masks)
    xp = get_namespace(G, alpha)
    indicator = masks.donors.astype(G.dtype)
    quadratic = G.T @ G + 2 * rate * xp.outer(indicator, indicator)
    exponent = 2 * shape - alpha * indicator.sum()
    mean = indicator * xp.sqrt(2 * shape / quadratic.sum())
    precision = quadratic * xp.outer(mean, mean) + xp.diag(alpha + 10 * indicator)
    state = WeightState(
        mean=mean,
        precision=precision,
        covariance=linalg.solve(precision, xp.eye(len(indicator), dtype=G.dtype)),
        step_size=xp.ones_like(alpha),
        mean_step=xp.zeros_like(mean),
        precision_step=xp.zeros_like(precision),
        change=xp.ones_like(alpha),
    )
    return WeightProblem(quadratic, exponent, alpha, indicator), state


def update_weights(problem: WeightProblem, state: WeightState) -> WeightState:
    """Take one natural-gradient step. The step size shrinks if the direction has reversed."""
    xp = get_namespace(problem, state)
    quadratic, exponent, alpha, indicator = problem
    identity = xp.eye(len(indicator), dtype=quadratic.dtype)
    weights = state.mean / state.mean.sum()
    weight_products = xp.outer(weights, weights)
    expected_quadratic = quadratic * xp.outer(state.mean, state.mean) * xp.exp(state.covariance)

    covariance_with_sum = state.covariance @ weights
    sum_gradient = exponent * weights * (1 - covariance_with_sum + weights @ covariance_with_sum)
    gradient = alpha * indicator - expected_quadratic.sum(axis=1) + sum_gradient
    curvature = expected_quadratic + xp.diag(alpha + xp.maximum(-gradient, 0))
    curvature = curvature + xp.maximum(exponent, 0) * weight_products
    mean_step = linalg.solve(curvature, gradient[:, None])[:, 0]

    target_precision = expected_quadratic + exponent * weight_products + alpha * identity
    precision_residual = target_precision - state.precision
    precision_step = precision_residual @ state.covariance

    alignment = gradient @ state.mean_step + (precision_step * state.precision_step.T).sum()
    step_size = xp.where(alignment < 0, 0.6 * state.step_size, 1.1 * state.step_size)
    step_size = xp.minimum(step_size, 1)
    # The second-order term keeps the precision positive definite (Lin, Schmidt and Khan, 2020).
    second_order_term = step_size**2 / 8 * precision_step @ precision_residual
    precision = state.precision + step_size / 2 * precision_residual + second_order_term
    precision = (precision + precision.T) / 2
    mean_step_norm = abs(mean_step).max()
    return WeightState(
        mean=state.mean * xp.exp(step_size * mean_step / xp.maximum(1, mean_step_norm)),
        precision=precision,
        covariance=linalg.solve(precision, identity),
        step_size=step_size,
        mean_step=mean_step,
        precision_step=precision_step,
        change=xp.maximum(mean_step_norm, abs(xp.diag(precision_step)).max()),
    )


def compute_weight_moments(
    problem: WeightProblem, state: WeightState
) -> tuple[UnitVector, UnitVector]:
    """Return the means of the weights, and the variances of their logarithms."""
    xp = get_namespace(problem, state)
    covariance = state.covariance
    weights = state.mean / state.mean.sum()
    log_variance = xp.diag(covariance) - 2 * covariance @ weights + weights @ covariance @ weights
    return weights, problem.donor_indicator * xp.maximum(log_variance, 0)
