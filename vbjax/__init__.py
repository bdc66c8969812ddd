"""Variational Bayes for econometrics, on JAX."""

# These import pandas or numpyro, so they load on first use.
__lazy_modules__ = [
    "vbjax.applications.publication.api",
    "vbjax.applications.publication.result",
    "vbjax.applications.publication.simulation",
    "vbjax.applications.text_indices",
    "vbjax.causal.api",
    "vbjax.causal.planning.frame",
    "vbjax.causal.planning.result",
    "vbjax.causal.result.ranking",
    "vbjax.causal.result.study",
    "vbjax.causal.result.tabulation",
    "vbjax.dataframe.compare",
    "vbjax.dataframe.estimate",
    "vbjax.dataframe.export",
    "vbjax.dataframe.fred",
    "vbjax.datasets",
    "vbjax.experiments.backtest.frame",
    "vbjax.experiments.backtest.result",
    "vbjax.models.emvs.result",
    "vbjax.models.factors.result.imputation",
    "vbjax.models.factors.result.premium",
    "vbjax.models.mixture.result",
    "vbjax.models.regression.result.regression",
    "vbjax.models.robust.result",
    "vbjax.models.shrinkage",
    "vbjax.models.shrinkage.result",
    "vbjax.models.splines.result.regression",
    "vbjax.models.topics.frame.corpus",
    "vbjax.models.topics.result",
    "vbjax.models.var.result",
]

import vbjax.datasets as datasets
from vbjax.applications.publication.api import publication_effect
from vbjax.applications.publication.result import PublicationStudy
from vbjax.applications.publication.simulation import simulate_anomalies
from vbjax.applications.text_indices import cosine_index, negative_share, topic_index
from vbjax.backend.cache import enable_cache
from vbjax.causal.api import compare_methods, counterfactual
from vbjax.causal.estimators.arco import ArCo
from vbjax.causal.estimators.augmented_synthetic_control import AugmentedSyntheticControl
from vbjax.causal.estimators.bart import BART
from vbjax.causal.estimators.bayesian_synthetic_control import BayesianSyntheticControl
from vbjax.causal.estimators.did import DiD, SyntheticDiD
from vbjax.causal.estimators.donor_factors import DonorFactors
from vbjax.causal.estimators.donor_regression import DonorRegression
from vbjax.causal.estimators.donor_var import DonorVAR
from vbjax.causal.estimators.interactive_fixed_effects import InteractiveFixedEffects
from vbjax.causal.estimators.matrix_completion import MatrixCompletion
from vbjax.causal.estimators.synthetic_control import RegressionWeights, SyntheticControl
from vbjax.causal.estimators.trop import TROP
from vbjax.causal.planning.frame import analyze_power, select_test_units
from vbjax.causal.planning.result import PowerAnalysis, UnitSelection
from vbjax.causal.result.ranking import Ranking
from vbjax.causal.result.study import Study
from vbjax.causal.result.tabulation import tabulate_results
from vbjax.causal.tvp_control.model import TVPControl
from vbjax.data import PanelData, RegressionData, SeriesData
from vbjax.dataframe.compare import Comparison, compare
from vbjax.dataframe.estimate import estimate
from vbjax.dataframe.export import tidy, to_datatree
from vbjax.dataframe.fred import transform_fred
from vbjax.errors import ApproximationWarning, ConvergenceWarning, FitError, InputError, VBJaxError
from vbjax.experiments.backtest.frame import backtest
from vbjax.experiments.backtest.result import Backtest
from vbjax.experiments.replicate import replicate
from vbjax.experiments.simulation import simulate_tvp
from vbjax.inference.coordinate_ascent import CoordinateAscent
from vbjax.inference.fit import fit
from vbjax.inference.mcmc.gibbs import Gibbs
from vbjax.inference.mcmc.nuts import NUTS
from vbjax.inference.simultaneous_bands import simultaneous_band
from vbjax.inference.vi.boosting import BoostingVI
from vbjax.inference.vi.bounds import (
    approximation,
    elbo,
    kl_divergence,
    pac_bayes_bound,
    renyi_bound,
    renyi_divergence,
)
from vbjax.inference.vi.gaussian import GaussianVI
from vbjax.inference.vi.stochastic import StochasticVI, robbins_monro
from vbjax.models.custom.estimated_likelihood import EstimatedLikelihood
from vbjax.models.custom.log_density import LogDensity
from vbjax.models.custom.numpyro_model import NumPyroModel
from vbjax.models.custom.updates import Updates
from vbjax.models.emvs.model import EMVS
from vbjax.models.emvs.result import SelectionResult
from vbjax.models.factors.imputation import FactorImputation
from vbjax.models.factors.premium import RiskPremiumPCA
from vbjax.models.factors.result.imputation import ImputationResult
from vbjax.models.factors.result.premium import PremiumResult
from vbjax.models.factors.rolling import rolling_factors
from vbjax.models.forecast import forecast
from vbjax.models.koop_korobilis.model import KoopKorobilis
from vbjax.models.mixture.model import GaussianMixture, memberships
from vbjax.models.mixture.result import MixtureResult
from vbjax.models.regression.result.regression import Result
from vbjax.models.robust.critical import robust_critical_value, worst_case_coverage
from vbjax.models.robust.data import EstimateData
from vbjax.models.robust.model import RobustEB
from vbjax.models.robust.result import RobustResult
from vbjax.models.shrinkage import distributions
from vbjax.models.shrinkage.model import DynamicShrinkageRegression, TrendFilter
from vbjax.models.shrinkage.result import TrendResult
from vbjax.models.splines.data import SplineData, SplineDesign
from vbjax.models.splines.model import SplineRegression
from vbjax.models.splines.prediction import Prediction, predict
from vbjax.models.splines.result.regression import SplineResult
from vbjax.models.topics.data import CountData
from vbjax.models.topics.frame.corpus import Corpus, corpus
from vbjax.models.topics.methods import CollapsedVB
from vbjax.models.topics.model import LDA
from vbjax.models.topics.result import TopicResult
from vbjax.models.topics.scores import coherence, perplexity, topic_shares
from vbjax.models.topics.streaming import stream_topics
from vbjax.models.tvp_regression.model import TVPRegression
from vbjax.models.var.model import TVPVAR
from vbjax.models.var.responses import impulse_responses
from vbjax.models.var.result import VARResult
from vbjax.posterior import marginals
from vbjax.posterior.fit import Fit, Status
from vbjax.statespace.particle_filter import particle_filter
from vbjax.statespace.smoother.api import Smoothed, smooth

