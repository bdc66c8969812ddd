"""The treated units, their adoption dates and their donors, as masks."""

from typing import NamedTuple

from jaxtyping import Bool, Int

from vbjax.backend.indexing import tree_take
from vbjax.backend.namespace import get_namespace
from vbjax.causal.masked_statistics import masked_mean
from vbjax.data import PanelData
from vbjax.typing import Array, Panel, PeriodMask, UnitMask

CellMask = Bool[Array, "time unit"]

# A donor needs this many outcomes before the adoption date, or outcomes in most of those periods.
MIN_DONOR_PRE_PERIODS = 3


class TreatmentMasks(NamedTuple):
    """The task of predicting one unit from its donors, or a stack of such tasks.

    Placebos and the other robustness checks are the same task with other masks.

    Attributes
    ----------
    unit
        The column index of the unit to predict.
    cohort
        That unit and those with the same adoption date.
    donors
        The units that may serve as controls.
    pre_treatment, post_treatment
        The periods before the adoption date, and from it to the last in which a unit of the cohort
        is treated or valid. Padding is in neither.
    exposure
        The periods in which a unit of the cohort is treated. The rest of `post_treatment` is
        carry-over.
    training, evaluation
        The periods that are fitted, and those in which the effect is estimated: by default the
        pre-treatment and the treated periods in which the unit is observed.
    """

    unit: Int[Array, "*task"]
    cohort: Bool[Array, "*task unit"]
    donors: Bool[Array, "*task unit"]
    pre_treatment: Bool[Array, "*task time"]
    post_treatment: Bool[Array, "*task time"]
    exposure: Bool[Array, "*task time"]
    training: Bool[Array, "*task time"]
    evaluation: Bool[Array, "*task time"]

    @property
    def periods(self) -> Bool[Array, "*task time"]:
        """The periods that the task spans."""
        return self.pre_treatment | self.post_treatment

    @property
    def unit_indicator(self) -> UnitMask:
        """The mask that is true for `unit` alone."""
        return get_namespace(self).arange(len(self.donors)) == self.unit

    def make_placebo(self, unit: Int[Array, ""]) -> "TreatmentMasks":
        """Return the task of predicting the donor `unit` from the other donors."""
        cohort = get_namespace(self, unit).arange(len(self.donors)) == unit
        return self._replace(
            unit=unit,
            cohort=cohort,
            donors=self.donors & ~cohort,
            training=self.pre_treatment,
            evaluation=self.exposure,
        )

    def compute_training_mean(self, values: Array) -> Array:
        """Return the mean of `values` over the training periods."""
        return masked_mean(self.training, values)

    def demean_columns(self, values: Panel) -> Panel:
        """Return each column minus its training mean, and zero outside the training periods."""
        xp = get_namespace(self, values)
        demeaned = values - self.compute_training_mean(values)[None]
        return xp.where(self.training[:, None], demeaned, 0)


class TreatmentAssignment(NamedTuple):
    """The prediction tasks of a panel.

    Both stacks have static lengths. Their padding entries repeat the first entry, and those of
    `unit_masks` have no evaluation periods.

    Attributes
    ----------
    treated, donors
        The units that are ever treated, and the possible controls that never are.
    periods
        The periods that are not padding.
    unit_masks
        One task for each treated unit, in column order.
    cohort_masks
        One task for each adoption date, in time order.
    cohort_index
        Each treated unit's index into `cohort_masks`.
    """

    treated: UnitMask
    donors: UnitMask
    periods: PeriodMask
    unit_masks: TreatmentMasks
    cohort_masks: TreatmentMasks
    cohort_index: Int[Array, " treated"]

    @property
    def first_cohort(self) -> TreatmentMasks:
        """The task with the earliest adoption date, over all periods and never-treated donors."""
        masks = tree_take(self.cohort_masks, 0)
        post_treatment = self.periods & ~masks.pre_treatment
        return masks._replace(donors=self.donors, post_treatment=post_treatment)

    @property
    def controls(self) -> UnitMask:
        """The donors of any cohort, including those that are treated later."""
        return self.cohort_masks.donors.any(axis=0)

    @property
    def max_factors(self) -> Int[Array, ""]:
        """The largest factor count r that leaves r + 1 donors and r + 2 training periods."""
        min_training_count = self.unit_masks.training.sum(axis=1).min()
        return get_namespace(self).minimum(min_training_count - 2, self.donors.sum() - 1)


def find_post_treatment_cells(data: PanelData) -> CellMask:
    """Return the mask of each unit's periods from its first treated period on."""
    treated_cells = data.treated & data.periods[:, None] & data.units[None]
    return (treated_cells.cumsum(axis=0) > 0) & data.periods[:, None]


