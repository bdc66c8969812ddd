"""The hyperparameters of the model, their prior, and the constants of its inference."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from vbjax.backend.namespace import get_namespace
from vbjax.typing import Array


class Hyperparameters[Value](NamedTuple):
    """The hyperparameters of one cohort. docs/tvp_control.md has the equations.

    Attributes
    ----------
    scale_power
        A unit is divided by this power of its level: 0 is additive, and 1 is multiplicative.
    noise_variance, ar_variance, level_variance, slope_variance
        The relative innovation variances of a unit's idiosyncratic components.
    ar_coefficient, slope_damping
        The autoregressive coefficients of the AR(1) component and of the slope.
    seasonal_variance
        The prior variance of the coefficients of the Fourier terms.
    weight_precision, weight_drift
        The prior precision of the dense weights, and the variance that their drift adds to the
        first period's innovation, relative to the last's.
    sum_precision, level_precision, momentum_precision
        The precisions with which the dense weights sum to one, and reproduce the unit's last level
        and its recent changes.
    sparse_variance, change_variance
        The prior variance of the sparse weights, and that of their change relative to it.
    transition_age, transition_width, transition_variance
        The midpoint and the width of that change, as fractions of the pre-treatment sample, and the
        additional noise variance while it lasts.
    """

    scale_power: Value
    noise_variance: Value
    ar_variance: Value
    level_variance: Value
    slope_variance: Value
    ar_coefficient: Value
    slope_damping: Value
    seasonal_variance: Value
    weight_precision: Value
    weight_drift: Value
    sum_precision: Value
    level_precision: Value
    momentum_precision: Value
    sparse_variance: Value
    change_variance: Value
    transition_age: Value
    transition_width: Value
    transition_variance: Value


class Prior(NamedTuple):
    """The distribution of `median + scale * x` for a standard normal x, with a smooth step.

    The value rises by `jump` around x = `JUMP_LOCATION`, which makes a second mode.
    """

    median: float
    scale: float
    jump: float = 0.0


if TYPE_CHECKING:
    Draws = Hyperparameters[Float[Array, " draw"]]
else:
    Draws = Hyperparameters  # beartype cannot check a subscripted generic named tuple
StandardizedDraws = Float[Array, "draw hyperparameter"]

# The priors of these are on their logits, and those of the others on their logarithms.
FRACTIONS = ("scale_power", "ar_coefficient", "slope_damping", "transition_age")
HYPERPARAMETER_COUNT = len(Hyperparameters._fields)
# A second mode has about a fifth of the prior's mass.
JUMP_LOCATION = 0.85
JUMP_WIDTH = 0.25
# A smooth bound on those logarithms keeps every variance finite in float32.
MAX_LOGARITHM = 30.0


@dataclasses.dataclass(frozen=True)
class Config:
    """The constants of the model and of its inference.

    docs/benchmarks.md says on which panels they were chosen, and what each component earns.

    Attributes
    ----------
    prior
        Each median is near the posterior mean over real panels. The second modes are for a unit
        that is a few donors plus white noise.
    level_memory, momentum_memories
        The decay per period of the averages that give a unit's level and its recent changes.
    shock_df
        The degrees of freedom of a donor's shocks after treatment. Accuracy is flat from 0.2 to 1.
    neighbor_count
        The number of donors with sparse weights. It bounds their cost.
    sparse_df, sparse_steps, sparse_cost
        The degrees of freedom of the sparse weights, the updates of their variances, and the log
        prior odds against each one that is used, which short panels need.
    noise_share_power
        `sparse_variance` is multiplied by this power of white noise's share of the innovations,
        over the kurtosis relative to a normal's.
    pilot_weight_precision
        The `weight_precision` of the fit that finds the outliers and the seasonal period.
    outlier_scale
        The innovation, in standard deviations, that is an outlier with probability one half.
    jump_probability, jump_prior_count
        The beta prior on the fraction of outliers that persist.
    shrinkage_strength
        The multiple of their sampling variance at which differences between units' log variances
        are halved.
    placebo_power, max_placebo_count
        The power of a placebo's RMSE is `placebo_power / (1 + count / max_placebo_count)`.
    average_loss_weight
        The weight of a placebo's total error in its loss, which helps with white noise.
    likelihood_placebo_count, max_likelihood_periods
        The power of a unit's likelihood is halved by this many placebos, or periods.
    max_steps, step_size, draw_count
        The natural-gradient steps, their damping, and the importance draws that follow them.
    initial_offset
        The steps start this many prior sds above the medians of `noise_variance` and
        `sparse_variance`. A mode there is narrow, and is missed from the prior's centre.
    time_placebo_count, calibration_prior_count, model_df
        The earlier dates that serve as placebos, the weight in placebos of the model's own
        variance, and its degrees of freedom, which are also the weight of its correlations.
    """

    prior: Hyperparameters[Prior] = Hyperparameters(  # noqa: RUF009 (it is immutable)
        scale_power=Prior(1.9, 2.0),
        noise_variance=Prior(-0.2, 2.5, 12.0),
        ar_variance=Prior(0.0, 1.5),
        level_variance=Prior(-0.7, 2.0),
        slope_variance=Prior(-3.8, 2.5),
        ar_coefficient=Prior(0.9, 1.2),
        slope_damping=Prior(1.4, 1.2),
        seasonal_variance=Prior(-3.0, 2.0),
        weight_precision=Prior(1.3, 1.5),
        weight_drift=Prior(0.8, 1.5),
        sum_precision=Prior(2.6, 2.0),
        level_precision=Prior(-3.6, 1.5),
        momentum_precision=Prior(-3.2, 1.5),
        sparse_variance=Prior(-4.0, 2.0, 2.0),
        change_variance=Prior(-0.5, 1.5),
        transition_age=Prior(0.0, 1.0),
        transition_width=Prior(-2.5, 1.3),
        transition_variance=Prior(-0.5, 2.0),
    )
    level_memory: float = 0.5
    momentum_memories: tuple[float, ...] = (0.0, 0.5, 0.8, 1.0)
    shock_df: float = 0.2
    neighbor_count: int = 12
    sparse_df: float = 0.05
    sparse_steps: int = 3
    sparse_cost: float = 1.3
    noise_share_power: float = 3.0
    pilot_weight_precision: float = 30.0
    outlier_scale: float = 6.5
    jump_probability: float = 0.08
    jump_prior_count: float = 6.0
    shrinkage_strength: float = 3.0
    placebo_power: float = 1.5
    max_placebo_count: float = 60.0
    average_loss_weight: float = 0.2
    likelihood_placebo_count: float = 7.0
    max_likelihood_periods: float = 200.0
    max_steps: int = 4
    initial_offset: float = 1.0
    step_size: float = 0.8
    draw_count: int = 96
    time_placebo_count: int = 4
    calibration_prior_count: float = 1.0
    model_df: float = 8.0


CONFIG = Config()


def constrain_hyperparameters(standardized: StandardizedDraws) -> Draws:
    """Return the hyperparameters at these standard normal quantiles of their priors."""
    xp = get_namespace(standardized)
    median, scale, jump = np.array(CONFIG.prior, standardized.dtype).T[:, None]
    step = (1 + xp.tanh((standardized - JUMP_LOCATION) / JUMP_WIDTH)) / 2
    logarithms = median + scale * standardized + jump * step
    values = xp.exp(MAX_LOGARITHM * xp.tanh(logarithms / MAX_LOGARITHM))
    is_fraction = np.isin(Hyperparameters._fields, FRACTIONS).astype(standardized.dtype)
    return Hyperparameters(*(values / (1 + is_fraction[None] * values)).T)
