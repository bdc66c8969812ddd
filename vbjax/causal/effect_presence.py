"""The probability that an effect is present in each treated period, from a hidden Markov model.

    estimated effect_t = W_t size_t + error_t,        W_t in {0, 1}.

W is a Markov chain with P(W = 1) = 1/2 in the first period. While W = 1, the size moves on a
geometric grid. The error is an AR(1) with Student t innovations, fitted to the predictive
distribution, so that a persistent counterfactual error counts as evidence once and not in every
period. All quantities are in predictive standard deviations.
"""

import numpy as np
from jaxtyping import Float

from vbjax.backend.control_flow import scan
from vbjax.backend.indexing import find_indices, tree_take
from vbjax.backend.namespace import get_namespace
from vbjax.typing import Array, PeriodMask, Series

EFFECT_SIZES = 1.4 ** np.arange(18)
STATE_VALUES = np.concatenate([[0], EFFECT_SIZES, -EFFECT_SIZES])
# Each grid point represents the sizes around it, with this variance.
DISCRETIZATION_VARIANCE = (0.17 * STATE_VALUES) ** 2
SWITCH_PROBABILITY = 0.05
MAX_AUTOCORRELATION = 0.98
INNOVATION_DF = 5


def _build_markov_chain() -> tuple[np.ndarray, np.ndarray]:
    """Return the initial probabilities of `STATE_VALUES`, and the transition matrix."""
    size_weights = EFFECT_SIZES**-0.7
    size_prior = np.tile(size_weights, 2) / (2 * size_weights.sum())
    grid_index = np.tile(np.arange(len(EFFECT_SIZES)), 2)
    sign = np.sign(STATE_VALUES[1:])
    kernel = 0.3 ** abs(grid_index[:, None] - grid_index) * (sign[:, None] == sign)
    size_transitions = 0.97 * kernel / kernel.sum(axis=1, keepdims=True) + 0.03 * size_prior
    from_absent = np.append(1 - SWITCH_PROBABILITY, SWITCH_PROBABILITY * size_prior)
    from_present = np.column_stack(
        [np.full(len(size_prior), SWITCH_PROBABILITY), (1 - SWITCH_PROBABILITY) * size_transitions]
    )
    return np.append(1, size_prior) / 2, np.vstack([from_absent, from_present])


INITIAL_PROBABILITIES, TRANSITION_MATRIX = _build_markov_chain()


def compute_presence_probability(
    effects: Series, errors: Float[Array, "path time"], evaluation: PeriodMask
) -> Series:
    """Return P(W_t = 1) given `effects` in all `evaluation` periods, and zero in other periods."""
    xp = get_namespace(effects, errors, evaluation)
    dtype = effects.dtype
    states = STATE_VALUES.astype(dtype)
    grid_variance = DISCRETIZATION_VARIANCE.astype(dtype)
    initial = INITIAL_PROBABILITIES.astype(dtype)
    transitions = TRANSITION_MATRIX.astype(dtype)

    # The evaluation periods come first. A concrete array then needs no other rows.
    order = xp.argsort(~evaluation, stable=True)[: max(len(find_indices(evaluation)), 2)]
    effects = xp.clip(effects, -states.max(), states.max())
    effects, errors, is_observed = tree_take((effects, errors.T, evaluation), order)
    autocorrelation = xp.clip((errors[1:] * errors[:-1]).sum(axis=1), 0, MAX_AUTOCORRELATION)

    def compute_density(innovation: Array, squared_scale: Array | np.ndarray) -> Array:
        base = 1 + innovation**2 / (INNOVATION_DF * squared_scale)
        return base ** (-(INNOVATION_DF + 1) / 2) / xp.sqrt(squared_scale)

    def compute_kernel(previous: Array, current: Array, rho: Array, observed: Array) -> Array:
        """Return the transition probability times the likelihood, for each pair of states."""
        innovation = (current - states)[None] - rho * (previous - states)[:, None]
        # If the state is unchanged, most of its discretisation error persists.
        covariance_term = xp.eye(len(states), dtype=dtype) * 1.6 * rho * grid_variance[None]
        squared_scale = (
            1 - rho**2 + grid_variance[None] + rho**2 * grid_variance[:, None] - covariance_term
        )
        return transitions * xp.where(observed, compute_density(innovation, squared_scale), 1)

    def step_forward(message: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        message = message @ compute_kernel(*inputs)
        message = message / message.sum()
        return message, message

    def step_backward(message: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        message = compute_kernel(*inputs) @ message
        message = message / message.sum()
        return message, message

    inputs = (effects[:-1], effects[1:], autocorrelation, is_observed[1:])
    first_message = initial * compute_density(effects[0] - states, 1 + grid_variance)
    last_message = xp.ones_like(initial)
    _, forward = scan(xp, step_forward, first_message, inputs)
    _, backward = scan(xp, step_backward, last_message, inputs, reverse=True)
    forward = xp.concatenate([first_message[None], forward])
    backward = xp.concatenate([backward, last_message[None]])
    smoothed = forward * backward
    presence = 1 - smoothed[:, 0] / smoothed.sum(axis=1)
    return xp.where(evaluation, tree_take(presence, xp.maximum(evaluation.cumsum() - 1, 0)), 0)
