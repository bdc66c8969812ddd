"""The Polya-Gamma distribution, PG(b, c): the sum over k = 1, 2, ... of Gamma(b) / d_k, with

    d_k = 2 pi^2 (k - 1/2)^2 + c^2 / 2.

Its Laplace transform at t is (cosh(c / 2) / cosh(sqrt(c^2 / 4 + t / 2)))^b.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, PRNGKeyArray

from vbjax.typing import Array

Values = Float[Array, "*entry"]

# The terms of the series that are drawn. A small b needs more than b = 1.
TERM_COUNT = 32
UNIT_SHAPE_TERM_COUNT = 6
QUADRATURE_NODE_COUNT = 120
QUADRATURE_SPACING = 0.08
BISECTION_STEPS = 24
FIRST_POLE = -(np.pi**2) / 2  # of the Laplace transform at c = 0


def compute_unit_moments(c: Values) -> tuple[Values, Values]:
    """Return the mean and variance of PG(1, c). Those of PG(b, c) are b times as large."""
    use_series = abs(c) < 0.02
    safe_c = jnp.where(use_series, 1, c)
    tanh = jnp.tanh(safe_c / 2)
    mean = tanh / (2 * safe_c)
    variance = (2 * tanh - safe_c * (1 - tanh**2)) / (4 * safe_c**3)
    return (
        jnp.where(use_series, 1 / 4 - c**2 / 48 + c**4 / 480, mean),
        jnp.where(use_series, 1 / 24 - c**2 / 120 + 17 * c**4 / 13440, variance),
    )


def sample(key: PRNGKeyArray, c: Values, b: Values | None = None) -> Values:
    """Return one draw for each entry. By default `b` is 1, which needs no rejection sampling."""
    gamma_key, normal_key, uniform_key = jax.random.split(key, 3)
    if b is None:
        gammas = jax.random.exponential(gamma_key, (UNIT_SHAPE_TERM_COUNT, *c.shape), c.dtype)
    else:
        gammas = jax.random.gamma(
            gamma_key, jnp.broadcast_to(b, (TERM_COUNT, *c.shape)), dtype=c.dtype
        )
    normals = jax.random.normal(normal_key, c.shape, c.dtype)
    uniforms = jax.random.uniform(uniform_key, c.shape, c.dtype)
    return transform_draws(c, 1.0 if b is None else b, gammas, normals, uniforms)


def transform_draws(
    c: Values,
    b: Values | float,
    gammas: Array,
    normals: Values,
    uniforms: Values,
) -> Values:
    """Return a draw of PG(`b`, `c`), given draws of Gamma(`b`) for the series' leading terms.

    The tail is approximated by an inverse Gaussian with the same mean and variance, which is its
    limit as c grows and as b goes to 0.
    """
    term_count = len(gammas)
    weights = [1 / (2 * np.pi**2 * (k + 0.5) ** 2 + c**2 / 2) for k in range(term_count)]

    mean, variance = compute_unit_moments(c)
    tail_mean = mean - sum(weights)
    tail_variance = variance - sum(weight**2 for weight in weights)
    max_tail_variance = tail_mean * weights[-1]  # the subtraction above can lose every digit
    tail_variance = jnp.clip(tail_variance, max_tail_variance / 5, max_tail_variance)

    # An inverse Gaussian draw is its mean times one of two reciprocal roots.
    chi_square = normals**2
    scaled_chi_square = tail_variance / (2 * b * tail_mean**2) * chi_square
    root = 1 + scaled_chi_square + jnp.sqrt(scaled_chi_square * (2 + scaled_chi_square))
    use_smaller_root = uniforms * (1 + root) < root
    tail = b * tail_mean * jnp.where(use_smaller_root, 1 / root, root)
    return tail + sum(gammas[k] * weight for k, weight in enumerate(weights))


def _compute_log_cosh(u: Array) -> Array:
    """Return log cosh(u), on the branch that is continuous where the real part is at least 0."""
    return u + jnp.log((1 + jnp.exp(-2 * u)) / 2)


def _find_saddlepoint_offset(x: Values, b: Values) -> Values:
    """Return the distance from `FIRST_POLE` to the saddlepoint, by bisection on its logarithm."""

    def bisect(log_offset: Array, step: Array) -> tuple[Array, None]:
        t = FIRST_POLE + jnp.exp(log_offset)
        u = jnp.sqrt(abs(t) / 2) + 1e-10
        tilted_mean = jnp.where(t > 0, jnp.tanh(u), abs(jnp.tan(u))) / (4 * u)
        return log_offset + jnp.where(b * tilted_mean > x, step, -step), None

    steps = jnp.asarray(32 * 0.5 ** np.arange(BISECTION_STEPS), x.dtype)
    log_offset, _ = lax.scan(bisect, jnp.zeros_like(x), steps)
    return jnp.exp(log_offset)


def compute_log_density(x: Values, b: Values, c: Values) -> Values:
    """Return the log density, by Laplace inversion along a hyperbola through the saddlepoint.

    The usual alternating series loses every digit when `b` or `x` is large.
    """
    complex_dtype = np.result_type(x.dtype, np.complex64)
    offset = lax.stop_gradient(_find_saddlepoint_offset(x, b))
    curvature = lax.stop_gradient(x / offset)  # to within a factor of two
    width = jnp.minimum(curvature**-0.5, offset)

    def to_complex(values: Array) -> Array:
        return values.astype(complex_dtype)[None]

    nodes = (np.arange(QUADRATURE_NODE_COUNT) + 0.5) * QUADRATURE_SPACING
    nodes = nodes.reshape(-1, *[1] * x.ndim)
    contour = (1j * np.sinh(nodes) - (np.cosh(nodes) - 1) / 2).astype(complex_dtype)
    jacobian = (np.cosh(nodes) + 0.5j * np.sinh(nodes)).astype(complex_dtype)
    t = to_complex(FIRST_POLE + offset) + to_complex(width) * contour
    exponent = t * to_complex(x) - to_complex(b) * _compute_log_cosh(jnp.sqrt(t / 2))
    max_exponent = lax.stop_gradient(exponent[0].real)
    total = (jnp.exp(exponent - to_complex(max_exponent)) * jacobian).real.sum(axis=0)
    log_tilt = b * _compute_log_cosh(abs(c) / 2) - c**2 * x / 2
    return max_exponent + jnp.log(total * width * QUADRATURE_SPACING / np.pi) + log_tilt
