"""The random numbers of one Gibbs sweep, from a single call of the generator.

Each call of a generator compiles to hundreds of instructions. Every term has its own stream, in
which periods come last, so padding the terms or the periods changes no other draw.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float, PRNGKeyArray

from vbjax.backend.control_flow import materialize_arrays
from vbjax.models.shrinkage.polya_gamma import UNIT_SHAPE_TERM_COUNT
from vbjax.models.shrinkage.signal import PathNormals
from vbjax.typing import Array, Paths, Scalar, Series, TermVector

# For each term and row. The noise has two of the normals and one of the uniforms.
NORMAL_COUNT = 5
UNIFORM_COUNT = 3
# A Markov chain's initial state takes two rows, and the draws that have no period take two more.
EXTRA_ROW_COUNT = 4


class MetropolisDraws(NamedTuple):
    """Uniforms for the `scale` and the `acceptance`, and standard normals for the `step`."""

    scale: Scalar
    step: Array
    acceptance: Scalar


class SweepDraws(NamedTuple):
    """Uniforms for the mixture components and acceptances, and otherwise standard normals.

    `polya_gamma` holds the last three arguments of `polya_gamma.transform_draws`.
    """

    shift: MetropolisDraws
    paths: PathNormals
    polya_gamma: tuple[Array, Array, Array]
    components: Paths
    log_variance: Float[Array, "row term"]
    process_mean: TermVector
    persistence: TermVector
    persistence_acceptance: TermVector
    noise: MetropolisDraws
    noise_components: Series
    log_noise_variance: Float[Array, " row"]


def draw_sweep(key: PRNGKeyArray, like: Paths) -> SweepDraws:
    """Return the draws for paths of the shape and dtype of `like`."""
    period_count, term_count = like.shape
    slot_count = NORMAL_COUNT + UNIFORM_COUNT + UNIT_SHAPE_TERM_COUNT

    def draw_term(index: Array) -> Array:
        shape = (period_count + EXTRA_ROW_COUNT, slot_count)
        term_key = jax.random.fold_in(key, index)
        return jax.random.uniform(term_key, shape, like.dtype, minval=jnp.finfo(like.dtype).eps)

    by_slot = materialize_arrays(jax.vmap(draw_term)(jnp.arange(term_count)).transpose(2, 1, 0))
    normals = materialize_arrays(math.sqrt(2) * jax.lax.erf_inv(2 * by_slot[:NORMAL_COUNT] - 1))
    uniforms = by_slot[NORMAL_COUNT:-UNIT_SHAPE_TERM_COUNT]
    exponentials = -jnp.log(by_slot[-UNIT_SHAPE_TERM_COUNT:, 3:])
    return SweepDraws(
        shift=MetropolisDraws(uniforms[0, 0, 0], normals[0, 0], uniforms[1, 0, 0]),
        paths=jnp.column_stack([normals[0, 2:, 0], normals[1, 2:]]),
        polya_gamma=(exponentials, normals[2, 3:], uniforms[0, 3:]),
        components=uniforms[1, 4:],
        log_variance=normals[3, 2:],
        process_mean=normals[1, 0],
        persistence=normals[2, 0],
        persistence_acceptance=uniforms[2, 0],
        noise=MetropolisDraws(uniforms[0, 1, 0], normals[0, 1, 0], uniforms[1, 1, 0]),
        noise_components=uniforms[2, 4:, 0],
        log_noise_variance=normals[4, 2:, 0],
    )
