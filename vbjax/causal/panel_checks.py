"""The requirements that every counterfactual estimator places on its panel."""

from collections.abc import Iterator

from vbjax.backend.namespace import get_namespace
from vbjax.causal.masked_statistics import has_variation
from vbjax.causal.treatment_assignment import (
    CellMask,
    find_controlled_periods,
    find_donor_pool,
    find_post_treatment_cells,
    read_assignment,
)
from vbjax.data import PanelData
from vbjax.errors import InputError
from vbjax.typing import Flag
from vbjax.validation import Check, is_not_finite

MAX_PERIODS = 20_000
MAX_UNITS = 200_000
MAX_CELLS = 10_000_000
# The donor weights have one entry for each treated unit and unit.
MAX_WEIGHTS = 100_000_000
# With fewer than two donors there is no placebo, and a unit's own past must give its variance.
MIN_SERIES_PRE_PERIODS = 3


def require_panel_size(period_count: int, unit_count: int) -> None:
    """Raise `InputError` if the panel exceeds `MAX_PERIODS`, `MAX_UNITS` or `MAX_CELLS`."""
    if (
        period_count > MAX_PERIODS
        or unit_count > MAX_UNITS
        or period_count * unit_count > MAX_CELLS
    ):
        raise InputError(
            f"The panel has {period_count:,} periods and {unit_count:,} units; the limits are "
            f"{MAX_PERIODS:,} and {MAX_UNITS:,}, with {MAX_CELLS:,} cells. Aggregate it, or choose "
            "fewer donors."
        )


def generate_design_checks(data: PanelData) -> Iterator[Check]:
    """Yield the checks on the shapes and on the treatment mask, which all other checks assume."""
    yield from data.generate_checks()
    if data.treated is None:
        raise InputError("A counterfactual needs PanelData(Y, treated=mask).")
    require_panel_size(*data.Y.shape)
    if data.most_treated * data.Y.shape[1] > MAX_WEIGHTS:
        raise InputError(
            f"The panel has {data.most_treated:,} treated units among {data.Y.shape[1]:,}; the "
            f"limit on their product is {MAX_WEIGHTS:,}. Aggregate the treated units, or choose "
            "fewer donors."
        )
    post_cells = find_post_treatment_cells(data)
    treated = post_cells.any(axis=0)
    yield Check(~treated.any(), "No unit is treated in any period. Mark at least one as treated.")
    adoption_cells = post_cells & (post_cells.cumsum(axis=0) == 1)
    cohort_count = adoption_cells.any(axis=1).sum()
    yield Check(
        (treated.sum() > data.most_treated) | (cohort_count > data.max_cohort_count),
        f"treated marks more units than most_treated={data.most_treated}. Pass a larger "
        "most_treated= to PanelData.",
    )


def is_without_controls(data: PanelData) -> Flag:
    """Return whether the design is an interrupted time series: no donors, or a single unit."""
    is_single = data.units.sum() == 1
    return is_single if data.donors is None else is_single | ~(data.donors & data.units).any()


def check_observed(data: PanelData, required: CellMask, estimator_name: str) -> Check:
    """Require an observed outcome in the `required` cells, as `generate_unit_checks` does."""
    return Check(
        required & ~data.observed,
        f"has no outcome at {{time}}, which {estimator_name} needs (TVPControl and DiD do not)",
        ("time", "unit"),
    )


def generate_unit_checks(data: PanelData, min_pre_periods: int) -> Iterator[Check]:
    """Yield the checks whose last axis is the units, and whose message is a predicate of one.

    On arrays a failure is an error. A dataframe call leaves those units out instead.
    """
    post_cells = find_post_treatment_cells(data)
    treated = post_cells.any(axis=0)
    pre_count = (data.observed & ~post_cells).sum(axis=0)
    yield Check(treated & (pre_count == 0), "has no outcome before its treatment", ("unit",))
    yield Check(
        treated & ~(data.observed & data.treated).any(axis=0),
        "has no outcome in any treated period",
        ("unit",),
    )
    yield Check(
        treated & (pre_count < min_pre_periods),
        f"has outcomes in fewer than the {min_pre_periods} pre-treatment periods that this method "
        "needs (TVPControl and DiD need one)",
        ("unit",),
    )
    assignment = read_assignment(data)
    yield Check(
        treated & (pre_count < MIN_SERIES_PRE_PERIODS) & (assignment.donors.sum() < 2),
        f"has outcomes in fewer than the {MIN_SERIES_PRE_PERIODS} pre-treatment periods that an "
        "interval needs without two donors as placebos",
        ("unit",),
    )
    yield Check(
        assignment.donors & ~assignment.controls,
        "has too few outcomes before treatment starts, or none after, to be a donor",
        ("unit",),
    )
    cohorts = assignment.cohort_masks
    lacks_donors = (cohorts.cohort & ~cohorts.donors.any(axis=1)[:, None]).any(axis=0)
    yield Check(
        lacks_donors & assignment.donors.any(),
        "has no donor with outcomes before and after its adoption date",
        ("unit",),
    )


def generate_panel_checks(data: PanelData) -> Iterator[Check]:
    """Yield the checks on the outcomes of the panel as a whole, and on the unit weights."""
    post_cells = find_post_treatment_cells(data)
    observed = data.observed
    pool = find_donor_pool(data)
    needs_controls = ~is_without_controls(data)
    pre_treatment = data.periods & ~post_cells.any(axis=1)
    yield Check(
        needs_controls & ~(pool & ~post_cells.any(axis=0)).any(),
        "Every unit is treated, or left out of the donors. Keep one untreated through the last "
        "period or, for an interrupted time series, specify an empty set of donors.",
    )
    yield Check(
        needs_controls & data.periods & ~find_controlled_periods(data),
        "No donor has an outcome at {time}. Supply one, or shorten the panel.",
        ("time",),
    )
    yield Check(
        (pre_treatment.sum() > 1) & ~has_variation(data.Y, pre_treatment[:, None] & observed).any(),
        "No unit's outcome varies before treatment, so the model cannot be estimated. "
        "Check the outcome column.",
    )
    if data.unit_weights is not None:
        weights = get_namespace(data).broadcast_to(data.unit_weights, data.Y.shape)
        yield Check(
            (is_not_finite(weights) | (weights < 0)) & observed & post_cells.any(axis=0)[None],
            "The unit weight of {unit} is missing, negative or infinite at {time}. Correct it.",
            ("time", "unit"),
        )
        yield Check(
            ~((weights > 0) & observed & data.treated).any(),
            "unit_weights is zero in every treated row.",
        )
