"""The weighted regression of `TROP`: two-way fixed effects plus a penalised low-rank matrix L.

The weights are a product of period and unit weights, and the missing cells are a block, so the
fixed effects have a closed form. Proximal gradient descent then runs on L alone.
"""

from typing import NamedTuple

from jaxtyping import Float

from vbjax.backend import linalg
from vbjax.backend.namespace import get_namespace
from vbjax.causal.estimators.nuclear_norm import (
    MomentumState,
    compute_step_unit,
    shrink_singular_values,
)
from vbjax.causal.masked_statistics import masked_mean
from vbjax.causal.treatment_assignment import CellMask, TreatmentMasks
from vbjax.typing import Array, Panel, Scalar, Series


class Penalties(NamedTuple):
    """The decay rates of the weights, and the nuclear-norm penalty, on a standardised panel."""

    unit: Array
    time: Array
    nuclear_norm: Array


def compute_distances(Y: Panel, masks: TreatmentMasks) -> tuple[Float[Array, " unit"], Series]:
    """Return each unit's RMS distance from the cohort, and each period's from the treatment."""
    xp = get_namespace(Y, masks)
    differences = Y - masked_mean(masks.cohort, Y.T)[:, None]
    ranks = masks.periods.cumsum(dtype=Y.dtype)
    center = masked_mean(masks.exposure, ranks) + 0.5
    return xp.sqrt(masks.compute_training_mean(differences**2)), abs(ranks - center)


def compute_shares(distances: Array, rates: Array, mask: Array) -> Array:
    """Return weights on `mask` that decay at each of `rates`, and sum to one on the last axis."""
    xp = get_namespace(distances, rates, mask)
    excess = xp.maximum(distances - xp.where(mask, distances, xp.inf).min(), 0)
    weights = xp.exp(-xp.tensordot(rates, excess, 0)) * xp.broadcast_to(
        mask.astype(distances.dtype), (*rates.shape, len(mask))
    )
    return weights / weights.sum(axis=-1, keepdims=True)


def predict_by_double_difference(synthetic: Array, y: Array, time_shares: Array) -> Array:
    """Return the weighted donors, `synthetic`, shifted by their mean distance from `y`.

    That is the prediction of the weighted two-way regression. Time is each argument's last axis.
    """
    return synthetic + ((y - synthetic) * time_shares).sum(axis=-1, keepdims=True)


class WeightedProblem(NamedTuple):
    """The regression of one cohort and its donors.

    Attributes
    ----------
    donor_shares, training_shares
        The normalised weights of the donors and of the training periods.
    unit_shares, time_shares
        The same with the cohort, and with the later periods.
    weights, log_max_weight
        Each cell's weight over the largest, which is zero in `missing`; and the log of the largest.
    """

    Y: Panel
    missing: CellMask
    donor_shares: Float[Array, " unit"]
    training_shares: Series
    unit_shares: Float[Array, " unit"]
    time_shares: Series
    weights: Panel
    log_max_weight: Scalar

    @classmethod
    def from_masks(cls, Y: Panel, masks: TreatmentMasks, penalties: Penalties) -> "WeightedProblem":
        """Return the regression at the decay rates of `penalties`."""
        xp = get_namespace(Y, masks, penalties)
        unit_distances, time_distances = compute_distances(Y, masks)
        units = masks.donors | masks.cohort
        missing = masks.post_treatment[:, None] & masks.cohort[None]
        log_weights = (
            -penalties.time * time_distances[:, None] - penalties.unit * unit_distances[None]
        )
        log_weights = xp.where(
            masks.periods[:, None] & units[None] & ~missing, log_weights, -xp.inf
        )
        return cls(
            Y=Y,
            missing=missing,
            donor_shares=compute_shares(unit_distances, penalties.unit, masks.donors),
            training_shares=compute_shares(time_distances, penalties.time, masks.training),
            unit_shares=compute_shares(unit_distances, penalties.unit, units),
            time_shares=compute_shares(time_distances, penalties.time, masks.periods),
            weights=xp.exp(log_weights - log_weights.max()),
            log_max_weight=log_weights.max(),
        )

    def predict_outcomes(self, low_rank: Panel) -> Panel:
        """Return each unit's counterfactual, given L."""
        remainder = self.Y - low_rank
        synthetic = (remainder @ self.donor_shares)[None]
        shares = self.training_shares[None]
        return low_rank + predict_by_double_difference(synthetic, remainder.T, shares).T

    def compute_descent_step(self, low_rank: Panel) -> Panel:
        """Return the weighted residuals at the best fixed effects: minus half the gradient in L."""
        xp = get_namespace(self, low_rank)
        residuals = xp.where(self.missing, self.predict_outcomes(low_rank), self.Y) - low_rank
        residuals = residuals - (self.time_shares @ residuals)[None]
        return self.weights * (residuals - (residuals @ self.unit_shares)[:, None])

    def compute_max_penalty(self) -> Scalar:
        """Return the smallest nuclear-norm penalty at which L is zero."""
        xp = get_namespace(self)
        step = self.compute_descent_step(xp.zeros_like(self.Y))
        _, values = linalg.compute_left_singular_pairs(step)
        return 2 * xp.exp(self.log_max_weight) * xp.maximum(values[0], 1e-6)

    def update_state(
        self, state: MomentumState, penalty: Scalar, tolerance: float
    ) -> tuple[MomentumState, Scalar]:
        """Take a proximal gradient step, and return its norm relative to the threshold."""
        xp = get_namespace(self, state, penalty)
        limits = xp.finfo(self.Y.dtype)
        log_threshold = xp.log(xp.maximum(penalty / 2, limits.tiny)) - self.log_max_weight
        threshold = xp.exp(xp.minimum(log_threshold, -xp.log(limits.eps)))
        target = state.extrapolated + self.compute_descent_step(state.extrapolated)
        low_rank = shrink_singular_values(target, threshold)
        step = low_rank - state.extrapolated
        step_norm = xp.sqrt((step**2).sum()) / compute_step_unit(threshold, tolerance)
        return state.advance(low_rank, step), step_norm