__version__ = "0.1.0"

__all__ = [
    "BART",
    "EMVS",
    "LDA",
    "NUTS",
    "TROP",
    "TVPVAR",
    "ApproximationWarning",
    "ArCo",
    "AugmentedSyntheticControl",
    "Backtest",
    "BayesianSyntheticControl",
    "BoostingVI",
    "CollapsedVB",
    "Comparison",
    "ConvergenceWarning",
    "CoordinateAscent",
    "Corpus",
    "CountData",
    "DiD",
    "DonorFactors",
    "DonorRegression",
    "DonorVAR",
    "DynamicShrinkageRegression",
    "EstimateData",
    "EstimatedLikelihood",
    "FactorImputation",
    "Fit",
    "FitError",
    "GaussianMixture",
    "GaussianVI",
    "Gibbs",
    "ImputationResult",
    "InputError",
    "InteractiveFixedEffects",
    "KoopKorobilis",
    "LogDensity",
    "MatrixCompletion",
    "MixtureResult",
    "NumPyroModel",
    "PanelData",
    "PowerAnalysis",
    "Prediction",
    "PremiumResult",
    "PublicationStudy",
    "Ranking",
    "RegressionData",
    "RegressionWeights",
    "Result",
    "RiskPremiumPCA",
    "RobustEB",
    "RobustResult",
    "SelectionResult",
    "SeriesData",
    "Smoothed",
    "SplineData",
    "SplineDesign",
    "SplineRegression",
    "SplineResult",
    "Status",
    "StochasticVI",
    "Study",
    "SyntheticControl",
    "SyntheticDiD",
    "TVPControl",
    "TVPRegression",
    "TopicResult",
    "TrendFilter",
    "TrendResult",
    "UnitSelection",
    "Updates",
    "VARResult",
    "VBJaxError",
    "analyze_power",
    "approximation",
    "backtest",
    "coherence",
    "compare",
    "compare_methods",
    "corpus",
    "cosine_index",
    "counterfactual",
    "datasets",
    "distributions",
    "elbo",
    "enable_cache",
    "estimate",
    "fit",
    "forecast",
    "impulse_responses",
    "kl_divergence",
    "marginals",
    "memberships",
    "negative_share",
    "pac_bayes_bound",
    "particle_filter",
    "perplexity",
    "predict",
    "publication_effect",
    "renyi_bound",
    "renyi_divergence",
    "replicate",
    "robbins_monro",
    "robust_critical_value",
    "rolling_factors",
    "select_test_units",
    "simulate_anomalies",
    "simulate_tvp",
    "simultaneous_band",
    "smooth",
    "stream_topics",
    "tabulate_results",
    "tidy",
    "to_datatree",
    "topic_index",
    "topic_shares",
    "transform_fred",
    "worst_case_coverage",
]
