"""Coordinate ascent: update each factor of the approximation in turn, given the others."""

import abc
from typing import Any, ClassVar, final

import equinox as eqx
from jaxtyping import PRNGKeyArray

from vbjax.backend.devices import choose_by_device
from vbjax.inference.model import (
    AbstractMethod,
    AbstractModel,
    PreviousState,
    require_stopping_rule,
)
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Scalar


class AbstractSweepModel(AbstractModel):
    """A model that implements its coordinate updates.

    Attributes
    ----------
    is_state_transferable : bool
        Whether the state of a fit to other data is a valid initial state.
    has_numpy_sweeps : bool
        Whether `run_sweep` runs in NumPy like the other stages, so that a concrete fit on a CPU
        compiles no loop.
    """

    is_state_transferable: ClassVar[bool] = False
    has_numpy_sweeps: ClassVar[bool] = False

    def get_default_method(self) -> AbstractMethod:
        return CoordinateAscent()

    @abc.abstractmethod
    def initialize_state(self, data: Any, key: PRNGKeyArray | None) -> tuple[Any, Any]:
        """Return the problem and the initial state, whose leaves are all floating-point arrays."""

    @abc.abstractmethod
    def run_sweep(self, problem: Any, state: Any) -> tuple[Any, Scalar]:
        """Update every factor once, and return the new state and its relative change."""

    @abc.abstractmethod
    def build_posterior(self, problem: Any, state: Any) -> Posterior:
        """Return the outputs at `state`, in the data's units."""

    def compute_objective(self, problem: Any, state: Any) -> Scalar | None:
        """Return the objective that `objective_kind` names, or None if there is none."""
        return None

    def fixed_point_map(self, problem: Any, state: Any) -> Any:
        """Return the update to differentiate. Override it if a sweep makes discrete choices."""
        return self.run_sweep(problem, state)[0]


@final
class CoordinateAscent(AbstractMethod):
    """Coordinate ascent: repeat a model's sweep of coordinate updates until convergence.

    Parameters
    ----------
    max_steps : int, default 500
        Maximum number of sweeps.
    tol : float, default 1e-5
        The fit has converged when the relative change in a sweep is below `tol`. With `tol=0`,
        exactly `max_steps` sweeps run and there is no warning.

    References
    ----------
    Blei, D. M., Kucukelbir, A. and McAuliffe, J. D. (2017). Variational inference: a review for
    statisticians. Journal of the American Statistical Association 112(518), 859-877.

    Examples
    --------
    >>> import jax
    >>> import vbjax as vb
    >>> jax.config.update("jax_enable_x64", True)
    >>> data = vb.simulate_tvp(jax.random.key(0), periods=40, predictors=4).data
    >>> fit = vb.fit(vb.KoopKorobilis(), data, method=vb.CoordinateAscent(tol=0))
    >>> int(fit.steps)
    500
    """

    max_steps: int = eqx.field(default=500, static=True)
    tol: Scalar | float = 1e-5
    model_type: ClassVar[type] = AbstractSweepModel

    def __check_init__(self) -> None:
        require_stopping_rule(self.max_steps, self.tol)

    def runs_in_numpy(self, model: AbstractSweepModel) -> bool:
        return choose_by_device(cpu=model.has_numpy_sweeps, accelerator=False)

    def has_numpy_stages(self, model: AbstractSweepModel) -> bool:
        return model.has_numpy_stages

    def init(
        self, model: AbstractSweepModel, data: Any, key: PRNGKeyArray | None
    ) -> tuple[Any, Any]:
        return model.initialize_state(data, key)

    def resume_state(
        self, model: AbstractSweepModel, problem: Any, first_state: Any, previous: PreviousState
    ) -> Any:
        if model.is_state_transferable:
            return previous.state
        return super().resume_state(model, problem, first_state, previous)

    def step(self, model: AbstractSweepModel, problem: Any, state: Any) -> tuple[Any, Scalar]:
        return model.run_sweep(problem, state)

    def finalize(self, model: AbstractSweepModel, problem: Any, state: Any) -> Posterior:
        return model.build_posterior(problem, state)

    def compute_objective(
        self, model: AbstractSweepModel, problem: Any, state: Any
    ) -> Scalar | None:
        return model.compute_objective(problem, state)

    def fixed_point_map(self, model: AbstractSweepModel, problem: Any, state: Any) -> Any:
        return model.fixed_point_map(problem, state)
