"""CVB0 and the Gibbs sampler under the driver. A concrete fit compiles only their sweeps."""

from typing import ClassVar, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from vbjax.backend.control_flow import map_by_device
from vbjax.backend.conversion import concrete_to_numpy, to_numpy
from vbjax.backend.keys import to_threefry_key
from vbjax.backend.namespace import get_namespace, is_traced
from vbjax.backend.programs import compile_with_cache
from vbjax.errors import InputError
from vbjax.inference.coordinate_ascent import AbstractSweepModel
from vbjax.inference.mcmc.base import MCMCState
from vbjax.inference.mcmc.gibbs import Gibbs
from vbjax.inference.model import (
    AbstractMethod,
    AbstractModel,
    PreviousState,
    require_stopping_rule,
)
from vbjax.models.topics import cvb0, gibbs
from vbjax.models.topics.cvb0 import CVB0State
from vbjax.models.topics.gibbs import ChainState, RawMoments, Tokens
from vbjax.models.topics.problem import (
    PaddedCorpus,
    TopicProblem,
    build_point_posterior,
    order_topics,
)
from vbjax.posterior.fit import ObjectiveKind, Uncertainty
from vbjax.posterior.marginals import Beta, Point
from vbjax.posterior.outputs import Posterior
from vbjax.typing import Array, Scalar


class AbstractTopicModel(AbstractSweepModel):
    """A model whose `preprocess_data` returns a `TopicProblem`."""


@final
class CollapsedVB(AbstractMethod):
    """Zero-order collapsed variational Bayes (CVB0), the default method of `LDA`.

    It has no objective, so the fit's history holds the size of each sweep.

    Parameters
    ----------
    max_steps : int, default 500
        Maximum number of sweeps.
    tol : float, default 0.02
        Tolerance on the fraction of the words that change topic in a sweep. It applies after 35
        sweeps, and five more without momentum follow. With 0, exactly `max_steps` sweeps run.

    References
    ----------
    Asuncion, A., Welling, M., Smyth, P. and Teh, Y. W. (2009). On smoothing and inference for
    topic models. Proceedings of the 25th Conference on Uncertainty in Artificial Intelligence.

    Examples
    --------
    >>> import jax, numpy as np, vbjax as vb
    >>> jax.config.update("jax_enable_x64", True)
    >>> counts = np.array([[10, 0, 20, 0], [10, 0, 20, 0], [10, 0, 20, 0], [0, 20, 0, 10]])
    >>> fit = vb.fit(vb.LDA(2), vb.CountData(counts), method=vb.CollapsedVB(tol=1e-3))
    >>> bool(fit.converged)
    True
    """

    max_steps: int = eqx.field(default=500, static=True)
    tol: Scalar | float = cvb0.DEFAULT_TOLERANCE
    model_type: ClassVar[type] = AbstractTopicModel

    def __check_init__(self) -> None:
        require_stopping_rule(self.max_steps, self.tol)

    def runs_in_numpy(self, model: AbstractTopicModel) -> bool:
        return True

    def get_result_kinds(self, model: AbstractModel) -> tuple[Uncertainty, ObjectiveKind]:
        return "none", "none"

    def init(
        self, model: AbstractTopicModel, data: TopicProblem, key: PRNGKeyArray | None
    ) -> tuple[TopicProblem, CVB0State]:
        return data, cvb0.initialize_state(data, key)

    def step(
        self, model: AbstractTopicModel, problem: TopicProblem, state: CVB0State
    ) -> tuple[CVB0State, Scalar]:
        state, change = cvb0.run_sweep(problem.corpus, state, self.tol)
        return state, concrete_to_numpy(change)

    def resume_state(
        self,
        model: AbstractTopicModel,
        problem: TopicProblem,
        first_state: CVB0State,
        previous: PreviousState,
    ) -> CVB0State:
        state = super().resume_state(model, problem, first_state, previous)
        return state._replace(
            final_sweep_count=get_namespace(state).zeros_like(state.final_sweep_count)
        )

    def finalize(
        self, model: AbstractTopicModel, problem: TopicProblem, state: CVB0State
    ) -> Posterior:
        return build_point_posterior(
            problem, state.documents.counts, state.terms.counts, problem.corpus.alpha
        )


class GibbsProblem(NamedTuple):
    """The counts, their tokens, and the key from which each step's keys are derived."""

    data: TopicProblem
    tokens: Tokens
    key: PRNGKeyArray


class SamplerState(NamedTuple):
    """All chains' states, the outputs' accumulated moments, and the mean log joint density."""

    chain_states: ChainState
    moments: dict[str, RawMoments]
    log_joint: Scalar
    step_count: Int[Array, ""]


