"""Gibbs sampling, for models that implement their full conditional distributions."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from vbjax.backend.control_flow import map_by_device
from vbjax.backend.keys import to_threefry_key
from vbjax.backend.namespace import get_namespace
from vbjax.inference.mcmc.base import AbstractMCMC, MCMCState
from vbjax.inference.mcmc.density_model import AbstractDensityModel
from vbjax.inference.model import AbstractModel, LoopInputs, PreviousState
from vbjax.posterior.fit import ObjectiveKind, Uncertainty
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Array, Scalar
from vbjax.validation import require_count

MAX_THINNING = 10_000


class AbstractGibbsModel(AbstractDensityModel):
    """A model that can draw each block of parameters from its full conditional distribution."""

    @abc.abstractmethod
    def initialize_chain(self, data: Any) -> tuple[Any, Any]:
        """Return the problem, and the initial state of every chain."""

    @abc.abstractmethod
    def sample_conditionals(self, problem: Any, state: Any, key: PRNGKeyArray) -> Any:
        """Return the state after one sweep, which draws every block once."""

    @abc.abstractmethod
    def extract_draw(self, problem: Any, state: Any) -> Any:
        """Return the pytree to store for `state`, in the data's units, and zero in any padding."""

    @abc.abstractmethod
    def build_outputs(self, problem: Any, draws: Any) -> dict[str, Array]:
        """Return the outputs, given `extract_draw`'s. Both have draws in the first axis."""


class Gibbs(AbstractMCMC):
    """The Gibbs sampler of a model that provides one, such as `vb.TrendFilter`.

    The fit has converged if the mean split R-hat of the outputs' entries is at most 1.05. If
    `vb.fit` receives no `key`, the seed is fixed.

    Parameters
    ----------
    draws : int, default 1000
        Number of retained draws in each chain, at least 4.
    warmup : int, default 500
        Number of initial draws that each chain discards.
    chains : int, default 4
        Number of chains.
    thin : int, default 5
        Number of sweeps between consecutive draws, also during warm-up.
    tol : float, default 0.5
        The driver's stopping threshold. Every value between 0 and 1 gives the same result.

    References
    ----------
    Gelfand, A. E. and Smith, A. F. M. (1990). Sampling-based approaches to calculating marginal
    densities. Journal of the American Statistical Association 85(410), 398-409.

    Examples
    --------
    >>> import jax
    >>> import numpy as np
    >>> import vbjax as vb
    >>> jax.config.update("jax_enable_x64", True)
    >>> y = np.linspace(0, 5, 30) + np.random.default_rng(0).normal(size=30)
    >>> fit = vb.fit(vb.TrendFilter(), vb.SeriesData(y), method=vb.Gibbs(chains=2))
    >>> fit.posterior["trend"].draws.shape
    (30, 2000)
    """

    thin: int = eqx.field(default=5, static=True)

    model_type: ClassVar[type] = AbstractGibbsModel

    def __check_init__(self) -> None:
        require_count("thin", self.thin, MAX_THINNING)

    def get_result_kinds(self, model: AbstractModel) -> tuple[Uncertainty, ObjectiveKind]:
        return "MCMC", "none"

    def aggregate_r_hat(self, r_hat: Float[Array, " parameter"]) -> Scalar:
        """Return the mean, because the maximum over a long path exceeds the limit by chance.

        The R-hat of padding is NaN.
        """
        return jnp.nanmean(r_hat)

    def has_numpy_stages(self, model: AbstractModel) -> bool:
        return model.has_numpy_stages

    def prepare_loop(self, model: AbstractModel, problem: Any) -> LoopInputs:
        model_problem, key = problem
        inputs = model.prepare_loop(model_problem)
        return inputs._replace(problem=(inputs.problem, key))

    def init(
        self, model: AbstractGibbsModel, data: Any, key: PRNGKeyArray | None
    ) -> tuple[Any, MCMCState]:
        model_problem, initial_state = model.initialize_chain(data)
        xp = get_namespace(model_problem)
        chain_states = jax.tree.map(
            lambda leaf: xp.broadcast_to(leaf, (self.chains, *leaf.shape)), initial_state
        )
        state = self.allocate_state(model.extract_draw(model_problem, initial_state))
        # Random number generation dominates a sweep, and on a CPU Philox is nine times faster.
        seed = jax.random.key_data(to_threefry_key(key))
        philox_key = jax.random.wrap_key_data(seed, impl="philox4x32")
        step_count = xp.zeros((), np.int32)
        return (model_problem, philox_key), state._replace(sampler=(chain_states, step_count))

    def step(
        self, model: AbstractGibbsModel, problem: Any, state: MCMCState
    ) -> tuple[MCMCState, Scalar]:
        model_problem, key = problem
        chain_states, step_count = state.sampler

        def run_sweep(chain_state: Any, stream: Array) -> tuple[Any, None]:
            sweep_key = jax.random.fold_in(key, stream)
            return model.sample_conditionals(model_problem, chain_state, sweep_key), None

        def advance_chain(inputs: tuple[Any, Array]) -> tuple[Any, Any]:
            chain_state, streams = inputs
            chain_state, _ = jax.lax.scan(run_sweep, chain_state, streams)
            return chain_state, model.extract_draw(model_problem, chain_state)

        offsets = np.arange(self.chains * self.thin, dtype=np.uint32).reshape(self.chains, -1)
        streams = step_count.astype(np.uint32) * offsets.size + offsets
        chain_states, new_draws = map_by_device(advance_chain, (chain_states, streams))
        step_count = step_count + 1
        state = state._replace(sampler=(chain_states, step_count))
        state, change = self.record_draws(state, step_count, new_draws)
        # A NaN change makes the driver stop at the first non-finite draw.
        total = sum(leaf.sum() for leaf in jax.tree.leaves(new_draws))
        return state, jnp.where(jnp.isfinite(total), change, jnp.nan)

    def resume_state(
        self, model: Any, problem: Any, first_state: MCMCState, previous: PreviousState
    ) -> MCMCState:
        """Continue each chain from its last state, and discard its stored draws."""
        chain_states, _ = previous.state.sampler
        _, step_count = first_state.sampler
        return first_state._replace(sampler=(chain_states, step_count))

    def finalize(self, model: AbstractGibbsModel, problem: Any, state: MCMCState) -> Posterior:
        model_problem, _ = problem
        pooled = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), state.draws)
        return model.summarize_draws(model_problem, model.build_outputs(model_problem, pooled))
