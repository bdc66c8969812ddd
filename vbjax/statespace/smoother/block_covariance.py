"""The prior covariance of y within blocks of periods, computed by matrix products.

For u < t, S(t, u) = sum_j x_tj (prod_{u<i<=t} F_ij) V_uj x_uj, with V the prior variance. If a
block is split between u and t, the product has one factor for each half, so the off-diagonal block
of S is one matrix product. Recursive bisection builds all of S with no division by F.

If F is known to be at least `MIN_TRANSITION`, the product is instead a ratio of two cumulative
products, which stay within floating-point range for about fifty periods. That removes most levels
of the recursion, and most of the compilation time.

The derivatives of the prior are written out as pullbacks, so that they also run in NumPy.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from vbjax.backend.namespace import get_namespace, is_traced
from vbjax.statespace.recurrence import shift_forward, solve_recurrence
from vbjax.typing import Array

MIN_TRANSITION = 1e-5
# The fraction of the dtype's exponent range that a cumulative product may span.
MAX_EXPONENT_FRACTION = 0.82

BlockPaths = Float[Array, "block length term"]
BlockMatrices = Float[Array, "block length length"]
BlockVectors = Float[Array, "block term"]


class BlockPrior(NamedTuple):
    """The prior of each block, given the state b that precedes it. b' is its last state.

    Attributes
    ----------
    covariance
        Cov(x_t'b_t, x_u'b_u | b).
    loadings
        The derivative of E(x_t'b_t | b) with respect to b.
    end_covariance
        Cov(x_t'b_t, b' | b).
    transition, variance
        The derivative of E(b' | b) with respect to b, and Var(b' | b). Both are diagonal.
    """

    covariance: BlockMatrices
    loadings: BlockPaths
    end_covariance: BlockPaths
    transition: BlockVectors
    variance: BlockVectors


class _TransitionProducts(NamedTuple):
    """The products of two arrays `left` and `right` with the transitions F of each block.

    Attributes
    ----------
    lower
        sum_j left_tj (prod_{u<i<=t} F_ij) right_uj. Only the entries with u <= t are valid.
    left_to_start
        `left`, times the product of F from the start of the block to t.
    right_to_end
        `right`, times the product of F from u + 1 to the end of the block.
    transition
        The product of F over the block, with a time axis of length 1.
    """

    lower: Array
    left_to_start: Array
    right_to_end: Array
    transition: Array


# Each maps the derivatives of a scalar with respect to the outputs, to those with respect to two
# inputs: `right` and F for the products, and F and W for the prior.
_ProductsPullback = Callable[[_TransitionProducts], tuple[Array, Array]]
PriorPullback = Callable[[BlockPrior], tuple[Array, Array]]


def _solve_within_blocks(
    transition: BlockPaths,
    forcing: BlockPaths,
    initial: BlockVectors | float,
    reverse: bool = False,
) -> BlockPaths:
    by_period = transition.swapaxes(0, 1), forcing.swapaxes(0, 1)
    return solve_recurrence(*by_period, initial, reverse=reverse).swapaxes(0, 1)


def _compute_cumulative_products(F: BlockPaths) -> tuple[BlockPaths, BlockPaths]:
    """Return the cumulative product of `F` within each block, and its reciprocal."""
    product = _solve_within_blocks(F, get_namespace(F).zeros_like(F), 1.0)
    return product, 1 / product


_traced_cumulative_products = jax.custom_jvp(_compute_cumulative_products)


@_traced_cumulative_products.defjvp
def _cumulative_products_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    # Differentiate the logarithm: the default rule for 1 / x squares x, which would underflow.
    product, reciprocal = _traced_cumulative_products(*primals)
    log_tangent = _solve_within_blocks(jnp.ones_like(product), tangents[0] / primals[0], 0.0)
    return (product, reciprocal), (product * log_tangent, -reciprocal * log_tangent)


def _compute_transition_products(
    left: BlockPaths, right: BlockPaths, F: BlockPaths, is_positive: bool
) -> tuple[_TransitionProducts, _ProductsPullback]:
    """Return the products and their pullback, whose `lower` must be zero above the diagonal."""
    length = left.shape[1]
    if length == 1:

        def pull_back(gradient: _TransitionProducts) -> tuple[Array, Array]:
            right_gradient = gradient.lower * left + gradient.right_to_end
            return right_gradient, gradient.left_to_start * left + gradient.transition

        lower = (left * right).sum(axis=2, keepdims=True)
        return _TransitionProducts(lower, left * F, right, F), pull_back
    max_exponent = MAX_EXPONENT_FRACTION * math.log(np.finfo(F.dtype).max)
    if is_positive and length * -math.log(MIN_TRANSITION) < max_exponent:
        return _compute_products_by_division(left, right, F)
    return _compute_products_by_bisection(left, right, F, is_positive)


def _compute_products_by_division(
    left: BlockPaths, right: BlockPaths, F: BlockPaths
) -> tuple[_TransitionProducts, _ProductsPullback]:
    accumulate = _traced_cumulative_products if is_traced(F) else _compute_cumulative_products
    product, reciprocal = accumulate(F)
    scaled_left = left * product
    scaled_right = right * reciprocal
    transition = product[:, -1:]

    def pull_back(gradient: _TransitionProducts) -> tuple[Array, Array]:
        left_gradient = gradient.lower @ scaled_right + gradient.left_to_start
        right_gradient = gradient.lower.mT @ scaled_left + gradient.right_to_end * transition
        end_gradient = gradient.transition[:, 0] + (gradient.right_to_end * scaled_right).sum(1)
        log_F_gradient = _solve_within_blocks(
            get_namespace(F).ones_like(F),
            left_gradient * scaled_left - right_gradient * scaled_right,
            end_gradient * transition[:, 0],
            reverse=True,
        )
        return right_gradient * reciprocal, log_F_gradient / F

    lower = scaled_left @ scaled_right.mT
    return _TransitionProducts(lower, scaled_left, scaled_right * transition, transition), pull_back


def _compute_products_by_bisection(
    left: BlockPaths, right: BlockPaths, F: BlockPaths, is_positive: bool
) -> tuple[_TransitionProducts, _ProductsPullback]:
    xp = get_namespace(left, right, F)
    block_count, length, term_count = left.shape
    half_length = math.ceil(length / 2)
    padding = (0, 2 * half_length - length)

    def bisect(values: Array, fill_value: float = 0) -> Array:
        padded = xp.pad(values, ((0, 0), padding, (0, 0)), constant_values=fill_value)
        return padded.reshape(2 * block_count, half_length, term_count)

    def split_pairs(values: Array) -> tuple[Array, Array]:
        pairs = values.reshape(block_count, 2, *values.shape[1:])
        return pairs[:, 0], pairs[:, 1]

    def join_pairs(first: Array, second: Array) -> Array:
        return xp.stack([first, second], axis=1).reshape(-1, *first.shape[1:])

    def join_halves(halves: Array) -> Array:
        return halves.reshape(block_count, -1, term_count)[:, :length]

    halves, pull_back_halves = _compute_transition_products(
        bisect(left), bisect(right), bisect(F, 1), is_positive
    )
    first, second = map(_TransitionProducts._make, zip(*map(split_pairs, halves), strict=True))

    def pull_back(gradient: _TransitionProducts) -> tuple[Array, Array]:
        lower = xp.pad(gradient.lower, ((0, 0), padding, padding))
        cross = lower[:, half_length:, :half_length]
        first_left, second_left = split_pairs(bisect(gradient.left_to_start))
        first_right, second_right = split_pairs(bisect(gradient.right_to_end))
        first_gradient = _TransitionProducts(
            lower[:, :half_length, :half_length],
            first_left,
            first_right * second.transition + cross.mT @ second.left_to_start,
            gradient.transition * second.transition
            + (second_left * second.left_to_start).sum(axis=1, keepdims=True),
        )
        second_gradient = _TransitionProducts(
            lower[:, half_length:, half_length:],
            second_left * first.transition + cross @ first.right_to_end,
            second_right,
            gradient.transition * first.transition
            + (first_right * first.right_to_end).sum(axis=1, keepdims=True),
        )
        joined = _TransitionProducts._make(map(join_pairs, first_gradient, second_gradient))
        right_gradient, F_gradient = pull_back_halves(joined)
        return join_halves(right_gradient), join_halves(F_gradient)

    off_diagonal = second.left_to_start @ first.right_to_end.mT
    lower = xp.block([[first.lower, xp.zeros_like(off_diagonal)], [off_diagonal, second.lower]])
    products = _TransitionProducts(
        lower[:, :length, :length],
        join_halves(join_pairs(first.left_to_start, second.left_to_start * first.transition)),
        join_halves(join_pairs(first.right_to_end * second.transition, second.right_to_end)),
        first.transition * second.transition,
    )
    return products, pull_back


def _merge_triangles(lower: BlockMatrices, upper_transposed: BlockMatrices) -> BlockMatrices:
    xp = get_namespace(lower)
    return xp.where(xp.tri(lower.shape[1], dtype=bool)[None], lower, upper_transposed.mT)


def build_block_prior(
    X: BlockPaths,
    F: BlockPaths,
    W: BlockPaths,
    initial_variance: BlockVectors | float,
    is_positive: bool,
) -> tuple[BlockPrior, PriorPullback]:
    """Return the prior of each block, with `initial_variance` added to the preceding state's.

    `is_positive` asserts that no entry of `F` is below `MIN_TRANSITION`. The pullback takes a
    symmetric `covariance`.
    """
    xp = get_namespace(X, F, W)
    prior_variance = _solve_within_blocks(F**2, W, initial_variance)
    products, pull_back_products = _compute_transition_products(
        X, X * prior_variance, F, is_positive
    )

    def pull_back(gradient: BlockPrior) -> tuple[Array, Array]:
        length = X.shape[1]
        multiplicity = xp.tri(length, dtype=X.dtype) + xp.tri(length, k=-1, dtype=X.dtype)
        right_gradient, F_gradient = pull_back_products(
            _TransitionProducts(
                lower=multiplicity[None] * gradient.covariance,
                left_to_start=gradient.loadings,
                right_to_end=gradient.end_covariance,
                transition=gradient.transition[:, None],
            )
        )
        next_F = xp.concatenate([F[:, 1:], xp.ones_like(F[:, :1])], axis=1)
        W_gradient = _solve_within_blocks(next_F**2, X * right_gradient, gradient.variance, True)
        lagged_variance = shift_forward(prior_variance.swapaxes(0, 1), initial_variance)
        return F_gradient + 2 * F * lagged_variance.swapaxes(0, 1) * W_gradient, W_gradient

    prior = BlockPrior(
        covariance=_merge_triangles(products.lower, products.lower),
        loadings=products.left_to_start,
        end_covariance=products.right_to_end,
        transition=products.transition[:, 0],
        variance=prior_variance[:, -1],
    )
    return prior, pull_back


def build_cross_prior(
    Z: BlockPaths,
    X: BlockPaths,
    F: BlockPaths,
    W: BlockPaths,
    initial_variance: BlockVectors | float,
    is_positive: bool,
) -> tuple[BlockPrior, Float[Array, "block length"]]:
    """Return the prior of z_t'b_t, whose `covariance` is with x_u'b_u, and Var(z_t'b_t | b)."""
    prior_variance = _solve_within_blocks(F**2, W, initial_variance)

    forward, _ = _compute_transition_products(Z, X * prior_variance, F, is_positive)
    backward, _ = _compute_transition_products(X, Z * prior_variance, F, is_positive)
    cross_prior = BlockPrior(
        covariance=_merge_triangles(forward.lower, backward.lower),
        loadings=forward.left_to_start,
        end_covariance=backward.right_to_end,
        transition=forward.transition[:, 0],
        variance=prior_variance[:, -1],
    )
    return cross_prior, (Z**2 * prior_variance).sum(axis=2)
