"""Initial values for a mixture: short EM runs from k-means++, refined by split-and-merge moves."""

import functools
from typing import NamedTuple

from jaxtyping import Bool, Float, Int, PRNGKeyArray

from vbjax.backend import linalg
from vbjax.backend.control_flow import cond, iterate_until, map_items, scan, tree_where
from vbjax.backend.namespace import get_namespace
from vbjax.backend.random import draw_hashed_uniforms
from vbjax.backend.reductions import normalize_log_weights
from vbjax.models.mixture.components import (
    Responsibilities,
    Statistics,
    compute_features,
    compute_moments,
    compute_responsibilities,
    get_variance_floor,
    run_m_step,
)
from vbjax.typing import Array, Flag, Scalar

Rows = Float[Array, "row series"]
PerRow = Float[Array, " row"]

CANDIDATES_PER_CENTER = 4
LLOYD_STEPS = 4
POWER_ITERATIONS = 3
PILOT_EM_STEPS = 12
# The next three are in units of log likelihood.
MIN_ROUND_GAIN = 10.0
COLLAPSE_PENALTY_PER_ROW = 10.0
TIE_TOLERANCE = 1e-3


class PilotState(NamedTuple):
    """The best run so far, and the initial responsibilities of the next round's runs."""

    statistics: Statistics
    score: Scalar
    starts: Float[Array, "restart component row"]


def _compute_squared_distances(
    x: Rows, centers: Float[Array, "center series"]
) -> Float[Array, "center row"]:
    squared_norms = (centers**2).sum(axis=1)[:, None] + (x**2).sum(axis=1)[None]
    return get_namespace(x).maximum(squared_norms - 2 * centers @ x.T, 0)


def _run_kmeans(
    x: Rows, row_weights: PerRow, uniforms: Float[Array, "component candidate"]
) -> Responsibilities:
    """Return hard assignments from greedy k-means++ and `LLOYD_STEPS` of Lloyd's algorithm."""
    xp = get_namespace(x, uniforms)
    component_count = len(uniforms)

    def add_center(min_distances: PerRow, uniforms: Array) -> tuple[PerRow, Array]:
        cumulative = xp.cumsum(row_weights * min_distances)
        indices = (cumulative[None] < uniforms[:, None] * cumulative[-1]).sum(axis=1)
        candidates = x[indices]
        distances = xp.minimum(min_distances[None], _compute_squared_distances(x, candidates))
        best = xp.argmin(distances @ row_weights)
        return distances[best], candidates[best]

    def assign_rows(centers: Array) -> Responsibilities:
        nearest = _compute_squared_distances(x, centers).argmin(axis=0)
        is_member = nearest[None] == xp.arange(component_count)[:, None]
        return xp.where(is_member, row_weights[None], 0)

    def update_centers(centers: Array, _: Array) -> tuple[Array, None]:
        assignments = assign_rows(centers)
        return assignments @ x / xp.maximum(assignments.sum(axis=1), 1)[:, None], None

    # The first centre has a single candidate.
    uniforms = xp.where(xp.arange(component_count)[:, None] == 0, uniforms[0, 0], uniforms)
    _, centers = scan(xp, add_center, xp.full_like(row_weights, 1e12), uniforms)
    centers, _ = scan(xp, update_centers, centers, xp.arange(LLOYD_STEPS))
    return assign_rows(centers)


def _project_on_principal_axis(x: Rows, row_weights: PerRow) -> PerRow:
    """Return a multiple of the weighted first principal component, by power iteration."""
    deviations = x - (row_weights @ x / (row_weights.sum() + 1e-9))[None]
    farthest_row = (row_weights * (deviations**2).sum(axis=1)).argmax()
    projection = deviations @ deviations[farthest_row]
    for _ in range(POWER_ITERATIONS):
        projection = deviations @ ((row_weights * projection) @ deviations) / len(x)
    return projection


