"""The contract cases of the counterfactual estimators."""

import numpy as np

import vbjax as vb
from tests.contracts.case import (
    BATCH_TESTS,
    NONDIFFERENTIABLE_EXEMPTIONS,
    NUMPY_MODEL_EXEMPTIONS,
    Case,
)
from tests.contracts.datasets import PanelDataset
from tests.contracts.suite import AbstractContractSuite
from tests.support import (
    make_panel,
    to_long_table,
)


class PenalizedPanelDataset(PanelDataset):
    """For a penalty that is in the outcome's units."""

    @staticmethod
    def rescale_data(data, factor):
        rescaled, factors = PanelDataset.rescale_data(data, factor)
        return rescaled, factors | {"penalty": factor}


class RidgePanelDataset(PanelDataset):
    """For a penalty that is in the outcome's squared units."""

    @staticmethod
    def rescale_data(data, factor):
        rescaled, factors = PanelDataset.rescale_data(data, factor)
        return rescaled, factors | {"penalty": factor**2}


class TROPPanelDataset(PanelDataset):
    @staticmethod
    def rescale_data(data, factor):
        rescaled, factors = PanelDataset.rescale_data(data, factor)
        return rescaled, factors | {"lambda_unit": 1 / factor, "lambda_nn": factor}


class StaggeredPanelDataset:
    """Three units treated on two dates, with a covariate and with gaps."""

    order = np.array([3, 0, 5, 6, 1, 7, 2, 4])
    positions = (("unit", order),)
    get_outcome = staticmethod(PanelDataset.get_outcome)

    @staticmethod
    def make_data(seed=0):
        data = make_panel(seed, units=8)
        data.treated[10:, 1] = data.treated[12:, 2] = True
        X = np.random.default_rng(seed).normal(size=(*data.Y.shape, 1))
        data.Y[[3, 8, 12], [4, 0, 6]] = np.nan
        return vb.PanelData(data.Y + 2 * X[:, :, 0], data.treated, X=X)

    @staticmethod
    def pad_data(data, rows):
        padded, kept = PanelDataset.pad_data(data, rows)
        X = np.full((*padded.Y.shape, 1), np.nan)
        X[padded.valid] = data.X.reshape(-1, 1)
        return vb.PanelData(padded.Y, padded.treated, padded.valid, X=X), kept

    @staticmethod
    def rescale_data(data, factor):
        factors = PanelDataset.rescale_data(data, factor)[1] | {"slopes": factor / 1e3}
        return vb.PanelData(factor * data.Y, data.treated, X=1e3 * data.X), factors

    @classmethod
    def reorder_data(cls, data):
        return vb.PanelData(
            data.Y[:, cls.order], data.treated[:, cls.order], X=data.X[:, cls.order]
        )

    @staticmethod
    def fit_dataframe(model, data):
        frame = to_long_table(data).assign(x=data.X.ravel())[::-1]
        return vb.counterfactual(frame, "y", "i", "t", treatment="d", covariates="x", method=model)


WRAPPER_EXEMPTIONS = NONDIFFERENTIABLE_EXEMPTIONS | dict.fromkeys(
    [*BATCH_TESTS, "test_padded_equals_sliced"], "the model that it wraps is tested for this"
)
HORIZON_EXEMPTIONS = {"test_jit_equals_eager": "traced, it draws for a longer horizon"}
UNTRACEABLE_EXEMPTIONS = dict.fromkeys(
    [*BATCH_TESTS, "test_jit_equals_eager"], "it cannot be traced"
)
TVP_CONTROL_EXEMPTIONS = NUMPY_MODEL_EXEMPTIONS | {
    "test_elbo_is_nondecreasing": "natural-gradient steps are not coordinate ascent"
}
CASES = {
    "DonorFactors": Case(
        vb.DonorFactors(vb.FactorImputation(1)), PanelDataset, "att", exempt=WRAPPER_EXEMPTIONS
    ),
    "TVPControl": Case(
        vb.TVPControl(), StaggeredPanelDataset, "att", exempt=TVP_CONTROL_EXEMPTIONS
    ),
    "DiD": Case(vb.DiD(), StaggeredPanelDataset, "att", exempt=NUMPY_MODEL_EXEMPTIONS),
    "SyntheticDiD": Case(
        vb.SyntheticDiD(), PanelDataset, "att", exempt=NUMPY_MODEL_EXEMPTIONS, allows_missing=False
    ),
    "SyntheticControl": Case(
        vb.SyntheticControl(), PanelDataset, "att", exempt=NUMPY_MODEL_EXEMPTIONS
    ),
    "RegressionWeights": Case(
        vb.RegressionWeights(), PanelDataset, "att", exempt=NUMPY_MODEL_EXEMPTIONS
    ),
    "ArCo": Case(vb.ArCo(), PanelDataset, "att", exempt=NUMPY_MODEL_EXEMPTIONS),
    "AugmentedSyntheticControl": Case(
        vb.AugmentedSyntheticControl(), RidgePanelDataset, "att", exempt=NUMPY_MODEL_EXEMPTIONS
    ),
    "TROP": Case(
        vb.TROP(),
        TROPPanelDataset,
        "att",
        exempt=NONDIFFERENTIABLE_EXEMPTIONS,
        allows_missing=False,
    ),
    "BayesianSyntheticControl": Case(
        vb.BayesianSyntheticControl(), PanelDataset, "att", exempt=NONDIFFERENTIABLE_EXEMPTIONS
    ),
    "MatrixCompletion": Case(
        vb.MatrixCompletion(), PenalizedPanelDataset, "att", exempt=NONDIFFERENTIABLE_EXEMPTIONS
    ),
    "InteractiveFixedEffects": Case(
        vb.InteractiveFixedEffects(),
        StaggeredPanelDataset,
        "att",
        exempt=NONDIFFERENTIABLE_EXEMPTIONS,
    ),
    "DonorRegression": Case(
        vb.DonorRegression(vb.KoopKorobilis()), PanelDataset, "att", exempt=WRAPPER_EXEMPTIONS
    ),
    "DonorVAR": Case(
        vb.DonorVAR(vb.TVPVAR(select=False)),
        PanelDataset,
        "att",
        exempt=WRAPPER_EXEMPTIONS | HORIZON_EXEMPTIONS,
    ),
    "BART": Case(
        vb.BART(trees=5, draws=20),
        PanelDataset,
        "att",
        exempt=NONDIFFERENTIABLE_EXEMPTIONS | UNTRACEABLE_EXEMPTIONS,
    ),
}


class TestContracts(AbstractContractSuite):
    cases = CASES