def _select_padded(mask: Array, order: Array, capacity: int) -> tuple[Array, Array]:
    """Return the first `mask.sum()` entries of `order`, padded to `capacity`, and their mask."""
    xp = get_namespace(mask, order)
    is_selected = xp.arange(capacity) < mask.sum()
    return order[xp.where(is_selected, xp.arange(capacity), 0)], is_selected


def _count_cells(periods: Bool[Array, "cohort time"], cells: CellMask, like: Array) -> Array:
    """Return each unit's number of `cells` in each cohort's `periods`, in the dtype of `like`."""
    return periods.astype(like.dtype) @ cells.astype(like.dtype)


def _select_donors(
    data: PanelData, pre_treatment: Array, post_treatment: Array, post_cells: CellMask
) -> Bool[Array, "cohort unit"]:
    """Return each cohort's donors, which have untreated outcomes on both sides of its date.

    A unit that is treated later needs one in most post-treatment periods. The others are imputed.
    """
    Y, never_treated = data.Y, ~post_cells.any(axis=0)
    untreated = data.observed & ~post_cells
    pre_count = _count_cells(pre_treatment, untreated, Y)
    post_count = _count_cells(post_treatment, untreated, Y)
    pre_length, post_length = (
        periods.sum(axis=1, keepdims=True, dtype=Y.dtype)
        for periods in (pre_treatment, post_treatment)
    )
    has_pre = (pre_count >= MIN_DONOR_PRE_PERIODS) | (2 * pre_count > pre_length)
    has_post = (2 * post_count > post_length) | (never_treated[None] & (post_count > 0))
    return find_donor_pool(data)[None] & has_pre & has_post


def find_donor_pool(data: PanelData) -> UnitMask:
    """Return the units that may serve as controls while they are untreated."""
    never_treated = ~find_post_treatment_cells(data).any(axis=0)
    return data.units & (never_treated if data.donors is None else data.donors)


def find_controlled_periods(data: PanelData) -> PeriodMask:
    """Return the periods in which a possible donor of the earliest cohort is observed untreated."""
    post_cells = find_post_treatment_cells(data)
    durations = post_cells.sum(axis=0)
    pool = find_donor_pool(data) & (durations < durations.max())
    return (data.observed & ~post_cells & pool[None]).any(axis=1)


def read_assignment(data: PanelData) -> TreatmentAssignment:
    """Return the treatment assignment of `data`, in NumPy arrays if `data` is concrete."""
    xp = get_namespace(data)
    post_cells = find_post_treatment_cells(data)
    treated = post_cells.any(axis=0)
    all_durations = post_cells.sum(axis=0)

    treated_first = xp.argsort(~treated, stable=True)
    units, is_selected = _select_padded(treated, treated_first, data.most_treated)
    durations = tree_take(all_durations, units)
    # The first unit of each cohort represents it.
    is_representative = is_selected & (
        (durations[:, None] == all_durations[None]).argmax(axis=1) == units
    )
    earliest_first = xp.argsort(xp.where(is_representative, -durations, 1))
    representatives, _ = _select_padded(is_representative, earliest_first, data.max_cohort_count)
    cohort_index = (durations[:, None] == durations[representatives][None]).argmax(axis=1)

    cohorts = durations[representatives][:, None] == all_durations[None]
    exposure, is_valid = (
        _count_cells(cohorts, (cells & post_cells).T, data.Y) > 0
        for cells in (data.treated, data.valid_cells)
    )
    is_adopted = tree_take(post_cells.T, units[representatives])
    pre_treatment = data.periods[None] & ~is_adopted
    post_treatment = is_adopted & ((exposure | is_valid)[:, ::-1].cumsum(axis=1)[:, ::-1] > 0)
    donors = _select_donors(data, pre_treatment, post_treatment, post_cells)

    cohort, donors, pre_treatment, post_treatment, exposure = tree_take(
        (cohorts, donors, pre_treatment, post_treatment, exposure), cohort_index
    )
    observed, is_treated = tree_take((data.observed.T, data.treated.T), units)
    unit_masks = TreatmentMasks(
        unit=units,
        cohort=cohort,
        donors=donors,
        pre_treatment=pre_treatment,
        post_treatment=post_treatment,
        exposure=exposure,
        training=pre_treatment & observed,
        evaluation=is_treated & observed & is_selected[:, None],
    )
    return TreatmentAssignment(
        treated=treated,
        donors=find_donor_pool(data) & ~treated,
        periods=data.periods,
        unit_masks=unit_masks,
        cohort_masks=tree_take(unit_masks, representatives),
        cohort_index=cohort_index,
    )