@final
class TopicGibbs(Gibbs):
    """The method that `LDA` substitutes for `vb.Gibbs`.

    The outputs are too large to store for each draw, so their moments are accumulated. The stored
    draws are those of the log joint density, on which convergence is assessed.
    """

    model_type: ClassVar[type] = AbstractTopicModel

    def runs_in_numpy(self, model: AbstractModel) -> bool:
        return True

    def get_result_kinds(self, model: AbstractModel) -> tuple[Uncertainty, ObjectiveKind]:
        return "MCMC", "log posterior"

    def init(
        self, model: AbstractModel, data: TopicProblem, key: PRNGKeyArray | None
    ) -> tuple[GibbsProblem, MCMCState]:
        if is_traced((data, key)):
            raise InputError("LDA's Gibbs sampler takes concrete counts, and no init=.")
        xp = get_namespace(data)
        corpus = data.corpus
        tokens = gibbs.expand_tokens(corpus)
        pilot = cvb0.run_pilot(data, key)
        step_key, *chain_keys = jax.random.split(to_threefry_key(key), self.chains + 1)
        states = [gibbs.initialize_chain(corpus, tokens, pilot, key) for key in chain_keys]
        moment_shapes = jax.eval_shape(gibbs.compute_conditional_moments, corpus, states[0].counts)
        sampler = SamplerState(
            chain_states=jax.tree.map(lambda *leaves: np.stack(leaves), *states),
            moments=jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), moment_shapes),
            log_joint=xp.zeros((), corpus.eta_total.dtype),
            step_count=xp.zeros((), np.int32),
        )
        chains = self.allocate_state(corpus.eta_total[:1])
        return GibbsProblem(data, tokens, step_key), chains._replace(sampler=sampler)

    def step(
        self, model: AbstractModel, problem: GibbsProblem, state: MCMCState
    ) -> tuple[MCMCState, Scalar]:
        state, change = _run_gibbs_step(
            self, problem.data.corpus, problem.tokens, problem.key, state
        )
        return state, to_numpy(change)

    def compute_objective(
        self, model: AbstractModel, problem: GibbsProblem, state: MCMCState
    ) -> Scalar:
        return to_numpy(state.sampler.log_joint)

    def finalize(self, model: AbstractModel, problem: GibbsProblem, state: MCMCState) -> Posterior:
        data, moments = to_numpy((problem.data, state.sampler.moments))
        sizes = moments["sizes"].mean
        order = order_topics(sizes, data.corpus.eta)
        topics = jax.tree.map(lambda leaf: leaf[data.term_ranks].T[order], moments["topics"])
        shares = jax.tree.map(lambda leaf: leaf[data.document_ranks][:, order], moments["shares"])
        alpha = get_namespace(sizes).full_like(data.corpus.eta_total, data.corpus.alpha)
        return Posterior(
            {
                "topics": _match_beta(topics),
                "shares": _match_beta(shares),
                "sizes": Point(sizes[order]),
                "alpha": Point(alpha),
            }
        )


def _match_beta(moments: RawMoments) -> Beta:
    """Return the beta distributions with these `moments`."""
    return Beta(moments.mean, (moments.mean_square - moments.mean**2).clip(min=0))


@compile_with_cache()
def _run_gibbs_step(
    method: TopicGibbs, corpus: PaddedCorpus, tokens: Tokens, key: PRNGKeyArray, state: MCMCState
) -> tuple[MCMCState, Scalar]:
    """Advance every chain by `method.thin` sweeps, and record the draw."""

    def run_sweep(chain: ChainState, key: PRNGKeyArray) -> tuple[ChainState, None]:
        return gibbs.run_sweep(corpus, tokens, chain, key), None

    def advance_chain(
        inputs: tuple[ChainState, PRNGKeyArray],
    ) -> tuple[ChainState, dict[str, RawMoments], Scalar]:
        chain, _ = jax.lax.scan(run_sweep, *inputs)
        moments = gibbs.compute_conditional_moments(corpus, chain.counts)
        return chain, moments, gibbs.compute_log_joint(corpus, chain.counts)

    chain_states, totals, _, step_count = state.sampler
    keys = jax.random.split(jax.random.fold_in(key, step_count), (method.chains, method.thin))
    chain_states, moments, log_joints = map_by_device(advance_chain, (chain_states, keys))
    weight = jnp.where(step_count < method.warmup, 0, 1 / method.draws)
    totals = jax.tree.map(lambda total, new: total + weight * new.mean(axis=0), totals, moments)
    sampler = SamplerState(chain_states, totals, log_joints.mean(), step_count + 1)
    return method.record_draws(state._replace(sampler=sampler), step_count + 1, log_joints[:, None])
