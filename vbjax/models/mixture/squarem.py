"""SQUAREM, the squared extrapolation of EM steps (Varadhan and Roland, 2008)."""

from collections.abc import Callable
from typing import NamedTuple

from vbjax.backend.control_flow import tree_where
from vbjax.backend.namespace import get_namespace
from vbjax.models.mixture.components import Statistics
from vbjax.typing import Scalar

MAX_STEP_LENGTH = 200.0
STEP_LENGTH_FACTOR = 3


class MixtureState(NamedTuple):
    """The statistics, their objective, their EM update, and the limit on the next step length."""

    statistics: Statistics
    objective: Scalar
    next_statistics: Statistics
    max_step_length: Scalar


def run_squarem_step(
    update: Callable[[Statistics], tuple[Statistics, Scalar]], state: MixtureState
) -> MixtureState:
    """Extrapolate from two EM steps, and accept the result unless one EM step does better.

    `update` returns the EM update of its argument, and the objective at its argument.
    """
    xp = get_namespace(state)
    second_statistics, em_objective = update(state.next_statistics)
    first_difference = state.next_statistics - state.statistics
    second_difference = second_statistics - state.next_statistics - first_difference
    squared_length = (first_difference**2).sum() / ((second_difference**2).sum() + 1e-30)
    length = xp.clip(xp.sqrt(squared_length), 1, state.max_step_length)
    extrapolated = state.statistics + 2 * length * first_difference + length**2 * second_difference
    next_statistics, objective = update(extrapolated)
    is_accepted = (objective >= em_objective) & (extrapolated[:, 0] >= 0).all()
    max_step_length = xp.where(
        is_accepted,
        xp.minimum(STEP_LENGTH_FACTOR * state.max_step_length, MAX_STEP_LENGTH),
        xp.maximum(length / STEP_LENGTH_FACTOR, 1),
    )
    return tree_where(
        is_accepted,
        MixtureState(extrapolated, objective, next_statistics, max_step_length),
        MixtureState(state.next_statistics, em_objective, second_statistics, max_step_length),
    )
