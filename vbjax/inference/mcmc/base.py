"""Chain lengths, draw storage and the convergence criterion that all samplers share."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Float, Int

from vbjax.backend.namespace import get_namespace
from vbjax.inference.model import AbstractMethod
from vbjax.posterior.fit import Status
from vbjax.typing import Array, Flag, Scalar
from vbjax.validation import require_count, require_draws, require_level

MAX_DRAWS = 1_000_000
MAX_CHAINS = 1000
MAX_R_HAT = 1.05
MAX_DIVERGENCE_RATE = 0.01


class MCMCState(NamedTuple):
    """The sampler's state in every chain, the stored draws, and 0/1 flags of divergent draws.

    `draws` is a pytree, whose leaves start with the axes (chain, draw).
    """

    sampler: Any
    draws: Any
    divergences: Float[Array, "chain draw"]


def compute_split_r_hat(draws: Float[Array, "chain draw entry"]) -> Float[Array, " entry"]:
    """Return the Gelman-Rubin statistic of the half chains. NumPyro's cannot be traced."""
    half_length = draws.shape[1] // 2
    half_chains = draws[:, : 2 * half_length].reshape(-1, half_length, draws.shape[2])
    within_variance = half_chains.var(axis=1, ddof=1).mean(axis=0)
    variance_of_means = half_chains.mean(axis=1).var(axis=0, ddof=1)
    return (1 - 1 / half_length + variance_of_means / within_variance) ** 0.5


class AbstractMCMC(AbstractMethod):
    """A sampler with chains of a fixed length.

    A step reports a change of 1 to the driver. The last step reports 0 if the chains have mixed.
    """

    draws: int = eqx.field(default=1000, static=True)
    warmup: int = eqx.field(default=500, static=True)
    chains: int = eqx.field(default=4, static=True)
    # This is a leaf because the driver takes the dtype of the history from it.
    tol: Scalar | float = eqx.field(default=0.5, kw_only=True, repr=False)

    status_at_max_steps: ClassVar[Status] = Status.NOT_MIXED

    def __check_init__(self) -> None:
        require_count("draws", self.draws, MAX_DRAWS, min_value=4)
        require_count("warmup", self.warmup, MAX_DRAWS)
        require_count("chains", self.chains, MAX_CHAINS)
        require_level(self.tol, "tol", allow_traced=True)

    @property
    def max_steps(self) -> int:  # type: ignore[override]
        return self.warmup + self.draws

    def aggregate_r_hat(self, r_hat: Float[Array, " parameter"]) -> Scalar:
        """Return the summary of `r_hat` that is compared with `MAX_R_HAT`."""
        return r_hat.max()

    def allocate_state(self, example_draw: Any) -> MCMCState:
        """Return zeroed storage for draws like `example_draw`, with no sampler state."""
        xp = get_namespace(self, example_draw)
        leaves = jax.tree.leaves(example_draw)
        require_draws(self.draws, self.chains * sum(leaf.size for leaf in leaves))
        shape = (self.chains, self.draws)
        draws = jax.tree.map(lambda leaf: xp.zeros(shape + leaf.shape, leaf.dtype), example_draw)
        return MCMCState(sampler=None, draws=draws, divergences=xp.zeros(shape, leaves[0].dtype))

    def record_draws(
        self,
        state: MCMCState,
        step_count: Int[Array, ""],
        new_draws: Any,
        is_divergent: Bool[Array, " chain"] | bool = False,
    ) -> tuple[MCMCState, Scalar]:
        """Store the draws of step number `step_count`, and return the state and the change."""
        stored_count = step_count - self.warmup
        # Warm-up draws go to index 0, where the first retained draw overwrites them.
        index = jnp.maximum(stored_count - 1, 0)
        dtype = state.divergences.dtype
        draws = jax.tree.map(lambda old, new: old.at[:, index].set(new), state.draws, new_draws)
        divergences = state.divergences.at[:, index].set(jnp.asarray(is_divergent, dtype))

        def check_mixing() -> Flag:
            leaves = [leaf.reshape(self.chains, self.draws, -1) for leaf in jax.tree.leaves(draws)]
            r_hat = jnp.concatenate([compute_split_r_hat(leaf) for leaf in leaves])
            return self.aggregate_r_hat(r_hat) <= MAX_R_HAT

        has_mixed = lax.cond(stored_count == self.draws, check_mixing, lambda: False)
        has_converged = has_mixed & (divergences.mean() <= MAX_DIVERGENCE_RATE)
        change = 1 - has_converged.astype(dtype)
        return MCMCState(state.sampler, draws, divergences), change