def _split_and_merge(
    x: Rows, row_weights: PerRow, log_joint: Float[Array, "component row"], move: Int[Array, ""]
) -> Responsibilities:
    """Return responsibilities after one component is removed and another is split in two.

    `move` encodes two ranks: that of the removed component by the log likelihood that its removal
    loses, lowest first, and that of the split component by its entropy, highest first.
    """
    xp = get_namespace(log_joint)
    component_count = len(log_joint)
    indices = xp.arange(component_count)
    responsibilities = normalize_log_weights(log_joint)
    removal_loss = -xp.log1p(-xp.minimum(responsibilities, 0.999)) @ row_weights
    is_removed = indices == xp.argsort(removal_loss)[move // component_count % component_count]

    remaining_log_joint = xp.where(is_removed[:, None], -1e30, log_joint)
    responsibilities = normalize_log_weights(remaining_log_joint) * row_weights[None]
    entropy = -(responsibilities * log_joint).sum(axis=1) / (responsibilities.sum(axis=1) + 1e-9)
    split_order = xp.argsort(xp.where(is_removed, xp.inf, -entropy))
    is_split = indices == split_order[move % component_count]

    split_weights = xp.where(is_split[:, None], responsibilities, 0).sum(axis=0)
    projection = _project_on_principal_axis(x, split_weights)
    transferred = xp.where(projection > 0, split_weights, 0)[None]
    return (
        responsibilities
        + xp.where(is_removed[:, None], transferred, 0)
        - xp.where(is_split[:, None], transferred, 0)
    )


def _is_collapsed(statistics: Statistics) -> Bool[Array, " component"]:
    """Return whether each component has too few rows for a covariance, or is nearly singular."""
    count, mean, scatter = compute_moments(statistics, None)
    pivots = linalg.cholesky_or_nan(scatter).diagonal(axis1=1, axis2=2) ** 2
    is_singular = ~(pivots.min(axis=1) > 30 * get_variance_floor(statistics.dtype) * count)
    return is_singular | (count < mean.shape[1] + 1.5)


def run_pilot(
    x: Rows, row_weights: PerRow, component_count: int, run_count: int, key: PRNGKeyArray | None
) -> Statistics:
    """Return the statistics of the best short EM run. Each round batches `run_count` runs.

    The first round starts from k-means. Later rounds start from split-and-merge moves on the best
    run, while that raises its score: at a poor local optimum, two components share one cluster
    while another spans two.
    """
    xp = get_namespace(x, key)
    features = compute_features(x.T)
    weighted_features = (features * row_weights[None]).T
    by_run = (run_count, component_count, -1)

    # The M-step treats components separately, so it takes those of all runs at once.
    def run_em_step(statistics: Statistics, _: Array) -> tuple[Statistics, Array]:
        parameters = run_m_step(statistics, None, row_weights.sum()).reshape(by_run)
        responsibilities, log_densities = compute_responsibilities(parameters, features)
        return responsibilities.reshape(-1, len(x)) @ weighted_features, log_densities @ row_weights

    def run_short_em(starts: Array) -> tuple[Array, Array]:
        statistics = starts.reshape(-1, len(x)) @ features.T
        statistics, objectives = scan(xp, run_em_step, statistics, xp.arange(PILOT_EM_STEPS))
        # The likelihood of a collapsed component is unbounded, so it must not decide the best run.
        collapsed_counts = _is_collapsed(statistics).reshape(run_count, -1).sum(1, dtype=x.dtype)
        scores = objectives[-1] - COLLAPSE_PENALTY_PER_ROW * row_weights.sum() * collapsed_counts
        return statistics.reshape(by_run), xp.nan_to_num(scores, nan=-1e30)

    def run_round(state: PilotState) -> tuple[PilotState, Flag]:
        statistics, scores = run_short_em(state.starts)
        # Tied runs have found the same optimum, and rounding must not choose between them.
        best = xp.argmax(scores >= scores.max() - TIE_TOLERANCE)
        is_improved = scores.max() > state.score + MIN_ROUND_GAIN
        best_statistics, best_score = tree_where(
            is_improved, (statistics[best], scores[best]), (state.statistics, state.score)
        )
        log_joint = run_m_step(best_statistics, None) @ features
        split_and_merge = functools.partial(_split_and_merge, x, row_weights, log_joint)
        starts = cond(
            is_improved,
            lambda: map_items(xp, split_and_merge, xp.arange(run_count), cells_per_item=1),
            lambda: state.starts,
        )
        return PilotState(best_statistics, best_score, starts), ~is_improved

    uniforms = draw_hashed_uniforms(key, (run_count, component_count, CANDIDATES_PER_CENTER))
    run_kmeans = functools.partial(_run_kmeans, x, row_weights)
    starts = map_items(xp, run_kmeans, xp.asarray(uniforms, x.dtype), cells_per_item=1)
    first_state = PilotState(starts[0] @ features.T, xp.full((), -xp.inf, x.dtype), starts)
    last_state, _ = iterate_until(xp, run_round, first_state, component_count)
    return last_state.statistics
