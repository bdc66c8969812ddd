"""Estimators whose point estimate is iterated under the driver, which records and resumes it."""

import abc
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, final

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from vbjax.backend.control_flow import iterate_until
from vbjax.backend.conversion import concrete_to_numpy
from vbjax.causal.estimators.base import AbstractPlaceboEstimator
from vbjax.data import PanelData
from vbjax.inference.model import AbstractMethod
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Array, Flag, Scalar


class AbstractIterativeEstimator(AbstractPlaceboEstimator):
    """An estimator that reports its steps and history, and continues from `init=`.

    Attributes
    ----------
    max_steps
        The maximum number of iterations for the treated units' estimate.
    default_max_steps, tolerance
        The default of `max_steps`, and the step size at which the estimate has converged.
    """

    max_steps: eqx.AbstractVar[int]
    default_max_steps: ClassVar[int]
    tolerance: ClassVar[float]

    def iterate_auxiliary_fit[State](
        self,
        xp: ModuleType,
        update: Callable[[State], tuple[State, Array]],
        state: State,
        tolerance: float,
        max_steps: int | None = None,
    ) -> tuple[State, Flag]:
        """Apply `update` until its step size is below `tolerance`; return the state and success.

        This runs cross-validation and placebo fits. They cannot be continued, so their step limit
        is by default at least `default_max_steps`.
        """

        def take_step(state: State) -> tuple[State, Flag]:
            state, step_size = update(state)
            return state, ~(step_size >= tolerance)  # NaN also stops the loop

        max_steps = max_steps or max(self.max_steps, self.default_max_steps)
        return iterate_until(xp, take_step, state, max_steps)

    def get_default_method(self) -> AbstractMethod:
        return EstimatorIteration(self.max_steps, self.tolerance)

    @abc.abstractmethod
    def initialize_iteration(self, data: PanelData) -> tuple[Any, Any]:
        """Return the problem, with any cross-validated option, and the initial state."""

    @abc.abstractmethod
    def update_state(self, problem: Any, state: Any) -> tuple[Any, Scalar]:
        """Return the next state, and the step size to compare with `tolerance`."""

    @abc.abstractmethod
    def build_posterior(self, problem: Any, state: Any) -> Posterior:
        """Return the outputs at `state`, in the data's units."""


@final
class EstimatorIteration(AbstractMethod):
    """The method that runs an `AbstractIterativeEstimator`, in NumPy if the data are concrete."""

    max_steps: int = eqx.field(static=True)
    tol: float
    model_type: ClassVar[type] = AbstractIterativeEstimator

    def runs_in_numpy(self, model: AbstractIterativeEstimator) -> bool:
        return True

    def init(
        self, model: AbstractIterativeEstimator, data: PanelData, key: PRNGKeyArray | None
    ) -> tuple[Any, Any]:
        return model.initialize_iteration(concrete_to_numpy(data))

    def step(
        self, model: AbstractIterativeEstimator, problem: Any, state: Any
    ) -> tuple[Any, Scalar]:
        return model.update_state(problem, state)

    def finalize(self, model: AbstractIterativeEstimator, problem: Any, state: Any) -> Posterior:
        return jax.device_put(model.build_posterior(problem, state))
