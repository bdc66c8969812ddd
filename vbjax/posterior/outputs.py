"""The named outputs of a fit: their marginals and their joint distribution."""

import abc
from collections.abc import Iterator, KeysView, Mapping
from typing import ClassVar, final

import equinox as eqx
import numpy as np
from jaxtyping import PRNGKeyArray

from vbjax.backend.keys import require_key, to_threefry_key
from vbjax.backend.precision import preserve_float64
from vbjax.backend.programs import compile_if_traced, compile_with_cache
from vbjax.backend.random import derive_key
from vbjax.errors import UnknownOutputError, describe_value
from vbjax.posterior.diagnostics import Diagnostics
from vbjax.posterior.marginals import Empirical, Marginal, Point
from vbjax.typing import Array, Flag
from vbjax.validation import require_draws


class AbstractJointDistribution(eqx.Module):
    """The joint distribution of those outputs whose entries are dependent.

    If `samples_in_numpy`, `sample` also runs in NumPy, as does that of every other output.
    """

    samples_in_numpy: ClassVar[bool] = False

    def has_converged(self) -> Flag:
        """Return whether all iterations that the model ran outside the driver converged."""
        return np.True_

    def compute_standard_errors(self, marginals: Mapping[str, Marginal]) -> dict[str, Array]:
        """Return the standard errors that differ from their marginals' standard deviations."""
        return {}

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray, draws: int) -> dict[str, Array]:
        """Return joint draws of the dependent outputs, stacked on a new first axis."""


@final
class InnerLoopConvergence(AbstractJointDistribution):
    """The convergence flag of point estimates that a model iterates outside the driver."""

    is_converged: Flag

    def has_converged(self) -> Flag:
        return self.is_converged

    def sample(self, key: PRNGKeyArray, draws: int) -> dict[str, Array]:
        return {}


@final
class Posterior(eqx.Module):
    """The outputs of a fit, indexed by name as in `posterior["coef"].mean`.

    Attributes
    ----------
    marginals : dict of str to Marginal
        The marginal distributions of each output.
    joint : AbstractJointDistribution or None
        The joint distribution of the dependent outputs.
    diagnostics : Diagnostics or None
        Importance-sampling diagnostics, after variational inference on a log density.

    Examples
    --------
    >>> import jax
    >>> import vbjax as vb
    >>> jax.config.update("jax_enable_x64", True)
    >>> data = vb.simulate_tvp(jax.random.key(0), periods=40, predictors=4).data
    >>> posterior = vb.fit(vb.KoopKorobilis(), data).posterior
    >>> lower, upper = posterior["coef"].interval(0.9)
    >>> lower.shape
    (40, 4)
    """

    marginals: dict[str, Marginal]
    joint: AbstractJointDistribution | None = None
    diagnostics: Diagnostics | None = None

    def __getitem__(self, name: str) -> Marginal:
        if not isinstance(name, str) or name not in self.marginals:
            raise UnknownOutputError(
                f"There is no output {describe_value(name)}; name must be one of "
                f"{sorted(self.marginals)}."
            )
        return self.marginals[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.marginals)

    def keys(self) -> KeysView[str]:
        """Return the names of the outputs.

        Returns
        -------
        KeysView of str
            The valid indices of this posterior.

        Examples
        --------
        >>> import jax
        >>> import vbjax as vb
        >>> jax.config.update("jax_enable_x64", True)
        >>> data = vb.simulate_tvp(jax.random.key(0), periods=40, predictors=4).data
        >>> sorted(vb.fit(vb.KoopKorobilis(), data).posterior.keys())
        ['coef', 'inclusion', 'variance']
        """
        return self.marginals.keys()

    @preserve_float64
    def sample(self, key: PRNGKeyArray, draws: int) -> dict[str, Array]:
        """Draw jointly from every output that is not a point estimate.

        Parameters
        ----------
        key : JAX random key
            Source of randomness.
        draws : int
            Number of draws. One call draws at most 500 million numbers.

        Returns
        -------
        dict of str to array
            The draws of each output, stacked on a new first axis.

        Examples
        --------
        >>> import jax
        >>> import vbjax as vb
        >>> jax.config.update("jax_enable_x64", True)
        >>> data = vb.simulate_tvp(jax.random.key(0), periods=40, predictors=4).data
        >>> posterior = vb.fit(vb.KoopKorobilis(), data).posterior
        >>> posterior.sample(jax.random.key(1), 100)["coef"].shape
        (100, 40, 4)
        """
        key = to_threefry_key(require_key(key))
        entry_count = sum(np.size(marginal.mean) for marginal in self.marginals.values())
        require_draws(draws, entry_count)
        samples_in_numpy = self.joint is not None and self.joint.samples_in_numpy
        return (_sample_uncompiled if samples_in_numpy else _sample_compiled)(self, key, draws)


def _sample_outputs(posterior: Posterior, key: PRNGKeyArray, draws: int) -> dict[str, Array]:
    joint_key, *output_keys = (derive_key(key, i) for i in range(len(posterior.marginals) + 1))
    samples = {} if posterior.joint is None else posterior.joint.sample(joint_key, draws)
    for output_key, (name, marginal) in zip(output_keys, posterior.marginals.items(), strict=True):
        if name in samples or isinstance(marginal, Point):
            continue
        # A shared key selects the same stored draws of every empirical output.
        sample_key = joint_key if isinstance(marginal, Empirical) else output_key
        samples[name] = marginal.sample(sample_key, draws)
    return samples


_sample_compiled = compile_with_cache("draws")(_sample_outputs)
_sample_uncompiled = compile_if_traced("draws")(_sample_outputs)
